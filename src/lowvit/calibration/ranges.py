"""Bounded searches for the steps and offsets with the least squared error."""

import torch
from torch import Tensor, nn

from lowvit.errors import LowvitError
from lowvit.ops import functional as fn
from lowvit.quant.convert import Plan
from lowvit.quant.quantizer import MAX_BITS, Quantizer, WeightQuantizer
from lowvit.quant.running import evaluating, hooked, outputs

_BINS = 4096
_OUTLIER = 8  # times the median token's range
_SAMPLE = 2**21  # values
_TINY = 1e-8  # the step of an all-zero tensor


def _bounds(quantizer: Quantizer) -> tuple[float, float]:
    return fn.bounds(quantizer.spec.bits, quantizer.spec.signed)


@torch.no_grad()
def has_outlier_tokens(model: nn.Module, images: Tensor, plan: Plan) -> bool:
    """Whether a step that covers the largest token in one of the float MLPs leaves the median one hardly a code."""
    bits = {
        model.get_submodule(name): layer.specs["input"].bits
        for name, layer in plan.items()
        if layer.role == "mlp" and "input" in layer.specs
    }
    found = []

    def see(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        spans = args[0].amax(-1) - args[0].amin(-1)
        found.append(bool(spans.max() > spans.median() * max(2 ** (bits[layer] - 1), _OUTLIER)))

    with evaluating(model), hooked([layer for layer in bits if isinstance(layer, nn.Linear)], before=see):
        outputs(model, images)
    return any(found)


@torch.no_grad()
def fit_weight(quantizer: WeightQuantizer, weight: Tensor) -> None:
    if quantizer.spec.binary or quantizer.is_placed:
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


def _histogram(x: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of the bins that are not empty, and the importance in each."""
    low, high = x.min().clamp_max(0), x.max().clamp_min(0)
    if not (high - low).isfinite():
        raise LowvitError("The float model gives non-finite activations. Check its weights and the calibration images.")
    width = ((high - low) / _BINS).clamp_min(_TINY / _BINS)
    # In float32, a bin stops growing once it holds 16 million values. Pieces keep the float64 copies small.
    mass, rows = x.new_zeros(_BINS + 1, dtype=torch.float64), max(_SAMPLE // x[0].numel(), 1)
    for start in range(0, len(x), rows):
        index = (x[start : start + rows] - low).div_(width).round_().to(torch.int16).flatten()
        weights = importance.expand_as(x)[start : start + rows].double().flatten()
        mass += torch.bincount(index, weights, _BINS + 1)
    used = mass.nonzero()[:, 0]
    return low + used * width, mass[used].float()


def _search(
    values: Tensor, mass: Tensor, lo: float, hi: float, with_offset: bool, clips: bool
) -> tuple[Tensor, Tensor]:
    def best(steps: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        steps, offsets = (t.flatten() for t in torch.broadcast_tensors(steps.clamp_min(_TINY), offsets))
        grid = fn.Grid(steps[:, None], offsets[:, None], lo, hi)
        pick = ((fn.from_codes(fn.to_codes(values, grid), grid) - values).square_() @ mass).argmin()
        return steps[pick], offsets[pick]

    def span(start: float, end: float, count: int) -> Tensor:
        return torch.linspace(start, end, count).to(values)

    low, high = values[0].clamp_max(0), values[-1].clamp_min(0)
    if not with_offset:
        whole = torch.maximum(high / hi, low / lo if lo else low * 0)
        return best(whole * 10 ** span(0, -2.5, 200 if clips else 1), low * 0)
    bottom, top = (low * 10 ** span(0, -2, 16))[:, None], high * 10 ** span(0, -2, 24)
    steps = (top - bottom) / (hi - lo)
    step, offset = best(steps, bottom - lo * steps)
    return best((step * 2 ** span(-0.3, 0.3, 13))[:, None], offset + step * span(-0.6, 0.6, 25))


def _draw_tokens(x: Tensor, importance: Tensor, values: int) -> tuple[Tensor, Tensor]:
    """Tokens drawn by their importance, with weights that make up for those left out."""
    x, weights = x.flatten(0, -2), importance.flatten(0, -2)
    total, count = weights.mean(1).double().cumsum(0), max(min(values // x.shape[1], 4 * len(x)), 1)
    picked = torch.searchsorted(total, torch.linspace(0, 1, count + 2).to(total)[1:-1] * total[-1])
    return x[picked], weights[picked] / weights[picked].mean(1, keepdim=True) * (total[-1] / count).float()


def _search_by_token(x: Tensor, weights: Tensor, lo: float, hi: float, with_offset: bool) -> tuple[Tensor, Tensor]:
    """The shares of each token's range and minimum, found in turn."""
    steps = hi - lo if with_offset else hi

    def error(shares: Tensor) -> float:
        grid = fn.for_each_token(x, fn.Grid(shares[0] / steps, shares[1] if with_offset else None, lo, hi))
        return (fn.from_codes(fn.to_codes(x, grid), grid).sub_(x).square_() * weights).sum().item()

    best, searches = x.new_ones(2), [((1, 1), 1.5), ((0, 1), 0.7), ((1, 0), 0.4), ((0, 1), 0.2), ((1, 1), 0.1)]
    for direction, reach in searches if with_offset else searches[::2]:
        moves = torch.linspace(-reach, reach / 2, 10).to(x)[:, None] * x.new_tensor(direction)
        best = min(best * moves.exp(), key=error)
    return best[0] / steps, best[1]


class RangeFit:
    """Gathers what an activation quantizer sees, in memory that does not grow with the number of chunks."""

    def __init__(self, quantizer: Quantizer, chunks: int = 1) -> None:
        self.quantizer, self._sample = quantizer, _SAMPLE // chunks
        self._seen: list[tuple[Tensor, Tensor]] = []  # values and weights: a histogram a group, or drawn tokens

    @property
    def _keeps_whole_range(self) -> bool:
        """With so many codes for one token, clipping gains nothing."""
        return self.quantizer.spec.by_token and self.quantizer.spec.bits == MAX_BITS

    @torch.no_grad()
    def add(self, x: Tensor, importance: Tensor) -> None:
        """``importance`` weighs each element's error."""
        if self._keeps_whole_range:
            return
        if self.quantizer.spec.by_token:
            self._seen.append(_draw_tokens(x, importance, self._sample))
            return
        groups = [[t] if self.quantizer.spec.groups == 1 else t.unbind(-3) for t in (x, importance)]
        new = [_histogram(*group) for group in zip(*groups, strict=True)]
        if self._seen:
            joined = [map(torch.cat, zip(*pair, strict=True)) for pair in zip(self._seen, new, strict=True)]
            new = [_histogram(*pair) for pair in joined]
        self._seen = new

    @torch.no_grad()
    def fit(self) -> None:
        spec, (lo, hi) = self.quantizer.spec, _bounds(self.quantizer)
        if self._keeps_whole_range:
            self.quantizer.assign(torch.tensor(1 / (hi - lo if spec.offset else hi)), torch.ones(()))
        elif spec.by_token:
            tokens, weights = map(torch.cat, zip(*self._seen, strict=True))
            self.quantizer.assign(*_search_by_token(tokens, weights, lo, hi, spec.offset))
        else:
            # After a ReLU, the rare large values are the features, and they err together when clipped.
            clips = spec.signed or spec.offset or spec.bits < MAX_BITS
            found = [_search(values, mass, lo, hi, spec.offset, clips) for values, mass in self._seen]
            self.quantizer.assign(*map(torch.stack, zip(*found, strict=True)))
