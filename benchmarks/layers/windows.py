"""Convolutions, pools and whatever else reads an image."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .graphs import Dims, Layer, Net, label, one_node, settings

_IMAGE: Dims = ("n", "c", "h", "w")


def conv(net: Net, x: str, inputs: int, outputs: int, size: tuple[int, ...], **at: Any) -> str:
    """Padded to keep its size, unless `pads` says otherwise."""
    apart = at.get("dilations", [1] * len(size))
    at.setdefault("pads", [k // 2 * d for k, d in zip(size, apart, strict=True)] * 2)
    weight = net.weights(outputs, inputs // at.get("group", 1), *size)
    return net("Conv", x, weight, net.array(outputs), **at)


def features(net: Net, channels: int, *image: int) -> str:
    """A feature map as it is inside a model, after a convolution."""
    return conv(net, net.input(1, 4, *image), 4, channels, (1, 1))


def _conv(
    shape: tuple[int, ...], outputs: int, size: tuple[int, ...], dynamic: bool = False, **at: Any
) -> tuple[str, Layer]:
    dims = ("n", shape[1], *_IMAGE[2 : len(shape)]) if dynamic else None
    name = f"Conv {label(*size)} {label(*shape)} to {outputs}{settings(at)}{' dynamic' * dynamic}"
    return name, lambda net: net(
        "Relu", conv(net, net.input(*shape, dims=dims), shape[1], outputs, size, **at)
    )


def _transposed(shape: tuple[int, ...], outputs: int, k: int, stride: int) -> tuple[str, Layer]:
    rank = len(shape) - 2
    at = {"strides": [stride] * rank, "pads": [(k - stride) // 2] * 2 * rank}
    return f"ConvTranspose {k} by {stride} {label(*shape)} to {outputs}", lambda net: net(
        "ConvTranspose", net.input(*shape), net.weights(shape[1], outputs, *[k] * rank), **at
    )


def _pool(kind: str, shape: tuple[int, ...], k: int, stride: int, **at: Any) -> tuple[str, Layer]:
    rank = len(shape) - 2
    window: dict[str, Any] = {"kernel_shape": [k] * rank, "strides": [stride] * rank}
    pads = [(k - stride + 1) // 2] * 2 * rank
    _, layer = one_node(kind, shape, pads=pads, **window, **at)
    return f"{kind} {k} by {stride} {label(*shape)} {at.get('dtype', '')}".strip(), layer


def _stack(side: int, widths: tuple[int, ...]) -> tuple[str, Layer]:
    def layer(net: Net) -> str:
        x, inputs = net.input(1, 3, side, side, dims=("n", 3, "h", "w")), 3
        for width in widths:
            x = net("Relu", conv(net, x, inputs, width, (3, 3), strides=[2, 2]))
            for _ in range(2):
                x = net("Relu", conv(net, x, width, width, (3, 3)))
            inputs = width
        return net("GlobalAveragePool", x)

    return f"3x3 stack to {widths[-1]} channels, dynamic, at {side}", layer


def _resize(shape: tuple[int, ...], scale: float, mode: str) -> tuple[str, Layer]:
    scales = np.array([1, 1, *[scale] * (len(shape) - 2)], "float32")
    return f"Resize {mode} {label(*shape)} by {scale}", lambda net: net(
        "Resize", net.input(*shape), "", scales, mode=mode
    )


def _grid_sample(shape: tuple[int, ...], mode: str) -> tuple[str, Layer]:
    return f"GridSample {mode} {label(*shape)}", lambda net: net(
        "GridSample", net.input(*shape), net.input(shape[0], *shape[2:], 2), mode=mode
    )


def _col2im(channels: int, side: int, k: int, stride: int) -> tuple[str, Layer]:
    blocks = ((side - k) // stride + 1) ** 2
    return f"Col2Im {k} by {stride} to {label(channels, side, side)}", lambda net: net(
        "Col2Im", net.input(1, channels * k * k, blocks), [side] * 2, [k] * 2, strides=[stride] * 2
    )


def _roi_align(net: Net) -> str:
    corners = np.sort(net.random.uniform(0, 50, (60, 2, 2)), 1).reshape(60, 4).astype("float32")
    rois = net.given(corners), net.indices(1, 60)
    sizes = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    return net("RoiAlign", net.input(1, 128, 50, 50), *rois, **sizes)


def _between(name: str, channels: int, side: int, middle: Any) -> tuple[str, Layer]:
    def layer(net: Net) -> str:
        return conv(net, middle(net, features(net, channels, side, side)), channels, 4, (1, 1))

    return f"{name} between convolutions, {label(channels, side, side)}", layer


def _group_norm(channels: int, groups: int) -> Any:
    return lambda net, x: net(
        "GroupNormalization", x, net.array(channels), net.array(channels), num_groups=groups
    )


def layers() -> Iterator[tuple[str, Layer]]:
    two = [2, 2]
    yield _conv((1, 3, 224, 224), 64, (7, 7), strides=two)
    yield _conv((1, 3, 320, 320), 16, (3, 3), strides=two)
    yield _conv((1, 3, 200, 264), 40, (3, 3))
    yield _conv((1, 3, 224, 224), 192, (16, 16), strides=[16, 16], pads=[0] * 4)
    yield _conv((1, 1, 300, 400), 1, (5, 5))
    yield _conv((1, 1, 256, 256), 2, (3, 3))
    yield _conv((8, 1, 28, 28), 32, (3, 3))
    yield _conv((1, 3, 240, 320), 3, (3, 3))
    yield _conv((1, 3, 240, 320), 3, (1, 11), group=3)
    yield _conv((1, 8, 150, 150), 8, (3, 3))
    yield _conv((1, 32, 180, 240), 3, (3, 3))
    yield _conv((1, 64, 160, 200), 1, (1, 1))
    yield _conv((1, 24, 128, 128), 4, (1, 1))
    yield _conv((1, 2, 56, 56), 1, (7, 7))
    yield _conv((1, 64, 56, 56), 64, (3, 3))
    yield _conv((1, 256, 14, 14), 256, (3, 3))
    yield _conv((1, 512, 4, 4), 512, (3, 3))
    yield _conv((1, 256, 1, 1), 256, (3, 3))
    yield _conv((1, 96, 40, 40), 192, (3, 3), strides=two)
    yield _conv((1, 48, 35, 35), 64, (5, 5))
    yield _conv((1, 128, 17, 17), 128, (1, 7))
    yield _conv((1, 128, 28, 28), 512, (1, 1))
    yield _conv((1, 1024, 7, 7), 256, (1, 1))
    yield _conv((1, 480, 1, 1), 20, (1, 1))
    yield _conv((1, 160, 33, 33), 80, (3, 3), dilations=[24, 24])
    yield _conv((1, 128, 33, 33), 128, (3, 3), dilations=[12, 12])
    yield _conv((1, 64, 48, 48), 64, (3, 3), dilations=two)
    yield _conv((1, 96, 56, 56), 96, (3, 3), group=96)
    yield _conv((1, 240, 28, 28), 240, (5, 5), group=240, strides=two)
    yield _conv((1, 64, 28, 28), 64, (13, 13), group=64)
    yield _conv((1, 16, 64, 64), 64, (3, 3), group=16)
    yield _conv((1, 128, 28, 28), 128, (3, 3), group=32)
    yield _conv((1, 120, 28, 28), 120, (1, 1), group=3)
    yield _conv((1, 1, 16000), 64, (10,), strides=[5])
    yield _conv((1, 128, 600), 128, (7,), dilations=[3])
    yield _conv((1, 32, 12000), 1, (7,))
    yield _conv((1, 256, 200), 256, (31,), group=256)
    yield _conv((1, 1, 8000), 1, (101,))
    yield _conv((1, 16, 12, 24, 24), 32, (3, 3, 3))
    yield _conv((1, 1, 24, 48, 48), 8, (3, 3, 3))
    yield _conv((1, 384, 3, 3), 384, (3, 3), dynamic=True)
    yield _conv((1, 128, 7, 7), 128, (3, 3), dynamic=True)
    yield _conv((1, 32, 90, 120), 32, (3, 3), dynamic=True)
    yield _conv((1, 96, 5, 5), 96, (3, 3), dynamic=True, group=96)
    yield _conv((1, 256, 5), 256, (3,), dynamic=True)
    yield _conv((1, 3, 224, 224), 192, (16, 16), dynamic=True, strides=[16, 16], pads=[0] * 4)
    yield _conv((1, 160, 33, 33), 80, (3, 3), dynamic=True, dilations=[24, 24])
    yield _conv((1, 1, 16000), 64, (10,), dynamic=True, strides=[5])
    yield _conv((4, 1, 60, 300), 100, (4, 300), pads=[0] * 4)
    yield _stack(32, (48, 96, 192, 384))
    yield _stack(160, (32, 64, 128, 256))
    yield _transposed((1, 64, 48, 48), 32, 2, 2)
    yield _transposed((1, 64, 32, 32), 3, 4, 2)
    yield _transposed((1, 32, 30, 30), 32, 3, 2)
    yield _transposed((1, 128, 100), 64, 16, 8)
    yield _pool("MaxPool", (1, 64, 112, 112), 3, 2)
    yield _pool("MaxPool", (1, 32, 120, 160), 2, 2)
    yield _pool("MaxPool", (1, 256, 20, 20), 5, 1)
    yield _pool("MaxPool", (1, 128, 20, 20), 13, 1)
    yield _pool("MaxPool", (1, 1, 480, 640), 9, 1)
    yield _pool("MaxPool", (1, 17, 96, 72), 3, 1)
    yield _pool("MaxPool", (1, 16, 96, 96), 3, 2, dtype="uint8")
    yield _pool("MaxPool", (1, 8, 20, 40, 40), 2, 2)
    yield _pool("MaxPool", (2, 64, 3000), 4, 4)
    yield _pool("AveragePool", (1, 40, 90, 110), 3, 1)
    yield _pool("AveragePool", (1, 128, 56, 56), 2, 2)
    yield _pool("AveragePool", (1, 3, 300, 300), 11, 1)
    yield _pool("AveragePool", (1, 256, 14, 14), 7, 7)
    yield _pool("AveragePool", (1, 6, 16, 32, 32), 3, 2)
    yield _pool("AveragePool", (1, 7, 2000), 25, 1)
    yield one_node("MaxPool", (16, 100, 58), kernel_shape=[58])
    yield one_node("GlobalAveragePool", (1, 1280, 7, 7))
    yield one_node("GlobalAveragePool", (1, 24, 160, 160))
    yield one_node("GlobalMaxPool", (4, 256, 14, 14))
    yield one_node("LRN", (1, 96, 27, 27), size=5)
    yield one_node("DepthToSpace", (1, 48, 90, 120), blocksize=4, mode="CRD")
    yield one_node("DepthToSpace", (1, 128, 40, 40), blocksize=2)
    yield one_node("SpaceToDepth", (1, 3, 320, 320), blocksize=2)
    yield (
        "SpaceToDepth 1x3x320x320 dynamic",
        lambda net: net(
            "SpaceToDepth", net.input(1, 3, 320, 320, dims=("n", 3, "h", "w")), blocksize=2
        ),
    )
    yield _resize((1, 64, 40, 40), 2, "nearest")
    yield _resize((1, 19, 64, 64), 4, "linear")
    yield _resize((1, 3, 480, 640), 0.35, "linear")
    yield _resize((1, 3, 100, 100), 2.5, "cubic")
    yield _resize((1, 32, 400), 8, "nearest")
    yield _grid_sample((1, 3, 200, 300), "linear")
    yield _grid_sample((2, 48, 48, 48), "linear")
    yield _grid_sample((1, 1, 256, 256), "nearest")
    yield _col2im(16, 64, 3, 1)
    yield _col2im(3, 224, 16, 16)
    yield _col2im(32, 66, 4, 2)
    yield "RoiAlign 60 boxes of 128 channels", _roi_align
    yield _between("GroupNorm of 32", 128, 64, _group_norm(128, 32))
    yield _between("GroupNorm of 8", 48, 120, _group_norm(48, 8))
    yield _between("GroupNorm of 1", 64, 64, _group_norm(64, 1))
    norm = np.ones(32, "float32")
    yield _between("InstanceNorm", 32, 128, lambda n, x: n("InstanceNormalization", x, norm, norm))
    yield _between("Softmax over channels", 21, 128, lambda net, x: net("Softmax", x, axis=1))
    window = {"kernel_shape": [9, 9], "pads": [4] * 4}
    yield _between("MaxPool 9", 128, 40, lambda net, x: net("MaxPool", x, **window))

    def shuffle(net: Net, x: str) -> str:
        groups = net("Transpose", net("Reshape", x, [1, 2, 58, 56, 56]), perm=[0, 2, 1, 3, 4])
        return net("Reshape", groups, [1, 116, 56, 56])

    yield _between("Channel shuffle", 116, 56, shuffle)
    yield (
        "Softmax over a detector's box bins",
        lambda net: net(
            "Softmax", net("Reshape", features(net, 68, 60, 60), [1, 4, 17, -1]), axis=2
        ),
    )
