"""The random operators: their distributions, and what a seed repeats."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import nnkiln

COUNT = 40_000
# Kolmogorov and Smirnov's bound, which honest draws pass once in a billion times.
FURTHEST = math.sqrt(math.log(2e9) / 2 / COUNT)


def distance(sample, cdf):
    ordered = np.sort(sample.astype(np.float64), axis=None)
    return np.abs(cdf(ordered) - (np.arange(ordered.size) + 0.5) / ordered.size).max()


def normal_cdf(x):
    return 0.5 + 0.5 * np.vectorize(math.erf)(x / math.sqrt(2))


def test_each_draws_from_its_distribution(sketch, tmp_path):
    m = sketch(22)
    like = m.input(np.zeros((COUNT // 8, 8), np.float64), ("n", 8))
    chances, weights = np.float32([0, 0.1, 0.75, 1]), np.float32([[0.2, 0, 0.5, 0.3], [0, 0, 1, 0]])
    with np.errstate(divide="ignore"):
        logits = m.input(np.log(weights) + 200)
    m.RandomUniform(shape=[COUNT], low=-2.0, high=6.0)
    m.RandomUniformLike(like, dtype=TensorProto.FLOAT16, seed=3.0)
    m.RandomNormal(shape=[COUNT], mean=5.0, scale=2.0, seed=3.0)
    m.RandomNormalLike(like)
    m.Bernoulli(m.input(np.tile(chances, (COUNT, 1))), dtype=TensorProto.BOOL)
    m.Multinomial(logits, sample_size=COUNT)
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "draws.so")) as net:
        wide, half, shifted, double, coins, classes = results = net.run(m.feeds)
    dtypes = ["float32", "float16", "float32", "float64", "bool", "int32"]
    assert [x.dtype for x in results] == dtypes
    assert half.shape == double.shape == (COUNT // 8, 8)
    assert wide.min() >= -2 and wide.max() < 6 and half.min() >= 0 and half.max() < 1
    assert distance(wide, lambda x: (x + 2) / 8) < FURTHEST
    assert distance(half, lambda x: x) < FURTHEST
    assert distance(shifted, lambda x: normal_cdf((x - 5) / 2)) < FURTHEST
    assert distance(double, normal_cdf) < FURTHEST
    assert abs(np.corrcoef(wide[1:], wide[:-1])[0, 1]) < 6 / math.sqrt(COUNT)
    shares = np.array([np.bincount(row, minlength=4) for row in classes]) / COUNT
    for found, expected in (coins.mean(0), chances), (shares, weights):
        assert (np.abs(found - expected) <= FURTHEST * (expected % 1 > 0)).all()


def test_every_run_is_fresh_and_a_seed_repeats_the_sequence(sketch, tmp_path):
    m = sketch()
    for attributes in {"seed": 1.0}, {"seed": 2.0}, {}, {}:
        m.RandomUniform(shape=[COUNT], **attributes)
    path = nnkiln.compile(m.model(), tmp_path / "draws.so")
    loads = []
    for threads in 1, 2:
        with nnkiln.load(path, threads) as net:
            loads.append([net.run([]) for _ in range(3)])
    drawn = np.array(loads)  # by load, run, node and element
    np.testing.assert_array_equal(drawn[0, :, :2], drawn[1, :, :2])
    others = np.concatenate([drawn[0].reshape(-1, COUNT), drawn[1, :, 2:].reshape(-1, COUNT)])
    assert np.abs(np.corrcoef(others) - np.eye(len(others))).max() < 7 / math.sqrt(COUNT)


def test_relax_has_nothing_to_draw_from(sketch):
    m = sketch()
    m.RandomNormal(shape=[2])
    with pytest.raises(nnkiln.Error, match=r"RandomNormal.*random"):
        nnkiln.to_relax(m.model())
