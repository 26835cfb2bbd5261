"""Subgraphs, state and the custom operator, against LiteRT's first run."""

import numpy as np
import pytest

import nnkiln
import tflite_stateful as nodes
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.options import CompileOptions
from nnkiln.ir.limits import MAX_NESTING
from tflite_files import File, options
from tflite_stateful import subgraph


def test_loops_branches_and_variables(tmp_path):
    nodes.control_flow(f := File())
    library, index = f.compile(tmp_path), {f.graph.tensors[i].name: i for i in f.feed}
    for end, seed, flag in (4, 1.5, False), (-3, 10, True), (9, 0.2, False):
        given = {"end": np.int32(end), "seed": np.float32([seed]), "flag": np.array([flag])}
        f.feed |= {index[name]: np.asarray(value) for name, value in given.items()}
        assert f.differences(library) == []


def test_each_run_starts_from_the_initial_state(tmp_path):
    f = File()
    nodes.svdfs(f)
    nodes.lstm(f, is_integer=True, steps=20)
    library = f.compile(tmp_path)
    assert f.differences(library) == []
    with nnkiln.load(library) as net:
        first, second = (net.run(list(f.feed.values())) for _ in range(2))
    assert all(map(np.array_equal, first, second))


@pytest.mark.slow
@pytest.mark.parametrize("family", [x for x in nodes.FAMILIES if x is not nodes.control_flow])
def test_each_family(family, tmp_path):
    family(f := File())
    assert f.differences(f.compile(tmp_path)) == []


def test_a_sample_of_the_families(tmp_path):
    f = File()
    nodes.lstm(f, "peepholes", "projection", "norms", "coupled")
    nodes.detection(f)
    f.case("SEGMENT_SUM", [f.input((4, 3)), f.input([0, 0, 1, 2], "int32")])
    assert f.differences(f.compile(tmp_path)) == []


def test_a_counted_loop_reads_no_data_to_go_on(tmp_path):
    f, forms = File(), (("int32", ()), ("float32", (1, 4)), ("float32", (4, 4)))
    test, test_index, (i, _, _) = subgraph(f, *forms)
    test.output(test.op("LESS", [i, np.int32(6)], dtype="bool"))
    body, body_index, (i, x, weight) = subgraph(f, *forms)
    y = body.op("FULLY_CONNECTED", [x, weight, None], options("FullyConnected"))
    body.output(body.op("ADD", [i, np.int32(1)]), y, weight)
    table = options("While", cond_subgraph_index=test_index, body_subgraph_index=body_index)
    first = [np.int32(0), f.input((1, 4)), f.constant((4, 4))]
    f.output(f.op("WHILE", first, table, dtype=[dtype for dtype, _ in forms])[1])
    (token,) = read_graph(f.save(tmp_path / "model.tflite")).sync_points
    (loop,) = token.node.attributes["bodies"]
    assert not loop.graph.sync_points and len(loop.graph.inputs) == 1


def test_a_product_of_extents_by_segments_stays_an_extent(tmp_path):
    f = File()
    x = f.input((2, 3, 4), dynamic=(0, 1))
    shape = f.op("SHAPE", [x], options("Shape", out_type=2), dtype="int32")
    f.case("RESHAPE", [x, f.op("UNSORTED_SEGMENT_PROD", [shape, [0, 0, 1], np.int32(2)])])
    graph = read_graph(f.save(tmp_path / "model.tflite"))
    assert not graph.sync_points and graph.outputs["RESHAPE#2"].shape[1] == 4


def branch_to(f, index):
    table = options("If", then_subgraph_index=index, else_subgraph_index=index)
    f.case("IF", f.graph.inputs * 2, table)


@pytest.mark.parametrize(
    ("depth", "last", "message"),
    [
        (1, 0, "subgraph 0 calls itself"),
        (1, 7, "refers to subgraph 7"),
        (MAX_NESTING + 2, 0, "nested too deeply"),
    ],
)
def test_subgraphs_that_never_end_are_refused(depth, last, message, tmp_path):
    outer = f = File()
    f.input([True], "bool")
    for _ in range(depth):
        inner, index, _ = subgraph(f, ("bool", (1,)))
        branch_to(outer, index)
        outer = inner
    branch_to(outer, last)
    with pytest.raises(nnkiln.Error, match=message):
        read_graph(f.save(tmp_path / "model.tflite"))


def test_an_operator_that_a_subgraph_lacks_is_named(tmp_path):
    f = File()
    early = f.op("LOGICAL_NOT", [f.input([True], "bool")], name="early")
    inner, index, (x,) = subgraph(f, ("bool", (1,)))
    inner.output(inner.op("Warp", [x], name="inside"))
    f.case(
        "IF", [early, early], options("If", then_subgraph_index=index, else_subgraph_index=index)
    )
    path = f.save(tmp_path / "model.tflite")
    assert 'Warp (a custom operator): node "inside"' in nnkiln.inspect(path).refusal
    assert read_graph(path, CompileOptions(output_names=["early"]))


def test_a_variable_with_no_value_is_refused(tmp_path):
    f = File()
    f.output(nodes.read(f, nodes.handle(f, "count")))
    with pytest.raises(nnkiln.Error, match='"count" is read before it is assigned'):
        read_graph(f.save(tmp_path / "model.tflite"))
