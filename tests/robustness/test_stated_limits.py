"""What lies within a limit works, what lies past it is refused, and a broken graph is named."""

import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir import limits
from tflite_files import File

HEADER = '<ir_version: 10, opset_import: ["": 21, "my": 1]>'
X = np.float32([1, -2, 3, -4])


def model(nodes, functions="", x="float[4]", y="float[]", **constants):
    """From ONNX's text, with the input `x` and the output `y`."""
    made = parser.parse_model(f"{HEADER} g ({x} x) => ({y} y) {{ {nodes} }} {functions}")
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        made.graph.initializer.append(numpy_helper.from_array(array, name))
    return made


def function(name, nodes, attributes=""):
    header = '<domain: "my", opset_import: ["": 21, "my": 1]>'
    return f"{header} {name} {attributes} (a) => (b) {{ {nodes} }}"


def again(count, link, start="x"):
    """Repeat a link, in which `$` is the value so far and `@` the next, and end in `y`."""
    names = [start, *(f"v{i}" for i in range(count - 1)), "y"]
    return " ".join(link.replace("$", a).replace("@", b) for a, b in pairwise(names))


def calling(depth, link, leaf="b = Neg(a)"):
    """Each function calls the next, which `link` names as F."""
    functions = [function(f"f{i}", link.replace("F", f"my.f{i + 1}")) for i in range(1, depth)]
    return model("y = my.f1(x)", " ".join([*functions, function(f"f{depth}", leaf)]))


def nested(depth, grows=False):
    """Loops of one turn, of which every second is a branch unless each makes its value longer."""
    made = model("s = ReduceSum<keepdims=0>(x) low = Less(s, zero)", zero=0.0, one=1)
    graph, value = made.graph, "x"
    for level in range(depth):
        result = f"y{level or ''}"
        node = graph.node.add(output=[result])
        if level:
            graph.output.add(name=result)
        if level % 2 and not grows:
            node.op_type = "If"
            node.input.append("low")
            other = node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g
            other.node.add(op_type="Abs", input=[value], output=[f"e{level}"])
            other.output.add(name=f"e{level}")
            graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
            continue
        node.op_type = "Loop"
        node.input.extend(["one", "", value])
        graph = node.attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.input.extend(onnx.ValueInfoProto(name=f"{kind}{level}") for kind in "icv")
        graph.output.add(name=f"c{level}")
        value = f"v{level}"
        if grows:
            graph.node.append(helper.make_node("Concat", [value, "x"], [f"g{level}"], axis=0))
            value = f"g{level}"
    graph.node.add(op_type="Neg", input=[value], output=["leaf"])
    graph.output.add(name="leaf")
    return made


def run(made, folder, *feeds):
    with nnkiln.load(nnkiln.compile(made, folder / "model.so")) as net:
        return [net.run([x])[0] for x in feeds]


def refusal(made):
    with pytest.raises(nnkiln.Error) as caught:
        simplify(read_graph(made() if callable(made) else made))
    return str(caught.value)


def many_nodes():
    made = model("y = Neg(x)")
    made.graph.MergeFromString(onnx.GraphProto(node=[{}]).SerializeToString() * limits.MAX_NODES)
    return made


def doubling_attribute():
    """Each function hands the next a graph that holds two copies of the one that it was given."""
    branches = "If(a) <then_branch: graph = @g, else_branch: graph = @g>"
    functions = [
        function(f"f{i}", f"b = my.f{i + 1} <g = h () => (r) {{ r = {branches} }}> (a)", "<g>")
        for i in range(25)
    ]
    functions.append(function("f25", f"b = {branches}", "<g>"))
    return model("y = my.f0 <g = h () => (r) { r = Neg(x) }> (x)", " ".join(functions))


def heavy_calls():
    made = calling(16, "t = F(a) b = F(t)", "k = Constant<value = float {0}>() b = Add(a, k)")
    weight = numpy_helper.from_array(np.ones(2**16, np.float32))
    made.functions[-1].node[0].attribute[0].t.CopyFrom(weight)
    return made


def built(make, shape=(4,)):
    def build():
        b = nnkiln.Builder()
        b.output(make(b, b.input("x", "float32", shape)))
        return b

    return build


def raised(b, x):
    for _ in range(limits.MAX_RANK):
        x = b.expand_dims(x, 0)
    return x


def wound(b, x):
    (extent,) = x.shape
    for modulus in range(1000, 1001 + limits.MAX_EXTENT_DEPTH):
        extent = (3 * extent + 1) % modulus
    return b.tile(x, [extent])


def dynamic(rank):
    return f"float[{', '.join(f'n{axis}' for axis in range(rank))}]"


PAST_LIMITS = {
    "MAX_NODES": [many_nodes, lambda: calling(60, "t = F(a) b = F(t)"), doubling_attribute],
    "MAX_PARTS": [
        built(lambda b, x: b.split(x, output_num=2**31)[0], ("n",)),
        model("y = Unsqueeze(x, a)", a=np.arange(2**17)),
    ],
    "MAX_NESTING": [lambda: nested(limits.MAX_NESTING + 1), lambda: nested(1500)],
    "MAX_CALL_DEPTH": [lambda: calling(limits.MAX_CALL_DEPTH + 1, "b = F(a)")],
    "MAX_RANK": [
        model("y = Neg(x)", x=dynamic(limits.MAX_RANK + 1)),
        model("y = Reshape(x, s)", s=[4] + [1] * 5000),
        model(again(100, "@ = Gather($, $)", "c"), c=[[0]]),
        built(raised),
    ],
    "MAX_ELEMENTS": [
        model(again(100, "@ = Concat<axis=0>($, $)"), x=x) for x in ("float[4]", "float[n]")
    ],
    "MAX_CONSTANT_ELEMENTS": [
        model("y = ConstantOfShape(s)", s=[2**40]),
        model("c = ConstantOfShape(s) t = ReduceSum(c) y = Add(x, t)", s=[2**20, 2**20]),
        model("y = Range(zero, end, one)", zero=0, end=2**40, one=1),
        model("y = Expand(c, s)", c=[1.0], s=[2**40]),
        model("y = Tile(c, s)", c=[1.0], s=[2**40]),
        built(lambda b, x: b.tile(b.constant([1.0, 2.0]), [2**40])),
    ],
    "MAX_RUN_TIME_EXTENTS": [
        model("y = Reshape(x, x)", x="int64[5000]"),
        model("a = Range(zero, end, one) y = Unsqueeze(x, a)", zero=0, end=2**30, one=1),
    ],
    "MAX_TERMS": [model("y = Pad(x, p)", x=dynamic(40), p=[1] * 80)],
    "MAX_EXTENT_LENGTH": [model("t=Pad(x, p) y=Flatten<axis=0>(t)", x=dynamic(12), p=[1] * 24)],
    "MAX_EXTENT_DEPTH": [built(wound, ("n",))],
    "MAX_DYNAMIC_FACTORS": [
        model(
            again(40, "u@ = Unsqueeze($, one) m@ = Mul(u@, $) @ = Reshape(m@, rest)"),
            x="float[n]",
            one=[1],
            rest=[-1],
        )
    ],
}


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_a_model_past_a_limit_is_refused(name):
    for made in PAST_LIMITS[name]:
        assert f"{getattr(limits, name):,}" in refusal(made).partition("the limit is ")[2]


def test_functions_may_not_multiply_their_constants():
    assert "bytes with its calls inlined" in refusal(heavy_calls)


def test_counts_are_held_to_their_limits_in_every_frontend(monkeypatch, tmp_path):
    """With limits that are lowered, since reaching the real ones takes a minute."""

    def by_name():
        return built(lambda b, x: b.neg(b.neg(b.neg(x))))()

    def by_index():
        m = nnrt.Model()
        tensors = [m.add_tensor("float32", [4]) for _ in range(4)]
        for position in range(3):
            m.add_operation(nnrt.Op.NEG, [], [tensors[position]], [tensors[position + 1]])
        m.specify_inputs_and_outputs(tensors[:1], tensors[-1:])
        m.finish()
        return m

    f = File()
    f.output(f.op("NEG", [f.op("NEG", [f.op("NEG", [f.input((4,))])])]))
    makers = (
        by_name,
        by_index,
        lambda: f.save(tmp_path / "m.tflite"),
        lambda: model(again(3, "@ = Neg($)")),
    )
    for name in "MAX_NODES", "MAX_OPERATIONS":
        for make in makers:
            monkeypatch.setattr(limits, name, 2)
            assert "the limit is 2" in refusal(make)
            monkeypatch.setattr(limits, name, 10)
            assert len(read_graph(make()).nodes) == 3


def test_loops_that_change_shapes_nest_only_so_deep(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_RESHAPING_LOOPS", 2)
    assert "change the shape of a carried value; the limit is 2" in refusal(nested(30, grows=True))
    np.testing.assert_array_equal(run(nested(2, grows=True), tmp_path, X), [-np.tile(X, 3)])


def test_the_deepest_nesting_works(tmp_path):
    onnx.save(nested(limits.MAX_NESTING), tmp_path / "deep.onnx")
    np.testing.assert_array_equal(run(tmp_path / "deep.onnx", tmp_path, X, -X), [-X, abs(X)])


def test_the_deepest_calls_work(tmp_path):
    np.testing.assert_array_equal(
        run(calling(limits.MAX_CALL_DEPTH, "b = F(a)"), tmp_path, X), [-X]
    )


def test_the_highest_rank_works(tmp_path):
    ones = (1,) * (limits.MAX_RANK - 2)
    x = np.arange(6, dtype=np.float32).reshape(2, *ones, 3)
    made = model(
        "n = Neg(c) k = Cast<to=1>(n) a = Add(x, k) t = Tile(a, r) u = Transpose(t) "
        "y = ReduceSum(u, axes)",
        x=f"float[n, {'1, ' * len(ones)} 3]",
        c=x.astype(np.int64) * 3,
        r=[2, *ones, 1],
        axes=[0],
    )
    expected = np.tile(-2 * x.reshape(2, 3), (2, 1)).sum(1).reshape(1, *ones, 4)
    np.testing.assert_array_equal(run(made, tmp_path, x)[0], expected, strict=True)


def test_what_is_too_large_to_fold_is_computed_in_the_run(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "FOLDED_BYTES", 2**14)
    made = model(
        again(16, "@ = Concat<axis=0>($, $)", "c").replace(" y =", " long =")
        + " square = MatMul(column, row) a = ReduceSum<keepdims=0>(long)"
        + " b = ReduceSum<keepdims=0>(square) t = Add(a, b) y = Add(x, t)",
        c=[1.0, 2.0],
        column=np.ones((256, 1)),
        row=np.ones((1, 256)),
    )
    constants = {
        x for node in simplify(read_graph(made)).nodes for x in node.inputs if x.node is None
    }
    assert sum(x.bytes for x in constants) < 2**17
    np.testing.assert_array_equal(run(made, tmp_path, X), [X + 3 * 2**16 + 256 * 256])


def test_weights_earn_room_to_be_folded(monkeypatch):
    monkeypatch.setattr(limits, "FOLDED_BYTES", 0)
    weight = np.arange(4096).astype(np.int8).reshape(4, -1)
    graph = simplify(read_graph(model("t = Transpose(w) y = Cast<to=1>(t)", w=weight)))
    np.testing.assert_array_equal(graph.outputs["y"].data, weight.T)


def test_an_axis_that_is_too_costly_to_fold_is_refused():
    nodes = "c = ConstantOfShape(s) p = MatMul(c, c) m = ReduceMax(p) a = Cast<to=7>(m)"
    assert "too many bytes" in refusal(model(f"{nodes} y = Unsqueeze(x, a)", s=[2**15, 2**15]))


def branching(inner):
    graphs = f"then_branch = t () => (r) {{ {inner} }}, else_branch = e () => (q) {{ q = Neg(x) }}"
    return model(f"c = Cast<to=9>(x) y = If(c) <{graphs}>", x="float[1]")


BROKEN = {
    'reads "ghost", which nothing defines': model("y = Add(x, ghost)"),
    '("y" needs "y")': model("y = Add(x, y)"),
    '("p" needs "q", which needs "p")': model("y = Neg(p) p = Neg(q) q = Add(p, x)"),
    'needs "y" by way of 1,994 more': model(again(2000, "@ = Neg($)", "y")),
    'node "y" (If): node "r" (Add) reads "ghost"': branching("r = Add(x, ghost)"),
    'node "y" (If): then_branch gives "r", which nothing defines': branching("p = Neg(x)"),
    'node "r" (Neg) reads "y", which depends on its own': branching("r = Neg(y)"),
    '("r" needs "p", which needs "r")': branching("r = Neg(p) p = Neg(r)"),
    'function "f2": node "b" (Add) reads "x"': calling(2, "b = F(a)", "b = Add(a, x)"),
    '("b" needs "t", which needs "b")': calling(2, "b = F(a)", "b = Neg(t) t = Neg(b)"),
    'function "f1" calls "f2", which calls "f1"': calling(2, "b = F(a)", "b = my.f1(a)"),
}


def test_a_cycle_or_a_dangling_input_in_onnx_is_named():
    found = {wanted: refusal(made) for wanted, made in BROKEN.items()}
    assert {wanted: text for wanted, text in found.items() if wanted not in text} == {}


def test_a_cycle_or_a_dangling_input_in_tflite_is_named(tmp_path):
    f = File()
    first = f.op("NEG", [f.tensor("float32", (4,), name="ghost")], name="first")
    second = f.op("ABS", [first], name="second")
    f.output(f.op("NEG", [second], name="after"))
    assert 'node "first" (NEG): tensor "ghost"' in refusal(f.save(tmp_path / "m.tflite"))
    f.graph.operators[0].inputs = [second]
    cycle = 'cycle: node "second" (ABS) needs node "first" (NEG), which needs node "second" (ABS);'
    assert cycle in refusal(f.save(tmp_path / "m.tflite"))


def test_a_cycle_in_a_model_by_index_is_named_and_not_what_follows_it():
    m = nnrt.Model()
    x, a, b, y = (m.add_tensor("float32", [4]) for _ in range(4))
    for op, source, result in (nnrt.Op.EXP, b, y), (nnrt.Op.NEG, a, b), (nnrt.Op.ABS, b, a):
        m.add_operation(op, [], [source], [result])
    m.specify_inputs_and_outputs([x], [y])
    message = refusal(m.finish)
    assert "operation 1 (NEG) needs operation 2 (ABS), which needs operation 1" in message
    assert "EXP" not in message


def test_the_manual_states_each_limit():
    page = (Path(__file__).resolve().parents[2] / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\|[^|]+\| ([\d,^]+) \|.*`(\w+)` \|$", page, re.MULTILINE)
    stated = {
        name: 2 ** int(value[2:]) if "^" in value else int(value.replace(",", ""))
        for value, name in rows
    }
    assert stated == {
        name: x for name, x in vars(limits).items() if name.startswith(("MAX", "FOLDED"))
    }
