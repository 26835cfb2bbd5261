"""What LiteRT does that the schema does not say, and the signatures and external buffers."""

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.driver import read_graph
from tflite_files import File, options, schema, window
from tflite_stateful import subgraph


def test_casts_saturate_and_a_dynamic_one_broadcasts(tmp_path):
    f = File()
    x = f.input([np.nan, np.inf, -np.inf, -1.5, 3e9, -3e9, 1e19, 255.9, 256.2, 2**31])
    for dtype in "uint8", "int16", "int32", "uint32", "int64":
        f.case("CAST", [x], dtype=dtype)
    a, b = (f.input((n, 2, 2), dynamic=(0,)) for n in (1, 3))
    f.case("ADD", [a, b], options("Add"))
    f.case("BATCH_MATMUL", [a, b], options("BatchMatMul"))
    library = f.compile(tmp_path)
    assert f.differences(library) == []
    f.feed[a], f.feed[b] = f.feed[b], f.feed[a]
    assert f.differences(library) == []


def test_uint8_weights_of_float_data_are_signed(tmp_path):
    f = File()
    weight = f.constant(f.draw((4, 16), "int8").view("uint8"), "uint8", (0.01, 0))
    whole = f.random.integers(-127, 128, (2, 16))
    whole[:, 0] = 127  # so that LiteRT's rounding of the data to 8 bits changes nothing
    f.case("FULLY_CONNECTED", [f.input(whole), weight, None], options("FullyConnected"))
    f.case("EMBEDDING_LOOKUP", [f.input([3, 0], "int32"), weight], dtype="float32")
    assert f.differences(f.compile(tmp_path)) == []


def test_int16_layers_are_litert_s_to_the_bit(tmp_path):
    f = File()
    x, scales = f.input((1, 6, 6, 4), "int16", (1e-4, 0)), np.float32([0.011, 0.007, 0.013])
    weights = [
        f.constant((3, 3, 3, 4), "int8", (scales, 0)),
        f.constant([9e4, -7e5, 3], "int64", (scales * np.float32(1e-4), 0)),
    ]
    y = f.case("CONV_2D", [x, *weights], window("Conv2D"), quant=(7e-4, 0))
    y = f.case("LEAKY_RELU", [y], options("LeakyRelu", alpha=0.2), quant=(6e-4, 0))
    weight = f.constant((16, 12), "int8", (0.0123, 0))
    y = f.case("FULLY_CONNECTED", [y, weight, None], options("FullyConnected"), quant=(3e-3, 0))
    f.case("QUANTIZE", [y], dtype="int32", quant=(7.5e-4, 5))
    assert f.differences(f.compile(tmp_path)) == []


def two_signatures():
    f = File()
    f.output(f.op("NEG", [f.input((3,), name="first:0")]))
    inner, _, (a, b) = subgraph(f, ("float32", (3,)), ("float32", (3,)))
    inner.output(inner.op("SUB", [a, b]))
    f.model.signatureDefs = []
    rows = ("negate", {"x": 0}, {"y": 1}), ("subtract", {"less": 1, "total": 0}, {"total": 2})
    for index, (key, *sides) in enumerate(rows):
        inputs, outputs = ([schema.TensorMapT(*port) for port in side.items()] for side in sides)
        f.model.signatureDefs.append(schema.SignatureDefT(inputs, outputs, key, index))
    return f


def test_a_signature_is_chosen_by_name(tmp_path):
    path = two_signatures().save(tmp_path / "model.tflite")
    library = nnkiln.compile(path, tmp_path / "model.so", signature="subtract")
    with nnkiln.load(library) as net:
        assert [x.name for x in (*net.inputs, *net.outputs)] == ["less", "total", "total"]
        (y,) = net.run({"total": np.float32([5, 5, 5]), "less": np.float32([1, 2, 3])})
    assert y.tolist() == [4, 3, 2]
    assert nnkiln.verify(path, library).passed
    with pytest.raises(nnkiln.Error, match="a peer would run the first subgraph"):
        nnkiln.bench(path, library, against=["litert"])
    with pytest.raises(nnkiln.Error, match='no signature "add"; choose "negate" or "subtract"'):
        nnkiln.compile(path, library, signature="add")


def test_without_a_choice_the_first_is_taken_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match='the signatures "negate", "subtract"'):
        facts = nnkiln.inspect(two_signatures().save(tmp_path / "model.tflite"))
    assert (facts.signatures, facts.inputs[0].name) == (("negate", "subtract"), "first:0")


def external_weight(location, length=24):
    f = File()
    weight = f.tensor("float32", (2, 3))
    f.graph.tensors[weight].externalBuffer = 7
    group, part = schema.ExternalBufferGroupT(), schema.ExternalBufferT()
    group.name, part.id, part.offset, part.length = location, 7, 8, length
    f.model.externalBufferGroups, f.model.externalBuffers = [group], [part]
    f.output(weight)
    return f


def test_external_buffers_are_read_from_the_model_s_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for place in folder, tmp_path:
        np.arange(8, dtype="f").tofile(place / "weights.bin")
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    path = folder / "model.tflite"
    (weight,) = read_graph(external_weight("weights.bin").save(path)).outputs.values()
    assert weight.data.tolist() == [[2, 3, 4], [5, 6, 7]]
    for f, message in (
        (external_weight("../weights.bin"), "goes up a folder"),
        (external_weight("link.bin"), "is a link"),
        (external_weight("absent.bin"), "there is no file"),
        (external_weight("weights.bin", 2**60), "has 32 in all"),
        (external_weight("weights.bin", 20), "has 20 bytes and needs 24"),
    ):
        with pytest.raises(nnkiln.Error, match=message):
            read_graph(f.save(path))
