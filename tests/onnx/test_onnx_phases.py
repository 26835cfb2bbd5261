"""The phase of a Fourier transform, as PyTorch exports `atan2`."""

import numpy as np

import nnkiln


def exported_atan2(m, y, x):
    angle = m.Atan(m.Div(y, x))
    turned = m.Where(m.Greater(y, 0.0), m.Add(angle, np.pi), m.Sub(angle, np.pi))
    return m.Where(m.Less(x, 0.0), turned, angle)


def phase(m, spectrum):
    return exported_atan2(m, m.Gather(spectrum, 1, axis=-1), m.Gather(spectrum, 0, axis=-1))


def test_a_phase_is_that_of_atan2_on_the_real_axis_too(sketch, tmp_path):
    m = sketch()
    signals = [m.normal(12, length) for length in (20, 16, 1030)]
    for frames in signals:
        frames[0], frames[1] = 0, -0.03
    phase(m, m.STFT(m.input(signals[0].reshape(1, -1, 1)), 20, None, 20))
    for frames in signals[1:]:
        phase(m, m.Div(m.DFT(m.input(frames[..., None]), onesided=1), 4.0))
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so")) as net:
        results = net.run(m.feeds)
    for frames, ours in zip(signals, results, strict=True):
        exact = np.fft.rfft(frames.astype(np.float64))
        ours, expected = ours.reshape(exact.shape), np.arctan2(exact.imag + 0.0, exact.real)
        assert not ours[0].any() and not ours[1, 1:].any()
        np.testing.assert_allclose(ours[1, 0], np.pi, 1e-6)
        np.testing.assert_allclose(ours[2:], expected[2:], atol=1e-4)


def test_the_same_nodes_on_other_data_do_what_they_say(sketch):
    m = sketch()
    exported_atan2(m, m.input(np.float32([0, 0, 1])), m.input(np.float32([0, -1, -1])))
    m.check()
