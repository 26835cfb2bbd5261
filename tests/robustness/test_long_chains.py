"""A long model compiles, gives the right answer, and takes work in proportion to its length."""

import cProfile
import gc
import importlib
import inspect
import pstats
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.build import lower
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.problems import ScheduleOptions
from nnkiln.schedules.stack import call_with_room
from nnkiln.targets.catalog import resolve
from tflite_files import File

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).resolve().parents[2])
    chains = importlib.import_module("benchmarks.chain_models")

# Each is a whole number of the largest group, whose own work grows with its square.
SHORT, LONG = 48, 192
# `python -m benchmarks.chains` has more.
KINDS = [
    "diamonds",
    "shuffles",
    "convolutions",
    "branches",
    "shape arithmetic",
    "wide sum",
]


def check_against_onnxruntime(model, folder, *extents, **settings):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
    random = np.random.default_rng(0)
    with nnkiln.load(nnkiln.compile(model, folder / "chain.so", **settings)) as net:
        for extent in extents or [None]:
            shapes = {
                x.name: [n if isinstance(n, int) else extent for n in x.shape] for x in net.inputs
            }
            feed = {name: random.standard_normal(s, np.float32) for name, s in shapes.items()}
            for ours, expected in zip(net.run(feed), oracle.run(None, feed), strict=True):
                np.testing.assert_array_equal(ours, expected, strict=True)


def calls(work):
    """Count the calls of each of our functions."""
    with cProfile.Profile() as profile:
        work()
    rows = pstats.Stats(profile).stats.items()
    root = str(Path(inspect.getfile(simplify)).parents[2])
    return {place: row[1] for place, row in rows if place[0].startswith(root)}


def assert_linear(work):
    """Four times the nodes is sixteen times the calls of whatever is quadratic."""
    short, long = calls(lambda: work(SHORT)), calls(lambda: work(LONG))
    assert sum(long.values()) > 10 * LONG
    assert {f: n for f, n in long.items() if n > 6 * short.get(f, 0) + LONG} == {}


def lowered(model):
    graph = simplify(read_graph(model))
    return [x.signature for x in lower(graph, resolve("host"), ScheduleOptions()).lowerings]


@pytest.mark.slow
def test_ten_thousand_nodes_in_reversed_order(tmp_path):
    """Every link is exact, and adds 1, so the answer shows that each one ran."""

    def link(c, x):
        halves = c.Sub(c.Relu(x), c.Relu(c.Neg(x)))
        return c.Add(c.Identity(c.Neg(c.Neg(c.Identity(c.Identity(halves))))), 1.0)

    limit = sys.getrecursionlimit()
    model = chains.backwards(chains.repeated(link))(10_000)
    x = np.arange(-48, 48, dtype=np.float32).reshape(chains.SHAPE)
    library = nnkiln.compile(model, tmp_path / "chain.so", dump=tmp_path / "dump")
    gc.collect()
    with nnkiln.load(library) as net:
        np.testing.assert_array_equal(net.run([x])[0], x + 1000)
    assert (tmp_path / "dump" / "1-imported.txt").read_text().count("relu") == 2000
    assert (len(model.graph.node), sys.getrecursionlimit()) == (10_000, limit)


@pytest.mark.parametrize("name", KINDS)
def test_the_passes_take_linear_work(name):
    assert_linear(lambda nodes: lowered(chains.CHAINS[name](nodes)))


def test_the_tables_take_linear_work_with_many_stops_and_ports(tmp_path):
    def link(c, x):
        # Each adds a symbol, and a check that must wait for it.
        count = c.Reshape(c.Cast(c.ReduceSum(x, keepdims=0), to=onnx.TensorProto.INT64), [1])
        c.output(c.Size(c.ConstantOfShape(count)))
        return c.Add(x, c.input())

    assert_linear(lambda nodes: nnkiln.compile(chains.repeated(link)(nodes), tmp_path / "m.so"))


def by_name(nodes, folder):
    b = nnkiln.Builder()
    x = b.input("x", "float32", ("n", 4))
    for position in range(nodes // 2):
        x = b.neg(b.add(x, b.input(f"x{position}", "float32", ("n", 4))))
        b.output(x)
    return b


def by_index(nodes, folder):
    m = nnrt.Model()
    tensors = [m.add_tensor("float32", [-1, 4]) for _ in range(nodes + 1)]
    for position in reversed(range(nodes)):
        m.add_operation(nnrt.Op.NEG, [], [tensors[position]], [tensors[position + 1]])
    m.specify_inputs_and_outputs(tensors[:1], tensors[-1:])
    m.finish()
    return m


def as_tflite(nodes, folder):
    f = File()
    x = f.input((2, 4))
    for _ in range(nodes):
        x = f.op("NEG", [x], name="same")
    f.output(x)
    return f.save(folder / "chain.tflite")


@pytest.mark.parametrize("make", [by_name, by_index, as_tflite])
def test_the_other_frontends_take_linear_work(make, tmp_path):
    assert_linear(lambda nodes: lowered(make(nodes, tmp_path)))


def test_relax_takes_linear_work():
    assert_linear(lambda nodes: nnkiln.to_relax(chains.CHAINS["diamonds"](nodes)))


def test_one_kernel_may_nest_deeper_than_python_does(tmp_path):
    def link(c, x):
        return c.Neg(c.DequantizeLinear(c.QuantizeLinear(x, 0.25, np.int8(0)), 0.25, np.int8(0)))

    check_against_onnxruntime(chains.repeated(link, (4,))(48), tmp_path)


def test_a_deep_recursion_goes_on_and_its_error_comes_back():
    def down(levels):
        return call_with_room(down, levels - 1) if levels else 1 // levels

    with pytest.raises(ZeroDivisionError):
        down(5 * sys.getrecursionlimit())


def test_a_wide_concatenation_keeps_its_order(tmp_path):
    c = chains.Chain()
    parts = [c.input((1, 2)) for _ in range(3)]
    c.output(c.Concat(*(parts[position % 4 % 3] for position in range(130)), axis=0))
    check_against_onnxruntime(c.model(), tmp_path)


def test_extents_whose_formulas_double_are_worked_out_in_the_run(tmp_path):
    """Both the slices and the arithmetic would have formulas of over 2**12 terms."""
    c = chains.Chain()
    x = c.input(("n",))
    size = c.Shape(x)
    for _ in range(13):
        x = c.Slice(x, [1], [2**62])
        size = c.Mod(c.Mul(size, c.Add(size, 1)), 7)
    c.output(c.Shape(x))
    c.output(c.Shape(c.ConstantOfShape(size)))
    check_against_onnxruntime(c.model(), tmp_path, 0, 4, 20)


def test_a_builder_takes_a_chain_of_slices(tmp_path):
    b = nnkiln.Builder()
    x = b.input("x", "int32", ("n",))
    for _ in range(10):
        x = b.strided_slice(x, [1], [2**31 - 1], [1])
    b.output(x)
    with nnkiln.load(nnkiln.compile(b, tmp_path / "slices.so")) as net:
        for x in np.arange(3, dtype=np.int32), np.arange(14, dtype=np.int32):
            np.testing.assert_array_equal(net.run([x])[0], x[10:], strict=True)
