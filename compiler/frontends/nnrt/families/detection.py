"""The last stage of an object detector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from .....ir.checks import require_at_most, require_equal, shape_text
from .....ir.graph import Tensor
from .....runtime.errors import Error
from ....ops import detection
from ....ops.elementwise import cast
from ....ops.movement import expand_dims, narrow, reshape
from ....ops.reduction import widened
from ..enums import Op
from ..operands import Floats, tensor
from ..parameters import Condition, Flag, Float, Int, Parameter, at_least
from ..registry import Family, builds

Count = Annotated[int, Parameter("int64", at_least(1))]
_NOT_ZERO = Condition("other than 0", lambda value: value != 0)


class Detection(Family):
    @builds(
        Op.DETECTION_POST_PROCESS, outputs=("boxes", "classes", "confidences", "num_detections")
    )
    def detection_post_process(
        self,
        bbox: Floats,
        scores: Floats,
        anchors: Floats,
        *,
        input_size: Int = 0,
        scale: Annotated[Sequence[float], Parameter("float32", _NOT_ZERO, shape=(4,))],
        nms_iou_threshold: Float = 0.0,
        nms_score_threshold: Float = 0.0,
        max_detections: Count,
        detections_per_class: Int = 0,
        max_classes_per_detection: Count,
        num_classes: Count,
        use_regular_nms: Flag = False,
        out_quantized: Flag = False,
    ) -> tuple[Tensor, ...]:
        """Decode `bbox [1, A, 4]` against `anchors [A, 4]`, and suppress boxes that overlap.

        Both are `(y, x, h, w)`, and `scale` divides `bbox` in the order `[h, w, x, y]`. `scores` is
        `[1, A, num_classes]`, or has a background column first, which is skipped. Boxes are visited
        by falling score, leaving out NaN and scores below `nms_score_threshold`. One is dropped if
        its IoU with a kept one is above `nms_iou_threshold`.

        By default this runs once, on each box's best score, keeps `max_detections` boxes, and
        writes the best `max_classes_per_detection` classes of each. With `use_regular_nms` it keeps
        `detections_per_class` boxes of each class, and writes the best `max_detections` of all.

        With `M = max_detections * max_classes_per_detection`, the outputs are float32: corners
        `[1, M, 4]` as `(ymin, xmin, ymax, xmax)`, classes and scores `[1, M]`, and the number of
        rows written, `[1]`. Other rows are 0. `input_size` and `out_quantized` have no effect.
        """
        if use_regular_nms and detections_per_class < 1:
            raise Error(
                f"parameter detections_per_class is {detections_per_class}; with use_regular_nms "
                "it must be at least 1"
            )
        offsets, table, priors = _matrices(tensor(bbox), tensor(scores), tensor(anchors))
        columns = table.shape[1]
        message = (
            *("input scores has ", columns, f" columns and parameter num_classes is {num_classes}"),
            "; there must be one for each class, and at most one more",
        )
        require_at_most(num_classes, columns, *message)
        require_at_most(columns, num_classes + 1, *message)
        table = narrow(table, 1, columns - num_classes, num_classes)
        height, width, x, y = scale
        corners = detection.decode_boxes(offsets, priors, [y, x, height, width])
        detect = detection.by_each_class if use_regular_nms else detection.by_best_class
        each = detections_per_class if use_regular_nms else max_classes_per_detection
        found = detect(
            *(corners, table, max_detections, each),
            most_overlap=nms_iou_threshold,
            least_score=nms_score_threshold,
        )
        *lists, used = found.tabulate(corners, max_detections * max_classes_per_detection)
        results = (*(expand_dims(rows, [0]) for rows in lists), used)
        return tuple(cast(result, dtype="float32") for result in results)


def _matrices(bbox: Tensor, scores: Tensor, anchors: Tensor) -> list[Tensor]:
    """Check the shapes, and return each operand with a row for each anchor."""
    message = (
        *("bbox, scores and anchors are ", *shape_text(bbox.shape), ", "),
        *(*shape_text(scores.shape), " and ", *shape_text(anchors.shape)),
        "; they must be [1, A, 4], [1, A, classes] and [A, 4]",
    )
    for x, rank in (bbox, 3), (scores, 3), (anchors, 2):
        require_equal(x.rank, rank, *message)
    for x in bbox, scores:
        require_equal(x.shape[0], 1, *message)
    count = require_equal(bbox.shape[1], scores.shape[1], *message)
    count = require_equal(count, anchors.shape[0], *message)
    for x in bbox, anchors:
        require_equal(x.shape[-1], 4, *message)
    widths = (bbox, 4), (scores, scores.shape[2]), (anchors, 4)
    return [widened(reshape(x, shape=(count, width))) for x, width in widths]
