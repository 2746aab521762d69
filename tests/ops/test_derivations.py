"""The formulas of docs/gradients.md that no other test writes out."""

import math

import pytest
import torch
from helpers import images, quantized
from torch.testing import assert_close

from lowvit.ops import functional as fn
from lowvit.ops.cpu.backend import Logits
from lowvit.ops.reference import Reference
from lowvit.quant.bitops import layer_bitops
from lowvit.quant.quantizer import Quantizer, Spec
from lowvit.stepping.gains import RowGains


def draw(*shape, count):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for _ in range(count)]


def slopes(x, step, offset, lo, hi):
    """Where ``x`` lies inside the range, its codes, and the slopes of its value in the step and in the offset."""
    u = (x - offset) / step
    inside, codes = (u > lo) & (u < hi), u.clamp(lo, hi).round()
    return inside, codes, codes - u * inside, 1.0 * ~inside


def test_a_step_for_each_token():
    (x, g), quantizer = draw(5, 40, count=2), Quantizer(Spec(3, signed=False, offset=True, by_token=True))
    a, c = 0.11, 0.8
    quantizer.assign(torch.tensor(a), torch.tensor(c))
    found = torch.autograd.grad(quantizer(x), (x, quantizer.log_gain, quantizer.shift), g)
    m, r = x.amin(1, keepdim=True), x.amax(1, keepdim=True) - x.amin(1, keepdim=True)
    z = c * m / (a * r)
    *_, in_step, in_offset = slopes(x, a * r, z.round() * a * r, 0, 7)
    for_a, for_c = (r * g * (in_step + in_offset * (z.round() - z))).sum(), (m * g * in_offset).sum()
    assert in_offset.any()
    assert_close(found, (g, a * for_a[None], a * for_c[None]))


@pytest.mark.parametrize("signed", [True, False])
def test_a_learned_width(signed):
    (x, g), quantizer = draw(200, count=2), Quantizer(Spec(3, signed, widths=1))
    s, (lo, hi) = 0.2, fn.bounds(3, signed)
    quantizer.assign(torch.tensor(s))
    inside, codes, in_step, _ = slopes(x, s, 0, lo, hi)
    bound_moves = math.log(2) * (codes + (codes == hi)) * ~inside
    expected = (g * s * (math.log(0.57) * in_step + bound_moves)).sum()
    assert_close(torch.autograd.grad(quantizer(x), quantizer.width, g)[0], expected[None])


def test_bitops_grow_with_a_width_by_the_other_operands():
    layer = quantized(3, 5, learn_widths="layer").blocks[0].mlp.fc1
    assert torch.autograd.grad(layer_bitops(layer), layer.weight_quantizer.width)[0] == 5 * layer.plan.macs


def test_a_softmax_relative_to_its_peak():
    attention, (logits, v, g) = quantized(3, 3).blocks[0].attn.sdpa, draw(1, 2, 6, 6, count=3)
    y, e = (
        Reference().attend(attention, 0 * v, v.detach(), v, logits, 1.0, 0.0),
        (logits - logits.amax(-1, keepdim=True)).exp(),
    )
    n = e.sum(-1, keepdim=True)
    assert_close(y, attention.softmax_quantizer(e) @ v / n)
    assert_close(torch.autograd.grad(y, logits, g)[0], e / n * (g @ v.mT - (g * y).sum(-1, keepdim=True)))


def test_the_logits():
    q, k = (t.double() for t in draw(2, 3, 4, count=2))
    assert torch.autograd.gradcheck(Logits.apply, (q, k, False))


def test_one_bit_weights():
    w, g = draw(50, count=2)
    assert_close(torch.autograd.grad(fn.binarize(w, torch.tensor(0.7)), w, g)[0], g * (w.abs() <= 1))


def test_a_rows_gain():
    model, expected = quantized(3, 3, rotate=False), []
    layer, gains = model.blocks[0].mlp.fc1, RowGains(model)
    quantizer = layer.weight_quantizer

    def watch(module, args, output):  # a row's sum(g y) is that of the output which it makes
        output.register_hook(lambda g: expected.append((g * (output - layer.bias)).sum((0, 1))))

    layer.register_forward_hook(watch)
    model(images(4)).square().sum().backward()
    gains.add_gradients()
    assert_close(quantizer.log_gain.grad, expected[0], atol=1e-4 * expected[0].abs().max().item(), rtol=0)
    codes = quantizer.codes(layer.weight)
    with gains.following():
        quantizer.log_gain.data += torch.randn_like(quantizer.log_gain)
    assert quantizer.codes(layer.weight).equal(codes)
