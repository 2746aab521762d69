import pytest
import torch
from helpers import images, quantized
from hypothesis import given
from hypothesis import strategies as st

from lowvit.calibration.ranges import RangeFit, fit_weight
from lowvit.ops import functional as fn
from lowvit.quant.quantizer import Quantizer, Spec, WeightQuantizer, quantizers


def fit_activation(quantizer, x):
    fit = RangeFit(quantizer)
    fit.add(x, torch.ones_like(x))
    fit.fit()


@given(st.integers(2, 8), st.booleans(), st.integers(0, 999))
def test_gradients_are_the_analytic_ones(bits, signed, seed):
    torch.manual_seed(seed)
    lo, hi = fn.bounds(bits, signed)
    x, grad = (torch.randn(4, 50) * hi * 0.2).requires_grad_(), torch.randn(4, 50)
    step, offset = torch.tensor([0.25], requires_grad=True), torch.tensor([0.125], requires_grad=True)
    u = ((x - offset) / step).detach()
    inside, codes = (u > lo) & (u < hi), u.clamp(lo, hi).round()
    expected = grad * inside, (grad * torch.where(inside, codes - u, codes)).sum()[None], (grad * ~inside).sum()[None]
    grid = fn.Grid(step, offset, lo, hi)
    for value in fn.fake_quantize_reference(x, grid), fn.FakeQuantize.apply(x, *grid, True):
        assert torch.equal(value, codes * step + offset)
        torch.testing.assert_close(torch.autograd.grad(value, (x, step, offset), grad), expected, atol=2e-3, rtol=1e-4)


def test_ties_go_to_even():
    assert fn.to_codes(torch.tensor([0.5, 1.5, 2.5, -0.5]), fn.Grid(torch.ones(1), None, -8, 7)).tolist() == [
        0,
        2,
        2,
        0,
    ]


def test_steps_stay_positive_at_a_huge_rate():
    model = quantized()
    optimizer = torch.optim.Adam([q.log_gain for q in quantizers(model).values()], lr=1e4)
    for _ in range(3):
        model(images(4)).square().sum().backward()
        optimizer.step()
    assert all((q.step() > 0).all() and q.step().isfinite().all() for q in quantizers(model).values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_codes_exact_and_gradients_finite(dtype):
    x, grid = torch.randn(1000).to(dtype), fn.Grid(torch.tensor([0.0173]), None, -128, 127)
    assert torch.equal(fn.to_codes(x, grid), (x.float() / grid.step).clamp(-128, 127).round())
    model = quantized()
    with torch.autocast("cpu", dtype):
        loss = model(images(4)).float().square().mean()
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_each_head_has_its_own_step():
    x, quantizer = torch.randn(5, 3, 7, 8), Quantizer(Spec(3, groups=3))
    fit_activation(quantizer, x)
    before = quantizer.step()
    x[:, 1] *= 10
    fit_activation(quantizer, x)
    torch.testing.assert_close(quantizer.step() / before, torch.tensor([1.0, 10, 1]), rtol=0.01, atol=0)
    assert all(4 < len(head.unique()) <= 8 for head in quantizer(x).unbind(1))


def test_token_steps_follow_each_token_and_keep_zero_exact():
    torch.manual_seed(0)
    x, quantizer = torch.nn.functional.gelu(torch.randn(50, 64)), Quantizer(Spec(4, False, True, by_token=True))
    x[:, 0] = 0
    x[1], x[2] = 0, 64 * x[3]
    fit_activation(quantizer, x)
    value = quantizer(x)
    assert not value[:, 0].any() and not value[1].any()
    assert torch.equal(value[2], 64 * value[3])
    assert all(len(token.unique()) <= 16 for token in value)
    assert (value - x)[3:].square().mean() < 0.02 * x[3:].square().mean()


def test_scaling_one_heads_rows_changes_that_step_alone():
    weight, quantizer = torch.randn(12, 8), WeightQuantizer(Spec(4, groups=3))
    fit_weight(quantizer, weight)
    before = quantizer.step()
    weight[4:8] *= 4
    fit_weight(quantizer, weight)
    torch.testing.assert_close(quantizer.step() / before, torch.tensor([1.0, 4, 1]))


def test_rounding_error_alone_pushes_a_width_up():
    x, quantizer = torch.rand(1000) - 0.5, Quantizer(Spec(3, widths=1))
    quantizer.assign(torch.tensor([0.5]))  # nothing is clipped
    (quantizer(x) - x).square().mean().backward()
    assert quantizer.width.grad < 0


def test_one_bit_weights_are_sign_times_mean_magnitude():
    weight = torch.tensor([[0.5, -1.5, 0.0, -2.0]], requires_grad=True)
    value = WeightQuantizer(Spec(1))(weight)
    value.sum().backward()
    assert value.tolist() == [[1, -1, 1, -1]]
    assert weight.grad.tolist() == [[1, 0, 1, 0]]


def test_one_bit_attention_depends_on_the_query():
    attention = quantized(1, 1).blocks[0].attn.sdpa
    q, other, k, v = torch.randn(4, 2, 2, 17, 8)
    assert all(len(head.unique()) == 2 for head in attention.q_quantizer(q).unbind(1))
    assert not torch.equal(attention(q, k, v), attention(other, k, v))
