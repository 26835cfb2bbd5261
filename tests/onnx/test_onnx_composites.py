"""Operators that are built from many others, at sizes and in forms that the node cases lack."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import nnkiln


def run(m, *more_feeds, outputs=None):
    with nnkiln.load(nnkiln.compile(m.model(outputs), m.folder / "model.so")) as net:
        results = [net.run({**m.feeds, **changed}) for changed in ({}, *more_feeds)]
    return results if more_feeds else results[0]


def test_einsum_agrees_with_numpy_and_multiplies_matrices(sketch):
    m, expected = sketch(), []
    for equation, *shapes in [
        ("bhqd,bhkd->bqhk", (2, 3, 5, 4), (2, 3, 6, 4)),
        ("...ij, ...jk", (2, 1, 3, 4), (5, 4, 2)),
        ("ab,cd,bc->da", (2, 3), (4, 5), (3, 4)),
        ("iij,jkik->ki", (3, 3, 2), (2, 4, 3, 4)),
        ("ij,ij->j", (1, 3), (4, 1)),
        ("bA,c", (2, 3), (4,)),
        ("i...i->...", (3, 2, 3)),
        (",ij->", (), (2, 0)),
    ]:
        arrays = [m.normal(*shape) for shape in shapes]
        m.Einsum(*map(m.input, arrays), equation=equation)
        expected.append(np.einsum(equation, *arrays))
    weights, x = m.normal(7, 4), m.normal(2, 5, 4)
    m.Einsum(weights, m.input(x, ("batch", "time", 4)), equation="od,btd->bto")
    for found, wanted in zip(run(m), [*expected, x @ weights.T], strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, strict=True)
    for node in "Einsum0", "Einsum8":
        assert any(kernel.startswith("matmul") for kernel in m.kernels(node))


@pytest.mark.parametrize(
    ("equation", "complaint"),
    [
        ("ij", "a term for each of 2"),
        ("ijk,j", "an index for each axis"),
        ("ij,i", "the index i has the extents 2 and 3"),
        ("ij,j->k", "each must be an input's"),
        ("i.j,j", "must be letters"),
    ],
)
def test_a_bad_equation_is_explained(sketch, equation, complaint):
    m = sketch()
    m.Einsum(m.random(2, 3), m.random(3), equation=equation)
    with pytest.raises(nnkiln.Error, match=complaint):
        run(m)


def test_attention_with_a_cache_and_shared_heads_is_one_kernel(sketch):
    m = sketch(24)

    def arrays(new, old):
        mask = m.rng.random((2, 1, new, new + old)) < 0.7
        mask[0, 0, 0] = False
        shapes = [(2, new, 32), (2, new, 16), (2, new, 10), (2, 2, old, 8), (2, 2, old, 5)]
        return [*(m.normal(*shape) for shape in shapes), mask]

    declared = [("b", "new", n) for n in (32, 16, 10)] + [("b", 2, "old", n) for n in (8, 5)]
    names = list(map(m.input, arrays(9, 0), [*declared, ("b", 1, "new", "all")]))
    options = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1, "softcap": 3.0}
    m.Attention(*names[:3], names[5], *names[3:5], outputs=3, **options)
    later, oracle = dict(zip(names, arrays(2, 21), strict=True)), ReferenceEvaluator(m.model())
    for feeds, results in zip((m.feeds, later), run(m, later), strict=True):
        for found, wanted in zip(results, oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, strict=True)
    kinds = [kernel.split()[0] for kernel in m.kernels("Attention0")]
    assert "attention" in kinds and "matmul" not in kinds


def test_attention_spelled_out_in_float16_is_not_rounded_on_the_way(sketch):
    m = sketch()
    scores, values = (m.normal(*shape).astype(np.float16) for shape in ((9, 40), (40, 8)))
    m.MatMul(m.Softmax(m.input(scores)), m.input(values))
    powers = np.exp(scores.astype(np.float64))
    np.testing.assert_allclose(run(m)[0], powers / powers.sum(1)[:, None] @ values, 2**-11, 1e-6)


def test_fourier_transforms_of_any_length(sketch):
    m = sketch()
    size, x = m.input(12), m.input(m.normal(2, 12, 2), (2, "n", 2))
    real, window = m.normal(3, 1200, 1), m.normal(400)
    m.DFT(x)
    m.DFT(x, size, inverse=1)
    m.DFT(x, size, inverse=1, onesided=1)
    m.DFT(m.input(real), onesided=1)
    m.STFT(m.input(real), 160, window)
    lengths = [(1, 1), (97, 50), (30, 77), (4096, 2310)]
    changes = [{size: np.array(wanted), x: m.normal(2, n, 2)} for n, wanted in lengths]
    frames = np.lib.stride_tricks.sliding_window_view(real[..., 0], 400, 1)[:, ::160]
    for feeds, results in zip([m.feeds, *changes], run(m, *changes), strict=True):
        z, n = feeds[x] @ [1, 1j], int(feeds[size])
        expected = [np.fft.fft(z), np.fft.ifft(z, n), np.fft.irfft(z, n)]
        expected += [np.fft.rfft(real[..., 0]), np.fft.rfft(frames * window)]
        for found, wanted in zip(results, expected, strict=True):
            assert found.shape == (*wanted.shape, 1 + np.iscomplexobj(wanted))
            errors = np.abs(found @ [1, 1j][: found.shape[-1]] - wanted)
            assert errors.max() <= 2e-6 * np.abs(wanted).max()


def test_determinants_pivot_and_take_singular_matrices(sketch):
    m = sketch()
    x = m.input(m.normal(2, 3, 19, 19), (2, 3, "n", "n"))
    m.Det(x)
    awkward = np.float32([np.eye(3)[::-1], np.ones((3, 3)), np.eye(3)[[1, 2, 0]] * 2])
    others = [
        {x: a} for a in (np.stack([awkward, -awkward]), m.normal(2, 3, 1, 1), m.normal(2, 3, 0, 0))
    ]
    for feeds, (found,) in zip([m.feeds, *others], run(m, *others), strict=True):
        np.testing.assert_allclose(found, np.linalg.det(feeds[x].astype(np.float64)), 1e-6)


def test_functions_expand_on_dynamic_extents_and_keep_their_node_s_name(sketch):
    m = sketch(23)
    scores = m.input(m.normal(4, 5, 3), ("n", 5, "d"))
    labels = m.input(m.rng.integers(0, 5, (4, 3)), ("n", "d"))
    m.SoftmaxCrossEntropyLoss(scores, labels, np.abs(m.normal(5)), ignore_index=2)
    x = m.input(m.normal(2, 3, 16), ("b", "s", 16))
    at = m.input(m.rng.integers(0, 9, (2, 3)), ("b", "s"))
    m.RotaryEmbedding(x, m.normal(9, 4), m.normal(9, 4), at, num_heads=2)
    m.Mul(m.HannWindow(16), x)
    m.check({x: m.normal(1, 7, 16), at: np.arange(7)[None]})
    with pytest.raises(nnkiln.Error, match=r'"SoftmaxCrossEntropyLoss0".*out of range'):
        run(m, {labels: np.full((4, 3), 5)})


def test_classical_operators_agree_with_onnx_runtime(sketch):
    m = sketch()
    plain, whole = (
        m.input(m.normal(5, 3) * np.float32([[1], [0], [1], [1], [1]])),
        m.input([4, 7, 1]),
    )
    holed = m.input(np.float32([[1, np.nan, 3], [np.nan, 0, np.nan]]))
    numbers, ml = m.normal(9).tolist(), {"domain": "ai.onnx.ml"}
    for norm in "MAX", "L1", "L2":
        m.Normalizer(plain, norm=norm, **ml)
    m.Scaler(plain, offset=numbers[:3], scale=numbers[3:6], **ml)
    m.Imputer(holed, imputed_value_floats=numbers[:3], replaced_value_float=np.nan, **ml)
    m.Imputer(whole, imputed_value_int64s=[9], replaced_value_int64=7, **ml)
    m.OneHotEncoder(whole, cats_int64s=[7, 4, 2], **ml)
    m.ArrayFeatureExtractor(plain, [[2], [0]], **ml)
    m.LinearRegressor(plain, coefficients=numbers[:6], intercepts=numbers[6:8], targets=2, **ml)
    for transform in "NONE", "LOGISTIC", "SOFTMAX":
        options = {"coefficients": numbers, "intercepts": numbers[:3], "post_transform": transform}
        m.LinearClassifier(plain, classlabels_ints=[5, 3, 8], outputs=2, **options, **ml)
    model = m.model()
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    m.model = lambda outputs: model
    m.check()


def test_n_grams_are_counted_in_sequences_of_any_length(sketch):
    m = sketch()
    tokens = m.input(m.rng.integers(0, 3, (2, 40)), ("n", "length"))
    pool = {"pool_int64s": [2, 0, 1, 1, 0, 1, 2], "ngram_counts": [0, 2, 4]}
    pool |= {"ngram_indexes": [3, 0, 2, 1], "weights": [0.5, 2.0, 3.0, 4.0], "max_gram_length": 3}
    for mode, least, skips in ("TFIDF", 1, 1), ("IDF", 2, 0):
        m.TfIdfVectorizer(tokens, mode=mode, min_gram_length=least, max_skip_count=skips, **pool)
    m.check({tokens: np.array([[1, 1]])})


def test_dropout_fails_the_run_only_if_it_would_drop(sketch):
    m = sketch()
    x, ratio, training = m.random(3, 4), m.input(np.float32(0.25)), m.input(False)
    m.Dropout(x, ratio, training, outputs=2)
    m.check({ratio: np.array(0, np.float32), training: np.array(True)})
    with pytest.raises(nnkiln.Error, match=r"training is not supported.*0\.25"):
        run(m, {training: np.array(True)})
