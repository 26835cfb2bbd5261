"""Damaged forms of what nnkiln itself stores: records, libraries and NNRt compilation caches."""

import hashlib
import io
import json
import struct
from contextlib import redirect_stdout
from functools import cached_property

import nnkiln
import small_models
from nnkiln import nnrt
from nnkiln.cli import views
from nnkiln.cli.json_output import to_json
from nnkiln.compiler.build import lower
from nnkiln.compiler.codegen.apply_records import build_as_recorded
from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.codegen.record_keys import problem_key
from nnkiln.compiler.codegen.records import records_for, target_key
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.problems import ScheduleOptions
from nnkiln.runtime.description import MAGIC, read_description
from nnkiln.runtime.opening import open_library
from nnkiln.runtime.seal import check_seal
from nnkiln.targets.catalog import resolve

from .damage import changed_bytes, changed_json, changed_list, integer

_SECTION = struct.Struct("<IIQQQQIIQQ")
_CACHE_HEADER = 32  # bytes, and as many of checksum follow


def product():
    text = "product (float[12, 24] x) => (float[12, 40] y) { y = MatMul(x, w) }"
    return small_models.model(text, w=(24, 40))


class RecordMutants:
    suffix = ".jsonl"

    def __init__(self):
        self._target = resolve("host")
        self._lowerings = lower(
            simplify(read_graph(product())), self._target, ScheduleOptions()
        ).lowerings
        (built,) = self._build(self._lowerings)
        self._entries = [
            {
                "version": 1,
                "problem": problem_key(self._lowerings[0], {}),
                "target": target_key(self._target),
                "threads": 1,
                "choices": built.choices.taken | {question: options[-1]},
                "changed": [question],
                "verdict": "won",
                "speedup": 1.5,
                "time": 100.0,
            }
            for question, options in built.choices.offered.items()
        ]

    def _build(self, lowerings):
        return build_kernels(lowerings, self._target, lambda *_: None)

    def make(self, rng, folder):
        entries = rng.choices(self._entries, k=2)
        if is_structural := rng.random() < 0.7:
            entries = changed_list(rng, entries, lambda entry: changed_json(rng, entry))
        content = "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
        return content if is_structural else changed_bytes(rng, content)

    def read(self, path):
        build_as_recorded(self._lowerings, records_for(path, self._target, None), self._build)


class LibraryMutants:
    """No mutant is loaded: a library is code."""

    suffix = ".so"

    def __init__(self, folder):
        text = """found (float[n, 4] x) => (int64[2, m] y) { a = Relu(x)  y = NonZero(a) }"""
        self.path = nnkiln.compile(small_models.model(text), folder / "seed.so")
        self._content = content = self.path.read_bytes()
        (table,), (count,) = (
            struct.unpack_from("<Q", content, 40),
            struct.unpack_from("<H", content, 60),
        )
        rows = {
            at: _SECTION.unpack_from(content, at) for at in range(table, table + 64 * count, 64)
        }
        self._row_at, self._row = next(
            x for x in rows.items() if content.startswith(MAGIC, x[1][4])
        )
        start, size = self._row[4:6]
        self._regions = [range(64), range(64, 640), range(table, len(content))]
        self._regions += [range(self._row_at, self._row_at + 64), range(start, start + 16)]
        self._regions += [range(start, start + size)] * 2
        self._preamble = content[start : start + 12]
        device = {"device": {"api": "cuda", "architectures": ["sm_80"], "arena_bytes": 64}}
        document = dict(read_description(self.path).document) | {"ranges": {"n": [1, 8]}}
        self._documents = [document, document | device]

    def make(self, rng, folder):
        if rng.random() < 0.4:
            return changed_bytes(rng, self._content, self._regions)
        text = json.dumps(changed_json(rng, rng.choice(self._documents))).encode()
        section = self._preamble + struct.pack("<I", len(text)) + text + b"\0"
        content = bytearray(self._content)
        row = (*self._row[:4], len(content), len(section), *self._row[6:])
        _SECTION.pack_into(content, self._row_at, *row)
        return bytes(content + section)

    def read(self, path):
        facts = nnkiln.inspect(path)
        to_json(facts)
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
            views.inspection(facts)
        with open_library(path) as elf:
            check_seal(elf)


class CacheMutants:
    """A library is changed only under its old checksum, so no mutant is loaded."""

    suffix = ".nnkiln-cache"

    def __init__(self, library):
        self._library = library

    @cached_property
    def _content(self):
        return nnrt.Compilation.from_library(self._library).to_bytes()

    def make(self, rng, folder):
        content = self._content
        if rng.random() < 0.6:
            return changed_bytes(rng, content, [range(2 * _CACHE_HEADER), range(len(content))])
        header, library = bytearray(content[:_CACHE_HEADER]), content[2 * _CACHE_HEADER :]
        struct.pack_into("<i", header, rng.randrange(8, _CACHE_HEADER, 4), integer(rng, 1, "int32"))
        return bytes(header) + hashlib.sha256(header + library).digest() + library

    def read(self, path):
        if path.stat().st_size % 2:
            nnrt.Compilation.from_bytes(path.read_bytes())
        else:
            nnrt.Compilation(cache_dir=path.parent).build()
