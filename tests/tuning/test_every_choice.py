"""Whatever config a record holds, the kernels agree with NumPy, at every extent."""

import random
from dataclasses import replace

import numpy as np
import pytest

from core_cases import HOST, OTHER_CPUS, Cases, np_convolve, np_softmax, window
from nnkiln.compiler.build import link_program, lower
from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.convolution import convolve
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.quantized import integer_matmul
from nnkiln.compiler.ops.reduction import softmax
from nnkiln.ir.graph import constant
from nnkiln.schedules.choices import Choices

# Winograd's transforms cancel digits that a direct sum keeps.
WINOGRAD_TOLERANCE = 2e-5
SAME, POINT = window((3, 3), before=1), window((1, 1))


class RandomlyConfigured(Cases):
    seed = 0

    def build(self):
        lowered = lower(self.graph(), self.cpu, self.options.for_schedules)
        seeded = [
            replace(lowering, choices={"seed": f"{self.seed} {position}"})
            for position, lowering in enumerate(lowered.lowerings)
        ]
        self.kernels = build_kernels(seeded, self.cpu, lambda *_: None)
        return link_program(lowered.program(self.kernels), self.kernels, self.path, self.cpu)


@pytest.fixture
def random_configs(monkeypatch):
    pick = Choices.pick

    def any_option(self, knob, options, label=str, also=()):
        options = list(options)
        if "seed" in self.wanted:
            generator = random.Random(f"{self.wanted['seed']} {knob}")
            pool = [*options, *list(also)[:24]] if generator.random() < 0.3 else options
            self.wanted[knob] = label(generator.choice(pool))
        return pick(self, knob, options, label, also)

    monkeypatch.setattr(Choices, "pick", any_option)


def convolutions(c, image, *layers):
    with c.case(f"{image} {layers}"):
        y = x = c.input(*image)
        weights = []
        for filters, shape, groups in layers:
            weights.append(c.constant(filters, *shape.size, y.shape[-1] // groups))
            y = e.relu(convolve(y, weights[-1], shape, groups))

        def oracle(x, *weights):
            for (_, shape, groups), weight in zip(layers, weights, strict=True):
                x = np.maximum(np_convolve(x, weight, shape, groups), 0)
            return x

        c.expect(y, oracle, x, *weights, tolerance=WINOGRAD_TOLERANCE)


def add_cases(c):
    for rows, depth, columns in (53, 256, 41), ("m", 130, 50), (1, 37, 70):
        with c.case(f"product {rows}"):
            a, b, bias = c.input(rows, depth), c.constant(depth, columns), c.input(rows, columns)
            c.expect(e.add(matmul(a, b), bias), lambda a, b, bias: a @ b + bias, a, b, bias)
    with c.case("integer product"):
        a, b = c.input(19, 512, dtype="uint8"), c.constant(512, 27, dtype="int8")
        result = integer_matmul(a, constant(3, "uint8"), b, constant(0, "int8"))
        c.expect(result, lambda a, b: (a.astype(np.int32) - 3) @ b, a, b)
    with c.case("attention"):
        q, k, v = c.input(2, "m", 12), c.input(2, 12, "w"), c.input(2, "w", 18)
        result = matmul(softmax(matmul(q, k), axis=2), v)
        c.expect(result, lambda q, k, v: np_softmax(q @ k) @ v, q, k, v)
    with c.case("rows"):
        x = c.input("m", 75)
        c.expect(softmax(x, axis=1), np_softmax, x)
    with c.case("element-wise"):
        x, y = c.input("m", 5, 301), c.input(5, 1)
        c.expect(e.add(x, y), np.add, x, y)
    convolutions(c, (1, 13, 11, 17), (25, SAME, 1))
    convolutions(c, (1, 5, "w", 16), (20, SAME, 1))
    convolutions(c, (2, 9, 23, 3), (17, window((3, 3), 2, before=1), 1))
    convolutions(c, (1, 4, "w", 19), (19, SAME, 19))
    convolutions(c, (1, 41, 19, 10), (43, POINT, 1), (43, SAME, 43), (18, POINT, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "cpu"), [(0, HOST), (1, HOST), (2, OTHER_CPUS["neon-sizes"])])
def test_random_configs_give_right_results(tmp_path, random_configs, seed, cpu):
    c = RandomlyConfigured(tmp_path / "m.so", replace(cpu, l2_bytes=64 << 10))
    c.seed = seed
    add_cases(c)
    c.check(*({"m": m, "w": w} for m, w in [(1, 1), (5, 7), (14, 16), (47, 33), (150, 70)]))
    assert sum(bool(kernel.choices.changes) for kernel in c.kernels) >= 9
    assert any(kernel.choices.taken.get("algorithm") == "chain" for kernel in c.kernels)


def test_a_value_that_is_valid_need_not_be_suggested():
    assert Choices().number("block", 6, [1, 16, 4, 8], most=20) == 6
    choices = Choices({"block": "19"})
    assert choices.number("block", 6, [1, 16, 4, 8], most=20) == 19
    assert choices.offered == {"block": ("6", "8", "4", "16", "1", "19")}
    assert Choices({"block": "21"}).number("block", 6, [], most=20) == 6
