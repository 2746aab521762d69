"""Spend a mean number of bits on a model's weights, where they remove most error.

Once the curvature is known, a model of any size costs only its rounding, and no pass over the images.
"""

import copy
import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.fitting import fit_ranges
from lowvit.calibration.ranges import fit_weight
from lowvit.calibration.rounding.curvature import measure_curvature
from lowvit.calibration.rounding.two_sided import spread_rounding_errors
from lowvit.calibration.store import BlockStore
from lowvit.calibration.transforms.mixers import untied
from lowvit.console import track
from lowvit.devices import return_freed_memory
from lowvit.errors import LowvitError
from lowvit.models.structure.deriving import Structure
from lowvit.quant.convert import plan_of
from lowvit.quant.entropy import LEAST_CODED, BitCount, block_weights
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import MIN_LEARNED_BITS, WeightQuantizer, set_enabled
from lowvit.tasks.task import Task

ROUNDING = "Rounding"
_RANGE_IMAGES = 16  # one or two numbers for each quantizer need no more
_LARGEST_STEP = 3  # times a row's spread. Past that, it is all but zeros.
_TIME = 0.4  # a bit's cost in time over its cost in size, for a weight of average use. Large codes are slow on AVX2.
_SAMPLED_ROWS = 64  # of a weight, that show how well it suits a width


class Placer(ABC):
    def __init__(
        self,
        model: nn.Module,
        placed: set[str],
        structure: Structure,
        chunks: list[Tensor],
        task: Task,
        store: BlockStore | None = None,
    ) -> None:
        """``model`` is converted. Its ``placed`` layers get bits by their worth, and the others keep their widths."""
        free = untied(model, plan_of(model))
        layers = {n: layer for n, (layer, q) in quantized_weights(model).items() if n in free and not q.spec.binary}
        if not placed & layers.keys():
            raise LowvitError("There are no weights to spend --bits on. Check --exclude and --override.")
        keys, parameters = (key for s in structure.streams for key in s.embeddings), dict(model.named_parameters())
        embeddings: Any = {k: parameters[k] for k in keys if k in parameters and parameters[k].numel() >= LEAST_CODED}
        set_enabled(model, False)
        self.curvatures, self.embedding_costs = measure_curvature(model, layers, embeddings, chunks, task, store)
        fit_ranges(model, chunks[: max(_RANGE_IMAGES // len(chunks[0]), 4)], task)
        self.model, self.weights = model, {n: layers[n].weight.flatten(1) for n in self.curvatures if n in placed}
        self.counted = {name: layer.weight.numel() for name, layer in block_weights(model).items()}
        self.total = sum(self.counted.values())

    @abstractmethod
    def forecast(self, bits: float) -> float:
        """The error that more bits could remove, up to a factor. It never rises with ``bits``."""

    @abstractmethod
    def _place(self, model: nn.Module, bits: float) -> Iterator[str]:
        """Give each placed layer its quantizer, and yield its name to have it rounded."""

    def _embedding_steps(self, bits: float, costs: Tensor) -> Tensor:
        return torch.zeros_like(costs)

    def _fixed_bits(self, model: nn.Module) -> BitCount:
        return BitCount(layer for name, layer in block_weights(model).items() if name not in self.weights)

    def _round(self, layer: Any, name: str) -> None:
        (mean, inputs, outputs), quantizer = self.curvatures[name], layer.weight_quantizer
        before = layer.weight.flatten(1)
        spread_rounding_errors(weight := before.clone(), quantizer.grid(before), inputs, outputs)
        if layer.bias is not None:
            layer.bias += (before - quantizer(weight)) @ mean
        layer.weight.copy_(weight.view_as(layer.weight))

    def _round_embedding(self, tokens: Tensor, steps: Tensor) -> None:
        """Steps are powers of two, by which files find the codes again."""
        finest = (tokens.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-30).log2().ceil()
        largest = tokens.square().mean(-1, keepdim=True).sqrt().log2().floor()
        steps = steps.log2().round().minimum(largest).maximum(finest).exp2()
        tokens.div_(steps).round_().mul_(steps)

    def at(self, bits: float) -> nn.Module:
        """A copy of the model whose blocks' weights take ``bits`` on average, or as near as they can."""
        return_freed_memory()
        model = copy.deepcopy(self.model)
        for name in self.curvatures.keys() - self.weights.keys():
            self._round(model.get_submodule(name), name)
        for name in track(self._place(model, bits), ROUNDING, len(self.weights), "layers"):
            self._round(model.get_submodule(name), name)
        for key, costs in self.embedding_costs.items():
            self._round_embedding(model.get_parameter(key), self._embedding_steps(bits, costs))
        return_freed_memory()
        return model


class StepPlacer(Placer):
    """For coded weights. Each row's step makes its weights add the same error, which is the best trade for bits."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rows = {name: self._describe(name, weight) for name, weight in self.weights.items()}

    def _describe(self, name: str, weight: Tensor) -> Tensor:
        """Each row's cost, spread, finest step and length."""
        plan = plan_of(self.model)
        highest = 2 ** (plan[name].specs["weight"].bits - 1) - 1
        uses = plan[name].macs / weight.numel() / (sum(plan[each].macs for each in self.counted) / self.total)
        spread, finest = weight.square().mean(1).sqrt(), (weight.abs().amax(1) / highest).clamp_min(1e-8)
        costs = self.curvatures[name].row_costs.clamp_min(1e-36) / (1 + _TIME * uses)
        return torch.stack([costs, spread, finest, torch.full_like(spread, weight.shape[1])]).cpu().double()

    @staticmethod
    def _steps(rows: Tensor, price: float) -> Tensor:
        return (price / rows[0].sqrt()).minimum(_LARGEST_STEP * rows[1]).maximum(rows[2])

    def _bits(self, rows: Tensor, price: float) -> float:
        """For bell-shaped weights, with each row's byte."""
        ratios = rows[1] / self._steps(rows, price)
        return ((2 * math.pi * math.e * ratios.square()).log1p() / math.log(4) @ rows[3]).item() + 8 * rows.shape[1]

    def _price(self, names: list[str], budget: float, low: float = 1e-20, high: float = 1e10) -> float:
        """At which these layers should take ``budget`` bits."""
        rows = torch.cat([torch.empty(4, 0), *(self.rows[name] for name in names)], 1)
        while high > 1.0005 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self._bits(rows, middle) > budget else (low, middle)
        return high

    def _first_price(self, bits: float) -> float:
        budget = bits * self.total - self._fixed_bits(self.model).total
        return self._price([name for name in self.rows if name in self.counted], budget)

    def forecast(self, bits: float) -> float:
        rows = torch.cat(list(self.rows.values()), 1)
        return (rows[0] * (self._steps(rows, self._first_price(bits)).square() - rows[2].square()) @ rows[3]).item()

    def _embedding_steps(self, bits: float, costs: Tensor) -> Tensor:
        return self._first_price(bits) / costs.sqrt()

    def _place(self, model: nn.Module, bits: float) -> Iterator[str]:
        """The price follows what the layers so far really took, so that the last one ends on the budget."""
        first, spent, layers = self._first_price(bits), self._fixed_bits(model), quantized_weights(model)
        left, expected, done = [name for name in self.rows if name in self.counted], spent.total, 0
        for name, rows in self.rows.items():
            (layer, quantizer), price = layers[name], first
            if name in self.counted:
                excess = (spent.total - expected) / max(done, self.total / 4) * sum(map(self.counted.__getitem__, left))
                price = self._price(left, bits * self.total - spent.total - excess, first / 2, first * 2)
            quantizer.assign(self._steps(rows, price).float())
            quantizer.is_placed = True
            yield name
            if name in self.counted:
                spent.add(layer)
                expected, done = expected + self._bits(rows, price), done + self.counted[left.pop(0)]


class WidthPlacer(Placer):
    """For formats with a whole width for each layer. The widening that removes most error for a bit comes first."""

    def __init__(self, widths: Callable[[int], tuple[int, ...]], *args: Any) -> None:
        super().__init__(*args)
        self.errors = {n: {bits: self._error(n, bits) for bits in widths(w.numel())} for n, w in self.weights.items()}
        self.widenings = list(heapq.merge(*map(self._widenings, self.weights)))

    def _error(self, name: str, bits: int) -> float:
        weight, spec = self.weights[name], plan_of(self.model)[name].specs["weight"]
        rows = weight[:: max(len(weight) // _SAMPLED_ROWS, 1)]
        fit_weight(trial := WeightQuantizer(replace(spec, bits=bits, groups=len(rows))).to(rows.device), rows)
        share = ((trial(rows) - rows).square().sum(1) / rows.square().sum(1).clamp_min(1e-30)).mean()
        # Errors that are passed on are clipped in turn, which counts where they are large.
        return (self.curvatures[name].row_costs @ weight.square().sum(1) * share * (1 + 8 * share)).item()

    def _widenings(self, name: str) -> Iterator[tuple[float, str, int, int]]:
        errors = self.errors[name]
        for narrow, wide in pairwise(errors):
            yield (errors[wide] - errors[narrow]) / (wide - narrow) / self.weights[name].numel(), name, narrow, wide

    def _widths(self, bits: float) -> dict[str, int]:
        widths = dict.fromkeys(self.weights, MIN_LEARNED_BITS)
        spare = bits * self.total - self._fixed_bits(self.model).total
        spare -= MIN_LEARNED_BITS * sum(self.counted.get(name, 0) for name in widths)
        for _, name, narrow, wide in self.widenings:
            if (spare := spare - (wide - narrow) * self.counted.get(name, 0)) < -1e-6 * self.total:
                break
            widths[name] = wide
        return widths

    def forecast(self, bits: float) -> float:
        return sum(self.errors[n][width] - min(self.errors[n].values()) for n, width in self._widths(bits).items())

    def _place(self, model: nn.Module, bits: float) -> Iterator[str]:
        for name, width in self._widths(bits).items():
            layer, quantizer = quantized_weights(model)[name]
            quantizer.spec = replace(quantizer.spec, bits=width)
            layer.plan = replace(layer.plan, specs=layer.plan.specs | {"weight": quantizer.spec})
            fit_weight(quantizer, layer.weight)
            yield name
