"""TFLite nodes with subgraphs, state or custom options, for `tflite_files.File`."""

import numpy as np
from flatbuffers import flexbuffers

from tflite_files import RELU, RELU6, File, options, schema

TANH = 4


def subgraph(f, *inputs):
    """Return a new subgraph of `f`, its index, and its inputs, each given as (dtype, shape)."""
    inner = File()
    inner.model, inner.random = f.model, f.random
    f.model.subgraphs.append(inner.graph)
    inner.graph.inputs = [inner.tensor(*form) for form in inputs]
    return inner, len(f.model.subgraphs) - 1, inner.graph.inputs


def state(f, shape, dtype="float32", quant=None):
    index = f.tensor(dtype, shape, quant)
    f.graph.tensors[index].isVariable = True
    return index


def lstm_weights(f, features, units, width, parts, weight=None, peephole=None, bias=None):
    """Return the 17 operands from the first weight to the projection's bias."""
    weight, peephole, bias = (make or f.constant for make in (weight, peephole, bias))

    def gates(make, shape, count=4):
        return [None if i == 0 and "coupled" in parts else make(shape) for i in range(count)]

    return [
        *gates(weight, (units, features)),
        *gates(weight, (units,) if "diagonal" in parts else (units, width)),
        *(gates(peephole, (units,), 3) if "peepholes" in parts else [None] * 3),
        *gates(bias, (units,)),
        *([weight((width, units)), bias((width,))] if "projection" in parts else [None] * 2),
    ]


def lstm(f, *parts, steps=4, activation=TANH, is_integer=False, inner_zero=0, cell_bits=3):
    """Without `steps`, it is the operator LSTM."""
    units, features = 8, 5
    # LiteRT's integer peepholes are right only if the output is as wide as the cell.
    is_narrow = "projection" in parts and not (is_integer and "peepholes" in parts)
    width = 3 if is_narrow else units
    shape = (2, steps, features) if steps else (2, features)
    makers, norm, output = {}, f.constant, (1 / 120, 7)
    if is_integer:
        makers = {
            "weight": lambda shape: f.constant(shape, "int8", (f.random.uniform(3e-3, 6e-3), 0)),
            "peephole": lambda shape: f.constant(shape, "int16", (2e-5, 0)),
            "bias": lambda shape: f.constant(f.draw(shape, "int32") * 50, "int32", (1e-4, 0)),
        }
        norm = lambda shape: f.constant(shape, "int16", (4e-5, 0))  # noqa: E731
        x = f.input(shape, "int8", (0.02, -9))
        states = [
            state(f, (2, width), "int8", output),
            state(f, (2, units), "int16", (2.0 ** (cell_bits - 15), 0)),
        ]
    else:
        x, states = f.input(shape), [state(f, (2, width)), state(f, (2, units))]
    norms = [norm((units,)) if "norms" in parts else None for _ in range(4)]
    norms[0] = None if "coupled" in parts else norms[0]
    table = options(
        "UnidirectionalSequenceLSTM" if steps else "LSTM",
        fused_activation_function=activation,
        cell_clip=0.9,
        proj_clip=0.7,
    )
    if "diagonal" in parts:
        table.diagonalRecurrentTensors = True
    operands = [x, *lstm_weights(f, features, units, width, parts, **makers), *states, *norms]
    kind = "UNIDIRECTIONAL_SEQUENCE_LSTM" if steps else "LSTM"
    f.case(kind, operands, table, quant=output if is_integer else None)
    if is_integer:
        last = (1 / 130, inner_zero) if "projection" in parts else output
        inner = [f.tensor("int16", (0,), (f.random.uniform(2e-4, 4e-4), 0)) for _ in range(4)]
        f.graph.operators[-1].intermediates = [*inner, f.tensor("int8", (0,), last)]


def float_lstms(f):
    lstm(f, "peepholes", "coupled")
    lstm(f, "peepholes", "projection", "norms")
    lstm(f, "coupled", "projection", steps=0, activation=RELU6)
    lstm(f, "diagonal")


def integer_lstms(f):
    lstm(f, is_integer=True, steps=30)
    lstm(f, "peepholes", "projection", "norms", is_integer=True, steps=30, cell_bits=6)
    lstm(f, "coupled", "projection", is_integer=True, steps=0, inner_zero=-20, cell_bits=0)


def bidirectional_layers(f):
    x, other = f.input((2, 4, 5)), f.input((2, 4, 5))
    for parts, merges in ((), True), (("projection",), False):
        width = 3 if parts else 6
        weights = [w for _ in range(2) for w in lstm_weights(f, 5, 6, width, parts)]
        states = [state(f, (4 if merges else 2, n)) for n in (width, 6) * 2]
        extra = [other, *(f.constant((6, 5)) if merges else None for _ in range(8))]
        table = options("BidirectionalSequenceLSTM", fused_activation_function=TANH)
        table.mergeOutputs = table.timeMajor = merges  # LiteRT mislays batch-major merged states
        f.case(
            "BIDIRECTIONAL_SEQUENCE_LSTM", [x, *weights, *states, *extra], table, count=2 - merges
        )

    def cell():
        return [f.constant((6, 5)), f.constant((6, 6)), f.constant((6,)), state(f, (2, 6))]

    f.case("RNN", [f.input((2, 5)), *cell()], options("RNN", fused_activation_function=RELU))
    table = options("SequenceRNN", fused_activation_function=TANH)
    f.case("UNIDIRECTIONAL_SEQUENCE_RNN", [x, *cell()], table)
    table = options("BidirectionalSequenceRNN", fused_activation_function=TANH)
    f.case("BIDIRECTIONAL_SEQUENCE_RNN", [x, *cell(), *cell(), None, None, None], table, count=2)


def svdfs(f):
    """Two nodes share each state, so that the second sees what the first left."""
    table = options("SVDF", rank=2, fused_activation_function=RELU)
    weights = [f.constant((6, 5)), f.constant((6, 4)), f.constant((3,)), state(f, (2, 24))]
    integers = [
        f.constant((6, 5), "int8", (0.01, 0)),
        f.constant(f.draw((6, 4), "int16") // 16, "int16", (1e-3, 0)),
        f.constant((3,), "int32", (1e-6, 0)),
        state(f, (2, 24), "int16", (1e-3, 0)),
    ]
    for _ in range(2):
        f.case("SVDF", [f.input((2, 5)), *weights], table)
        f.case("SVDF", [f.input((2, 5), "int8", (0.02, 3)), *integers], table, quant=(0.1, -10))


def handle(f, name):
    return f.op("VAR_HANDLE", [], options("VarHandle", shared_name=name), dtype="resource")


def assign(f, variable, value):
    f.op("ASSIGN_VARIABLE", [variable, value], count=0, like=1)


def read(f, variable):
    return f.op("READ_VARIABLE", [variable], dtype="float32")


def control_flow(f):
    """A counted loop that writes rows, one that data ends, a branch, and a variable through all."""
    start, index, _ = subgraph(f)
    assign(start, handle(start, "total"), start.constant((1, 3)))
    f.op("CALL_ONCE", [], options("CallOnce", init_subgraph_index=index), dtype=[])
    total, one, add = handle(f, "total"), np.int32(1), options("Add")
    f.output(read(f, total))

    forms = ("int32", ()), ("float32", (1, 3)), ("float32", (5, 3)), ("int32", ())
    test, test_index, (i, _, _, end) = subgraph(f, *forms)
    below = [test.op("LESS", [i, bound], dtype="bool") for bound in (end, np.int32(5))]
    test.output(test.op("LOGICAL_AND", below))
    body, body_index, (i, x, rows, end) = subgraph(f, *forms)
    inner = handle(body, "total")
    assign(body, inner, body.op("ADD", [read(body, inner), x], add))
    at = body.op("PACK", [i, np.int32(0)], options("Pack", values_count=2))
    written = body.op("DYNAMIC_UPDATE_SLICE", [rows, x, at])
    body.output(body.op("ADD", [i, one], add), body.op("TANH", [x]), written, end)
    table = options("While", cond_subgraph_index=test_index, body_subgraph_index=body_index)
    first = [one, f.input((1, 3)), f.constant((5, 3)), f.input(4, "int32", name="end")]
    f.case("WHILE", first, table, dtype=[dtype for dtype, _ in forms])

    test, test_index, (x,) = subgraph(f, ("float32", (1,)))
    test.output(test.op("LESS", [test.op("SUM", [x, [0]]), test.constant(9)], dtype="bool"))
    body, body_index, (x,) = subgraph(f, ("float32", (1,)))
    body.output(body.op("CONCATENATION", [x, x], options("Concatenation")))
    table = options("While", cond_subgraph_index=test_index, body_subgraph_index=body_index)
    f.case("WHILE", [f.input([1.5], name="seed")], table)

    then, then_index, (x,) = subgraph(f, ("float32", (1, 3)))
    assign(then, handle(then, "total"), x)
    then.output(then.op("NEG", [x]))
    otherwise, else_index, (x,) = subgraph(f, ("float32", (1, 3)))
    otherwise.output(otherwise.op("EXP", [x]))
    table = options("If", then_subgraph_index=then_index, else_subgraph_index=else_index)
    f.case("IF", [f.input([False], "bool", name="flag"), f.input((1, 3))], table, like=1)
    f.output(read(f, total))

    inner, index, (y, x) = subgraph(f, ("float32", (2, 3)), ("float32", (2, 3)))
    inner.output(inner.op("ATAN2", [y, x]))
    sides = [f.input([[0, 1, -1], [0, 2, -0.0]]), f.input([[0, 0, -2], [-1, 3, -1]])]
    f.case("STABLEHLO_COMPOSITE", sides)
    node = f.graph.operators[-1]
    node.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    node.builtinOptions2 = options("StableHLOComposite", decomposition_subgraph_index=index)
    node.builtinOptions2.name, node.builtinOptions2.compositeAttributes = "own.angle", [0]


def segments(f):
    x, ids = f.input((5, 3)), f.input([2, 0, -1, 2, 0], "int32")
    for kind in "SUM", "PROD", "MAX", "MIN":
        f.case(f"UNSORTED_SEGMENT_{kind}", [x, ids, np.int32(4)])
    f.case("UNSORTED_SEGMENT_MAX", [f.input((2, 2), "int32"), [[0, 2], [2, 0]], np.int32(3)])
    f.case("SEGMENT_SUM", [x, f.input([0, 0, 1, 2, 2], "int32")])


def detection(f, **settings):
    fields = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "num_classes": 3}
    fields |= {"max_detections": 5, "max_classes_per_detection": 1}
    fields |= {"nms_iou_threshold": 0.3, "nms_score_threshold": 0.1, **settings}
    anchors = f.constant(f.random.uniform(0.2, 0.6, (40, 4)))
    operands = [f.input((1, 40, 6)), f.input((1, 40, 4)), anchors]
    f.case("TFLite_Detection_PostProcess", operands, count=4)
    f.graph.operators[-1].customOptions = list(flexbuffers.Dumps(fields))


def detections(f):
    detection(f)
    detection(f, max_classes_per_detection=2)
    detection(f, use_regular_nms=True, detections_per_class=2)


FAMILIES = [
    float_lstms,
    integer_lstms,
    bidirectional_layers,
    svdfs,
    control_flow,
    segments,
    detections,
]
