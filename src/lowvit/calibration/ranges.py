"""Bounded searches for the steps and offsets with the least squared error."""

import torch
from torch import Tensor

from lowvit.errors import LowvitError
from lowvit.quant import functional as fn
from lowvit.quant.quantizer import Quantizer, WeightQuantizer

_BINS = 4096
_TINY = 1e-8  # the step of an all-zero tensor


def _bounds(quantizer: Quantizer) -> tuple[float, float]:
    return fn.bounds(quantizer.spec.bits, quantizer.spec.signed)


@torch.no_grad()
def fit_weight(quantizer: WeightQuantizer, weight: Tensor) -> None:
    if quantizer.spec.binary:
        return
    lo, hi = _bounds(quantizer)
    groups = weight.reshape(quantizer.spec.groups, -1)
    full = torch.maximum(groups.amax(1) / hi, groups.amin(1) / lo)
    # An all-zero row, such as a new classifier's, gets a step that training can grow its weights into.
    full = torch.where(full > _TINY, full, 0.1 / hi)[:, None]
    shares = torch.logspace(0, -1 if quantizer.spec.bits < 6 else -0.4, 24).to(full)
    errors = []
    for share in shares:
        u = groups / (full * share)
        errors.append(u.clamp(lo, hi).round_().sub_(u).square_().sum(1) * share**2)
    quantizer.assign(full[:, 0] * shares[torch.stack(errors).argmin(0)])


def _histogram(x: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    """Bin centres, and the importance in each bin."""
    low, high = x.min().clamp_max(0), x.max().clamp_min(0)
    if not (high - low).isfinite():
        raise LowvitError("The float model gives non-finite activations. Check its weights and the calibration images.")
    width = ((high - low) / _BINS).clamp_min(_TINY / _BINS)
    index = (x - low).div_(width).round_().to(torch.int16).flatten()
    mass = torch.bincount(index, None if importance is None else importance.expand_as(x).flatten(), _BINS + 1).float()
    used = mass.nonzero()[:, 0]
    return low + used * width, mass[used]


def _search(values: Tensor, mass: Tensor, lo: float, hi: float, with_offset: bool) -> tuple[Tensor, Tensor]:
    def best(steps: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        steps, offsets = (t.flatten() for t in torch.broadcast_tensors(steps.clamp_min(_TINY), offsets))
        grid = fn.Grid(steps[:, None], offsets[:, None], lo, hi)
        pick = ((fn.from_codes(fn.to_codes(values, grid), grid) - values).square_() @ mass).argmin()
        return steps[pick], offsets[pick]

    def span(start: float, end: float, count: int) -> Tensor:
        return torch.linspace(start, end, count).to(values)

    low, high = values[0].clamp_max(0), values[-1].clamp_min(0)
    if not with_offset:
        return best(torch.maximum(high / hi, low / lo if lo else low * 0) * 10 ** span(0, -2.5, 200), low * 0)
    bottom, top = (low * 10 ** span(0, -2, 16))[:, None], high * 10 ** span(0, -2, 24)
    steps = (top - bottom) / (hi - lo)
    step, offset = best(steps, bottom - lo * steps)
    return best((step * 2 ** span(-0.3, 0.3, 13))[:, None], offset + step * span(-0.6, 0.6, 25))


@torch.no_grad()
def fit_activation(quantizer: Quantizer, x: Tensor, importance: Tensor | None = None) -> None:
    """Fit the steps and offsets to ``x``, weighing each element's error by ``importance``."""
    if quantizer.spec.groups == 1:
        pieces = [(x, importance)]
    else:
        pieces = [
            (head, None if importance is None else importance.select(-3, i)) for i, head in enumerate(x.unbind(-3))
        ]
    found = [_search(*_histogram(*piece), *_bounds(quantizer), quantizer.spec.offset) for piece in pieces]
    quantizer.assign(*map(torch.stack, zip(*found, strict=True)))
