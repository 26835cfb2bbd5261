"""The options of a session and of a run. docs/onnxruntime.md says which have an effect."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from ..runtime.errors import Error, ReturnCode

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def refuse(what: str, remedy: str) -> NoReturn:
    raise Error(f"nnkiln does not support {what}; {remedy}", ReturnCode.UNSUPPORTED)


@dataclass(kw_only=True, slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _extents: dict[str, int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key == _WEIGHTS_FOLDER:
            refuse(key, "give the model by its path, with its data in the same folder")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self._extents[name] = int(value)

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        refuse("denotations", "use add_free_dimension_override_by_name")

    def add_initializer(self, name: str, value: object) -> None:
        refuse("add_initializer", "store the weights in the model")

    def add_external_initializers(self, names: object, values: object) -> None:
        refuse("add_external_initializers", "store the weights in the model")

    def register_custom_ops_library(self, path: str) -> None:
        refuse("ONNX Runtime's custom operators", "write them with nnkiln.operator")


def check_options(options: SessionOptions) -> None:
    """Refuse those whose effect a program would wait for in vain."""
    if not isinstance(options, SessionOptions):
        found = f"{type(options).__module__}.{type(options).__name__}"
        raise Error(f"sess_options is a {found}; give a nnkiln.onnxruntime.SessionOptions")
    if options.enable_profiling:
        refuse("enable_profiling", "use nnkiln.profile, which writes a trace")
    if options.optimized_model_filepath:
        refuse("optimized_model_filepath", "nnkiln.compile writes a library that a session takes")
    if options.intra_op_num_threads < 0:
        found = f"intra_op_num_threads is {options.intra_op_num_threads}"
        raise Error(f"{found}; give a count, or 0 for all the cores")


@dataclass(kw_only=True, slots=True)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        refuse("LoRA adapters", "merge the adapter into the model")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise Error(f"there is no config entry {key!r}; add it first")
    return entries[key]
