"""Learned-step quantization as pure functions.

    value = round(clamp((x - offset) / step, lo, hi)) * step + offset

``fake_quantize_reference`` leaves the gradients to autograd and is the reference. ``FakeQuantize`` gives the same
gradients while saving only its inputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

LEAST_RANGE = 1e-4  # of a token, so that a constant one has a step too
PIECE = 2**21  # values that stay in a CPU's last cache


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


def stored(values: Tensor) -> Tensor:
    """``values``, made to pass through memory: otherwise Inductor computes them again for each element they scale."""
    return values.as_strided(values.shape, (1,)) if torch.compiler.is_compiling() else values


def for_each_head(values: Tensor, x: Tensor) -> Tensor:
    """One value a head, shaped to broadcast against ``x``, whose heads are on the third axis from the end."""
    if not (torch.compiler.is_compiling() and x.is_cpu):
        return values[:, None, None]
    # With a copy for each row, Inductor sees loops of one shape around the softmax, and fuses them.
    return stored(values[:, None].expand(x.shape[:-1]).flatten()).view(*x.shape[:-1], 1)


def for_each_token(x: Tensor, grid: Grid) -> Grid:
    """``grid`` stretched over each row of ``x``. Its step is a share of the row's range, its offset of the minimum.

    Without an offset, the step is a share of the row's largest magnitude.
    """
    low, high = x.detach().amin(-1, keepdim=True).float(), x.detach().amax(-1, keepdim=True).float()
    if grid.offset is None:
        return Grid(grid.step * torch.maximum(high, -low).clamp_min(LEAST_RANGE), None, grid.lo, grid.hi)
    step = grid.step * (high - low).clamp_min(LEAST_RANGE)
    # A whole number of steps keeps zero exact, and after an activation function most values are near it.
    return Grid(step, round_through(grid.offset * low / step) * step, grid.lo, grid.hi)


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


def fake_quantize_reference(x: Tensor, grid: Grid, stops_clipped: bool = True) -> Tensor:
    """``stops_clipped`` gives clipped inputs no gradient."""
    if not stops_clipped:
        return fake_quantize_reference(x.detach(), grid) + (x - x.detach())
    u = in_steps(x, grid)
    clipped = torch.where(u <= grid.lo, grid.lo, torch.where(u >= grid.hi, grid.hi, u))
    return from_codes(round_through(clipped), grid)


def binarize(weight: Tensor, step: Tensor) -> Tensor:
    """``sign(weight) * step``, with a gradient where ``|weight| <= 1``."""
    clipped = weight.clamp(-1, 1)
    return torch.where(weight < 0, -step, step) + (clipped - clipped.detach())


def reusing(keyword: str, spent: Tensor) -> dict[str, Any]:
    """Has an operator write over a tensor that is still in the cache. Inductor plans its own memory."""
    return {} if torch.compiler.is_compiling() else {keyword: spent}


def pieces(x: Tensor) -> list[slice]:
    """Runs of ``x``'s first axis that fit in a CPU's cache."""
    length = max(PIECE * len(x) // max(x.numel(), 1), 1)
    return [slice(start, start + length) for start in range(0, len(x), length)]


def _unshared(result: Tensor) -> Tensor:
    """What a ``Function.forward`` must return. Inductor removes the copy.

    When torch 2.11 compiles a forward whose result is also one of its intermediate tensors, as it is after an in-place
    operation or a cast that does nothing, the backward receives zeros (pytorch/pytorch#180642).
    """
    return result.clone() if torch.compiler.is_compiling() else result


def _roughly_in_steps(x: Tensor, grid: Grid) -> Tensor:
    """Multiplying is several times faster than dividing, and in a gradient the last digit does not matter."""
    inverse = grid.step.reciprocal()
    return x.float() * inverse if grid.offset is None else (x.float() - grid.offset).mul_(inverse)


def gradients(grad: Tensor, x: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gradients for ``x``, the step and the offset. In-place operations spare eager mode most allocations."""

    def total(terms: Tensor) -> Tensor:
        # Summing rows first lets Inductor do it in the loop that makes them. Not across a transposition, though:
        # there torch 2.14 generates a store past the end of the sums.
        by_rows = x.stride(-1) == grad.stride(-1) == 1
        return (terms.sum(-1, keepdim=True) if by_rows else terms).sum_to_size(grid.step.shape)

    u, grad = _roughly_in_steps(x, grid), grad.float()
    passed = torch.ops.aten.hardtanh_backward(grad, u, grid.lo, grid.hi)
    terms = u.clamp(grid.lo, grid.hi).round_().mul_(grad).addcmul_(u, passed, value=-1)
    offset_grad = None if grid.offset is None else total(u.copy_(grad).sub_(passed))
    return passed.to(x.dtype), total(terms), offset_grad


class FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, step: Tensor, offset: Tensor | None, lo: float, hi: float, stops_clipped: bool
    ) -> Tensor:
        ctx.save_for_backward(x, step, offset)
        ctx.bounds, ctx.stops_clipped = (lo, hi), stops_clipped
        value = to_codes(x, Grid(step, offset, lo, hi)).mul_(step)
        return _unshared((value if offset is None else value.add_(offset)).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, step, offset = ctx.saved_tensors
        passed, *rest = gradients(grad, x, Grid(step, offset, *ctx.bounds))
        return passed if ctx.stops_clipped else grad, *rest, None, None, None
