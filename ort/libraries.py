"""Gives a session its network: from the cache, or else by compiling the model into it.

Imports are most of a later start, so what only a compile needs is imported by that.
"""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from ..runtime.errors import Error, ReturnCode
from ..runtime.loader import Network
from ..targets.host import host_identity
from ..toolchain import cache, library_cache
from ..toolchain.library_cache import file_digest
from ..toolchain.sources import SOURCE_DIGEST

_CUSTOM_OPERATORS = f"{__name__.partition('.')[0]}.compiler.frontends.common.custom"


@dataclass(frozen=True)
class Request:
    model: Path | bytes
    target: str
    extents: Mapping[str, int]  # to fix, by their names in the model
    # By input. These have dynamic extents that no other input shares.
    ranks: Mapping[str, int] = field(default_factory=dict)


def network_for(request: Request, load: Callable[[Path], Network]) -> Network:
    # The key cannot cover the code of a user's operators.
    if getattr(sys.modules.get(_CUSTOM_OPERATORS), "ONNX_OPERATORS", None):
        return _compiled(request, load, None)
    key = _model_key(request)
    if network := _cached(request, key, load):
        return network
    with library_cache.alone(key):
        return _cached(request, key, load) or _compiled(request, load, key)


def _model_key(request: Request) -> str:
    model = request.model
    try:
        content = file_digest(model) if isinstance(model, Path) else sha256(model).hexdigest()
    except OSError as error:
        raise Error(f"cannot read {model!s}: {error.strerror}", ReturnCode.INVALID_PATH) from None
    settings = request.target, sorted(request.extents.items()), sorted(request.ranks.items())
    return library_cache.key_of(content, settings, host_identity(), SOURCE_DIGEST)


def _library_key(request: Request, model_key: str, data_files: Sequence[str]) -> str:
    """Add the files that hold the model's weights."""
    digests = []
    if data_files and isinstance(request.model, Path):
        from ..compiler.frontends.common.external import Folder

        digests = [file_digest(Folder(request.model).find(name)) for name in data_files]
    return library_cache.key_of(model_key, digests)


def _cached(request: Request, key: str, load: Callable[[Path], Network]) -> Network | None:
    # Whatever is wrong with the model, a compile explains.
    with suppress(Error, OSError):
        if (listed := cache.load("manifests", key)) is not None:
            path = library_cache.find(_library_key(request, key, json.loads(listed)))
            return load(path) if path else None
    return None


def _compiled(request: Request, load: Callable[[Path], Network], key: str | None) -> Network:
    from ..toolchain.folders import work_folder
    from .compiling import compile_request, data_files_of

    data_files = data_files_of(request.model)

    def present_key() -> str | None:
        with suppress(Error, OSError):
            return key and _library_key(request, _model_key(request), data_files)
        return None

    before = present_key()
    with work_folder(cache.cache_directory()) as folder:
        path = compile_request(request, folder / "model.so")
        network = load(path)
        if key and before and before == present_key():  # or else the model changed meanwhile
            if library_cache.keep(before, path):
                cache.save("manifests", key, json.dumps(data_files).encode())
            elif cache.size_limit():
                warnings.warn(
                    f"the cache did not take this model's library of {path.stat().st_size:,} "
                    "bytes, so each process will compile it; see NNKILN_CACHE_SIZE and "
                    "NNKILN_CACHE_DIR, or give the session a library from nnkiln.compile",
                    stacklevel=2,
                )
    return network
