import pytest
import torch
from helpers import images, quantized, tiny
from hypothesis import given
from hypothesis import strategies as st

from lowvit.ops import functional as fn
from lowvit.quant.bitops import bitops, learned_widths, settle_widths
from lowvit.quant.layers import quantized_weights
from lowvit.stepping.oscillation import Oscillation
from lowvit.stepping.regulariser import bin_penalty, ramp, regularise


@given(st.integers(2, 8), st.sampled_from([1, 3]), st.integers(0, 999))
def test_penalty_and_gradient_equal_a_plain_loop(bits, parts, seed):
    torch.manual_seed(seed)
    weight, steps = torch.randn(6, 20, requires_grad=True), (torch.rand(parts) + 1) * 2.0 ** (1 - bits)
    (lo, hi), expected = fn.bounds(bits, True), 0
    for part, step in zip(weight.chunk(parts), steps, strict=True):
        clipped = part.clamp(lo * step, hi * step)
        codes = (clipped.detach() / step).round()
        expected = expected + (clipped - codes * step).square().mean()
        for code in codes.unique():
            inside = clipped[codes == code]
            expected = expected + (inside.var() if len(inside) > 1 else 0)
    grid = fn.Grid(steps.repeat_interleave(6 // parts)[:, None], None, lo, hi)
    value, gradient = bin_penalty(weight, grid, (6 // parts,) * parts)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected, weight)[0])


def test_penalty_and_gradient_of_a_worked_example():
    # Bin 0 has the residuals 0.1 and -0.3. Bin 1 has -0.2, and 0 from a clipped weight. Bin -1 has 0.4 alone.
    weight = torch.tensor([[0.1, -0.3, 0.8, 5, -0.6]])
    value, gradient = bin_penalty(weight, fn.Grid(torch.ones(1, 1), None, -2, 1), (1,))
    assert value.item() == pytest.approx(0.3 / 5 + 0.08 + 0.02)
    assert gradient[0].tolist() == pytest.approx([0.04 + 0.4, -0.12 - 0.4, -0.08 - 0.2, 0, 0.16])


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_steps": "head"}, {"learn_widths": "head"}, {"override": ("*.fc1=w1", "blocks.0.*.qkv=w3")}],
)
def test_stacked_layers_get_what_each_would_alone(options):
    model, total = quantized(**options), 0
    for parameter in model.parameters():
        parameter.data += (0.02 if parameter.ndim > 1 else 0.6) * torch.randn_like(parameter)
        parameter.grad = torch.ones_like(parameter)
    model.blocks[1].mlp.fc2.weight.grad = None
    found, tracker = regularise(model, 3.0), Oscillation(model, freezes=False)
    for name, (layer, quantizer) in quantized_weights(model).items():
        assert torch.equal(tracker.state[name]["codes"], quantizer.codes(layer.weight))
        if layer.weight.grad is not None and not quantizer.spec.binary:
            weight, parts = layer.weight.flatten(1), layer.plan.parts
            value, gradient = bin_penalty(weight, quantizer.grid(weight), (len(weight) // parts,) * parts)
            torch.testing.assert_close(layer.weight.grad.flatten(1), 1 + 3 * gradient)
            total += value
    torch.testing.assert_close(found, total)


def test_a_deeper_model_takes_no_more_operations():
    def operations(depth):
        model = quantized(model=tiny(depth=depth))
        model(images(2)).sum().backward()
        tracker = Oscillation(model, freezes=True)
        regularise(model, 1.0)
        with torch.profiler.profile() as profile:
            regularise(model, 1.0)
            tracker.update(0.02)
        return sum(event.cpu_parent is None for event in profile.events())

    assert operations(6) == operations(2)


def test_ramp():
    assert [ramp(p) for p in (0, 0.25, 0.625, 1)] == pytest.approx([0, 0, 0.5, 1])


def _flip(model, tracker, codes, freeze_above=None):
    layer = model.blocks[0].mlp.fc1
    for code in codes:
        layer.weight.data[0, 0] = code * layer.weight_quantizer.step()[0].item()
        tracker.update(freeze_above)
    return layer


def test_only_reversals_count_as_oscillation():
    model = quantized()
    model.blocks[0].mlp.fc1.weight.data[0, 0] = 0
    tracker = Oscillation(model, freezes=False)
    _flip(model, tracker, [1, 2, 2, 3])
    assert tracker.shares()["oscillating"] == 0
    _flip(model, tracker, [3, 2])
    assert tracker.shares()["oscillating/blocks.0.mlp.fc1"] == 1 / (64 * 16)


def test_a_frozen_code_survives_the_optimizer_decay_and_moving_steps():
    model = quantized()
    model.blocks[0].mlp.fc1.weight.data[0, 0] = 3 * model.blocks[0].mlp.fc1.weight_quantizer.step()[0].item()
    tracker = Oscillation(model, freezes=True)
    layer = _flip(model, tracker, [4, 3, 4, 3], freeze_above=0.015)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.3, weight_decay=0.5)
    for _ in range(10):
        layer(torch.ones(2, 16)).sum().backward()
        optimizer.step()
        tracker.update(1.0)
        assert layer.weight_quantizer.codes(layer.weight)[0, 0] == 3


@pytest.mark.parametrize("share", [0.7, 1.0, 2.0])
def test_widths_settle_just_under_the_budget(share):
    model = quantized(3, 3, learn_widths="head")
    budget = share * bitops(model).item()
    for width in learned_widths(model):
        width.data += torch.randn_like(width)
    settle_widths(model, budget)
    assert 0.95 * budget < bitops(model) <= budget
