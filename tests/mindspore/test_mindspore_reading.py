"""What is refused, and in which words."""

import struct

import numpy as np
import pytest
from flatbuffers.table import Table

import nnkiln
from mindspore_files import TAGS, File
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.frontends.mindspore.schema import META_GRAPH
from nnkiln.compiler.options import CompileOptions
from nnkiln.runtime.errors import ReturnCode


def product(**weight):
    f = File()
    x = f.op("Neg", [f.input((2, 4), name="x")])
    f.output(f.op("MatMulFusion", [x, f.constant((4, 3), name="w", **weight)]))
    return f


def refusal(f, folder, code=ReturnCode.UNSUPPORTED):
    path = folder / "model.ms"
    path.write_bytes(f if isinstance(f, bytes) else f.content())
    with pytest.raises(nnkiln.Error) as caught:
        read_graph(path)
    assert caught.value.code == code
    return str(caught.value)


def test_tags_have_the_formats_numbers():
    numbers = {"Abs": 1, "Conv2DFusion": 35, "MatMulFusion": 89, "Custom": 191, "FillV2": 221}
    assert {name: TAGS[name] for name in numbers} == numbers


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        ({"weightQuantCompressType": 3}, "is compressed (FSE)"),
        ({"enableHuffmanCode": True}, "is compressed (Huffman"),
        ({"quantClusters": [0.5]}, "is compressed (k-means"),
        ({"dtype": "int8", "quantParams": [{"numBits": 4}]}, "is compressed (packed into 4 bits)"),
        ({"externalData": [{}]}, "has its data in an external file"),
        ({"dataType": 12}, "is of type 12"),
    ],
)
def test_a_weight_that_is_not_plain(weight, words, tmp_path):
    assert f'(MatMulFusion): tensor "w" {words}' in refusal(product(**weight), tmp_path)


@pytest.mark.parametrize(
    ("root", "words"),
    [({"obfuscate": True}, "is obfuscated"), ({"subGraph": [{}, {}]}, "has 2 subgraphs")],
)
def test_a_graph_that_is_not_plain(root, words, tmp_path):
    f = product()
    f.graph |= root
    assert words in refusal(f, tmp_path)


def test_a_training_graph_can_be_cut_short(tmp_path):
    f = product()
    f.op("BiasAddGrad", [f.input((2,))])
    assert "a training graph: it uses BiasAddGrad" in refusal(f, tmp_path)
    graph = read_graph(tmp_path / "model.ms", CompileOptions(output_names=["Neg#0:0"]))
    assert graph.outputs["Neg#0:0"].shape == (2, 4)


def test_a_vendors_blob_and_other_primitives(tmp_path):
    f = File()
    f.output(f.op("Custom", [f.input((2,))], type="ThirdPartyModel"))
    assert "ThirdPartyModel: an offline model, which is a vendor's blob" in refusal(f, tmp_path)
    f = File()
    f.output(f.op("Mfcc", [f.op("Custom", [f.input((2,))], type="Mine")]))
    message = refusal(f, tmp_path)
    assert (
        'Custom (of the type Mine): node "Custom#0"' in message and 'Mfcc: node "Mfcc#1"' in message
    )


def test_files_without_the_mark(tmp_path):
    content, bad = product().content(), ReturnCode.INVALID_FILE
    assert "has MindSpore Lite's schema of 2020" in refusal(
        content.replace(b"MSL2", bytes(4)), tmp_path
    )
    assert "Git LFS pointer" in refusal(b"version https://git-lfs.github.com/spec", tmp_path, bad)
    assert '(0 bytes) lacks the mark "MSL2"' in refusal(b"", tmp_path, bad)
    assert "cut short or damaged" in refusal(content[: len(content) // 2], tmp_path, bad)
    with pytest.raises(nnkiln.Error, match="a MindSpore Lite model; give it by its path"):
        read_graph(content)


def test_damaged_graphs(tmp_path):
    def damaged(change):
        f = product()
        change(f.graph["nodes"], f.graph["allTensors"])
        return refusal(f, tmp_path, ReturnCode.INVALID_FILE)

    assert "has a cycle" in damaged(lambda nodes, _: nodes[0].update(inputIndex=[3]))
    assert "refers to tensor 9, and has 4" in damaged(
        lambda nodes, _: nodes[0].update(inputIndex=[9])
    )
    assert "already defined" in damaged(lambda nodes, _: nodes[1].update(outputIndex=[1]))
    assert "input 1 (b) is missing" in damaged(lambda nodes, _: nodes[1].update(inputIndex=[1]))
    assert "48 bytes and needs 64" in damaged(lambda _, tensors: tensors[2].update(dims=[4, 4]))
    assert '"w" is no input, constant' in damaged(lambda _, tensors: tensors[2].pop("data"))


def test_offsets_that_all_lead_to_one_long_vector(tmp_path):
    f = File()
    f.output(f.constant(np.zeros(9999)))
    for _ in range(76):
        f.tensor("float32")
    content = bytearray(f.content())
    root = Table(content, struct.unpack_from("<I", content)[0])
    start = root.Vector(root.Offset(4 + 2 * list(META_GRAPH).index("allTensors")))
    (first,) = struct.unpack_from("<I", content, start)
    struct.pack_into("<77I", content, start, *(first - 4 * i for i in range(77)))
    assert "damaged" in refusal(bytes(content), tmp_path, ReturnCode.INVALID_FILE)


def test_scales_that_cannot_be_used(tmp_path):
    f = product(dtype="int8", quant=([0.1] * 4, 0))
    assert "4 scales for axis 1 of [4, 3]" in refusal(f, tmp_path, ReturnCode.INVALID_FILE)
    f = File()
    f.output(f.op("Neg", [f.input((2,), "int8", (0.1, 245))]))
    assert "the zero point 245" in refusal(f, tmp_path)


def test_nodes_may_be_in_any_order_and_an_unknown_rank_can_be_given(tmp_path):
    f = product()
    f.graph["nodes"].reverse()
    f.graph["allTensors"][0]["dims"] = [-1]
    graph = read_graph(f.save(tmp_path / "named.bin"), CompileOptions(shapes={"x": (5, 2, 4)}))
    assert [y.shape for y in graph.outputs.values()] == [(5, 2, 3)]


@pytest.mark.parametrize(("version", "axis"), [("1.5.0", 0), ("2.2.0.20231129", 3)])
def test_a_transposed_convolutions_scales_moved_with_the_version(version, axis, tmp_path):
    f, count = File(), (2, 1, 1, 3)[axis]
    weight = f.constant((2, 1, 1, 3), "int8", ([0.1] * count, 0))
    f.output(f.op("Conv2dTransposeFusion", [f.input((1, 4, 4, 2)), weight], group=1))
    f.graph["version"] = f"MindSpore Lite {version}"
    assert [y.shape for y in read_graph(f.save(tmp_path / "m.ms")).outputs.values()] == [
        (1, 4, 4, 3)
    ]
