"""The custom operator that ends a detector of the SSD kind."""

from __future__ import annotations

import struct
from contextlib import suppress
from importlib import import_module

from .....ir.graph import Tensor
from .....ir.limits import check_parts
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops import detection
from ....ops import elementwise as e
from ....ops.movement import expand_dims, pad, replaced, reshape
from ..model import damaged
from ..registry import converter

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes", "detections_per_class")
_OTHERS = ("nms_iou_threshold", "nms_score_threshold", "use_regular_nms")
_DEFAULTS = {"detections_per_class": 100.0, "use_regular_nms": 0.0}
# What the FlexBuffers reader raises on damaged bytes.
_UNREADABLE = (struct.error, LookupError, OverflowError, TypeError, ValueError)


@converter("TFLite_Detection_PostProcess", is_custom=True)
def detection_post_process(
    boxes: Tensor, scores: Tensor, anchors: Tensor, *, custom_options: bytes
) -> list[Tensor]:
    """Return corners, classes, scores and their number. Rows that are not used are 0."""
    options = _read_options(custom_options)
    is_regular = bool(options["use_regular_nms"])
    limit, most_classes, classes = (_count(options, name) for name in _COUNTS[:3])
    check_parts(limit * most_classes, "the number of rows")
    offsets, table = detection.by_anchor(boxes, scores, anchors, classes)
    corners = detection.decode_boxes(offsets, anchors, [options[name] for name in _SCALES])
    detect = detection.by_each_class if is_regular else detection.by_best_class
    each = _count(options, "detections_per_class") if is_regular else most_classes
    found = detect(
        *(corners, table, limit, each),
        most_overlap=options["nms_iou_threshold"],
        least_score=options["nms_score_threshold"],
    )
    if is_regular:
        *lists, used = found.tabulate(corners, limit * most_classes)
    else:
        listed = min(most_classes, classes)
        *lists, used = found.tabulate(corners, limit * listed)
        lists = [_spread(rows, limit, listed, most_classes) for rows in lists]
        used = e.quotient(used, number(listed, used.dtype))  # it counts boxes, not rows
    results = (*(expand_dims(rows, [0]) for rows in lists), used)
    return [e.cast(result, dtype="float32") for result in results]


def _spread(rows: Tensor, boxes: int, listed: int, room: int) -> Tensor:
    """Give each box `room` rows, even if there are fewer classes to list."""
    grouped = reshape(rows, shape=(boxes, listed, *rows.shape[1:]))
    none = (0,) * grouped.rank
    after = replaced(none, 1, room - listed)
    padded = pad(grouped, before=none, after=after, mode="constant", value=0)
    return reshape(padded, shape=(boxes * room, *rows.shape[1:]))


def _read_options(stored: bytes) -> dict[str, float]:
    options = dict(_DEFAULTS)
    try:
        fields = import_module("flatbuffers.flexbuffers").GetRoot(stored).AsMap
        for name in (*_SCALES, *_COUNTS, *_OTHERS):
            with suppress(KeyError):
                options[name] = float(fields[name].AsFloat)
    except _UNREADABLE:
        raise damaged("its options cannot be read") from None
    if missing := [name for name in (*_SCALES, *_COUNTS, *_OTHERS) if name not in options]:
        raise damaged(f"its options lack {', '.join(missing)}")
    return options


def _count(options: dict[str, float], name: str) -> int:
    if not 1 <= options[name] < 2**31:
        raise Error(f"{name} is {options[name]:g}; it must be a positive int32")
    return int(options[name])
