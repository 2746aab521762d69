"""Two-sided rounding, its damping, and the placing of bits."""

import copy

import numpy as np
import pytest
import torch
from helpers import coded, images, tiny

import lowvit
from lowvit import LowvitError
from lowvit.calibration.bits.fewest import best_of, next_bits
from lowvit.calibration.bits.int8 import Int8
from lowvit.calibration.rounding.covariance import Covariance
from lowvit.calibration.rounding.two_sided import Feedback, spread_rounding_errors
from lowvit.ops import functional as fn
from lowvit.quant.convert import plan_of
from lowvit.quant.entropy import block_weights, mean_bits
from lowvit.tasks.classes import Classes


def skewed(size, generator):
    """A matrix that makes white noise correlated."""
    return torch.randn(size, size, generator=generator) * torch.logspace(0, -1.5, size)[:, None]


def bits_of(model):
    return mean_bits(block_weights(model).values())


@torch.no_grad()
def divergence(model, reference):
    x = images(128, seed=5)
    return Classes().divergence(*(lowvit.outputs(each.eval(), x) for each in (model, reference))).mean().item()


def test_the_sweep_gives_the_codes_of_rounding_one_weight_at_a_time():
    generator = torch.Generator().manual_seed(0)
    g, h = ((m := skewed(size, generator).double()).T @ m for size in (37, 50))
    weight, steps = torch.randn(37, 50, generator=generator).double(), torch.linspace(0.1, 0.5, 37).double()[:, None]
    rows, columns, grid = Feedback.of(g, 0.01), Feedback.of(h, 0.01), fn.Grid(steps, None, -8, 7)
    spread_rounding_errors(actual := weight.clone(), grid, columns, rows)
    left, codes = weight[rows.order][:, columns.order], torch.zeros_like(weight)
    for i, row in enumerate(rows.order):
        for j, column in enumerate(columns.order):
            codes[row, column] = (left[i, j] / steps[row, 0]).round().clamp(-8, 7)
            left += (codes[row, column] * steps[row] - left[i, j]) * rows.shares[i].outer(columns.shares[j])
    assert torch.equal(fn.to_codes(actual, grid), codes)


def test_each_side_lowers_the_harm_to_what_its_costs_foretell():
    generator = torch.Generator().manual_seed(0)
    g, h = ((m := skewed(size, generator)).T @ m for size in (64, 96))
    weight, grid, harms = torch.randn(64, 96, generator=generator), fn.Grid(torch.tensor(0.1), None, -128, 127), []
    plain = [Feedback.none(each.diagonal()) for each in (h, g)]
    for inputs, outputs in plain, (Feedback.of(h, 0), plain[1]), (Feedback.of(h, 0), Feedback.of(g, 0)):
        spread_rounding_errors(rounded := weight.clone(), grid, inputs, outputs)
        error = fn.from_codes(fn.to_codes(rounded, grid), grid) - weight
        harms.append((g @ error @ h @ error.T).trace().item())
        assert harms[-1] == pytest.approx(float(inputs.costs.sum() * outputs.costs.sum()) * 0.1**2 / 12, rel=0.15)
    assert harms[0] > 2 * harms[1] > 4 * harms[2]


@pytest.mark.parametrize("tokens", [24, 96, 4000])
def test_the_damping_suits_new_tokens_however_few_were_seen(tokens):
    generator = torch.Generator().manual_seed(0)
    mixing, sums, ones = skewed(64, generator), Covariance(torch.zeros(()), 64), torch.ones(tokens // 4)
    for quarter in range(4):
        if quarter == 3:
            sums.hold_out()
        sums.add(torch.randn(tokens // 4, 64, generator=generator) @ mixing, ones, ones)
    true, seen = mixing.T @ mixing, sums.sums.tril() + sums.sums.tril(-1).T

    def harm(feedback):
        return (feedback.shares @ true[feedback.order][:, feedback.order] @ feedback.shares.T).trace().item()

    best = min(harm(Feedback.of(seen, ridge * seen.diagonal().mean())) for ridge in np.logspace(-3, 2, 21))
    chosen = sums.feedback(tokens, own_steps=False)
    assert harm(chosen) < 1.1 * best and chosen.costs.sum().item() == pytest.approx(harm(chosen), rel=0.35)


@pytest.mark.parametrize("bits", [2, 3.5, 6])
def test_weights_take_the_bits_that_were_asked(bits):
    assert bits_of(coded(bits, tiny(embed_dim=48, depth=3))) == pytest.approx(bits, abs=0.02)


def test_placed_bits_lose_far_less_than_as_many_uniform_ones():
    reference, x = tiny(embed_dim=48), images(128)
    placed, uniform = (
        lowvit.quantize(copy.deepcopy(reference), calibration=x, **widths)
        for widths in ({"bits": 3}, {"wbits": 3, "abits": 8})
    )
    assert divergence(placed, reference) < 0.6 * divergence(uniform, reference)


def test_a_branch_that_hardly_matters_gets_few_bits():
    model = tiny(embed_dim=48)
    with torch.no_grad():
        model.blocks[0].mlp.fc2.weight *= 1 / 16
    placed = coded(4, model)
    assert mean_bits([placed.blocks[0].mlp.fc1]) < mean_bits([placed.blocks[0].attn.proj]) - 2


def test_overridden_layers_keep_their_width_and_count_toward_the_mean():
    model = coded(4, tiny(embed_dim=48), override="blocks.0.mlp.fc1=w6", exclude="head")
    spec = plan_of(model)["blocks.0.mlp.fc1"].specs["weight"]
    assert (spec.bits, spec.coded) == (6, False) and bits_of(model) == pytest.approx(4, abs=0.03)


@pytest.mark.parametrize(("options", "widths"), [({"target": "onnx"}, {2, 4, 7}), ({"target": "qonnx"}, range(2, 9))])
def test_formats_without_a_coder_get_whole_widths_within_the_mean(options, widths):
    model = coded(4.6, tiny(depth=4), **options)
    specs = [layer.plan.specs["weight"] for layer in block_weights(model).values()]
    assert len(used := {spec.bits for spec in specs}) > 1 and used <= set(widths)
    assert 4.2 < bits_of(model) <= 4.6 and not any(spec.coded for spec in specs)


def test_narrow_activations_are_made_up_for_at_the_same_size():
    reference, x = tiny(embed_dim=48), images(128)
    refitted, rounded = (
        lowvit.quantize(copy.deepcopy(reference), bits=4, abits=3, calibration=x, calib=calib)
        for calib in ("quick", "ranges")
    )
    assert divergence(refitted, reference) < 0.8 * divergence(rounded, reference)
    assert bits_of(refitted) == pytest.approx(4, abs=0.15)


def test_with_no_width_it_takes_about_the_fewest_bits_that_match_int8():
    reference = tiny(embed_dim=48)
    with torch.no_grad():  # outliers, from which int8 suffers as it does in real models
        for block in reference.blocks:
            block.norm2.weight[:2] *= 8
            block.mlp.fc1.weight[:, :2] /= 8
    chosen = lowvit.quantize(copy.deepcopy(reference), calibration=images(512))
    fewer = lowvit.quantize(copy.deepcopy(reference), bits=bits_of(chosen) - 1, calibration=images(384))
    assert divergence(chosen, reference) < divergence(Int8(reference), reference) < divergence(fewer, reference)


@pytest.mark.parametrize("floor", [0, 0.5, 0.85, 2])
@pytest.mark.parametrize("needed", [1.5, 3, 4.6, 6.5])
def test_few_trials_come_close_to_the_fewest_bits(needed, floor):
    trials, slope = {}, abs(1 - floor)
    while (bits := next_bits(trials, lambda bits: 4**-bits - 4**-8)) is not None:
        trials[bits] = floor + slope * 4 ** (needed - bits)
    assert len(trials) <= 5
    if floor < 1:
        assert needed <= best_of(trials) <= needed + (0.15 if floor < 0.8 else 0.5)
    else:
        assert trials[best_of(trials)] < 1.25 * floor


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bits": 0.5}, "between 1 and 8"),
        ({"bits": float("nan")}, "between 1 and 8"),
        ({"bits": 4, "wbits": 4}, "Give one of them"),
        ({"wbits": 4, "target": "onnx"}, "without --bits"),
        ({"bits": 4, "override": "*=w4"}, "no weights to spend"),
        ({}, "needs 8 images"),
    ],
)
def test_bad_requests_are_refused(options, words):
    with pytest.raises(LowvitError, match=words):
        lowvit.quantize(tiny(), calibration=images(4), **options)
