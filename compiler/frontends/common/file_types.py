"""Recognises, by their first bytes, the files that get mistaken for a model or its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping

# Enough for the name of a zip archive's first member, or for a comment before a page's first tag.
HEAD_BYTES = 1024

_EXPORT = (
    "load it in PyTorch, and give nnkiln the module, or export the model with torch.onnx.export. "
    "What torch.export.save writes must be named .pt2"
)
_CONVERT = "load it in the framework that made it, and export the model to ONNX"

# What a download leaves when it fetched something else. No tensor's bytes read like these.
_FAILED_DOWNLOADS = {
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer; fetch the file with: git lfs pull",
    rb"(?i)(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<(!doctype html|html|head|body)\b": (
        "an HTML web page; download the raw file, not the page that shows it"
    ),
}
_OTHER_FORMATS = {
    rb"PK\x03\x04.*/(data\.pkl|archive_format|data/)": f"a PyTorch checkpoint (zip); {_EXPORT}",
    rb"PK\x03\x04": "a zip archive; unpack the model from it",
    # The number that torch.save pickles first.
    rb"\x80[\x02-\x05].{0,9}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": (
        f"a PyTorch checkpoint (legacy pickle); {_EXPORT}"
    ),
    rb"\x80[\x02-\x05].*torch": f"a PyTorch checkpoint (pickle); {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle; {_CONVERT}",
    rb'.{4}\0{4}\{"': f"a safetensors file, which holds only weights; {_CONVERT}",
    rb"\x89HDF": f"an HDF5 file, such as Keras saves; {_CONVERT}",
    rb"GGUF": "a GGUF file; find an ONNX export of the model",
    rb".{4}TFL3": "a TFLite model; give it by its path",
    rb".{4}MSL2": "a MindSpore Lite model; give it by its path",
    rb".{4}ORTM": "in ONNX Runtime's own .ort format; give the .onnx file that it was made from",
    rb"\x1f\x8b": "a gzip archive; unpack the model from it",
    rb"\x7fELF": "a compiled library; give the model that it was made from",
    rb"\s*<[!?\w]": "an HTML or XML page; download the raw file, not the page that shows it",
}


def failed_download(head: bytes) -> str | None:
    """Say what came in place of the wanted file, and what to do, if that is what `head` starts."""
    return _first_match(_FAILED_DOWNLOADS, head)


def impostor(head: bytes) -> str | None:
    """Likewise, for any file that is known not to be the wanted model. Nothing is unpickled."""
    return _first_match(_FAILED_DOWNLOADS | _OTHER_FORMATS, head)


def _first_match(kinds: Mapping[bytes, str], head: bytes) -> str | None:
    return next((what for start, what in kinds.items() if re.match(start, head, re.DOTALL)), None)
