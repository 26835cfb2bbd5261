"""DETECTION_POST_PROCESS against the same steps in NumPy and plain Python."""

import numpy as np
import pytest

import nnkiln

COMMON = {"scale": [5.0, 4.0, 10.0, 8.0], "num_classes": 3, "nms_iou_threshold": 0.3}
SETTINGS = [
    ("float32", {"max_detections": 7, "max_classes_per_detection": 5}),
    ("float16", {"max_detections": 30, "max_classes_per_detection": 1, "nms_score_threshold": 0.5}),
    ("float32", {"max_detections": 9, "max_classes_per_detection": 2, "detections_per_class": 4}),
    ("float64", {"max_detections": 9, "max_classes_per_detection": 1, "detections_per_class": 2}),
]


def overlap(a, b):
    areas = [np.prod(box[2:] - box[:2]) for box in (a, b)]
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return shared / (sum(areas) - shared) if min(areas) > 0 else 0


def detect(bbox, scores, anchors, setting):
    bbox, scores, anchors = (x.astype("float64") for x in (bbox[0], scores[0, :, -3:], anchors))
    offsets = bbox / np.array(COMMON["scale"])[[3, 2, 0, 1]]
    centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    halves = np.exp(offsets[:, 2:]) * anchors[:, 2:] / 2
    boxes = np.hstack([centres - halves, centres + halves])

    def suppress(column, limit):
        kept = []
        for i in np.argsort(-column, kind="stable"):
            if column[i] >= setting.get("nms_score_threshold", 0) and len(kept) < limit:
                kept += [i] * all(overlap(boxes[i], boxes[j]) <= 0.3 for j in kept)
        return kept

    limit, per_box = setting["max_detections"], setting["max_classes_per_detection"]
    if each := setting.get("detections_per_class"):
        found = [(i, c) for c in range(3) for i in suppress(scores[:, c], each)]
        found = sorted(found, key=lambda at: -scores[at])[:limit]
    else:
        ranks = np.argsort(-scores, kind="stable")[:, :per_box]
        found = [(i, c) for i in suppress(scores.max(1), limit) for c in ranks[i]]
    table = np.zeros((1, limit * per_box, 6))
    for row, (i, c) in enumerate(found):
        table[0, row] = *boxes[i], c, scores[i, c]
    return [table[..., :4], table[..., 4], table[..., 5], [len(found)]]


@pytest.mark.slow
def test_any_number_of_anchors_with_ties_flat_boxes_and_nan(tmp_path):
    b, rng = nnkiln.Builder(), np.random.default_rng(0)
    for i, (dtype, setting) in enumerate(SETTINGS):
        shapes = [1, -1, 4], [1, -1, -1 if i else 4], [-1, 4]
        inputs = [b.input(f"x{i}{j}", dtype, shape) for j, shape in enumerate(shapes)]
        regular = "detections_per_class" in setting
        for y in b.detection_post_process(*inputs, **COMMON, **setting, use_regular_nms=regular):
            b.output(y)
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for count in 0, 1, 5, 150:
            arrays, expected = [], []
            for i, (dtype, setting) in enumerate(SETTINGS):
                bbox, anchors = rng.normal(size=(1, count, 4)), rng.uniform(0.5, 2, (count, 4))
                scores = rng.integers(-2, 16, (1, count, 4 - (i + count) % 2 * (i > 0))) / 16
                anchors[3::11, 2], scores[0, 4::13, -1] = 0, np.nan
                arrays += [x.astype(dtype) for x in (bbox, scores, anchors)]
                expected += detect(*arrays[-3:], setting)
            for found, wanted in zip(network.run(arrays), expected, strict=True):
                np.testing.assert_allclose(found, np.float32(wanted), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("columns", "anchors", "keywords", "message"),
    [
        (5, 2, {}, "scores has 5 columns and parameter num_classes is 3"),
        (3, 6, {}, r"they must be \[1, A, 4\]"),
        (3, 2, {"use_regular_nms": True}, "parameter detections_per_class is 0"),
    ],
)
def test_refusals(columns, anchors, keywords, message):
    arrays = np.zeros((1, 2, 4)), np.zeros((1, 2, columns)), np.zeros((anchors, 4))
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.Builder().detection_post_process(*arrays, **COMMON, **SETTINGS[0][1], **keywords)
