"""The last stages of object detectors."""

from __future__ import annotations

from collections.abc import Sequence

from .....ir.graph import Tensor
from .....ir.limits import check_parts
from .....runtime.errors import Error
from ....ops import detection
from ....ops.elementwise import cast
from ....ops.movement import expand_dims
from ...common import selection
from ..registry import converter


@converter("DetectionPostProcess")
def detection_post_process(
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor,
    *,
    scale: Sequence[float],
    nms_iou_threshold: float,
    nms_score_threshold: float,
    max_detections: int,
    detections_per_class: int,
    max_classes_per_detection: int,
    num_classes: int,
    use_regular_nms: bool,
) -> list[Tensor]:
    """Return corners, classes, scores and their number. Rows that are not used are 0."""
    each = detections_per_class if use_regular_nms else max_classes_per_detection
    limits = max_detections, max_classes_per_detection, num_classes, each
    if len(scale) != 4 or not all(1 <= n < 2**31 for n in limits):
        raise Error("it must have four scales, and its counts must be positive int32s")
    rows = max_detections * max_classes_per_detection
    check_parts(rows, "the number of rows")
    offsets, table = detection.by_anchor(boxes, scores, anchors, num_classes)
    height, width, x, y = scale
    corners = detection.decode_boxes(offsets, anchors, [y, x, height, width])
    detect = detection.by_each_class if use_regular_nms else detection.by_best_class
    found = detect(
        *(corners, table, max_detections, each),
        most_overlap=nms_iou_threshold,
        least_score=nms_score_threshold,
    )
    *lists, used = found.tabulate(corners, rows)
    return [cast(y, dtype="float32") for y in (*(expand_dims(x, [0]) for x in lists), used)]


@converter("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Tensor | None = None,
    max_overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    limits = max_boxes, max_overlap, least_score
    kept = selection.non_max_suppression(boxes, scores, *limits, center_point_box=center_point_box)
    return cast(kept, dtype="int32")
