"""Cases of each MindSpore Lite primitive, with the answers of NumPy or ONNX Runtime."""

import math

import numpy as np

from mindspore_files import (
    DTYPES,
    RELU,
    RELU6,
    SAME,
    SIGMOID,
    VALID,
    Ref,
    on_image,
    onnx_answer,
    rows,
)
from nnkiln.compiler.frontends.mindspore.schema import NCHW, Activation

ONES = {"stride": [1, 1], "dilation": [1, 1]}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standard(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def functions(f):
    x, p = f.input(3 * f.draw((3, 7), "float32")), f.input(f.random.uniform(0.1, 4, (3, 7)))
    v, erf = x.value, np.vectorize(math.erf)
    unary = {"Abs": np.abs, "Ceil": np.ceil, "Cos": np.cos, "Erf": erf, "Floor": np.floor}
    unary |= {"Neg": np.negative, "Round": np.round, "Sin": np.sin, "Square": np.square}
    for kind, function in (unary | {"Dropout": np.copy, "IsFinite": np.isfinite}).items():
        f.case(kind, [x], function(v))
    positive = {"Log": np.log, "Log1p": np.log1p, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt}
    for kind, function in (positive | {"Rsqrt": lambda x: x**-0.5}).items():
        f.case(kind, [p], function(p.value))
    elu = np.where(v < 0, 0.5 * np.expm1(v), v)
    by_type = {
        "RELU": v.clip(0),
        "SIGMOID": sigmoid(v),
        "RELU6": v.clip(0, 6),
        "ELU": elu,
        "LEAKY_RELU": np.maximum(v, v / 2),
        "ABS": np.abs(v),
        "RELU1": v.clip(-1, 1),
        "SOFTSIGN": v / (1 + np.abs(v)),
        "SOFTPLUS": np.logaddexp(v, 0),
        "TANH": np.tanh(v),
        "SELU": onnx_answer("Selu", v),
        "HSWISH": v * (v + 3).clip(0, 6) / 6,
        "HSIGMOID": (v + 3).clip(0, 6) / 6,
        "THRESHOLDRELU": v * (v > 0.5),
        "HARD_TANH": v.clip(-1, 2),
        "SIGN": np.sign(v),
        "SWISH": v * sigmoid(v),
        "GELU": onnx_answer("Gelu", v),
    }
    for name, answer in by_type.items():
        kind = Activation[name].value
        f.case(
            "Activation", [x], answer, activation_type=kind, alpha=0.5, min_val=-1.0, max_val=2.0
        )
    answer = onnx_answer("Gelu", v, approximate="tanh")
    f.case("Activation", [x], answer, activation_type=19, approximate=True)
    f.case("Elu", [x], elu, alpha=0.5)
    f.case("LeakyRelu", [x], np.maximum(v, v / 4), negative_slope=0.25)
    f.case("Clip", [x], v.clip(-2, 1), min=-2.0, max=1.0)
    f.case("Clip", [x, f.constant(-0.5)], v.clip(-0.5, 1), max=1.0)
    f.case("ExpFusion", [x], np.exp(v))
    f.case("ExpFusion", [x], 2 ** (v / 2 + 1), base=2.0, scale=0.5, shift=1.0)
    f.case("PowFusion", [p, f.constant(1.5)], (2 * p.value + 1) ** 1.5, scale=2.0, shift=1.0)
    f.case("Cast", [x, DTYPES["int32"]], v.astype("i"))
    half = f.op("Cast", [x, DTYPES["float16"]])
    f.case("Neg", [half], -v.astype("e").astype("f"))


def arithmetic(f):
    x, y = f.input((2, 3, 4)), f.input((3, 1))
    i, j = f.input((2, 6), "int32"), f.input([5, -3, 7, -2, 9, 4], "int32")
    a, b = x.value, y.value
    binary = {"AddFusion": np.add, "SubFusion": np.subtract, "MulFusion": np.multiply}
    binary |= {"DivFusion": np.divide}
    for kind, function in binary.items():
        f.case(kind, [x, y], function(a, b).clip(0, 6), activation_type=RELU6)
    binary = {"RealDiv": np.divide, "Maximum": np.maximum, "Minimum": np.minimum, "Mod": np.fmod}
    binary |= {"Less": np.less, "LessEqual": np.less_equal, "Greater": np.greater}
    binary |= {"GreaterEqual": np.greater_equal, "SquaredDifference": lambda a, b: (a - b) ** 2}
    for kind, function in binary.items():
        f.case(kind, [x, y], function(a, b))
    whole = {"FloorDiv": np.floor_divide, "FloorMod": np.mod, "Equal": np.equal}
    for kind, function in (whole | {"NotEqual": np.not_equal}).items():
        f.case(kind, [i, j], function(i.value, j.value))
    f.case("AddFusion", [i, f.constant(3, "int64")], i.value + 3)
    p, q = f.input((2, 3, 4), "bool"), f.input((4,), "bool")
    f.case("LogicalAnd", [p, q], p.value & q.value)
    f.case("LogicalOr", [p, q], p.value | q.value)
    f.case("LogicalNot", [p], ~p.value)
    z = f.input((2, 3, 4))
    f.case("Where", [p, x, y], np.where(p.value, a, b))
    f.case("Select", [p, x, z], np.where(p.value, a, z.value))
    f.case("AddN", [x, z, x], 2 * a + z.value)
    for mode, function in enumerate((np.multiply, np.add, np.maximum)):
        f.case("Eltwise", [x, z], function(a, z.value), mode=mode)
    last, middle = f.constant((4,)), f.constant((3,))
    f.case("BiasAdd", [x, last], a + last.value)
    answer = ((a + 1) * middle.value[:, None]).clip(0)
    f.case("ScaleFusion", [x, middle, middle], answer, axis=1, activation_type=RELU)
    f.case("ScaleFusion", [x, last], a * last.value, axis=-1)
    image, slope = f.input((1, 4, 4, 4)), f.constant((4, 1, 1))
    f.case("PReLUFusion", [image, slope], on_image("PRelu", image.value, slope.value))
    f.case("PReLUFusion", [x, y], onnx_answer("PRelu", a, b))
    f.case("GLU", [x], a[..., :2] * sigmoid(a[..., 2:]))
    f.case("Depend", [x, y], a)


def products(f):
    x = f.input((2, 7, 6, 4))

    def convolution(kind, shape, theirs, **ours):
        is_transposed, group = kind == "Conv2dTransposeFusion", ours.setdefault("group", 1)
        w, b = f.constant(shape), f.constant((shape[3] * group if is_transposed else shape[0],))
        ours = ONES | {"kernel_size": shape[1:3], "pad_list": [0] * 4} | ours
        ours |= {"in_channel": 4, "out_channel": len(b.value)}
        theirs |= {"strides": ours["stride"], "dilations": ours["dilation"], "group": group}
        operands = x.value, w.value.transpose(0, 3, 1, 2), b.value
        y = on_image("ConvTranspose" if is_transposed else "Conv", *operands, **theirs)
        f.case(kind, [x, w, b], y.clip(0), activation_type=RELU, **ours)

    explicit, same = {"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}
    convolution("Conv2DFusion", (5, 3, 2, 4), explicit, pad_list=[1, 2, 0, 1], dilation=[2, 1])
    convolution("Conv2DFusion", (4, 3, 3, 1), same, pad_mode=SAME, stride=[2, 2], group=4)
    convolution("Conv2DFusion", (6, 1, 1, 2), {}, pad_mode=VALID, group=2)
    kind, twice = "Conv2dTransposeFusion", {"stride": [2, 2]}
    extra = explicit | {"output_padding": [1, 0]}
    convolution(kind, (4, 3, 3, 5), extra, pad_list=[1, 2, 0, 1], output_paddings=[1, 0], **twice)
    convolution(kind, (4, 3, 3, 1), {"pads": [0, 0, 1, 1]}, pad_mode=SAME, group=4, **twice)
    convolution(kind, (4, 2, 2, 3), {}, group=2, **twice)
    w, b = f.constant((5, 24)), f.constant((5,))
    answer = x.value.reshape(14, 24) @ w.value.T
    f.case("FullConnection", [x, w, b], answer + b.value, has_bias=True)
    f.case("FullConnection", [x, w], answer.reshape(2, 7, 5), use_axis=True, axis=2)
    a, m, v = f.input((3, 24)), f.input((7, 6, 5)), f.constant((24,))
    answer = sigmoid(a.value @ w.value.T + b.value)
    f.case("MatMulFusion", [a, w, b], answer, transpose_b=True, activation_type=SIGMOID)
    f.case("MatMulFusion", [x, m], x.value.swapaxes(2, 3) @ m.value, transpose_a=True)
    f.case("MatMulFusion", [a, v], a.value @ v.value)
    steps = f.input((4, 2, 3))
    parts = [f.constant(shape) for shape in ((2, 20, 3), (2, 20, 5), (2, 40), (2, 2, 5), (2, 2, 5))]
    operands = [steps.value, *(part.value for part in parts)]
    operands.insert(4, None)
    answers = onnx_answer("LSTM", *operands, count=3, hidden_size=5, direction="bidirectional")
    f.case("LSTM", [steps, *parts], answers, bidirectional=True)


def images(f):
    x = f.input((1, 6, 8, 4))
    v = x.value
    for kind, name in ("MaxPoolFusion", "MaxPool"), ("AvgPoolFusion", "AveragePool"):
        ours, theirs = ({key: [3, 3], "strides": [2, 2]} for key in ("kernel_size", "kernel_shape"))
        f.case(kind, [x], on_image(name, v, pads=[1, 0, 0, 1], **theirs), pad=[1, 0, 0, 1], **ours)
        f.case(kind, [x], on_image(name, v, ceil_mode=1, **theirs), round_mode=1, **ours)
        f.case(kind, [x], on_image(name, v, auto_pad="SAME_UPPER", **theirs), pad_mode=SAME, **ours)
        f.case(kind, [x], on_image(f"Global{name}", v), is_global=True, strides=[1, 1])
    # The last windows start past the input.
    lowest = np.pad(v, [(0, 0), (0, 1), (0, 2), (0, 0)], constant_values=np.finfo("f").min)
    window = {"kernel_size": [1, 1], "strides": [3, 3], "round_mode": 1}
    y = f.op("MaxPoolFusion", [x], **window)
    f.case("Equal", [y, f.constant(lowest[:, ::3, ::3])], np.ones((1, 3, 4, 4), bool))

    def resize(size, new, mode, transform, nearest="floor", **ours):
        theirs = {
            "mode": mode,
            "nearest_mode": nearest,
            "coordinate_transformation_mode": transform,
        }
        ours["method"] = ["linear", "nearest", "cubic"].index(mode)
        ours["coordinate_transform_mode"] = ["asymmetric", "align_corners", "half_pixel"].index(
            transform
        )
        answer = on_image("Resize", v, None, None, np.array([1, 4, *new]), **theirs)
        f.case("Resize", [x, *size], answer, **ours)

    resize([[9, 5]], (9, 5), "linear", "half_pixel")
    resize([[1, 11, 15, 4]], (11, 15), "linear", "align_corners")
    resize([[2]], (11, 15), "cubic", "align_corners", cubic_coeff=-0.75)
    resize([f.constant([1, 2, 1.5, 1])], (12, 12), "nearest", "asymmetric")
    resize(
        [],
        (12, 16),
        "nearest",
        "half_pixel",
        "round_prefer_floor",
        nearest_mode=1,
        new_height=12,
        new_width=16,
    )
    for mode in "DCR", "CRD":
        wide = f.input((1, 2, 3, 8))
        answer = on_image("DepthToSpace", wide.value, blocksize=2, mode=mode)
        f.case("DepthToSpace", [wide], answer, block_size=2, mode=mode)
    f.case("SpaceToDepth", [x], on_image("SpaceToDepth", v, blocksize=2), block_size=2)
    padded = np.pad(v, [(0, 0), (1, 1), (0, 1), (0, 0)])
    answer = padded.reshape(4, 2, 3, 3, 4).transpose(1, 3, 0, 2, 4).reshape(6, 4, 3, 4)
    margins = [[1, 1], [0, 1]]
    f.case("SpaceToBatch", [x], answer, block_shape=[2, 3], paddings=rows(*margins))
    y = f.case("SpaceToBatchND", [x, [2, 3], margins], answer)
    f.case("BatchToSpace", [y], v, block_shape=[2, 3], crops=rows(*margins))
    f.case("BatchToSpaceND", [y, [2, 3], margins], v)
    f.case("FormatTranspose", [x], v.transpose(0, 3, 1, 2), dst_format=NCHW)


def norms(f):
    x, first = f.input((2, 4, 4, 4)), f.input((2, 4, 4, 4), format=NCHW)
    v, (g, b, m) = x.value, (f.constant((4,)) for _ in range(3))
    s = f.constant([1, 2, 3, 0.5])
    f.case("Softmax", [x], onnx_answer("Softmax", v, axis=1), axis=[1])
    f.case("LogSoftmax", [x], onnx_answer("LogSoftmax", v), axis=-1)
    answer = (v - m.value) / np.sqrt(s.value + 0.01)
    f.case("BatchNorm", [x, m, s], answer, epsilon=0.01)
    f.case("FusedBatchNorm", [x, g, b, m, s], answer * g.value + b.value, epsilon=0.01)
    answer = standard(v, (2, 3), 1e-5) * g.value + b.value
    f.case("LayerNormFusion", [x, g, b], answer, begin_norm_axis=2, begin_params_axis=-1)
    operands, small = (g.value, b.value), {"epsilon": 0.01}
    f.case(
        "InstanceNorm", [x, g, b], on_image("InstanceNormalization", v, *operands, **small), **small
    )
    answer = onnx_answer("InstanceNormalization", first.value, *operands, **small)
    f.case("InstanceNorm", [first, g, b], answer, **small)
    answer = onnx_answer("GroupNormalization", first.value, *operands, num_groups=2)
    f.case("GroupNormFusion", [first, g, b], answer, num_groups=2)
    f.case("L2NormalizeFusion", [x], v / np.linalg.norm(v, axis=3, keepdims=True), axis=[-1])
    answer = on_image("LRN", v, size=3, alpha=0.6, beta=0.75, bias=2.0)
    f.case("LRN", [x], answer, depth_radius=1, alpha=0.2, beta=0.75, bias=2.0)


def reductions(f):
    x, p = f.input((2, 5, 3)), f.input(f.random.random((4, 3)) < 0.8, "bool")
    v, axes = x.value, (0, 2)
    squares = np.square(v).sum(axes)
    answers = v.mean(axes), v.max(axes), v.min(axes), v.prod(axes), v.sum(axes), squares
    for mode, answer in [*enumerate((*answers, np.abs(v).sum(axes))), (8, np.sqrt(squares))]:
        f.case("ReduceFusion", [x, [0, -1]], answer, mode=mode)
    f.case("ReduceFusion", [x], v.max(keepdims=True), mode=1, keep_dims=True)
    f.case("ReduceFusion", [x, [1]], 3 * v.sum((1, 2)), mode=4, reduce_to_end=True, coeff=3.0)
    f.case("ReduceFusion", [p, [1]], p.value.all(1), mode=7)
    f.case("All", [p, [0]], p.value.all(0, keepdims=True), keep_dims=1)
    f.case("CumSum", [x, 1], v[:, ::-1].cumsum(1)[:, ::-1], reverse=True)
    f.case("ArgMaxFusion", [x], v.argmax(1), axis=1)
    f.case(
        "ArgMinFusion",
        [x],
        [v.argmin(2)[..., None], v.min(2)[..., None]],
        axis=2,
        top_k=1,
        keep_dims=True,
    )
    best = onnx_answer("TopK", v, np.array([2]), count=2, axis=1)
    f.case("ArgMaxFusion", [x], best[0], axis=1, top_k=2, out_max_value=True)
    f.case("TopKFusion", [x, 2], best, axis=1)


def movement(f):
    x, y = f.input((2, 3, 4), dynamic=[1]), f.input((2, 3, 4))
    v, w = x.value, y.value
    shape = f.case("Shape", [x], np.array(v.shape))
    f.case("Rank", [x], np.array([3]))
    f.case("Size", [x], np.array(24))
    f.case("Fill", [f.constant(2.5), shape], np.full(v.shape, 2.5))
    f.case("FillV2", [[2, 2], f.constant(7, "int32")], np.full((2, 2), 7))
    f.case("ConstantOfShape", [shape], np.full(v.shape, 3), data_type=DTYPES["int32"], value=[3.0])
    f.case("ZerosLike", [y], np.zeros_like(w))
    f.case("OnesLike", [y], np.ones_like(w))
    length = f.case("Gather", [shape, 1, 0], np.array(3))
    f.case("Range", [0, length, 1], np.arange(3))
    f.case("Range", [1], np.arange(7, 1, -2), start=7, limit=1, delta=-2)
    sides = f.case("Stack", [length, -1], np.array([3, -1]))
    f.case("Reshape", [x, sides], v.reshape(3, -1))
    f.case("Reshape", [x, [0, -1]], v.reshape(2, -1))
    f.case("Flatten", [x], v.reshape(6, 4), axis=2)
    f.case("ExpandDims", [x, -1], v[..., None])
    u = f.case("Unsqueeze", [y], w[None, :, None], axis=[0, 2])
    f.case("Squeeze", [u], w[None], axis=[2])
    f.case("Squeeze", [u], w)
    f.case("Transpose", [x, [2, 0, 1]], v.transpose(2, 0, 1))
    f.case("Transpose", [y, [0, 3, 1, 2]], w.swapaxes(1, 2))
    column = f.input((3, 1))
    f.case("BroadcastTo", [column, shape], np.broadcast_to(column.value, v.shape))
    f.case("BroadcastTo", [column], np.broadcast_to(column.value, (2, 3, 2)), shape=[2, -1, 2])
    f.case("TileFusion", [x, [1, 2, 2]], np.tile(v, (1, 2, 2)))
    f.case("TileFusion", [y, [2]], np.tile(w, (1, 2, 1)), dims=[1])
    f.case("ReverseV2", [y], w[::-1, :, ::-1], axis=[0, 2])
    f.case("Concat", [x, y], np.concatenate([v, w], 1), axis=-2)
    f.case("Stack", [y], w[:, None], axis=1)
    f.case("Unstack", [x], list(v))
    f.case("Split", [x], np.split(v, 2, 2), axis=2, output_num=2)
    f.case("Split", [x], np.split(v, [1], 1), axis=1, output_num=2, size_splits=[1, -1])
    margins = [[0, 1], [2, 1], [0, 2]]
    f.case("PadFusion", [x, margins], np.pad(v, margins, constant_values=2), constant_value=2.0)
    f.case("PadFusion", [y, margins, f.input(-1.0)], np.pad(w, margins, constant_values=-1))
    f.case("PadFusion", [y, margins], np.pad(w, margins, "reflect"), padding_mode=1)
    f.case(
        "PadFusion", [y], np.pad(w, margins, "symmetric"), padding_mode=2, paddings=rows(*margins)
    )


def indexing(f):
    x, i = f.input((4, 5, 6), dynamic=[1]), f.input(f.random.integers(0, 4, (3, 2)), "int32")
    v, at, most = x.value, i.value, 2**31 - 1
    f.case("SliceFusion", [x, [1, 0, 2], [2, -1, 3]], v[1:3, :, 2:5], axes=[0, 1, 2])
    masks = {"end_mask": 2, "shrink_axis_mask": 1}
    f.case("StridedSlice", [x, [2, 1, 0], [3, 0, 5], [1, 1, 2]], v[2, 1:, :5:2], **masks)
    f.case("StridedSlice", [x, [-1, 1], [-most - 1, most], [2, 1], [-1, 2]], v[:, 1::2, ::-1])
    image, like = f.input((1, 5, 5, 2)), f.input((1, 3, 2, 2))
    f.case("Crop", [image, like], image.value[:, 1:4, 2:4], axis=1, offsets=[1, 2, 0])
    f.case("Gather", [x, i, 2], v[:, :, at])
    f.case("GatherNd", [x, i], v[at[:, 0], at[:, 1]])
    m, updates = f.input((3, 4)), f.input((3, 2))
    f.case("GatherD", [m, 1, i], np.take_along_axis(m.value, at, 1))
    f.case("OneHot", [i, 4, f.constant(2.0), f.constant(-1.0)], 3 * np.eye(4)[at] - 1, axis=-1)
    f.case("OneHot", [f.input([-1, 0], "int32"), 3, f.constant([0, 1])], np.eye(3)[:, [2, 0]])
    p = f.input((3, 4), "bool")
    f.case("Where", [p], np.argwhere(p.value))
    f.case("NonZero", [p], np.argwhere(p.value).T)
    f.case("Triu", [m, 1], np.triu(m.value, 1))
    f.case("Tril", [m], np.tril(m.value))
    places, values = f.input([[2, 1], [0, 3]], "int32"), f.input([5, 7])
    placed = np.zeros((3, 4))
    placed[[2, 0], [1, 3]] = 5, 7
    f.case("ScatterNd", [places, values, [3, 4]], placed)
    f.case("ScatterNdUpdate", [m, places, values], np.where(placed, placed, m.value))
    f.case("TensorScatterAdd", [m, places, values], m.value + placed)
    f.case("SparseToDense", [places, [3, 4], values, f.constant(1.0)], np.where(placed, placed, 1))
    columns = f.input([[0, 2], [3, 1], [1, 0]], "int32")
    answer = onnx_answer("ScatterElements", m.value, columns.value, updates.value, axis=1)
    f.case("ScatterElements", [m, columns, updates], answer, axis=1)
    f.op("Assert", [f.input(True, "bool"), m])


def detection(f):
    """The second box overlaps the first. Only the third is moved, by its own height."""
    anchors = f.constant([[1, 1, 2, 2], [1, 1.1, 2, 2], [5, 5, 2, 4]])
    offsets = f.input([[[0, 0, 0, 0], [0, 0, 0, 0], [10, 0, 0, 0]]])
    scores = f.input([[[0, 0.9, 0.1], [0, 0.8, 0.2], [0, 0.3, 0.7]]])
    answers = [[[[0, 0, 2, 2], [6, 3, 8, 7]]], [[0, 1]], [[0.9, 0.7]], [2]]
    limits = {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": 2}
    limits |= {"scale": [5.0, 5.0, 8.0, 10.0], "nms_iou_threshold": 0.5}
    f.case(
        "DetectionPostProcess", [offsets, scores, anchors], list(map(np.float32, answers)), **limits
    )
    boxes = f.input([[[0, 0, 2, 2], [0, 0.1, 2, 2.1], [4, 3, 6, 7]]])
    scores, overlap = f.input([[[0.8, 0.9, 0.3]]]), f.constant([0.5])
    answer = onnx_answer(
        "NonMaxSuppression", boxes.value, scores.value, np.array([3]), overlap.value
    )
    f.case("NonMaxSuppression", [boxes, scores, [3], overlap], answer)


def quantized_weight(f, shape, axis, dtype="int8", corrected=True):
    count = shape[axis]
    scale, zero = f.random.uniform(0.001, 0.003, count), np.zeros(count, int)
    factor, shift = np.ones(count), np.zeros(count)
    if corrected:
        zero = f.random.integers(-40, 40, count)
        factor, shift = f.random.uniform(0.9, 1.1, count), f.random.uniform(-0.01, 0.01, count)
    w = f.constant(shape, dtype, (scale, zero, factor, shift))
    real = (np.moveaxis(w.value, axis, -1) - zero) * scale * factor + shift
    return Ref(w.index, np.moveaxis(real, -1, axis).astype("f")), scale


def narrow_weights(f):
    """The matrices are square, so that only the rule can tell which axis has the scales."""
    x, image, ids = f.input((3, 64)), f.input((1, 5, 5, 4)), f.input([[3, 60]], "int32")
    (columns, _), (lines, _) = (quantized_weight(f, (64, 64), axis) for axis in (1, 0))
    f.case("MatMulFusion", [x, columns], x.value @ columns.value)
    f.case("MatMulFusion", [x, lines], x.value @ lines.value.T, transpose_b=True)
    f.case("Gather", [lines, ids, 0], lines.value[ids.value])
    f.case("QuantDTypeCast", [columns], columns.value, src_t=32, dst_t=43, axis=1)
    words, _ = quantized_weight(f, (5, 64), 0, "int16")
    f.case("FullConnection", [x, words], x.value @ words.value.T)
    whole = f.constant((64, 3), "int8", (0.01, 5, 1.5, 0.25))  # one scale is not corrected
    f.case("MatMulFusion", [x, whole], x.value @ (0.01 * (whole.value - 5.0)))
    for shape in (64, 64), (64, 3):
        half = f.constant(shape, "float16")
        f.case("MatMulFusion", [x, half], x.value @ half.value.astype("f"))
    window = ONES | {"kernel_size": [3, 3], "pad_list": [0] * 4, "group": 1}
    for kind, name, axis in (
        ("Conv2DFusion", "Conv", 0),
        ("Conv2dTransposeFusion", "ConvTranspose", 3),
    ):
        w, _ = quantized_weight(f, (4, 3, 3, 4), axis)
        f.case(
            kind, [image, w], on_image(name, image.value, w.value.transpose(0, 3, 1, 2)), **window
        )
    # Each end of the range is a whole number of steps from 0.
    ramp = f.input(np.linspace(-1, 1.55, 192).reshape(3, 64))
    rounded = f.op("DynamicQuant", [ramp], "int8")
    f.case("MatMulFusion", [rounded, columns], np.round(ramp.value * 100) / 100 @ columns.value)


def full_int8(f):
    given, out = (0.0213, -9), (0.0517, -20)
    x, y = f.input((1, 6, 6, 8), "int8", given), f.input((1, 6, 6, 8), "int8", (0.0111, 30))

    def case(kind, inputs, real, quant=out, **attributes):
        levels = (np.round(real / quant[0]) + quant[1]).clip(-128, 127).astype("int8")
        result = f.case(kind, inputs, levels, quant, **attributes)
        return Ref(result.index, (levels - np.float32(quant[1])) * np.float32(quant[0]))

    def operands(shape, axis, scale=given[0]):
        w, scales = quantized_weight(f, shape, axis, corrected=False)
        b = f.constant(f.random.integers(-9000, 9000, len(scales)), "int32", (scale * scales, 0))
        return w, Ref(b.index, np.float32(b.value * scale * scales))

    window = ONES | {"kernel_size": [3, 3], "pad_list": [1] * 4}
    for shape, group in ((5, 3, 3, 8), 1), ((8, 3, 3, 1), 8):
        w, b = operands(shape, 0)
        filters = w.value.transpose(0, 3, 1, 2)
        real = on_image("Conv", x.value, filters, b.value, pads=[1] * 4, group=group).clip(0, 6)
        z = case("Conv2DFusion", [x, w, b], real, group=group, activation_type=RELU6, **window)
    flat = case("Reshape", [x, [36, 8]], x.value.reshape(36, 8), given)
    w, b = operands((8, 8), 1)
    case("MatMulFusion", [flat, w, b], flat.value @ w.value + b.value)
    w, b = operands((7, 8), 0)
    case("FullConnection", [flat, w, b], flat.value @ w.value.T + b.value, has_bias=True)
    case("AddFusion", [x, y], x.value + y.value)
    case("MulFusion", [x, y], x.value * y.value)
    case("Concat", [x, y], np.concatenate([x.value, y.value], 3), axis=3)
    pooled = on_image("MaxPool", x.value, kernel_shape=[2, 2], strides=[2, 2])
    case("MaxPoolFusion", [x], pooled, given, kernel_size=[2, 2], strides=[2, 2])
    case("Activation", [x], sigmoid(x.value), (1 / 256, -128), activation_type=SIGMOID)
    real = f.input((40,))
    z = case("QuantDTypeCast", [real], real.value, src_t=43, dst_t=32)
    f.case("QuantDTypeCast", [z], z.value, src_t=32, dst_t=43)
    pixels = f.input((9,), "uint8")
    case("QuantDTypeCast", [pixels], (pixels.value - 108.0) * out[0], src_t=37, dst_t=32)


FAMILIES = [functions, arithmetic, products, images, norms, reductions, movement, indexing]
FAMILIES += [detection, narrow_weights, full_int8]
