"""Builds small ONNX models, many cases to each, and holds them to ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import nnkiln
from nnkiln.runtime.description import read_description

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Sketch:
    """`m.Add(x, 1.0)` adds a node. Operands are names, constants, or None to leave one out."""

    def __init__(self, opset, folder):
        self.opset, self.folder = opset, folder
        self.graph = onnx.GraphProto(name="sketch")
        self.functions = []
        self.feeds = {}
        self.rng = np.random.default_rng(0)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def input(self, array, shape=None, name=None):
        name = name or f"input{len(self.feeds)}"
        self.feeds[name] = array = np.asarray(array)
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape or array.shape))
        return name

    def random(self, *shape):
        return self.input(self.normal(*shape))

    def _operand(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value, np.float32 if type(value) is float else None)
        name = f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            name = f"{op_type}{len(self.graph.node)}"
            results = [name] if outputs == 1 else [f"{name}.{i}" for i in range(outputs)]
            inputs = [self._operand(operand) for operand in operands]
            self.graph.node.append(helper.make_node(op_type, inputs, results, name, **attributes))
            return name if outputs == 1 else results

        return add

    def model(self, outputs=None):
        """Unless they are named, the outputs are the values that no node reads."""
        read = {name for node in self.graph.node for name in node.input}
        made = [name for node in self.graph.node for name in node.output]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        if any(node.domain == "com.microsoft" for node in self.graph.node):
            opsets.append(helper.make_opsetid("com.microsoft", 1))
        model = helper.make_model(
            self.graph, opset_imports=opsets, functions=self.functions, ir_version=10
        )
        for name in outputs or [name for name in made if name not in read]:
            model.graph.output.add(name=name)
        return model

    def check(self, *more_feeds, outputs=None, rtol=1e-5, atol=1e-5, reference=False):
        """Compare every output, for the inputs' own arrays and then for each of `more_feeds`.

        With `reference`, the oracle is ONNX's own evaluator, for what ONNX Runtime lacks.
        """
        import onnxruntime
        from onnx.reference import ReferenceEvaluator

        model = self.model(outputs)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        if reference:
            oracle = ReferenceEvaluator(model)
        else:
            oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
        faults = []
        with nnkiln.load(nnkiln.compile(model, self.folder / "model.so")) as net:
            for changed in {}, *more_feeds:
                feeds = {**self.feeds, **changed}
                rows = zip(model.graph.output, net.run(feeds), oracle.run(None, feeds), strict=True)
                for output, ours, expected in rows:
                    try:
                        if expected.dtype.kind == "f":
                            np.testing.assert_allclose(ours, expected, rtol, atol, strict=True)
                        else:
                            np.testing.assert_array_equal(ours, expected, strict=True)
                    except AssertionError as error:
                        faults.append(f"{output.name}: {error}")
        assert not faults, "\n".join(faults)

    def check_fails(self, changed, message):
        """After `check`, see that a run with some inputs changed ends with an error."""
        with nnkiln.load(self.folder / "model.so") as net, pytest.raises(nnkiln.Error) as caught:
            net.run({**self.feeds, **changed})
        assert message in str(caught.value)

    def kernels(self, node):
        """After `check`, return the names of the kernels that compute a node."""
        steps = read_description(self.folder / "model.so").steps
        return [step.schedule for step in steps if any(f'"{node}"' in s for s in step.sources)]


@pytest.fixture
def sketch(tmp_path):
    return lambda opset=21: Sketch(opset, tmp_path)
