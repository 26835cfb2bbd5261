"""`compile`, `verify` and `bench` take PyTorch's models, and eager PyTorch is the oracle."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from torch_models import Tagger, assert_close, convnet, encoder, tokens

IMAGE = {0: Dim("batch"), 2: Dim("height", min=8, max=64), 3: Dim.DYNAMIC}


def test_a_transformer_at_several_shapes(tmp_path):
    model, axes = encoder(), {0: "batch", 1: "seq"}
    shapes = dict.fromkeys(tokens(2, 5), axes)
    path = nnkiln.compile(
        model, tmp_path / "m.so", example_inputs=tokens(2, 5), dynamic_shapes=shapes
    )
    net = nnkiln.load(path)
    assert [(y.name, y.shape) for y in net.outputs] == [
        ("last_hidden_state", ("batch", "seq", 32)),
        ("pooler_output", ("batch", 32)),
    ]
    for size in (1, 2), (3, 17), (2, 100):
        feed = tokens(*size)
        for found, expected in zip(net.run(feed), model(**feed).values(), strict=True):
            assert_close(found, expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_model_at_several_shapes(tmp_path, kind):
    model, shapes = Tagger(kind).eval(), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    x = torch.randn(2, 5, 6)
    path = nnkiln.compile(model, tmp_path / "m.so", example_inputs=(x,), dynamic_shapes=shapes)
    for x in torch.randn(1, 1, 6), torch.randn(3, 40, 6):
        assert_close(nnkiln.load(path).run([x])[0], model(x))


def test_a_program_its_file_and_its_onnx_keep_their_bounds(tmp_path):
    model = convnet()
    program = torch.export.export(model, (torch.randn(2, 3, 16, 16),), dynamic_shapes=(IMAGE,))
    torch.export.save(program, tmp_path / "model.pt2")
    for source in program, tmp_path / "model.pt2", torch.onnx.export(program, verbose=False):
        net = nnkiln.load(nnkiln.compile(source, tmp_path / "m.so"))
        x = torch.randn(1, 3, 33, 70)
        assert_close(net.run([x])[0], model(x))
        with pytest.raises(nnkiln.Error, match="64"):
            net.run([torch.randn(1, 3, 65, 16)])
        assert nnkiln.verify(source, tmp_path / "m.so").reference == "PyTorch"
    with pytest.raises(nnkiln.Error, match="was exported for 8 to 64"):
        nnkiln.compile(program, tmp_path / "m.so", shapes=(1, 3, 4, 16))
    file = str(tmp_path / "model.pt2")
    for words in ["inspect"], ["verify"], ["bench", "--against", "torch", "--seconds", "0.01"]:
        result = CliRunner().invoke(app, [*words, file])
        assert result.exit_code == 0, result.output


def test_verify_and_bench_use_eager_pytorch(tmp_path):
    model, examples = convnet(), {"example_inputs": torch.randn(2, 3, 16, 16)}
    library = nnkiln.compile(model, tmp_path / "m.so", **examples)
    result = nnkiln.verify(model, library, **examples)
    assert result.passed and result.input_shapes == {"input": (2, 3, 16, 16)}
    timed = nnkiln.bench(model, library, against=["torch", "onnxruntime"], seconds=0.01, **examples)
    assert list(timed.timings) == ["nnkiln", "torch", "onnxruntime"]
    model[-1].bias.data += 1
    result = nnkiln.verify(model, library, **examples)
    assert not result.passed and "may be from another model" in result.explanation


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x):
        self.calls[0] += 1
        return x + self.calls


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (nn.Dropout, r"drops values .* call \.eval"),
        (lambda: nn.BatchNorm1d(2), r"call \.eval"),
        (lambda: Counting().eval(), 'changes "calls" in place'),
        (lambda: Function(lambda x: x.add_(1) * 2), 'changes "x" in place'),
        (lambda: Function(lambda x: x if x.sum() > 0 else -x), "PyTorch cannot export"),
    ],
)
def test_what_an_export_would_lose_is_refused(tmp_path, make, message):
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(make(), tmp_path / "m.so", example_inputs=(torch.ones(3, 2),))


def test_bad_arguments_and_files(tmp_path):
    with pytest.raises(nnkiln.Error, match="needs example_inputs"):
        nnkiln.compile(nn.ReLU(), tmp_path / "m.so")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "weights.pt2").read_bytes()[:300])
    for name, message in ("weights", r"torch\.export\.save"), ("cut", "whole zip"), ("no", "read"):
        with pytest.raises(nnkiln.Error, match=message):
            nnkiln.compile(tmp_path / f"{name}.pt2", tmp_path / "m.so")
