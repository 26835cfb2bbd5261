"""Small models and inputs for `precision`."""

import numpy as np

from small_models import model

HUGE = np.where(np.arange(96) % 40 == 3, 100, 1).astype("f")


def outlier_mlp():
    """A few channels of its usual input are huge, and have small weights, as in a transformer."""
    text = """mlp (float[n, 96] x) => (float[n, 70] y) {
        a = MatMul(x, w1)  b = Add(a, b1)  c = Relu(b)  y = MatMul(c, w2)
    }"""
    first = np.random.default_rng(1).normal(0, 0.1, (96, 250)).astype("f") / HUGE[:, None]
    return model(text, w1=first, b1=(250,), w2=(250, 70))


def rows(count, seed=0, outliers=HUGE):
    return {"x": np.random.default_rng(seed).standard_normal((count, 96), "f") * outliers}


def convnet():
    text = """net (float[1, 3, 40, 40] x) => (float[1, 35, 10, 10] y) {
        a0 = Conv<pads = [2, 2, 2, 2]>(x, stem, bias)  a1 = Relu(a0)
        a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a1)
        b0 = Conv(a, wide)  b1 = Sigmoid(b0)  b = Mul(b0, b1)
        c0 = Conv<group = 96, pads = [1, 1, 1, 1]>(b, depthwise)  c = Relu(c0)
        d0 = Conv(c, narrow, bias)  d1 = Add(d0, a)  d = Relu(d1)
        e = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(d, left)
        f = Conv<strides = [2, 2], group = 2, pads = [1, 1, 1, 1]>(d, right)
        g = Concat<axis = 1>(e, f)  y = Conv(g, head)
    }"""
    sizes = {"stem": (48, 3, 5, 5), "wide": (96, 48, 1, 1), "depthwise": (96, 1, 3, 3)}
    sizes |= {"narrow": (48, 96, 1, 1), "left": (24, 48, 3, 3), "right": (40, 24, 3, 3)}
    return model(text, **sizes, head=(35, 64, 1, 1), bias=(48,))


def images(count, seed=0):
    pixels = np.random.default_rng(seed).uniform(-1, 2, (count, 1, 3, 40, 40))
    return [{"x": image.astype("f")} for image in pixels]


def error(found, expected):
    ours, theirs = (
        np.concatenate([x.ravel() for x in side]).astype("d") for side in (found, expected)
    )
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
