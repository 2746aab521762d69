import itertools

import pytest
import torch
from helpers import images, quantized
from hypothesis import assume, given
from hypothesis import strategies as st

from lowvit.ops import functional as fn
from lowvit.ops.cpu import products as integer_products
from lowvit.ops.cpu.linear import IntegerLinear, _through_half
from lowvit.ops.cpu.products import product, suits

KINDS = "plain", "offset", "token"


@pytest.fixture(params=[False, True], ids=["avx2", "vnni"])
def each_product(request, monkeypatch):
    """Each runs on either kind of processor."""
    monkeypatch.setattr(integer_products, "HAS_VNNI", request.param)


def test_products_are_exact_at_the_ends_of_every_range_that_suits(each_product):
    for left_bits, right_bits in itertools.product(range(2, 9), repeat=2):
        ranges = fn.bounds(left_bits, True), fn.bounds(right_bits, True)
        assert suits(*ranges) == (integer_products.HAS_VNNI or left_bits + right_bits < 16)
        left, right = (torch.tensor(ends).repeat(20)[:, None].expand(-1, 700) for ends in ranges)
        if suits(*ranges):
            assert torch.equal(product(left.to(torch.int8), ranges[0][0], right.to(torch.int8).T), left @ right.T)


def _layer(bits, signed, kind, outputs=7):
    """The leaves, the reference output, and a function that gives the integer one."""
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((9, 20), (outputs, 20), (outputs,)))
    shapes = (9, 1) if kind == "token" else (1,), (outputs, 1)
    x_step, w_step = (
        ((torch.rand(shape) + 1) * 2.0 ** (1 - b)).requires_grad_() for shape, b in zip(shapes, bits, strict=True)
    )
    offset = None if kind == "plain" else torch.randn(shapes[0], requires_grad=True)
    xg, wg = fn.Grid(x_step, offset, *fn.bounds(bits[0], signed)), fn.Grid(w_step, None, *fn.bounds(bits[1], True))
    seen = fn.fake_quantize_reference(x, xg, stops_clipped=kind != "token")
    return (
        [t for t in (x, weight, bias, x_step, w_step, offset) if t is not None],
        torch.nn.functional.linear(seen, fn.fake_quantize_reference(weight, wg), bias),
        lambda rounds: IntegerLinear.apply(x, x_step, offset, xg[2:], weight, w_step, wg[2:], bias, rounds),
    )


@given(st.tuples(st.integers(2, 8), st.integers(2, 8)), st.booleans(), st.sampled_from(KINDS), st.integers(0, 999))
def test_the_integer_product_matches_the_plain_one(bits, signed, kind, seed):
    assume(suits(fn.bounds(bits[0], signed), fn.bounds(bits[1], True)))
    torch.manual_seed(seed)
    leaves, plain, fast = _layer(bits, signed, kind)
    grad = torch.randn(9, 7)
    torch.testing.assert_close(fast(False), plain, atol=1e-4, rtol=1e-4)
    found = (torch.autograd.grad(y, leaves, grad) for y in (fast(False), plain))
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("bits", "signed", "outputs"), [((4, 4), True, 7), ((6, 7), False, 30), ((8, 2), False, 7)])
def test_rounded_gradients_are_near_the_exact_ones_and_have_no_bias(each_product, kind, bits, signed, outputs):
    torch.manual_seed(0)
    leaves, plain, fast = _layer(bits, signed, kind, outputs)
    grad = torch.randn(9, outputs) * torch.logspace(-3, 0, 9)[:, None]  # the first tokens are below one step
    grad[4] = 0
    y, exact = fast(True), torch.autograd.grad(plain, leaves, grad)
    draws = [torch.autograd.grad(y, leaves, grad, retain_graph=True) for _ in range(200)]
    for wanted, found in zip(exact, zip(*draws, strict=True), strict=True):
        errors = torch.stack(found) - wanted
        spread = errors.std(0).norm()
        assert errors.mean(0).norm() <= 4 * spread / 200**0.5 + 1e-4 * wanted.norm()
        assert wanted.shape[-1] < 20 or spread < 0.03 * wanted.norm()
    assert not torch.equal(draws[0][0], draws[1][0])
    assert torch.equal(draws[0][1], draws[1][1]) == (bits[0] > 6)


def test_sums_kept_in_half_precision_are_exact_when_small_and_never_overflow():
    small, largest = torch.arange(-2048.0, 2049), torch.tensor([60_000 * 128.0 * 128])
    assert torch.equal(_through_half(small), small)
    torch.testing.assert_close(_through_half(largest), largest, rtol=2**-11, atol=0)


@pytest.mark.parametrize("options", [{"offsets": "all"}, {"input_steps": "token"}])
def test_a_whole_model_has_the_same_gradients_on_both_paths(each_product, monkeypatch, options):
    model, found = quantized(**options), []
    for fast in False, True:
        monkeypatch.setattr(integer_products, "IS_FAST", fast)
        found.append(torch.autograd.grad(model(images(4)).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*found, atol=2e-3, rtol=1e-3)


def test_a_layers_output_may_be_changed_in_place(each_product):
    layer = quantized().blocks[0].mlp.fc1
    x = torch.randn(5, 16)
    found = [torch.autograd.grad(act(layer(x)).sum(), layer.weight) for act in (torch.relu, torch.relu_)]
    torch.testing.assert_close(*found)
