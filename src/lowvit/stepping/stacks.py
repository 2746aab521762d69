"""The weights of many layers as one matrix, so that each operation on them is one call."""

from collections.abc import Mapping
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor

from lowvit.ops import functional as fn
from lowvit.quant.layers import Weighted
from lowvit.quant.quantizer import WeightQuantizer, gained

# The weights in a stack. A CPU's should stay in its cache, and a GPU's temporaries should be small beside its memory.
_MOST_ON_CPU, _MOST_ON_GPU = 2**19, 2**24


@lru_cache(maxsize=1024)
def run_of_each(runs: tuple[int, ...], device: torch.device) -> Tensor:
    """For runs of these lengths, one after another, the run that each member is in."""
    return torch.repeat_interleave(torch.tensor(runs)).to(device, non_blocking=True)


class Stack:
    """Layers with rows of one length and quantizers of one kind."""

    def __init__(self, members: Mapping[str, tuple[Weighted, WeightQuantizer]]) -> None:
        self.names = list(members)
        self.layers = [layer for layer, _ in members.values()]
        self.quantizers = [quantizer for _, quantizer in members.values()]
        self.spec = self.quantizers[0].spec

    @property
    def weights(self) -> list[Tensor]:
        return [layer.weight for layer in self.layers]

    def joined(self) -> Tensor:
        """A copy of all rows."""
        return torch.cat(self.weights).flatten(1)

    def split(self, joined: Tensor) -> list[Tensor]:
        """Views in the shapes of the weights."""
        weights = self.weights
        return list(joined.view(-1, *weights[0].shape[1:]).split([len(weight) for weight in weights]))

    def parts(self) -> tuple[int, ...]:
        """The rows of each layer, where q, k and v count as three."""
        return tuple(len(one.weight) // one.plan.parts for one in self.layers for _ in range(one.plan.parts))

    def grid(self) -> fn.Grid:
        pairs, (lo, hi) = list(zip(self.quantizers, self.weights, strict=True)), fn.bounds(self.spec.bits, True)
        if self.spec.binary or self.spec.widths:
            grids = [quantizer.grid(weight) for quantizer, weight in pairs]
            if self.spec.widths:
                lo, hi = (torch.cat(ends).flatten(1) for ends in ([g.lo for g in grids], [g.hi for g in grids]))
            return fn.Grid(torch.cat([grid.step for grid in grids]).flatten(1), None, lo, hi)
        gains = torch.cat([cast(Tensor, quantizer.log_gain) for quantizer in self.quantizers])
        steps = gained(torch.cat([quantizer.base_step for quantizer in self.quantizers]), gains)
        if any(quantizer.spec.groups < len(weight) for quantizer, weight in pairs):
            runs = tuple(len(weight) // q.spec.groups for q, weight in pairs for _ in range(q.spec.groups))
            steps = steps[run_of_each(runs, steps.device)]
        return fn.Grid(steps[:, None], None, lo, hi)

    def codes(self, joined: Tensor, grid: fn.Grid) -> Tensor:
        return torch.where(joined < 0, -1.0, 1.0) if self.spec.binary else fn.to_codes(joined, grid)


def stacks(layers: Mapping[str, tuple[Weighted, WeightQuantizer]]) -> list[Stack]:
    groups: dict[tuple, dict[str, tuple[Weighted, WeightQuantizer]]] = {}
    sizes: dict[tuple, int] = {}
    for name, (layer, quantizer) in layers.items():
        weight = layer.weight
        kind = weight.shape[1:], weight.device, weight.dtype, quantizer.spec.bits, bool(quantizer.spec.widths)
        before = sizes.get(kind, 0)
        sizes[kind] = before + weight.numel()
        number = before // (_MOST_ON_CPU if weight.is_cpu else _MOST_ON_GPU)
        groups.setdefault((kind, number), {})[name] = layer, quantizer
    return [Stack(members) for members in groups.values()]
