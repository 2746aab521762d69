"""The module that owns one tensor's steps, offsets and widths."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from lowvit import ops
from lowvit.ops import functional as fn
from lowvit.quant.mixing import MIXER

MIN_LEARNED_BITS, MAX_BITS = 2, 8
# The best step for a bell-shaped tensor shrinks by this factor with each added bit.
STEP_PER_BIT = 0.57


@dataclass(frozen=True)
class Spec:
    """What a quantizer is, apart from its learned values. Saved in every model file."""

    bits: Annotated[int, Meta(ge=1, le=MAX_BITS)]
    signed: bool = True
    offset: bool = False
    groups: Annotated[int, Meta(ge=1)] = 1
    """Number of steps: equal runs of rows in a weight, or heads in an activation."""
    widths: Annotated[int, Meta(ge=0)] = 0
    """Number of learned widths, in runs like the steps. With 0, the width is ``bits``."""
    by_token: bool = False
    """Whether the step and the offset are relative to each token's range, or without an offset to its largest size."""
    coded: bool = False
    """Whether files hold a weight's codes entropy-coded. Its steps then decide its size, and ``bits`` bounds it."""

    @property
    def binary(self) -> bool:
        """Whether the codes are -1 and 1, with a step that follows the weights."""
        return self.bits == 1 and self.signed


class Quantizer(nn.Module):
    """Quantizes an activation. With several groups, the heads are on the third axis from the end."""

    base_step: Tensor
    base_offset: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.enabled = True
        # Training moves a step by a factor and an offset by a share of a step, so one learning rate suits
        # tensors of any size, and no update can make a step negative.
        self.register_buffer("base_step", torch.ones(spec.groups))
        self.log_gain = None if spec.binary else nn.Parameter(torch.zeros(spec.groups))
        self.shift = nn.Parameter(torch.zeros(spec.groups)) if spec.offset else None
        if spec.offset:
            self.register_buffer("base_offset", torch.zeros(spec.groups))
        self.width = nn.Parameter(torch.full((spec.widths,), float(spec.bits))) if spec.widths else None

    def bits(self) -> Tensor:
        """The width of each group."""
        if self.width is None:
            return torch.full_like(self.base_step, self.spec.bits)
        width = fn.round_through(self.width + (self.width.clamp(MIN_LEARNED_BITS, MAX_BITS) - self.width).detach())
        return _spread(width, self.spec.groups)

    def step(self) -> Tensor:
        step = self.base_step if self.log_gain is None else gained(self.base_step, self.log_gain)
        return fn.stored(step if self.width is None else step * STEP_PER_BIT ** (self.bits() - self.spec.bits))

    def offset(self) -> Tensor | None:
        return None if self.shift is None else self.base_offset + self.shift * self.base_step

    @torch.no_grad()
    def assign(self, step: Tensor, offset: Tensor | None = None) -> None:
        """Set the steps and offsets, keeping the parameter objects."""
        self.base_step.fill_(1)
        if self.log_gain is not None:
            self.log_gain.zero_()
        self.base_step.copy_(step.to(self.base_step) / self.step())
        if self.shift is not None:
            self.shift.zero_()
            self.base_offset.copy_(torch.zeros(()) if offset is None else offset)

    def align(self, values: Tensor, x: Tensor) -> Tensor:
        """Shape one value a group to broadcast against ``x``."""
        return values if self.spec.groups == 1 else fn.for_each_head(values, x)

    def grid(self, x: Tensor) -> fn.Grid:
        offset = self.offset()
        bits = self.spec.bits if self.width is None else self.align(self.bits(), x)
        lo, hi = fn.bounds(bits, self.spec.signed)
        grid = fn.Grid(self.align(self.step(), x), None if offset is None else self.align(offset, x), lo, hi)
        return fn.for_each_token(x, grid) if self.spec.by_token else grid

    @property
    def uniform(self) -> bool:
        """Whether this is switched on with constant bounds, as the fast functions need."""
        return self.enabled and self.width is None and not self.spec.binary

    def forward(self, x: Tensor, stops_clipped: bool = True) -> Tensor:
        if not self.enabled:
            return x
        stops_clipped &= not self.spec.by_token  # a token's extremes set its range, so they do reach the output
        return ops.fake_quantize(x, self.grid(x), stops_clipped)

    def extra_repr(self) -> str:
        return str(self.spec)


class WeightQuantizer(Quantizer):
    """Quantizes a weight, whose rows are on the first axis."""

    is_placed = False
    """Whether its steps were chosen for a size, so that calibration must keep them."""

    def align(self, values: Tensor, x: Tensor) -> Tensor:
        return _spread(values, len(x)).reshape(-1, *[1] * (x.ndim - 1))

    def grid(self, x: Tensor) -> fn.Grid:
        if not self.spec.binary:
            return super().grid(x)
        # In float64, weights that lie on their codes give back their step exactly. Apple's GPUs have none.
        sizes = x.detach().abs().reshape(self.spec.groups, -1).to(torch.float32 if x.is_mps else torch.float64)
        step = sizes.mean(1).float().clamp_min(1e-12)
        return fn.Grid(self.align(step, x), None, -1.0, 1.0)

    def codes(self, weight: Tensor) -> Tensor:
        return torch.where(weight < 0, -1.0, 1.0) if self.spec.binary else fn.to_codes(weight, self.grid(weight))

    def forward(self, x: Tensor, stops_clipped: bool = True) -> Tensor:
        return (
            fn.binarize(x, self.grid(x).step)
            if self.enabled and self.spec.binary
            else super().forward(x, stops_clipped)
        )


def gained(step: Tensor, log_gain: Tensor) -> Tensor:
    return step * log_gain.clamp(-16, 16).exp()


def _spread(values: Tensor, length: int) -> Tensor:
    return values[:, None].expand(-1, length // len(values)).reshape(length)


def quantizers(model: nn.Module) -> dict[str, Quantizer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Quantizer)}


def outside_quantizers(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries of a state dict that the float model has too."""
    return {key: tensor for key, tensor in named.items() if "_quantizer." not in key and f"{MIXER}." not in key}


def set_enabled(model: nn.Module, enabled: bool) -> None:
    for quantizer in quantizers(model).values():
        quantizer.enabled = enabled
