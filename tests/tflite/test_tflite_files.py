"""Files as they come: their weights, shapes and names, and what is wrong with them."""

import contextlib
import sys

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.options import CompileOptions
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.nnrt import ReturnCode
from tflite_families import sparse
from tflite_files import VALID, File, options, schema, window


def small_model():
    f = File()
    x = f.input((1, 5, 4, 3), name="image", dynamic=(0, 1))
    weights = [f.constant((4, 3, 3, 3)), f.constant((4,))]
    features = f.op("CONV_2D", [x, *weights], window("Conv2D", strides=(2, 2)), name="features")
    shape = f.op("SHAPE", [x], options("Shape", out_type=2), dtype="int32")
    batch = f.op("STRIDED_SLICE", [shape, [0], [1], [1]], options("StridedSlice"))
    rows = f.op("CONCATENATION", [batch, [-1]], options("Concatenation"))
    f.output(f.op("TANH", [f.op("RESHAPE", [features, rows])], name="y"))
    return f


def refusal(f, folder, **settings):
    with pytest.raises(nnkiln.Error) as caught:
        read_graph(f.save(folder / "model.tflite"), CompileOptions(**settings))
    return caught.value


def test_a_shape_signature_leaves_extents_dynamic(tmp_path):
    f = small_model()
    size = f.op("SHAPE", [0], options("Shape", out_type=2), dtype="int32")
    doubled = f.op("MUL", [size, [1, 2, 2, 1]], options("Mul"))
    table = window("TransposeConv", strides=(2, 2))
    f.case("TRANSPOSE_CONV", [doubled, f.constant((3, 2, 2, 3)), 0], table, like=2)
    count = f.op("REDUCE_PROD", [size, [0]], options("Reducer", keep_dims=True))
    halves = f.op("CONCATENATION", [f.op("FLOOR_DIV", [count, [2]]), [2]], options("Concatenation"))
    f.case("RESHAPE", [0, halves])
    library = nnkiln.compile(f.save(tmp_path / "MODEL.TFLITE"), tmp_path / "model.so")
    with nnkiln.load(library) as net:
        assert net.inputs[0].shape == ("image_0", "image_1", 4, 3)
    assert not read_graph(tmp_path / "MODEL.TFLITE").sync_points
    for shape in (1, 5, 4, 3), (3, 8, 4, 3):
        f.feed[0] = f.draw(shape)
        assert f.differences(library) == []


def test_data_may_decide_extents(tmp_path):
    f = File()
    x, size = f.input((1, 4, 5, 2)), f.input([2, 3], "int32")
    whole = f.op("CONCATENATION", [[1], size, [2]], options("Concatenation"))
    f.case("SLICE", [x, f.input([0, 1, 2, 0], "int32"), whole])
    f.case("RESIZE_BILINEAR", [x, size], options("ResizeBilinear"))
    f.case("PAD", [x, f.op("PACK", [whole, whole], options("Pack", values_count=2, axis=1))])
    f.case("TILE", [x, whole])
    f.case("RANGE", [np.int32(1), f.input(6, "int32"), np.int32(2)])
    f.case("TOPK_V2", [x, f.input(1, "int32")], dtype=["float32", "int32"])
    library = f.compile(tmp_path)
    assert f.differences(library) == []
    f.feed[size] = np.int32([3, 1])
    assert f.differences(library) == []
    f.feed[size] = np.int32([4, 1])
    with pytest.raises(nnkiln.Error, match="reach 5 on axis 1"):
        f.differences(library)


def test_shapes_and_output_names_narrow_a_model(tmp_path):
    path = small_model().save(tmp_path / "without_a_suffix")
    graph = read_graph(
        path, CompileOptions(shapes={"image": (2, 7, 4, 3)}, output_names=["features"])
    )
    assert {name: y.shape for name, y in graph.outputs.items()} == {"features": (2, 4, 2, 4)}
    assert 'did you mean "features"' in str(
        refusal(small_model(), tmp_path, output_names=["feature"])
    )


def test_to_relax_takes_a_file(tmp_path):
    module = nnkiln.to_relax(small_model().save(tmp_path / "model.tflite"))
    assert len(module["main"].params) == 1


def test_names_are_made_unique(tmp_path):
    f = File()
    a, b = f.input((2,), name="x"), f.input((2,), name="x")
    y = f.op("SUB", [a, b], name="")
    f.output(y, y, a)
    graph = read_graph(f.save(tmp_path / "model.tflite"))
    assert [*graph.inputs, *graph.outputs] == ["x", "x_1", "tensor_2", "tensor_2_1", "x"]


def test_weights_in_every_form(tmp_path):
    f, table = File(), options("FullyConnected")
    x, wanted = f.input((3, 8)), []
    for dtype, block in ("float32", 4), ("float16", 1):
        wanted.append(f.draw((5, 8), dtype) * f.draw((5, 8 // block), "bool").repeat(block, 1))
        weight = f.op("DENSIFY", [sparse(f, wanted[-1], block)])
        weight = f.op("DEQUANTIZE", [weight], dtype="float32") if block == 1 else weight
        f.graph.tensors[weight].shape = [5, 8]
        f.case("FULLY_CONNECTED", [x, weight, None], table)
    scales, levels = f.random.uniform(0.1, 1, 5), f.random.integers(-7, 8, (5, 8))
    wanted += [levels * scales[:, None]] * 2
    f.case("FULLY_CONNECTED", [x, f.constant(levels, "int8", (scales, 0)), None], table)
    nibbles = f.constant(levels[:, ::2] & 15 | (levels[:, 1::2] & 15) << 4, "uint8", (scales, 0))
    f.graph.tensors[nibbles].type, f.graph.tensors[nibbles].shape = schema.TensorType.INT4, [5, 8]
    f.case("FULLY_CONNECTED", [x, nibbles, None], table)

    # As in a model of over 2 GB, the weights follow the flatbuffer.
    tail, start = b"", 4096
    for buffer in f.model.buffers[1:]:
        buffer.offset, buffer.size = start + len(tail), len(buffer.data)
        tail, buffer.data = tail + buffer.data.tobytes().ljust(256, b"\0"), None
    path = tmp_path / "model.tflite"
    path.write_bytes(f.content().ljust(start, b"\0") + tail)
    library = nnkiln.compile(path, tmp_path / "model.so")
    with nnkiln.load(library) as net:
        for found, weight in zip(net.run([f.feed[x]]), wanted, strict=True):
            np.testing.assert_allclose(found, f.feed[x] @ weight.T.astype(float), atol=1e-5)
    assert nnkiln.verify(path, library).passed
    path.write_bytes(path.read_bytes()[:-250])
    with pytest.raises(nnkiln.Error, match="is cut short"):
        read_graph(path)


def test_padding_joins_a_convolution_only_if_it_is_zeros_around_the_image(tmp_path):
    f = File()
    around, table = [[0, 0], [4, 1], [0, 5], [0, 0]], window("Conv2D", VALID, (2, 1))
    x, bias = f.input((1, 6, 5, 4)), f.constant((4,))
    for padded, channels in (
        (f.op("PAD", [x, around]), 4),
        (f.op("PADV2", [x, around, f.constant(1)]), 4),
        (f.op("PAD", [x, [[0, 0], [1, 1], [1, 1], [1, 0]]]), 5),
    ):
        f.case("CONV_2D", [padded, f.constant((4, 3, 3, channels)), bias], table)
    padded = f.op("PAD", [f.input((1, 6, 5, 4), "int8", (0.5, 9)), around])
    weights = [f.constant((1, 3, 3, 4), "int8", (0.5, 0)), f.constant((4,), "int32", (0.25, 0))]
    table = window("DepthwiseConv2D", depth_multiplier=1)
    f.case("DEPTHWISE_CONV_2D", [padded, *weights], table, quant=(64, 0))
    assert f.differences(f.compile(tmp_path), steps=1) == []
    graph = simplify(read_graph(tmp_path / "model.tflite"))
    assert [node.operator.name for node in graph.nodes].count("pad") == 2


def test_all_the_operators_that_are_not_supported_are_named_at_once(tmp_path):
    f = File()
    early = f.op("TANH", [f.input((2,))], name="early")
    y = f.op("Warp", [f.op("Warp", [early], name="a")], name="b")
    f.output(f.op("LSH_PROJECTION", [y], name="c"))
    error = refusal(f, tmp_path)
    assert error.code == ReturnCode.UNSUPPORTED
    assert 'Warp (a custom operator): nodes "a", "b"\n  LSH_PROJECTION: node "c"' in str(error)
    assert list(
        read_graph(tmp_path / "model.tflite", CompileOptions(output_names=["early"])).outputs
    ) == ["early"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda f, x: f.op("ADD", [x]), r"input 1 \(b\) is missing"),
        (lambda f, x: f.op("ABS", [x, x]), "takes at most 1"),
        (lambda f, x: f.op("ABS", [x], dtype="int32"), "is declared as int32"),
        (lambda f, x: f.op("ABS", [f.tensor("float32")]), "no input, constant or earlier result"),
        (lambda f, x: f.op("ABS", [f.tensor("string")]), "is string; the supported dtypes"),
        (lambda f, x: f.op("CONV_2D", [x, x]), "its options lack padding"),
        (lambda f, x: f.op("ADD", [x, x], options("Add", fused_activation_function=4)), "fused"),
        (
            lambda f, x: f.op("TRANSPOSE", [x, f.input([1, 0], "int32")]),
            "the order depends on the data of an input",
        ),
        (lambda f, x: f.constant((2, 3), "int8", ([1, 2], 0, 1)), "2 scales for axis 1"),
    ],
)
def test_a_wrong_node_is_explained(build, message, tmp_path):
    f = File()
    f.output(build(f, f.input((2, 3))))
    with pytest.raises(nnkiln.Error, match=message):
        read_graph(f.save(tmp_path / "model.tflite"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04....", "zip archive"),
        (small_model().content()[:700], "cut short"),
    ],
)
def test_a_file_that_is_no_model_is_told_apart(content, message, tmp_path):
    (tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(nnkiln.Error, match=message) as caught:
        read_graph(tmp_path / "model.tflite")
    assert caught.value.code == ReturnCode.INVALID_FILE


def test_damage_anywhere_raises_nothing_but_our_error(tmp_path):
    content, random, path = small_model().content(), np.random.default_rng(0), tmp_path / "m.tflite"
    read = 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.choice([0, 1, 3, 128, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(nnkiln.Error):
            read += bool(read_graph(path))
    assert 0 < read < 300


def test_without_the_schema_package_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    assert 'pip install "nnkiln[tflite]"' in str(refusal(small_model(), tmp_path))


def test_convolutions_of_one_cell_take_their_cheaper_forms(tmp_path):
    f, table = File(), window("Conv2D")
    x = f.input((2, 3, 4, 8))
    for kind, sides, filters in ("Bilinear", [6, 9], 4), ("NearestNeighbor", [2, 2], 5):
        name = "RESIZE_BILINEAR" if kind == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
        resized = f.op(name, [x, sides], options(f"Resize{kind}"))
        f.case("CONV_2D", [resized, f.constant((filters, 1, 1, 8)), f.constant((filters,))], table)
    table = window("DepthwiseConv2D", depth_multiplier=1)
    f.case("DEPTHWISE_CONV_2D", [x, f.constant((1, 1, 1, 8)), f.constant((8,))], table)
    assert f.differences(f.compile(tmp_path)) == []
    nodes = simplify(read_graph(tmp_path / "model.tflite")).nodes
    shapes = [node.output.shape for node in nodes if node.operator.name == "correlate"]
    assert shapes == [(2, 3, 4, 4), (2, 2, 2, 5)]


def test_metadata_that_is_text_reaches_the_library(tmp_path):
    file = File()
    file.output(file.op("TANH", [file.input((1, 4))]))
    file.model.metadata = []
    for name, content in ("min_runtime_version", b"1.5.0\0\0"), ("table", b"\x08\0\0\0M001"):
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer, buffer.data = name, len(file.model.buffers), list(content)
        file.model.metadata.append(entry)
        file.model.buffers.append(buffer)
    assert nnkiln.load(file.compile(tmp_path)).metadata == {"min_runtime_version": "1.5.0"}
