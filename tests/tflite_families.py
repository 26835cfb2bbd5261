"""Every TFLite operator. Each family adds its nodes to a `File`."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tflite_files import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, options, pool, window

COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]


def axis(number):
    return np.int32(number)


def together(f, results):
    """Stack results of one shape, so that they share a kernel. Each keeps its own rows."""
    f.case("PACK", results, options("Pack", values_count=len(results), axis=0))


def arithmetic(f):
    x, y = f.input((2, 8)), f.input((8,))
    positive = f.input(f.random.uniform(0.5, 2, (2, 8)))
    unary = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1"
    together(f, [f.op(kind, [x]) for kind in f"{unary} ROUND SIN SQUARE TANH ZEROS_LIKE".split()])
    binary = ["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU"]
    together(
        f,
        [
            *(f.op(kind, [positive]) for kind in ("LOG", "SQRT", "RSQRT")),
            *(f.op(kind, [x, y]) for kind in binary),
            *(f.op(kind, [x, positive]) for kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD")),
            f.op("POW", [positive, x]),
            f.op("ADD_N", [x, positive, x]),
            f.op("LEAKY_RELU", [x], options("LeakyRelu", alpha=1.5)),
            *(f.op("GELU", [x], options("Gelu", approximate=flag)) for flag in (False, True)),
            f.op("ADD", [x, y], options("Add", fused_activation_function=RELU)),
            f.op("SUB", [y, x], options("Sub", fused_activation_function=RELU_N1_TO_1)),
            f.op("DIV", [x, y], options("Div", fused_activation_function=RELU6)),
        ],
    )
    a, b = f.input((2, 8), "int32"), f.input([3, -3, 7, -7, 1, -1, 2, 50], "int32")
    together(f, [f.op(kind, [a, b]) for kind in ("ADD", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD")])
    p, q = f.input((2, 8), "bool"), f.input((8,), "bool")
    flags = [f.op(kind, [x, f.op("MAXIMUM", [x, y])], dtype="bool") for kind in COMPARISONS]
    flags += [f.op("LOGICAL_AND", [p, q]), f.op("LOGICAL_OR", [p, q]), f.op("LOGICAL_NOT", [p])]
    f.case("CONCATENATION", flags, options("Concatenation", axis=0))
    chosen = [
        f.op("SELECT", [f.input([True, False], "bool"), x, positive], like=1),
        f.op("SELECT_V2", [q, x, y], like=1),
        f.op("CAST", [f.op("CAST", [x], dtype="int32")], dtype="float32"),
        f.op("DEQUANTIZE", [f.input((2, 8), "float16")], dtype="float32"),
    ]
    together(f, chosen)


def layers(f):
    x = f.input((2, 8, 7, 4))

    def weights(*shape):
        return f.constant(shape)

    halves = f.op("DEQUANTIZE", [f.constant((5, 3, 2, 4), "float16")], dtype="float32")
    strided = window("Conv2D", SAME, (2, 3), fused_activation_function=RELU6)
    f.case("CONV_2D", [x, halves, weights(5)], strided)
    dilated = window("Conv2D", VALID, dilation_h_factor=2, dilation_w_factor=1)
    f.case("CONV_2D", [x, weights(6, 2, 3, 2), weights(6)], dilated)
    twofold = window("DepthwiseConv2D", SAME, (2, 1), depth_multiplier=2, dilation_w_factor=2)
    f.case("DEPTHWISE_CONV_2D", [x, weights(1, 3, 2, 8), weights(8)], twofold)
    for padding, size, sides in (SAME, 3, [15, 14]), (SAME, 2, [16, 14]), (VALID, 3, [18, 15]):
        table = window("TransposeConv", padding, (2, 2), fused_activation_function=RELU)
        operands = [[2, *sides, 3], weights(3, size, size, 4), x, weights(3)]
        f.case("TRANSPOSE_CONV", operands, table, like=2)
    relu = options("FullyConnected", fused_activation_function=RELU)
    f.case("FULLY_CONNECTED", [x, weights(5, 28), weights(5)], relu)
    f.case("FULLY_CONNECTED", [x, weights(3, 4), None], options("FullyConnected", keep_num_dims=1))
    f.case("BATCH_MATMUL", [x, f.input((8, 3, 7))], options("BatchMatMul", adj_x=1, adj_y=1))
    f.case("MAX_POOL_2D", [x], pool((3, 2), SAME, fused_activation_function=RELU))
    f.case("AVERAGE_POOL_2D", [x], pool((2, 3), SAME, (1, 2)))
    f.case("AVERAGE_POOL_2D", [x], pool((8, 7)))
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    together(
        f, [f.op("RESIZE_BILINEAR", [x, [5, 16]], options("ResizeBilinear", **m)) for m in modes]
    )
    tables = [options("ResizeNearestNeighbor", **mode) for mode in modes]
    together(f, [f.op("RESIZE_NEAREST_NEIGHBOR", [x, [15, 5]], table) for table in tables])
    f.case("SOFTMAX", [x], options("Softmax", beta=0.5))
    f.case("LOG_SOFTMAX", [x])
    f.case("L2_NORMALIZATION", [x], options("L2Norm"))
    table = options("LocalResponseNormalization", radius=1, bias=2.0, alpha=0.3, beta=0.75)
    f.case("LOCAL_RESPONSE_NORMALIZATION", [x], table)


def reductions(f):
    x, p = f.input((3, 4, 5)), f.input(f.random.random((3, 4, 5)) < 0.7, "bool")
    kinds = ["MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"]
    together(f, [f.op(kind, [x, [-1, 0, 2]], options("Reducer")) for kind in kinds])
    keeping = options("Reducer", keep_dims=True)
    flags = [f.op(kind, [p, axis(1)], keeping) for kind in ("REDUCE_ALL", "REDUCE_ANY")]
    f.case("CONCATENATION", flags, options("Concatenation", axis=1))
    f.case("CUMSUM", [x, axis(-2)], options("Cumsum", exclusive=True, reverse=True))
    f.case("ARG_MAX", [x, axis(-1)], options("ArgMax", output_type=4), dtype="int64")
    f.case("ARG_MIN", [x, [1]], options("ArgMin", output_type=2), dtype="int32")
    f.case("TOPK_V2", [x, axis(2)], dtype=["float32", "int32"])


def movement(f, dtype="float32", quant=None):
    """Each result is flattened, with its shape, into one of a few outputs."""
    x, results = f.input((2, 4, 6, 4), dtype, quant), []

    def case(*arguments, **keywords):
        found = f.op(*arguments, **keywords)
        results.extend([found] if isinstance(found, int) else found)

    case("RESHAPE", [x, [4, -1, 3]])
    case("RESHAPE", [x], options("Reshape", new_shape=[-1, 8]))
    wide = f.op("EXPAND_DIMS", [f.op("EXPAND_DIMS", [x, axis(-1)]), [1]])
    case("SQUEEZE", [wide], options("Squeeze", squeeze_dims=[-1]))
    case("SQUEEZE", [wide], options("Squeeze"))
    case("TRANSPOSE", [x, [2, 0, 3, 1]])
    case("TILE", [x, [1, 2, 1, 1]])
    case("BROADCAST_TO", [f.input((4, 1), dtype, quant), [2, 4, 3]])
    case("REVERSE_V2", [x, [1]])
    case("UNPACK", [x], options("Unpack", num=2, axis=-4), count=2)
    case("SPLIT", [axis(2), x], options("Split", num_splits=2), like=1, count=2)
    case("SPLIT_V", [x, [1, -1, 2], axis(-2)], options("SplitV", num_splits=3), count=3)
    margins = [[0, 1], [2, 0], [1, 1], [0, 3]]
    case("PAD", [x, margins])
    case("PADV2", [x, margins, f.constant(7, dtype, quant)])
    case("PADV2", [x, margins, f.input(5, dtype, quant)])
    for mode in 0, 1:
        case("MIRROR_PAD", [x, margins], options("MirrorPad", mode=mode))
    case("SLICE", [x, [1, 0, 2, 1], [1, -1, 3, 2]])
    masks = options("StridedSlice", begin_mask=1, end_mask=4, shrink_axis_mask=2)
    case("STRIDED_SLICE", [x, [1, -1, 4, 0], [2, 0, 0, 9], [1, 1, -2, 3]], masks)
    masks = options("StridedSlice", ellipsis_mask=1, new_axis_mask=2)
    case("STRIDED_SLICE", [x, [0, 0, 1], [0, 0, 3], [1, 1, 1]], masks)
    lengths = options("StridedSlice", offset=True)
    case("STRIDED_SLICE", [x, [0, 1, 2, 1], [2, 2, 3, 1], [1, 1, 1, 1]], lengths)
    case("DEPTH_TO_SPACE", [x], options("DepthToSpace", block_size=2))
    case("SPACE_TO_DEPTH", [x], options("SpaceToDepth", block_size=2))
    case("SPACE_TO_BATCH_ND", [x, [3, 2], [[1, 1], [2, 0]]])
    case("BATCH_TO_SPACE_ND", [x, [1, 2], [[1, 0], [2, 1]]])
    case("SPACE_TO_BATCH_ND", [f.op("RESHAPE", [x, [2, 24, 4]]), [5], [[1, 0]]])
    indices = f.input([[3, 0], [1, 1]], "int32")
    case("GATHER", [x, indices], options("Gather", axis=-2))
    case("GATHER", [x, indices], options("Gather", axis=2, batch_dims=1))
    case("GATHER_ND", [x, [[1, 3], [0, 2]]])
    flat = [f.op("RESHAPE", [y, [-1]]) for y in results]
    for start in range(0, len(flat), 8):
        f.case("CONCATENATION", flat[start : start + 8], options("Concatenation"))
    shapes = [f.op("SHAPE", [y], options("Shape", out_type=2), dtype="int32") for y in results]
    f.case("CONCATENATION", shapes, options("Concatenation"))


def making(f):
    x, indices = f.input((3, 4)), f.input([2, 0, 2], "int32")
    f.case("RANK", [x], dtype="int32")
    f.case("FILL", [[2, 3], f.input(())], like=1)
    f.case("RANGE", [axis(7), axis(-2), axis(-3)])
    f.case("RANGE", [f.constant(value) for value in (0.5, 2.1, 0.25)])
    f.case("BROADCAST_ARGS", [[3, 1], [2, 1, 4]])
    on, off = f.constant(2), f.constant(-1)
    f.case("ONE_HOT", [indices, axis(4), on, off], options("OneHot", axis=0), like=2)
    f.case("EMBEDDING_LOOKUP", [indices, x], like=1)
    f.case("SCATTER_ND", [f.op("RESHAPE", [indices, [3, 1]]), x, [5, 4]], like=1)
    operands = [f.input([[0, 1], [2, 2]], "int32"), [3, 4], f.input((2,)), off]
    f.case("SPARSE_TO_DENSE", operands, options("SparseToDense"), like=2)


def lstm(f, time_major=False, activation=4, cell_clip=0.5):
    x, units = f.input((3, 3, 4) if time_major else (2, 5, 4)), 6
    states = [f.tensor("float32", (3 if time_major else 2, units)) for _ in range(2)]
    for state in states:
        f.graph.tensors[state].isVariable = True
    weights = [f.constant((units, depth)) for depth in (4, units) for _ in range(4)]
    biases = [f.constant((units,)) for _ in range(4)]
    table = options(
        "UnidirectionalSequenceLSTM",
        fused_activation_function=activation,
        cell_clip=cell_clip,
        time_major=time_major,
    )
    operands = [x, *weights, *[None] * 3, *biases, None, None, *states, *[None] * 4]
    f.case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, table)


def recurrences(f):
    lstm(f)
    lstm(f, time_major=True, activation=RELU, cell_clip=0.0)


FLOAT_FAMILIES = [arithmetic, layers, reductions, movement, making, recurrences]


def quantised_products(f, dtype):
    middle = 128 * (dtype == "uint8")
    x, out = f.input((1, 6, 5, 8), dtype, (0.02, middle - 9)), (0.05, middle - 20)

    def operands(shape, channels=0):
        """uint8 weights have one scale and a zero point, and int8 ones a scale for each channel."""
        count = shape[channels]
        scales = 0.002 if middle else f.random.uniform(0.001, 0.003, count).astype(np.float32)
        weight = f.constant(shape, dtype, (scales, middle and 120, channels))
        bias = f.random.integers(-9000, 9000, count)
        return [weight, f.constant(bias, "int32", (np.float32(0.02) * np.float32(scales), 0))]

    table = window("Conv2D", SAME, (2, 1), fused_activation_function=RELU6)
    f.case("CONV_2D", [x, *operands((5, 3, 3, 8))], table, quant=out)
    table = window("DepthwiseConv2D", depth_multiplier=1, fused_activation_function=RELU_N1_TO_1)
    f.case("DEPTHWISE_CONV_2D", [x, *operands((1, 3, 3, 8), 3)], table, quant=out)
    f.case("FULLY_CONNECTED", [x, *operands((7, 40))], options("FullyConnected"), quant=out)
    if not middle:
        weight, bias = operands((3, 2, 2, 8))
        table = window("TransposeConv", SAME, (2, 2))
        f.case("TRANSPOSE_CONV", [[1, 12, 10, 3], weight, x, bias], table, like=2, quant=out)


def other_quantised(f, dtype):
    middle = 128 * (dtype == "uint8")
    x = f.input((1, 4, 4, 8), dtype, (0.03, middle + 5))
    y, out = f.input((8,), dtype, (0.011, middle - 30)), (0.04, middle - 7)
    results = [f.op(kind, [x, y], quant=out) for kind in ("SUB", "MUL", "PRELU")]
    results += [f.op(kind, [x], quant=out) for kind in ("RELU", "RELU6", "HARD_SWISH", "QUANTIZE")]
    results += [
        f.op("ADD", [x, y], options("Add", fused_activation_function=RELU), quant=out),
        f.op("LEAKY_RELU", [x], options("LeakyRelu", alpha=0.2), quant=out),
        f.op("QUANTIZE", [f.input((1, 4, 4, 8))], dtype=dtype, quant=out),
    ]
    together(f, results)
    f.case("LOGISTIC", [x], quant=(1 / 256, middle - 128))
    f.case("SOFTMAX", [x], options("Softmax", beta=1.0), quant=(1 / 256, middle - 128))
    f.case("MEAN", [x, [1, 2]], options("Reducer"), quant=(0.01, middle))
    f.case("MAX_POOL_2D", [x], pool((3, 3), SAME, fused_activation_function=RELU_N1_TO_1))
    f.case("DEQUANTIZE", [f.op("AVERAGE_POOL_2D", [x], pool((2, 2)))], dtype="float32")
    if middle:
        other = f.input((1, 4, 4, 3), dtype, out)
        f.case("CONCATENATION", [x, other], options("Concatenation", axis=-1))
        f.case("QUANTIZE", [x], dtype="int8", quant=(0.03, 5))
    else:
        f.case("RESIZE_BILINEAR", [x, [7, 8]], options("ResizeBilinear", half_pixel_centers=True))
        f.case("ARG_MAX", [x, axis(3)], options("ArgMax", output_type=2), dtype="int32")
        f.case("GREATER", [x, y], dtype="bool")
        other = f.input((4, 3, 8), dtype, (0.01, 4))
        f.case("BATCH_MATMUL", [x, other], options("BatchMatMul", adj_y=True), quant=(0.1, 0))
        words = f.input((3, 8), "int16", (0.001, 0))
        weight, bias = f.constant((4, 8), dtype, (0.01, 0)), f.constant((4,), "int64", (1e-5, 0))
        f.case("FULLY_CONNECTED", [words, weight, bias], options("FullyConnected"), quant=(0.01, 0))


def sparse(f, dense, block):
    """Store a matrix by rows of blocks that are 1 by `block`, leaving out those of zeros."""
    blocks = dense.reshape(len(dense), -1, block)
    rows, columns = np.nonzero(blocks.any(-1))
    index = f.constant(blocks[rows, columns], dense.dtype.name)
    levels = [schema.DimensionMetadataT() for _ in range(2 + (block > 1))]
    levels[0].denseSize, levels[-1].denseSize, levels[1].format = len(dense), block, 1
    levels[1].arraySegments, levels[1].arrayIndices = schema.Uint16VectorT(), schema.Uint8VectorT()
    levels[1].arraySegmentsType, levels[1].arrayIndicesType = 2, 3
    levels[1].arraySegments.values = np.searchsorted(rows, range(len(dense) + 1)).tolist()
    levels[1].arrayIndices.values = columns.tolist()
    tensor = f.graph.tensors[index]
    tensor.shape, tensor.sparsity = list(dense.shape), schema.SparsityParametersT()
    tensor.sparsity.traversalOrder, tensor.sparsity.dimMetadata = list(range(len(levels))), levels
    tensor.sparsity.blockMap = [1] if block > 1 else None
    return index
