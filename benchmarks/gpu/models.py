"""Seeded networks that need only PyTorch, so that the GPU's machine can make them too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..networks import Residual, ResNet18

_VOCABULARY = 30522
# Expansion, channels, repeats and stride, from table 2 of the MobileNetV2 paper.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _mobilenetv2() -> nn.Module:
    def layer(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> list[nn.Module]:
        groups = inputs if size > 1 and inputs == outputs else 1
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)]

    layers, channels = layer(3, 32, 3, 2), 32
    for expansion, outputs, repeats, first_stride in _STAGES:
        for stride in first_stride, *[1] * (repeats - 1):
            wide = channels * expansion
            block = layer(channels, wide) if expansion > 1 else []
            block += [*layer(wide, wide, 3, stride), *layer(wide, outputs)[:2]]
            layers += [Residual(*block)] if stride == 1 and channels == outputs else block
            channels = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, *layer(channels, 1280), *head)


class _EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = Residual(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        parts = (self.query(x), self.key(x), self.value(x))
        query, key, value = (p.unflatten(2, (self.heads, -1)).transpose(1, 2) for p in parts)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.second(self.feed(self.first(x + self.out(mixed.transpose(1, 2).flatten(2)))))


class _Encoder(nn.Module):
    """With six layers and the whole vocabulary, it has the sizes of all-MiniLM-L6-v2."""

    def __init__(self, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, 384), nn.Embedding(512, 384)
        self.layers = nn.Sequential(
            nn.LayerNorm(384), *(_EncoderLayer(384, 12) for _ in range(layers))
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.words(ids) + self.places.weight[: ids.shape[1]])


def _image() -> list[NDArray[Any]]:
    return [np.random.default_rng(0).standard_normal((1, 3, 224, 224), dtype=np.float32)]


def _sentences() -> list[NDArray[Any]]:
    return [np.random.default_rng(0).integers(0, 1000, (1, n)) for n in (16, 128, 512)]


# Each with the inputs that it is timed on.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], list[NDArray[Any]]]]] = {
    "resnet18-narrow": (lambda: ResNet18(24), _image),
    "mobilenetv2": (_mobilenetv2, _image),
    "minilm-2-layers": (lambda: _Encoder(2, 1000), _sentences),
    "resnet18": (ResNet18, _image),
    "minilm": (lambda: _Encoder(6, _VOCABULARY), _sentences),
}


def make(name: str) -> nn.Module:
    """Each weight has one of two values, so that an archive of the libraries is small."""
    torch.manual_seed(0)
    model = MODELS[name][0]().eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.copy_(torch.randn_like(weight).sign() * math.sqrt(1.5 / weight[0].numel()))
    return model
