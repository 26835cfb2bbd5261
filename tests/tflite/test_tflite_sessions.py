"""Variables, and the states of LSTMs and SVDFs, over successive runs against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnkiln
import tflite_stateful as nodes
from nnkiln import nnrt
from nnkiln.compiler.driver import read_graph
from tflite_files import File, options
from tflite_stateful import assign, handle, read, subgraph


def assert_follows_litert(f, folder):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with nnkiln.load(f.compile(folder)) as net, net.session() as session:
        assert (len(net.inputs), len(net.outputs)) == (len(f.feed), len(f.graph.outputs))
        for _ in range(2):
            peer = Interpreter(model_content=f.content(), experimental_op_resolver_type=kernels)
            peer.allocate_tensors()
            for _ in range(4):
                for index, array in f.feed.items():
                    peer.set_tensor(index, array)
                peer.invoke()
                results = session.run(list(f.feed.values()))
                for index, found in zip(f.graph.outputs, results, strict=True):
                    expected = peer.get_tensor(index)
                    assert found.shape == expected.shape
                    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
            session.reset()
        return net.description.states


def start_with(f, **values):
    start, index, _ = subgraph(f)
    for name, value in values.items():
        assign(start, handle(start, name), start.constant(np.float32(value)))
    f.op("CALL_ONCE", [], options("CallOnce", init_subgraph_index=index), dtype=[])
    return [handle(f, name) for name in values]


@pytest.mark.slow
def test_lstms_and_svdfs(tmp_path):
    nodes.svdfs(f := File())
    nodes.lstm(f)
    nodes.lstm(f, is_integer=True)
    assert_follows_litert(f, tmp_path)
    assert nnkiln.verify(tmp_path / "model.tflite", tmp_path / "model.so").continued_outputs


@pytest.mark.slow
def test_a_variable_in_loops_and_branches(tmp_path):
    nodes.control_flow(f := File())
    assert_follows_litert(f, tmp_path)


def test_variables_that_count_stay_and_wait_for_another(tmp_path):
    f = File()
    count, step, late = start_with(f, count=[1], step=[0.5], late=[7])
    then, then_index, (x,) = subgraph(f, ("float32", (1,)))
    assign(then, handle(then, "late"), x)
    then.output(then.op("NEG", [x]))
    otherwise, else_index, (x,) = subgraph(f, ("float32", (1,)))
    otherwise.output(otherwise.op("EXP", [x]))
    table = options("If", then_subgraph_index=then_index, else_subgraph_index=else_index)
    now = read(f, count)
    f.output(read(f, late))
    f.case(
        "IF",
        [f.op("GREATER", [now, f.constant(np.float32([1.2]))], dtype="bool"), now],
        table,
        like=1,
    )
    assign(f, count, f.op("ADD", [now, read(f, step)], options("Add")))
    assert {state.name for state in assert_follows_litert(f, tmp_path)} >= {"count", "late"}


def test_a_variable_that_grows(tmp_path):
    f = File()
    history, fixed = start_with(f, history=[[3, 4]], fixed=[2])
    longer = f.op("CONCATENATION", [read(f, history), f.input((1, 2))], options("Concatenation"))
    assign(f, history, longer)
    f.case("MUL", [longer, read(f, fixed)], options("Mul"))
    x = np.float32([[5, 6]])
    with nnkiln.load(f.compile(tmp_path)) as net, net.session() as session:
        assert [state.name for state in net.description.states] == ["history"]
        for count in 1, 2, 3:
            assert session.run([x])[0].tolist() == [[6, 8], *[[10, 12]] * count]
    with nnrt.Executor(nnrt.Compilation(tmp_path / "model.tflite").build()) as executor:
        for _ in range(2):
            assert executor.run_sync([x])[0].tolist() == [[6, 8], [10, 12]]


def test_only_a_library_has_the_variables(tmp_path):
    f = File()
    (count,) = start_with(f, count=[1])
    total = f.op("ADD", [read(f, count), f.input((1,))], options("Add"))
    assign(f, count, total)
    f.output(total)
    path = f.save(tmp_path / "model.tflite")
    facts = nnkiln.inspect(path)
    assert [len(ports) for ports in (facts.inputs, facts.outputs, facts.states)] == [1, 1, 1]
    assert len(read_graph(path).inputs) == 2 and len(nnkiln.to_relax(path)["main"].params) == 1


def test_a_state_of_one_row_takes_a_dynamic_batch(tmp_path):
    f = File()
    weights = [f.constant(shape) for shape in ((4, 3), (4, 4), (4,))]
    operands = [f.input((5, 3), dynamic=(0,)), *weights, nodes.state(f, (1, 4))]
    f.case("RNN", operands, options("RNN", fused_activation_function=nodes.TANH))
    w, r, b = (f.model.buffers[f.graph.tensors[i].buffer].data.view("f") for i in weights)
    (x,), hidden = f.feed.values(), np.zeros((5, 4))
    with nnkiln.load(f.compile(tmp_path)) as net, net.session() as session:
        for _ in range(3):
            hidden = np.tanh(x @ w.reshape(4, 3).T + hidden @ r.reshape(4, 4).T + b)
            np.testing.assert_allclose(session.run([x])[0], hidden, atol=1e-5)
        with pytest.raises(nnkiln.Error, match="do not broadcast"):
            session.run([x[:2]])
