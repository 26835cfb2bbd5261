"""Files as people really have them: odd but valid ones work, and the rest say what they are."""

import gzip
import io
import json
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.frontends.onnx.reading import read_model_and_data
from nnkiln.runtime.errors import Error, ReturnCode

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
WEB_PAGE = b'\n\n<!DOCTYPE html>\n<html lang="en"><head><title>model.onnx at main</title>'
NAMES = (
    *("a.b", "a_b", "a:b", "A_B", "7", "int", " ", "/x/y:0", "../up", "a,b", "a=b", "file"),
    *('say "hi"', "back\\slash\\", "*/ /*", "??/", "%s %n {0}", "new\nline", "[/b]", "权重", "🙂"),
    "x" * 5000,
)


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(model, *fragments):
    with pytest.raises(Error) as caught:
        read_graph(model)
    assert caught.value.code == ReturnCode.INVALID_FILE
    for fragment in fragments:
        assert fragment in str(caught.value)


def holding(path, stored):
    """Write a model whose only output is one stored tensor, called "w"."""
    graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name="w")])
    is_dense = isinstance(stored, TensorProto)
    (graph.initializer if is_dense else graph.sparse_initializer).append(stored)
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(helper.make_model(graph).SerializeToString())
    return path


def weight_in(path):
    return read_graph(path).outputs["w"].data


def external(dims=WEIGHT.shape, dtype=TensorProto.FLOAT, **entries):
    stored = TensorProto(name="w", data_type=dtype, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        stored.external_data.add(key=key, value=str(value))
    return stored


def sparse(indices, dims=(2, 3), name="w"):
    values = numpy_helper.from_array(np.array([5, 7], np.float32), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims)


def test_an_untidy_model_in_an_untidy_place(sketch, tmp_path):
    m = sketch()
    x = m.input(m.normal(2, 3), [-1, None], "x")
    y = m.input(m.normal(5, 3), ["?", "past + 1 */"], "y")
    m.input(m.normal(4), name="unused")
    m.graph.sparse_initializer.append(sparse([1, 2], [3], "sparse"))
    joined = m.Add(m.Concat(x, y, axis=0), "sparse")
    product = m.MatMul(m.Relu(joined), m.normal(3, 300))
    shifted = m.Add(product, m.Constant(value=numpy_helper.from_array(m.normal(300))))
    model = m.model([shifted, joined, shifted, "constant0"])
    graph = model.graph
    graph.input.insert(0, helper.make_tensor_value_info("constant0", TensorProto.FLOAT, [3, 300]))
    graph.node.reverse()
    for node in graph.node:
        node.name = ""
    path = tmp_path / "modèles 'à' $HOME; -l, 模型" / "Net v1.2 (final).ONNX"
    path.parent.mkdir()
    options = {"location": "poids é..bin", "convert_attribute": True}
    onnx.save(model, path, "protobuf", save_as_external_data=True, **options)
    reference = path.with_name("reference.onnx")
    reference.write_bytes(path.read_bytes())
    # ONNX Runtime refuses these, so it is given the model without them.
    graph.value_info.append(helper.make_tensor_value_info(product, TensorProto.INT8, [9]))
    graph.value_info.append(helper.make_tensor_value_info("gone", TensorProto.STRING, []))
    graph.output[1].CopyFrom(helper.make_tensor_value_info(joined, TensorProto.INT64, [1, 1, 1]))
    path.write_bytes(model.SerializeToString())

    library = path.with_name("-lib ü 'x'.so")
    command("compile", path, "-o", library)
    assert command("verify", reference, library, "--shape", "x=2x3", "--shape", "y=5x3")["passed"]
    with nnkiln.load(library) as net:
        assert [tensor.name for tensor in net.inputs] == ["x", "y", "unused"]
        first, rows, again, _ = net.run(m.feeds)
    np.testing.assert_array_equal(again, first)
    np.testing.assert_array_equal(rows, np.vstack([m.feeds[x], m.feeds[y]]) + np.float32([0, 5, 7]))


def test_any_characters_in_names(sketch, tmp_path):
    m = sketch()
    for name in NAMES:
        x = m.input(m.normal(3), [name], name)
        m.graph.node.append(helper.make_node("Neg", [x], [f"-{name}"], name))
    m.check()
    path, given, saved = (tmp_path / name for name in ("names.onnx", "in.npz", "out.npz"))
    onnx.save(m.model(), path)
    with zipfile.ZipFile(given, "w") as archive:
        for name, array in m.feeds.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    command("run", tmp_path / "model.so", "--inputs", given, "-o", saved)
    with np.load(saved) as results:
        for name in NAMES:
            np.testing.assert_array_equal(results[f"-{name}"], -m.feeds[name])
    facts = command("inspect", path, "--output-names=-a\\,b,-权重", "--shape", "a=b=7")
    assert [port["name"] for port in facts["outputs"]] == ["-a,b", "-权重"]
    assert facts["inputs"][NAMES.index("a=b")]["shape"] == [7]


def test_names_that_are_not_utf8_are_escaped(sketch, tmp_path):
    m = sketch()
    m.Add(m.input(m.normal(3), ["@@"], "@@x"), m.normal(1))
    content = m.model().SerializeToString().replace(b"@@", b"\xe9\xe8")
    (tmp_path / "m.onnx").write_bytes(content.replace(b"constant", b"constan\xff"))
    ((name, tensor),) = read_graph(tmp_path / "m.onnx").inputs.items()
    assert (name, str(tensor)) == (r"\xe9\xe8x", r"float32[\xe9\xe8]")


def test_output_names_cut_a_model_short(sketch, tmp_path):
    m = sketch()
    x = m.random(2, 3)
    first, second = m.Split(m.Relu(x), axis=0, num_outputs=2, outputs=2)
    m.Decode(first, second, m.normal(3), domain="local")
    path = tmp_path / "model.onnx"
    onnx.save(m.model(), path)
    names = [second, x, "constant0", "Relu0"]
    options = "--output-names", ",".join(names[:3]), "--output-names", names[3]
    report = command("verify", path, *options)
    assert report["passed"]
    assert [output["name"] for output in report["outputs"]] == names


@pytest.mark.parametrize(
    "entries",
    [
        {"offset": 3, "length": 24},
        {"offset": 3},
        {"offset": 3, "length": 0, "checksum": "0"},
        {"offset": 3, "location": "./data/link"},
    ],
)
def test_external_data(tmp_path, entries):
    (tmp_path / "data").mkdir()
    (tmp_path / "w.bin").write_bytes(b"abc" + WEIGHT.tobytes() + b"more")
    (tmp_path / "data" / "link").symlink_to("../w.bin")
    path = holding(tmp_path / "m.onnx", external(**{"location": "w.bin", **entries}))
    np.testing.assert_array_equal(weight_in(path), WEIGHT, strict=True)


def test_a_download_cache_links_both_files_into_one_store(tmp_path, monkeypatch):
    holding(tmp_path / "blobs" / "1", external(location="m.onnx_data"))
    WEIGHT.tofile(tmp_path / "blobs" / "2")
    (tmp_path / "snapshot").mkdir()
    monkeypatch.chdir(tmp_path / "snapshot")
    for name, blob in ("m.onnx", "1"), ("m.onnx_data", "2"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    np.testing.assert_array_equal(weight_in("m.onnx"), WEIGHT)


def test_external_data_past_four_gigabytes(tmp_path):
    with (tmp_path / "w.bin").open("wb") as file:
        file.seek(2**32 + 8)  # a hole, which takes no room
        file.write(WEIGHT.tobytes())
    path = holding(tmp_path / "m.onnx", external(location="w.bin", offset=2**32 + 8))
    np.testing.assert_array_equal(weight_in(path), WEIGHT)
    refusal(tmp_path / "w.bin", "over 2 GB", "external data")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside"}, "goes up a folder"),
        ({"location": "folder/../../outside"}, "goes up a folder"),
        ({"location": "{}/outside"}, "absolute path"),
        ({"location": "link"}, "is a link to"),
        ({"location": "up/outside"}, "is a link to"),
        ({"location": "up/model2/w.bin"}, "is a link to"),
        ({"location": "loop"}, "there is no file"),
        ({"location": "missing"}, "there is no file"),
        ({"location": "folder"}, "there is no file"),
        ({"location": "pipe"}, "there is no file"),
        ({"location": ""}, "is no file's name"),
        ({"location": "w.bin\0"}, "is no file's name"),
        ({"location": "w" * 5000}, "too long"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"location": "page"}, "HTML"),
        ({"offset": -4}, "no count of bytes"),
        ({"offset": "1e1"}, "no count of bytes"),
        ({"length": -24}, "no count of bytes"),
        ({"offset": 4}, "takes 24 bytes from offset 4"),
        ({"offset": 2**64}, "has 24 in all"),
        ({"length": 20}, "length is 20 bytes, and its shape takes 24"),
        ({"length": 2**40}, "its shape takes 24"),
        ({"dims": [2**40, 2**40]}, "has 24 in all"),
        ({"dims": [-2, -3]}, "negative shape"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    home = tmp_path / "model"
    (home / "folder").mkdir(parents=True), (tmp_path / "model2").mkdir()
    for name in "outside", "model/w.bin", "model2/w.bin":
        WEIGHT.tofile(tmp_path / name)
    for name, target in ("link", "../outside"), ("up", ".."), ("loop", "loop"):
        (home / name).symlink_to(target)
    os.mkfifo(home / "pipe")
    (home / "pointer").write_bytes(LFS_POINTER), (home / "page").write_bytes(WEB_PAGE)
    entries = {**entries, "location": entries.get("location", "w.bin").format(tmp_path)}
    refusal(holding(home / "m.onnx", external(**entries)), 'initializer "w"', message)


def test_any_byte_but_zero_is_true(tmp_path):
    stored = TensorProto(name="w", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\2\xff")
    assert weight_in(holding(tmp_path / "m.onnx", stored)).tobytes() == b"\0\1\1"


def test_sparse_initializers(tmp_path):
    path = tmp_path / "m.onnx"
    for indices in [1, 5], [[0, 1], [1, 2]]:
        assert weight_in(holding(path, sparse(indices))).tolist() == [[0, 5, 0], [0, 0, 7]]
    for indices in [1, 6], [-1, 2], [1], [[0, 1], [0, 3]], [[0], [1]], [1.0, 2.0]:
        refusal(holding(path, sparse(indices)), 'initializer "w"', "indices do not fit")
    for shape in [2**40, 2**40], [2**30], [0, 2**62]:
        with pytest.raises(nnkiln.Error, match=r"is sparse, with the shape .* store it densely"):
            read_graph(holding(path, sparse([1, 5], shape)))


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, b"\x80\x02}q\x00.")
    return content.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def legacy_checkpoint(protocol):
    return b"".join(pickle.dumps(x, protocol) for x in (0x1950A86A20F9469CFC6C, 1001, Trap()))


IMPOSTORS = {
    "lfs": (LFS_POINTER, "Git LFS pointer; fetch the file with: git lfs pull"),
    "page": (WEB_PAGE, "HTML"),
    "bare page": (b"\xef\xbb\xbf<!-- hi -->\n<HTML><body>404</body></HTML>", "HTML"),
    "xml": (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML page"),
    "torch": (zipped("net/data.pkl", "net/version"), "PyTorch checkpoint (zip)"),
    "torchscript": (zipped("net/data/0", "net/code/m.py"), "PyTorch checkpoint (zip)"),
    "legacy": (legacy_checkpoint(2), "PyTorch checkpoint (legacy pickle)"),
    "framed": (legacy_checkpoint(4), "PyTorch checkpoint (legacy pickle)"),
    "pickle": (pickle.dumps(Trap()), "Python pickle"),
    "zip": (zipped("model.onnx"), "zip archive"),
    "gzip": (gzip.compress(b"model", mtime=0), "gzip archive"),
    "safetensors": (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
    "text": (b"Entry not found", "15 bytes"),
    "empty": (b"", "(0 bytes) holds no ONNX graph"),
}


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_another_kind_of_file_is_named(tmp_path, kind):
    (content, message), path = IMPOSTORS[kind], tmp_path / "model.onnx"
    path.write_bytes(content)
    refusal(path, str(path), message)
    for name in "compile", "verify", "inspect", "bench":
        options = ["-o", str(tmp_path / "m.so")] if name == "compile" else []
        result = CliRunner().invoke(app, [name, str(path), *options], catch_exceptions=False)
        assert result.exit_code == 1
        assert "".join(message.split()) in "".join(result.output.split())


def test_a_file_cut_anywhere_is_refused(sketch, tmp_path):
    m = sketch()
    m.Add(m.random(4), m.normal(4))
    model, path = m.model(), tmp_path / "model.onnx"
    del model.opset_import[1:]
    content = model.SerializeToString()
    for size in range(len(content)):
        path.write_bytes(content[:size])
        refusal(path, "again")


def test_weights_are_found_however_the_fields_are_laid_out(tmp_path):
    """Protobuf merges repeated messages, keeps the last `raw_data`, and skips unknown fields."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content) & 127 | 128, len(content) >> 7]) + content

    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[2, 3] x) => (float[2, 3] y) <float[1] plain = {2}>
        { a = Mul (x, plain)  b = Add (a, first)  y = Sub (b, second) }""")
    first, second = (numpy_helper.from_array(WEIGHT, name) for name in ("first", "second"))
    replaced = second.SerializeToString() + field(9, (WEIGHT * 3).tobytes())
    unknown = b"\xf8\x07\x81\x01" + b"\xfd\x07" + bytes(4) + b"\xf9\x07" + bytes(8)
    more = field(5, unknown + first.SerializeToString()) + unknown + field(5, replaced)
    path = tmp_path / "model.onnx"
    path.write_bytes(field(7, more) + unknown + model.SerializeToString())
    parsed, data = read_model_and_data(path)
    assert [x.raw_data for x in parsed.graph.initializer] == [b""] * 3 and data["plain"] is None
    with nnkiln.load(nnkiln.compile(path, tmp_path / "model.so")) as net:
        np.testing.assert_array_equal(net.run([WEIGHT + 1])[0], np.full((2, 3), 2))


def test_a_file_of_countless_fields_is_left_to_protobuf(tmp_path):
    model = onnx.parser.parse_model("g (float[3] x) => (float[3] y) { y = Add (x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT[0], "w"))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString() + b"\x08\x0a" * 10**7)
    parsed, data = read_model_and_data(path)
    assert (parsed.graph.initializer[0].raw_data, data) == (WEIGHT[0].tobytes(), {})


def test_a_segment_of_a_tensor_is_not_taken_for_the_whole(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[3] x) => (float[3] y) { y = Add (x, w) }""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT[0], "w"))
    model.graph.initializer[0].segment.begin = 3
    onnx.save(model, path := tmp_path / "model.onnx")
    refusal(path, "only a segment")
