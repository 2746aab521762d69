"""Learned-step quantization as pure functions.

    value = round(clamp((x - offset) / step, lo, hi)) * step + offset

``fake_quantize_plain`` leaves the gradients to autograd and is the reference. The two ``Function``s give the same
gradients while saving only their inputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Grid(NamedTuple):
    """The values a tensor may take. Each field broadcasts against that tensor."""

    step: Tensor
    offset: Tensor | None
    lo: Any  # numbers, or tensors when widths are learned
    hi: Any


def bounds(bits: Any, signed: bool) -> tuple[Any, Any]:
    """The lowest and highest code, for a width that is a number or a tensor."""
    levels = 2**bits
    return (-levels / 2, levels / 2 - 1) if signed else (levels * 0.0, levels - 1.0)


def round_through(x: Tensor) -> Tensor:
    return x.detach().round() + (x - x.detach())


def in_steps(x: Tensor, grid: Grid) -> Tensor:
    """``x`` measured in steps, as a new float32 tensor: half precision cannot place 8-bit codes."""
    if grid.offset is None:
        return x.float() / grid.step
    return (x.float() - grid.offset).div_(grid.step)


@torch.no_grad()
def to_codes(x: Tensor, grid: Grid) -> Tensor:
    return in_steps(x, grid).clamp_(grid.lo, grid.hi).round_()


def from_codes(codes: Tensor, grid: Grid) -> Tensor:
    value = codes * grid.step
    return value if grid.offset is None else value.add_(grid.offset)


def fake_quantize_plain(x: Tensor, grid: Grid, masks: bool = True) -> Tensor:
    """Unless it ``masks``, clipped inputs get their gradient too."""
    if not masks:
        return fake_quantize_plain(x.detach(), grid) + (x - x.detach())
    u = in_steps(x, grid)
    clipped = torch.where(u <= grid.lo, grid.lo, torch.where(u >= grid.hi, grid.hi, u))
    return from_codes(round_through(clipped), grid)


def binarize(weight: Tensor, step: Tensor) -> Tensor:
    """``sign(weight) * step``, with a gradient where ``|weight| <= 1``."""
    clipped = weight.clamp(-1, 1)
    return torch.where(weight < 0, -step, step) + (clipped - clipped.detach())


def _gradients(grad: Tensor, x: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gradients for ``x``, the step and the offset. In-place operations spare eager mode most allocations."""

    def total(terms: Tensor) -> Tensor:
        # Summing rows first lets Inductor do it in the loop that makes them. Not across a transposition, though:
        # there torch 2.14 generates a store past the end of the sums.
        by_rows = x.stride(-1) == grad.stride(-1) == 1
        return (terms.sum(-1, keepdim=True) if by_rows else terms).sum_to_size(grid.step.shape)

    # Multiplying is several times faster than dividing, and here the last digit does not matter.
    inverse = grid.step.reciprocal()
    u = x.float() * inverse if grid.offset is None else torch.addcmul(-grid.offset * inverse, x.float(), inverse)
    grad = grad.float()
    passed = torch.ops.aten.hardtanh_backward(grad, u, grid.lo, grid.hi)
    terms = u.clamp(grid.lo, grid.hi).round_().mul_(grad).addcmul_(u, passed, value=-1)
    offset_grad = None if grid.offset is None else total(u.copy_(grad).sub_(passed))
    return passed.to(x.dtype), total(terms), offset_grad


class FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Tensor, offset: Tensor | None, lo: float, hi: float, masks: bool) -> Tensor:
        ctx.save_for_backward(x, step, offset)
        ctx.bounds, ctx.masks = (lo, hi), masks
        value = to_codes(x, Grid(step, offset, lo, hi)).mul_(step)
        return (value if offset is None else value.add_(offset)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, step, offset = ctx.saved_tensors
        passed, *rest = _gradients(grad, x, Grid(step, offset, *ctx.bounds))
        return passed if ctx.masks else grad, *rest, None, None, None


class IntegerLinear(torch.autograd.Function):
    """A linear layer on quantized operands, whose forward product runs on int8 codes."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # (tokens, inputs)
        x_step: Tensor,
        x_offset: Tensor | None,
        x_bounds: tuple[float, float],
        weight: Tensor,  # (outputs, inputs)
        w_step: Tensor,  # (outputs, 1)
        w_bounds: tuple[float, float],
        bias: Tensor | None,
    ) -> Tensor:
        x_codes = to_codes(x, Grid(x_step, x_offset, *x_bounds))
        w_codes = to_codes(weight, Grid(w_step, None, *w_bounds))
        origin = x_offset  # the value of the int8 code 0
        if x_bounds[1] > 127:
            x_codes.sub_(128)
            origin = 128 * x_step if x_offset is None else 128 * x_step + x_offset
        x_codes = x_codes.to(torch.int8)
        ctx.save_for_backward(x, x_step, x_offset, origin, x_codes, weight, w_step)
        ctx.bounds, ctx.has_bias = (x_bounds, w_bounds), bias is not None

        shift = torch.zeros_like(w_step[:, 0]) if bias is None else bias
        if origin is not None:
            shift = shift + (origin * w_step)[:, 0] * w_codes.sum(1)
        sums = torch._int_mm(x_codes, w_codes.to(torch.int8).t())
        return sums.float().mul_((x_step * w_step).t()).add_(shift)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_step, x_offset, origin, x_codes, weight, w_step = ctx.saved_tensors
        x_grid, w_grid = Grid(x_step, x_offset, *ctx.bounds[0]), Grid(w_step, None, *ctx.bounds[1])
        bias_grad = grad.sum(0)
        # The input's step and offset are applied after the product, where the tensor is small.
        value_grad = (grad.t() @ x_codes.float()).mul_(x_step)
        if origin is not None:
            value_grad.add_(bias_grad[:, None] * origin)
        weight_grad, w_step_grad, _ = _gradients(value_grad, weight, w_grid)
        x_grads = _gradients(grad @ to_codes(weight, w_grid).mul_(w_step), x, x_grid)
        return *x_grads, None, weight_grad, w_step_grad, None, bias_grad if ctx.has_bias else None
