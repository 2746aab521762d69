"""How the channels of a float model vary, and how much an error in each costs. Transforms are chosen from these."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lowvit.calibration.gradients import backpropagate, softened
from lowvit.console import track
from lowvit.models.structure.deriving import Structure
from lowvit.tasks.task import Task

MEASURING = "Measuring channels"
_DAMPING = 0.1


class Channels:
    """Moments of a tensor and of its gradient, within runs of ``size`` channels: each is (runs, size, ...)."""

    def __init__(self, like: Tensor, channels: int, size: int, weighs_tokens: bool) -> None:
        self.size, self.weighs_tokens = size, weighs_tokens
        self._weight = like.new_full((), 1e-30, dtype=torch.float64)  # a channel may be all but constant
        self._sum = self._weight.new_zeros(channels // size, size)
        self._squares, self.cost = (self._weight.new_zeros(channels // size, size, size) for _ in range(2))

    def _outer(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x.square().sum(0).view(-1, 1, 1)
        runs = x.unflatten(1, (-1, self.size)).transpose(0, 1)
        return runs.mT @ runs

    def add(self, module: nn.Module, x: Tensor, grad: Tensor) -> None:
        x, grad = x.flatten(0, -2).double(), grad.flatten(0, -2)
        squares = grad.square().sum(1, keepdim=True)
        shares = softened(squares)
        self.cost += self._outer(grad * shares.sqrt())
        weights = (squares * shares).sqrt() + 1e-20 if self.weighs_tokens else torch.ones_like(squares)
        self._weight += weights.sum()
        self._sum += (weights.double().T @ x).view_as(self._sum)
        self._squares += self._outer(x * weights.sqrt())

    @property
    def mean(self) -> Tensor:
        return self._sum / self._weight

    def spread(self, centred: bool) -> Tensor:
        square = self._squares / self._weight
        if not centred:
            return square
        # A little is left, or rounding could make the covariance of a constant negative.
        floor = 1e-8 * self.mean.square().mean(1, keepdim=True).expand_as(self.mean).diag_embed()
        return square - self.mean[:, :, None] * self.mean[:, None, :] + floor


def best_factors(spreads: Tensor, costs: Tensor) -> Tensor:
    """For channels that share a step: the factors that make the sum of spreads times the sum of costs least."""
    spreads, costs = (values / values.mean().clamp_min(1e-300) + _DAMPING for values in (spreads, costs))
    return (costs / spreads) ** 0.25


@dataclass
class Statistics:
    """By the name of a linear layer."""

    inputs: dict[str, Channels] = field(default_factory=dict)  # channel by channel
    head_inputs: dict[str, Channels] = field(default_factory=dict)  # of the projections, head by head
    head_outputs: dict[str, Channels] = field(default_factory=dict)  # of the layers that give q, k and v


def gather(model: nn.Module, structure: Structure, chunks: list[Tensor], task: Task, mixed: list[str]) -> Statistics:
    """``mixed`` names the layers whose inputs are wanted."""
    found, like = Statistics(), chunks[0]

    def sizes(name: str) -> torch.Size:
        return model.get_submodule(name).get_parameter("weight").shape

    found.inputs = {name: Channels(like, sizes(name)[1], 1, True) for name in mixed}
    for attention in structure.attentions.values():
        size = attention.width // attention.heads
        for name in {rows.layer for rows in (attention.q, attention.k, attention.v) if rows}:
            found.head_outputs[name] = Channels(like, sizes(name)[0], size, False)
        if attention.v and (projection := attention.projection):
            found.head_inputs[projection] = Channels(like, sizes(projection)[1], size, True)
    at_inputs = {model.get_submodule(name): each.add for name, each in (found.inputs | found.head_inputs).items()}
    at_outputs = {model.get_submodule(name): each.add for name, each in found.head_outputs.items()}
    generator = torch.Generator().manual_seed(1)
    for chunk in track(chunks, MEASURING, len(chunks), "batches"):
        backpropagate(model, chunk, task, generator, at_outputs, at_inputs)
    return found
