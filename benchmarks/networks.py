"""ResNet-18, and networks unlike the standard ones, which show that the rules are general."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def _conv(
    inputs: int,
    outputs: int,
    size: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(
        layer.weight, nonlinearity="linear" if activation is nn.Identity else "relu"
    )
    return nn.Sequential(layer, activation())


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 100)]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """ResNet-18 with timm's parameter names, so that timm itself is not needed."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int) -> nn.Module:
            stride = outputs // inputs
            return nn.Sequential(
                BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs, 1)
            )

        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1, self.layer2 = layer(width, width), layer(width, 2 * width)
        self.layer3, self.layer4 = layer(2 * width, 4 * width), layer(4 * width, 8 * width)
        self.fc = nn.Linear(8 * width, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class UNet(nn.Module):
    """For any image size, with channel counts that are no multiple of a vector."""

    def __init__(self, widths: tuple[int, ...] = (20, 40, 80, 160)) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_conv(inputs, outputs, 3), _conv(outputs, outputs, 3))

        self.down = nn.ModuleList(map(twice, (3, *widths), widths))
        narrower = widths[-2::-1]
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in narrower)
        self.up = nn.ModuleList(twice(2 * n, n) for n in narrower)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if level else x))
        for skip, grow, block in zip(skips[-2::-1], self.grow, self.up, strict=True):
            x = grow(x)
            x = nn.functional.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = block(torch.cat([skip, x], 1))
        return self.head(x)


class Excite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            _conv(channels, squeezed, activation=nn.SiLU),
            _conv(squeezed, channels, activation=nn.Sigmoid),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


def squeeze_excite_net() -> nn.Module:
    """Inverted residuals with SiLU, 5x5 depthwise and squeeze-and-excite, as in EfficientNet."""

    def block(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
        wide = 4 * inputs
        return [
            _conv(inputs, wide, activation=nn.SiLU),
            _conv(wide, wide, size, stride, wide, nn.SiLU),
            Excite(wide, inputs // 4),
            _conv(wide, outputs, activation=nn.Identity),
        ]

    layers, channels = [_conv(3, 16, 3, 2, activation=nn.SiLU)], 16
    for width, size in (24, 3), (40, 5), (112, 5), (192, 5):
        layers += block(channels, width, size, 2)
        layers += [Residual(*block(width, width, size, 1)) for _ in range(2)]
        channels = width
    return nn.Sequential(*layers, *_classifier(channels))


class Permute(nn.Module):
    def __init__(self, *order: int) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


def convnext() -> nn.Module:
    """7x7 depthwise convolutions, each followed by a layer norm and an MLP on the channels."""

    def block(n: int) -> nn.Module:
        mlp = [nn.LayerNorm(n), nn.Linear(n, 4 * n), nn.GELU(), nn.Linear(4 * n, n)]
        depthwise = nn.Conv2d(n, n, 7, padding=3, groups=n)
        return Residual(depthwise, Permute(0, 2, 3, 1), *mlp, Permute(0, 3, 1, 2))

    layers: list[nn.Module] = []
    channels = 3
    for width, depth, patch in (48, 2, 4), (96, 2, 2), (192, 6, 2), (384, 2, 2):
        layers += [nn.Conv2d(channels, width, patch, patch), *(block(width) for _ in range(depth))]
        channels = width
    return nn.Sequential(*layers, *_classifier(channels))


def resnext() -> nn.Module:
    """Bottlenecks whose 3x3 convolutions have 32 groups."""

    def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        inner = outputs // 2
        grouped = _conv(inner, inner, 3, stride, 32)
        return [_conv(inputs, inner), grouped, _conv(inner, outputs, activation=nn.Identity)]

    layers, channels = [_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, stride in (256, 1), (512, 2), (1024, 2):
        layers += [*block(channels, width, stride), nn.ReLU()]
        layers += [Residual(*block(width, width, 1)), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, *_classifier(channels))


def audio_net() -> nn.Module:
    """Strided 1-D convolutions over a waveform, then dilated ones."""
    layers: list[nn.Module] = [nn.Conv1d(1, 64, 10, 5), nn.GELU()]
    layers += [nn.Conv1d(64, 128, 5, 2), nn.GELU(), nn.Conv1d(128, 128, 3, 2), nn.GELU()]
    for dilation in 1, 2, 4, 8, 16, 32:
        dilated = nn.Conv1d(128, 128, 3, padding=dilation, dilation=dilation)
        layers.append(Residual(dilated, nn.LeakyReLU(0.1), nn.Conv1d(128, 128, 1)))
    return nn.Sequential(*layers, nn.Conv1d(128, 29, 1))
