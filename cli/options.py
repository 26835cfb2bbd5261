"""The options that commands share, and their syntax."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from ..runtime.feeds import DEFAULT_BATCH, DEFAULT_EXTENT, ONLY_INPUT, GivenShape

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX, TFLite, .ms or .pt2 file.")]
ModelOrLibrary = Annotated[Path, Argument(metavar="MODEL", help="A model's file or a library.")]
Compiled = Annotated[
    Path | None, Argument(metavar="LIBRARY", help="Compiled from MODEL; saves compiling it again.")
]
Target = Annotated[str, Option(help="A name from `nnkiln targets`.")]
Mcpu = Annotated[
    str | None, Option(metavar="NAME", help="A processor, such as cortex-a76 or znver4.")
]
Mattr = Annotated[list[str] | None, Option(metavar="+A,-B", help="CPU features to add or remove.")]
Cc = Annotated[
    str | None, Option(metavar="COMMAND", help="A C compiler to link with, in place of zig.")
]
Winograd = Annotated[
    bool, Option(help="Quicker 3x3 convolutions, in which a NaN spreads to its tile.")
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME=1x3x224x224",
        help="An input's shape; a lone input needs no NAME. A name, as in ids=1,seq, stays "
        "dynamic, and so does -1. Random inputs take "
        f"{DEFAULT_BATCH} for a dynamic first extent and {DEFAULT_EXTENT} for any other.",
    ),
]
TypicalShapes = Annotated[
    list[str] | None,
    Option(
        "--typical-shape",
        "--typical-shapes",
        metavar="NAME=1x3x32x32",
        help="The shape that an input has in most runs. Its dynamic extents stay dynamic.",
    ),
]
Smallest = Annotated[
    bool, Option("--smallest", help="Store no weights larger than the model does.")
]
OutputNames = Annotated[
    list[str] | None, Option(metavar="A,B", help="The values at which to end the model.")
]
Signature = Annotated[
    str | None, Option(metavar="NAME", help="The signature of a TFLite model to use.")
]
Inputs = Annotated[
    Path | None,
    Option(
        metavar="FILE.npz",
        help="Arrays by input name or in order, or one .npy. The rest are random.",
    ),
]
Expected = Annotated[
    Path | None,
    Option(
        metavar="FILE.npz",
        help="Stored answers to compare with, by name or as out0, out1, ... "
        "It may hold the inputs too, by name or as in0, in1, ...",
    ),
]
Records = Annotated[
    Path | None, Option(metavar="FILE", help="Compile with these records from `nnkiln tune`.")
]
TargetOfModel = Annotated[
    str | None, Option(help="To compile for, if no library is given. Default: host.")
]
Precision = Annotated[
    str,
    Option(
        metavar="float32|int8|float16|bfloat16|mixed",
        help="Compute matmuls and convolutions so. mixed is what `tune --tolerance` found.",
    ),
]
Calibration = Annotated[
    list[Path] | None,
    Option(metavar="FILE.npz|DIR", help="Real inputs, one feed in each file. It may be repeated."),
]
# The shell makes `--calibration feeds/*.npz` into one option and further arguments.
MoreCalibration = Annotated[list[Path] | None, Argument(metavar="", hidden=True)]
Weights = Annotated[
    str | None, Option(metavar="int4|int8|float16|bfloat16", help="Store large matrices so.")
]
State = Annotated[
    list[str] | None,
    Option(
        metavar="auto|INPUT=OUTPUT",
        help="Keep an input between a session's runs, as that output leaves it. "
        "auto pairs the usual names of a cache.",
    ),
]
StateDtype = Annotated[
    str | None, Option(metavar="float16", help="Store attention's caches in this type.")
]
Seed = Annotated[int, Option(min=0, help="For random inputs.")]
Threads = Annotated[int | None, Option(min=1, help="Default: the cores that may be used.")]
Seconds = Annotated[float, Option(min=0.001, help="How long each timing lasts.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def calibration_files(given: list[Path] | None, more: list[Path] | None) -> list[Path] | None:
    if more and not given:
        raise BadParameter(f"{more[0]} is one argument too many; name the model alone")
    return [*given, *(more or ())] if given else None


def parse_shapes(texts: Sequence[str] | None, option: str = "--shape") -> dict[str, GivenShape]:
    shapes: dict[str, GivenShape] = {}
    for text in texts or ():
        name, sign, extents = text.rpartition("=" if "=" in text else ":")
        shape = _parse_extents(extents.strip())
        if shape is None or not text or (sign and not name):
            raise BadParameter(
                f"{text!r} is not a shape; write NAME=1x3x224x224, or NAME=1,seq",
                param_hint=option,
            )
        if name in shapes:
            subject = repr(name) if name else "a shape without a name"
            raise BadParameter(f"{subject} is given twice; give it once", param_hint=option)
        shapes[name or ONLY_INPUT] = shape
    return shapes


def _parse_extents(text: str) -> GivenShape | None:
    """Extents are parted by "x", or by commas, which lets a name such as max_len hold an x."""
    is_bracketed = text[:1] + text[-1:] in ("[]", "()")
    if is_bracketed:
        text = text[1:-1].strip()
    if not text:
        return ()
    # An X parts extents only where it cannot be a name's letter.
    separators = [",", "[xX]"] if is_bracketed or "," in text else ["x", "[xX]"]
    for separator in separators:
        words = [word.strip() for word in re.split(separator, text.removesuffix(","))]
        if all(re.fullmatch(r"[0-9]{1,18}|-1|\?|[^\W\d]\w*", word) for word in words):
            return tuple(map(_extent, words))
    return None


def _extent(word: str) -> int | str | None:
    if word in ("-1", "?", "None"):
        return None
    return int(word) if word.isdecimal() else word


def parse_names(texts: Sequence[str] | None) -> list[str] | None:
    """Join a repeated option whose values may be lists. A name's own comma follows a backslash."""
    names = (name for text in texts or () for name in re.split(r"(?<!\\),", text))
    return list(dict.fromkeys(name.replace("\\,", ",") for name in names)) or None


def parse_state(texts: Sequence[str] | None) -> dict[str, str] | str | None:
    words = parse_names(texts)
    if words is None or words == ["auto"]:
        return words[0] if words else None
    pairs: dict[str, str] = {}
    for word in words:
        name, _, output = word.partition("=")
        if not name or not output:
            message = f"{word!r} is not a pair; write INPUT=OUTPUT, or auto alone"
            raise BadParameter(message, param_hint="--state")
        if pairs.setdefault(name, output) != output:
            raise BadParameter(f"{name!r} is given twice; give it once", param_hint="--state")
    return pairs
