"""Every set of kernels gives exact sums and the same bits, under the sanitizers and on emulated processors."""

import itertools

import numpy as np
import pytest
import torch
from c_exports import BUILDS, build, export_c, floats_from, write_ppm
from helpers import cases, coded, quantized, tiny
from hypothesis import given
from hypothesis import strategies as st
from networks import every_operator
from torch import nn
from torch.nn import functional as F

from lowvit.export.c.folder import contents_of, write_contents
from lowvit.export.c.matrices import Encoding, Matrix, View
from lowvit.export.c.memory import Memory
from lowvit.export.c.operators.linear import Linear
from lowvit.export.c.operators.rows import Rows
from lowvit.export.c.operators.step import Program
from lowvit.export.c.program import program_of
from lowvit.export.c.serializing import OPERATORS
from lowvit.export.c.weights import rounds_for
from lowvit.quant.mixing import hadamard


def random_codes(rng, shape, low, high):
    """Mixed, or only the extremes, or all at one extreme."""
    choices = [range(low, high + 1), [low, high], [low], [high]][rng.choice(4, p=[0.4, 0.2, 0.2, 0.2])]
    return torch.from_numpy(rng.choice(choices, shape))


def constant(values):
    return View.of(Matrix(*values.shape, values=values.float()))


def product(rng, wbits, abits, codes=None, weights=None):
    rows, inputs, outputs = (int(rng.choice(sizes)) for sizes in ([1, 5, 13, 31], [1, 7, 33, 130, 501], [1, 17, 83]))
    top, bits = 2**abits - 1, torch.full((outputs,), wbits)
    if codes is None:
        codes = random_codes(rng, (rows, inputs), 0, top)
        weights = random_codes(rng, (outputs, inputs), -(2 ** (wbits - 1)), 2 ** (wbits - 1) - 1)
        bits[20:40], weights[20:40] = 2, weights[20:40].clamp(-2, 1)
    (rows, inputs), outputs = codes.shape, len(weights)
    encoded, sums = Matrix(rows, inputs, Encoding("FIXED", top, 1.0, 0.0)), Matrix(rows, outputs)
    ones, bits = torch.ones(outputs), bits if len(bits) == outputs else torch.full((outputs,), wbits)
    bits = bits if rng.random() < 0.5 else None  # entropy-coded
    steps = [
        Rows("", encoded, constant(codes)),
        Linear("", sums, encoded, rows, weights.char(), bits, ones, 0 * ones),
    ]
    return [*steps, Rows("", Matrix(rows, outputs), View.of(sums))], codes @ weights.T, 0


def floating_point_cases():
    x = torch.linspace(-30, 30, 7 * 93).view(7, 93) * torch.logspace(-3, 0, 7)[:, None]
    functions = {"GELU": F.gelu, "GELU_TANH": nn.GELU("tanh"), "RELU": F.relu, "SILU": F.silu, "TANH": F.tanh}
    functions |= {"SIGMOID": F.sigmoid, "RELU6": F.relu6, "HARD_SIGMOID": F.hardsigmoid, "HARD_SWISH": F.hardswish}
    for name, function in (functions | {"QUICK_GELU": lambda x: x * (1.702 * x).sigmoid()}).items():
        yield [Rows("", Matrix(7, 93), constant(x), function=name)], function(x), 1e-5
    yield [Rows("", Matrix(7, 93), constant(x), norm="LAYER", epsilon=1e-3)], F.layer_norm(x, [93], eps=1e-3), 1e-5
    yield [Rows("", Matrix(7, 93), constant(x), norm="RMS", epsilon=1e-3)], F.rms_norm(x, [93], eps=1e-3), 1e-5
    for size in 2, 4, 8, 16, 32, 64:
        x, ones = torch.arange(9.0 * size).view(3, -1) ** 2 % 17, torch.ones(3 * size)
        step = Rows("", Matrix(*x.shape), constant(x), scale=2 * ones, shift=ones, hadamard=size)
        yield [step], (2 * x + 1).view(-1, size) @ hadamard(size).sign(), 0


@pytest.mark.parametrize("name", cases(BUILDS, "arm32 risc-v"))
def test_sums_are_exact_and_floats_are_close(name, tmp_path, shared):
    rng = np.random.default_rng(0)
    checks = [product(rng, *widths) for widths in itertools.product(range(2, 9), range(1, 9)) for _ in range(3)]
    for inputs in 1020, 1024, 2100:  # around the most that 16 bits hold at W4A4
        checks.append(product(rng, 4, 4, torch.full((7, inputs), 15), torch.tensor([[-8], [7]]).expand(2, inputs)))
    checks += floating_point_cases()
    outputs = {str(i): (steps[-1].target, (wanted.numel(),)) for i, (steps, wanted, _) in enumerate(checks)}
    program, card = Program([step for steps, *_ in checks for step in steps], outputs), tiny().card
    write_contents(contents_of(program, card, Memory(program)), tmp_path)
    write_ppm(tmp_path / "image.ppm", card.preprocessing.size)
    for kernels, command in build(name, tmp_path, shared).items():
        found = torch.from_numpy(floats_from(tmp_path, kernels, command, "-t", 3)).double()
        for part, (_, wanted, tolerance) in zip(found.split([case[1].numel() for case in checks]), checks, strict=True):
            torch.testing.assert_close(part, wanted.flatten().double(), atol=tolerance, rtol=tolerance)


@given(st.integers(2, 8), st.integers(1, 8), st.integers(1, 700), st.integers(0, 99))
def test_no_input_overflows_16_bits_within_the_rounds(wbits, abits, inputs, seed):
    top, half = 2**abits - 1, 2 ** (wbits - 1)
    codes = random_codes(np.random.default_rng(seed), (3, 4 * inputs), -half, half - 1).char()
    (rounds,) = rounds_for(top, codes.numpy())
    assert (rounds > 0) >= (2 * top * half < 2**15)
    for chunk in codes.long().view(3, inputs, 2, 2).split(int(rounds), 1) if rounds else ():
        assert chunk.abs().sum((1, 3)).max() * (top + 1) // 2 < 2**15
        assert max(side.clamp_min(0).sum(3).max() for side in (chunk, -chunk)) * top < 2**15


MODELS = {
    "mixed": lambda: quantized(
        model=tiny(embed_dim=80, patch_size=2, side=24, depth=1, num_heads=1), calib="quick", mix=True
    ),
    "odd-8-bits": lambda: quantized(
        8, 8, tiny(embed_dim=21, num_heads=3), offsets="all", softmax="plain", input_steps="token"
    ),
    "coded": lambda: coded(5, tiny(embed_dim=72, patch_size=2, depth=1, num_heads=1), override="*.fc2=w3"),
    "swin": lambda: quantized(3, 3, tiny("swin_tiny_patch4_window7_224", side=20)),
    "every-operator": every_operator,
}


def test_one_of_those_models_has_every_operator():
    model = every_operator()
    assert {step.OPERATOR for step in program_of(model, model.card.preprocessing).steps} == set(OPERATORS)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", cases(BUILDS, "arm32 risc-v"))
def test_all_kernels_give_the_checked_bits_on_any_threads(name, kind, tmp_path, shared):
    model = MODELS[kind]()
    (expected,) = export_c(model, tmp_path)(write_ppm(tmp_path / "image.ppm", model.card.preprocessing.size)).values()
    for kernels, command in build(name, tmp_path, shared).items():
        for threads in 1, 2, 7:
            np.testing.assert_array_equal(floats_from(tmp_path, kernels, command, "-t", threads), expected.ravel())
