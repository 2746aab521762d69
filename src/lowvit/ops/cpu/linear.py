"""A linear layer whose products run on int8 codes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvit.ops import functional as fn
from lowvit.ops.cpu.products import Bounds, product
from lowvit.ops.functional import Grid

_TOP = 127  # the largest code of a gradient
_LARGEST_TERM = 2**14  # of a product of int8 matrices


class WeightCodes(NamedTuple):
    columns: Tensor  # int8 (inputs, outputs)
    step: Tensor  # (outputs,)
    totals: Tensor  # of each output's quantized weights

    @classmethod
    def of(cls, codes: Tensor, step: Tensor) -> "WeightCodes":
        """From float codes (outputs, inputs) and their steps (outputs, 1)."""
        return cls(codes.to(torch.int8).t(), step[:, 0], step[:, 0] * codes.sum(1))

    def values(self) -> Tensor:
        return self.columns.float().mul_(self.step).t()


def _int8_codes(x: Tensor, grid: Grid, less: int) -> Tensor:
    """Eagerly, a few rows at a time, so that the floats between the passes stay in the cache."""
    if torch.compiler.is_compiling():
        return (fn.to_codes(x, grid) - less).to(torch.int8)
    codes = torch.empty_like(x, dtype=torch.int8)
    for rows in fn.pieces(x):
        own = grid
        if grid.step.ndim > 1:
            own = grid._replace(step=grid.step[rows], offset=None if grid.offset is None else grid.offset[rows])
        found = fn.to_codes(x[rows], own)
        codes[rows] = found.sub_(less) if less else found
    return codes


def _input_codes(x: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None, float]:
    """int8 codes, the value of the code 0, and the lowest code."""
    if grid.hi <= 127:
        return _int8_codes(x, grid, 0), grid.offset, grid.lo
    origin = 128 * grid.step if grid.offset is None else 128 * grid.step + grid.offset
    return _int8_codes(x, grid, 128), origin, -128


def _through_half(sums: Tensor) -> Tensor:
    """Lets a compiled block keep its widest tensor in float16, which is exact for sums up to 2048.

    The factor is a tensor because torch would remove a plain cast there and back.
    """
    return (sums / _LARGEST_TERM).half() * sums.new_full((1,), _LARGEST_TERM)


def _output(
    codes: Tensor,
    origin: Tensor | None,
    lowest: float,
    step: Tensor,
    weight: WeightCodes,
    bias: Tensor | None,
    rounds: bool,
) -> Tensor:
    sums = product(codes, lowest, weight.columns)
    if rounds and weight.columns.shape[1] > weight.columns.shape[0]:
        sums = _through_half(sums)
    shift = torch.zeros_like(weight.step) if bias is None else bias
    if step.ndim > 1:
        y = torch.addcmul(shift, sums.mul_(step), weight.step, **fn.reusing("out", sums))
        return y if origin is None else torch.addcmul(y, origin, weight.totals, **fn.reusing("out", y))
    shift = shift if origin is None else shift + origin * weight.totals
    return torch.addcmul(shift, sums, step * weight.step, **fn.reusing("out", sums))


def evaluate(x: Tensor, grid: Grid, weight: WeightCodes, bias: Tensor | None) -> Tensor:
    """What ``IntegerLinear`` gives, without gradients."""
    return _output(*_input_codes(x, grid), grid.step, weight, bias, False)


@torch.library.custom_op("lowvit::column_sizes", mutates_args=())
def _column_sizes(values: Tensor) -> Tensor:
    """The largest magnitude in each column. Inductor would read one column after another."""
    return torch.maximum(values.amax(0), -values.amin(0))


@_column_sizes.register_fake
def _(values: Tensor) -> Tensor:
    return values.new_empty(values.shape[1])


def _rounded(grad: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes whose mean over the random draws is exact, and their step, for magnitudes up to ``size``.

    The fraction of a row's draw plus a column's is uniform, and independent for any two entries.
    """
    step = size.clamp_min(1e-30) / (_TOP - 0.01)  # the margin is for the rounding of floats
    draws = torch.rand_like(grad[:, :1]) + torch.rand_like(grad[:1])
    return (grad * step.reciprocal() + draws.frac()).floor().to(torch.int8), step


def _rounded_input_product(grad: Tensor, w_codes: Tensor, w_step: Tensor) -> Tensor:
    """``grad @ (w_codes * w_step)``, with a step for each token's gradient."""
    grad = grad * w_step[:, 0]
    codes, step = _rounded(grad, grad.abs().amax(1, keepdim=True))
    return product(codes, -_TOP, w_codes.to(torch.int8)) * step


def _rounded_weight_product(grad: Tensor, x_codes: Tensor, lowest: float) -> Tensor:
    """``grad.T @ x_codes``, with a step for each output's gradient. The narrower operand is the one to transpose."""
    codes, step = _rounded(grad, _column_sizes(grad))
    if grad.shape[1] <= x_codes.shape[1]:
        return product(codes.t(), -_TOP, x_codes) * step[:, None]
    return (product(x_codes.t(), lowest, codes) * step).t()


def _value_gradient(
    grad: Tensor, bias_grad: Tensor, x_codes: Tensor, origin: Tensor | None, grid: Grid, rounds: bool
) -> Tensor:
    """The gradient of the quantized weights. The input's step and origin are applied where the tensor is smaller."""
    by_token, span = grid.step.ndim > 1, grid.hi - grid.lo
    scaled = grad * grid.step if by_token else grad
    if rounds and span < 64:
        if origin is not None:
            # The rounding's noise grows with the codes, so those of the many values near zero are made small.
            whole = (origin / grid.step).round().clamp(-grid.hi, -grid.lo)
            x_codes, origin = x_codes + whole.to(torch.int8), origin - whole * grid.step
        found = _rounded_weight_product(scaled, x_codes, -span)
    else:
        found = scaled.t() @ x_codes.float()
    if by_token:
        return found if origin is None else found + (origin.t() @ grad).t()
    return found * grid.step if origin is None else found * grid.step + bias_grad[:, None] * origin


class IntegerLinear(torch.autograd.Function):
    """With ``rounds``, the backward products also run on int8 where the other operand is narrow enough for AVX2."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,  # (tokens, inputs)
        x_step: Tensor,  # (1,) or (tokens, 1), like the offset
        x_offset: Tensor | None,
        x_bounds: Bounds,
        weight: Tensor,  # (outputs, inputs)
        w_step: Tensor,  # (outputs, 1)
        w_bounds: Bounds,
        bias: Tensor | None,
        rounds: bool,
    ) -> Tensor:
        x_codes, origin, lowest = _input_codes(x, Grid(x_step, x_offset, *x_bounds))
        ctx.save_for_backward(x, x_step, x_offset, origin, x_codes, weight, w_step)
        ctx.bounds, ctx.has_bias, ctx.rounds = (x_bounds, w_bounds), bias is not None, rounds
        codes = WeightCodes.of(fn.to_codes(weight, Grid(w_step, None, *w_bounds)), w_step)
        return _output(x_codes, origin, lowest, x_step, codes, bias, rounds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_step, x_offset, origin, x_codes, weight, w_step = ctx.saved_tensors
        x_grid, w_grid = Grid(x_step, x_offset, *ctx.bounds[0]), Grid(w_step, None, *ctx.bounds[1])
        bias_grad = (grad.new_ones(1, len(grad)) @ grad)[0]  # Inductor would sum one column after another
        w_codes = fn.to_codes(weight, w_grid)
        value_grad = _value_gradient(grad, bias_grad, x_codes, origin, x_grid, ctx.rounds)
        weight_grad, w_step_grad, _ = fn.gradients(value_grad, weight, w_grid)
        if ctx.rounds and w_grid.hi < 64:
            unmasked = _rounded_input_product(grad, w_codes, w_step)
        else:
            unmasked = grad @ w_codes.mul_(w_step)
        passed, step_grad, offset_grad = fn.gradients(unmasked, x, x_grid)
        x_grad = unmasked if x_step.ndim > 1 else passed  # as in Quantizer.forward
        own_bias_grad = bias_grad if ctx.has_bias else None
        return x_grad, step_grad, offset_grad, None, weight_grad, w_step_grad, None, own_bias_grad, None
