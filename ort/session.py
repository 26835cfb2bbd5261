"""`nnkiln.InferenceSession`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.elf import CLASSES
from ..runtime.errors import Error, ReturnCode
from ..runtime.formats import is_library
from ..runtime.loader import Network, load
from ..toolchain.cache import cache_directory
from .binding import IOBinding, OrtValue
from .libraries import Request, network_for
from .options import RunOptions, SessionOptions, check_options
from .providers import CPU, CUDA, ProviderOptions, Providers, choose_provider
from .signature import ModelMetadata, NodeArg, UnknownRanksError, labeller, signature_of

_ARRAYS = frozenset([np.ndarray])


class InferenceSession:
    """ONNX Runtime's class. It compiles its model once, and keeps the library in the cache.

    The model is the path or the bytes of an ONNX file or of a library, or a loaded `Network`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str] | Network,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike | Network):
            found = f"the model is a {type(path_or_bytes).__name__}"
            raise Error(f"{found}; give the path or the bytes of an ONNX file, or a library")
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        check_options(self._sess_options)
        self._sess_options = deepcopy(self._sess_options)
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        # Programs read this one, though it is ONNX Runtime's private name.
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model: Any = Path(self._model_path).absolute() if self._model_path else path_or_bytes
        self._start(providers, provider_options)

    def _start(self, providers: Providers | None, options: ProviderOptions | None) -> None:
        self._provider, self._is_chosen = choose_provider(providers, options), bool(providers)
        self._open()

    def _open(self) -> None:
        self._by_ranks: dict[tuple[int, ...], Network] = {}
        self._network: Network | None = None
        self._is_model = False  # and not a library, so that it can be compiled again
        try:
            network = self._library() or self._compiled({})
        except UnknownRanksError as error:
            self._signature = error.signature
        else:
            self._signature = signature_of(network.description)
            self._adopt(network)

    def _adopt(self, network: Network) -> None:
        outputs = network.outputs
        self._positions = {tensor.name: position for position, tensor in enumerate(outputs)}
        labellers = enumerate(labeller(tensor.labels) for tensor in outputs)
        self._labellers = [(position, label) for position, label in labellers if label]
        self._dtypes = {tensor.name: tensor.dtype for tensor in network.inputs}
        self._network = network

    def _load(self, path: Path) -> Network:
        threads = self._sess_options.intra_op_num_threads or None
        return load(path, threads, device=self._provider.device)

    def _library(self) -> Network | None:
        """Return the network if the model is compiled already."""
        model = self._model
        if isinstance(model, Network):
            network = model
        elif isinstance(model, bytes) and model.startswith(tuple(CLASSES)):
            from ..toolchain.folders import work_folder

            with work_folder(cache_directory()) as folder:
                (folder / "model.so").write_bytes(model)
                network = self._load(folder / "model.so")
        elif not isinstance(model, bytes) and is_library(model):
            network = self._load(model)
        else:
            return None
        device, name = network.description.device, self._provider.name
        if self._is_chosen and (device.api if device else "host") != self._provider.target:
            found = f"the library is for the target {network.description.target!r}"
            raise Error(f"{found}, which {name} does not run; leave the providers out")
        if self._sess_options._extents:
            raise Error("the library is already compiled; to fix its extents, give the model")
        return network

    def _compiled(self, ranks: Mapping[str, int]) -> Network:
        request = Request(self._model, self._provider.target, self._sess_options._extents, ranks)
        self._is_model = True
        return network_for(request, self._load)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them. Lists are converted to the inputs' types."""
        if run_options is not None and run_options.terminate:
            raise Error("the run was not begun, since terminate is set", ReturnCode.FAILED)
        network = self._network or self._untied(input_feed)
        if type(input_feed) is not dict or not _ARRAYS.issuperset(map(type, input_feed.values())):
            input_feed = self._converted(input_feed)
        try:
            results: list[Any] = network.run(input_feed)
        except Error:
            if not self._needs_untying(network, input_feed):
                raise
            results = self._untied(input_feed).run(input_feed)
        for position, label in self._labellers:
            results[position] = label(results[position])
        if not output_names:
            return results
        try:
            return [results[self._positions[name]] for name in output_names]
        except (KeyError, TypeError):
            raise self._no_such_outputs(output_names) from None

    def _no_such_outputs(self, names: Sequence[str]) -> Error:
        known = list(self._positions)
        return Error(f"output_names is {names!r}; give None, or a list of some of {known}")

    def _converted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        _check_feed(feed)
        converted = dict(feed)
        for name, value in feed.items():
            if isinstance(value, OrtValue):
                converted[name] = value.numpy()
            elif isinstance(value, list | tuple | int | float) and name in self._dtypes:
                try:
                    converted[name] = np.array(value, self._dtypes[name])
                except (TypeError, ValueError, OverflowError) as error:
                    problem = f'input "{name}" cannot be an array of {self._dtypes[name]}'
                    raise Error(f"{problem}: {error}") from None
        return converted

    def _needs_untying(self, network: Network, feed: Mapping[str, Any]) -> bool:
        """ONNX Runtime lets extents of one name differ, and an input without a rank have any."""
        if not self._is_model or feed.keys() != self._dtypes.keys():
            return False
        seen: dict[str, int] = {}
        declared = network.description.origin.shapes if network.description.origin else {}
        for tensor in network.inputs:
            shape = getattr(feed[tensor.name], "shape", None)
            if shape is None or len(shape) != len(tensor.shape):
                return shape is not None and declared.get(tensor.name) is None
            for name, extent in zip(tensor.shape, shape, strict=True):
                if isinstance(name, str) and seen.setdefault(name, extent) != extent:
                    return True
        return False

    def _untied(self, feed: Mapping[str, Any]) -> Network:
        _check_feed(feed)
        names = [argument.name for argument in self._signature.inputs]
        if missing := [name for name in names if name not in feed]:
            raise Error(f"the inputs {missing} are missing; the model's inputs are {names}")
        ranks = {name: np.ndim(feed[name]) for name in names}
        key = tuple(ranks.values())
        if key not in self._by_ranks:
            self._by_ranks[key] = self._compiled(ranks)
        if self._network is None:
            self._adopt(self._by_ranks[key])
        return self._by_ranks[key]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """In another thread, call `callback` with the results, `user_data` and an error's text."""

        def work(run: Callable[[], list[Any]]) -> None:
            try:
                results, problem = run(), ""
            except Error as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        run = partial(self.run, output_names, dict(input_feed), run_options)
        threading.Thread(target=work, args=(run,)).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(partial(self.run, run_options=run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._signature.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """There are none: an initializer is compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._signature.metadata

    def get_session_options(self) -> SessionOptions:
        return deepcopy(self._sess_options)

    def get_providers(self) -> list[str]:
        device = self._network and self._network.description.device
        is_cuda = device.api == "cuda" if device else self._provider.name == CUDA
        return [CUDA, CPU] if is_cuda else [CPU]

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        given = {self._provider.name: dict(self._provider.options)}
        return {name: given.get(name, {}) for name in self.get_providers()}

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        self._start(providers, provider_options)

    def disable_fallback(self) -> None:
        """A session never falls back."""

    def enable_fallback(self) -> None:
        """A session never falls back."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the model again, and so finds its library in the cache."""
        opened = ("_network", "_by_ranks", "_labellers")
        return {name: value for name, value in vars(self).items() if name not in opened}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self._open()


def _check_feed(feed: object) -> None:
    if not isinstance(feed, Mapping):
        raise Error(f"input_feed is a {type(feed).__name__}; give a dict of arrays by name")
