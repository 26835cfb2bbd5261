"""`torch.compile(backend="nnkiln")` gives eager answers, whatever changes between calls."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import nnkiln
from nnkiln.pytorch import graphs
from torch_models import Tagger, assert_close, convnet, encoder, tokens


@pytest.fixture
def compiles(monkeypatch):
    """Has the number of inputs of each library that is built."""
    counts, load = [], graphs.load

    def counting(*arguments):
        counts.append(len((net := load(*arguments)).inputs))
        return net

    monkeypatch.setattr(graphs, "load", counting)
    return counts


def compiled(model, **options):
    return torch.compile(model, backend="nnkiln", **options)


@torch.no_grad()
def test_one_library_serves_a_transformers_shapes(compiles):
    model = encoder()
    fast = compiled(model, dynamic=True)
    for size in (2, 5), (3, 17), (2, 100):
        feed = tokens(*size)
        assert_close(fast(**feed).last_hidden_state, model(**feed).last_hidden_state)
    assert compiles == [2]


@torch.inference_mode()
def test_shapes_become_dynamic_when_they_change(compiles):
    model = convnet()
    fast = compiled(model)
    for shape in (2, 3, 16, 16), (3, 3, 20, 31), (4, 3, 9, 12):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        assert_close(fast(x), model(x))
    assert compiles == [1, 1]


@pytest.mark.parametrize("allow_rnn", [False, True])
@torch.no_grad()
def test_a_recurrent_model(allow_rnn, compiles):
    model = Tagger().eval()
    fast = compiled(model, dynamic=True)
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        for x in torch.randn(2, 5, 6), torch.randn(3, 5, 6):
            assert_close(fast(x), model(x))
    assert bool(compiles) or not allow_rnn


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "one element of data": lambda layer: layer.weight.data[1, 2].add_(1),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(4, 4)),
    "new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(torch.randn(4))),
    "checkpoint": lambda layer: layer.load_state_dict(nn.Linear(4, 4).state_dict()),
    "through NumPy": lambda layer: layer.weight.detach().numpy().__setitem__(0, np.random.rand()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_never_stale(change):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    first, second = compiled(layer), compiled(lambda x: layer(x) + 1)
    for _ in range(3):
        assert_close(first(x), layer(x))
        assert_close(second(x), layer(x) + 1)
        CHANGES[change](layer)


@torch.no_grad()
def test_weights_that_keep_changing_become_inputs(compiles):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    view, fast = layer.bias.detach().numpy(), compiled(layer)
    for _ in range(5):
        assert_close(fast(x), layer(x))
        view += 1
        layer.weight.add_(1)
    assert compiles == [2, 2, 3]


@torch.no_grad()
def test_weights_in_a_checkpoints_file_are_compiled_in(tmp_path, compiles):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "w")
    layer.load_state_dict(safetensors.torch.load_file(tmp_path / "w"), assign=True)
    fast = compiled(layer)
    for _ in range(2):
        assert_close(fast(x), layer(x))
        assert_close(fast(x), layer(x))
        layer.weight.data[0, 0] += 1
    assert compiles == [1, 1]


@torch.no_grad()
def test_layers_that_share_a_graph_keep_their_own_weights(compiles):
    layers, x = [nn.Linear(4, 4) for _ in range(3)], torch.randn(2, 4)
    apply = compiled(lambda layer, x: layer(x).relu())
    for layer in layers * 2:
        assert_close(apply(layer, x), layer(x).relu())
    assert compiles == [1, 1, 1]


def test_gradients_are_refused():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(layer)
    assert_close(y := fast(x), layer(x))
    with pytest.raises(nnkiln.Error, match=r"computes no gradients; .* torch.no_grad"):
        y.sum().backward()
    with pytest.raises(nnkiln.Error, match="an input requires gradients"):
        fast(x.requires_grad_())


def test_numbers_go_in_and_come_out(compiles):
    def function(x, count, gain):
        return x * gain + count, x.shape[0] * 2

    fast = compiled(function, dynamic=True)
    for rows, count, gain in (3, 5, 0.5), (4, 6, 0.5), (5, 7, 1.5), (6, 8, 2.5):
        x = torch.randn(rows)
        y, size = fast(x, count, gain)
        assert_close(y, x * gain + count)
        assert size == 2 * rows
    assert len(compiles) == 2


def test_writes_and_views_reach_the_callers_tensors():
    def function(cache, x):
        cache[1] += x
        return cache[0], cache.sum()

    cache, expected, x = torch.zeros(2, 3), torch.zeros(2, 3), torch.randn(3)
    fast = compiled(function)
    for _ in range(2):
        (row, total), (their_row, their_total) = fast(cache, x), function(expected, x)
        row += 1
        their_row += 1
        assert_close(total, their_total)
        assert_close(cache, expected)


def test_tensors_are_not_copied(monkeypatch):
    seen, run = [], nnkiln.Network.run
    monkeypatch.setattr(
        nnkiln.Network, "run", lambda *a: seen.extend([*a[1], *run(*a)]) or seen[1:]
    )
    x = torch.randn(64, 64, dtype=torch.bfloat16)
    y = compiled(lambda x: -x)(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    assert_close(y, -x)


@torch.no_grad()
def test_autocast_gives_its_own_type():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(layer)(x), layer(x), rtol=2e-2, atol=1e-2)
