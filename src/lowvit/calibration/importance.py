"""How much each activation matters to the model's outputs, from its gradients. Needs no labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from lowvit.calibration.gradients import backpropagate, first_held_out
from lowvit.calibration.rounding.covariance import Covariance
from lowvit.calibration.rounding.two_sided import Feedback
from lowvit.console import track
from lowvit.tasks.task import Task

WEIGHING_ACTIVATIONS = "Weighing activations"
_HALF_WEIGHT = 8  # times the median


@dataclass
class _Factors:
    """Mean squared gradients of one tensor, as a product of two factors."""

    tokens: Tensor  # (images, tokens of an image)
    channels: Tensor  # for the last axis


def half_weight_error(squares: Tensor) -> Tensor:
    """Given each token's squared error, the one at which a token counts half.

    Outlier tokens have errors far beyond repair, and plain least squares would spoil the others to chase them.
    """
    return (_HALF_WEIGHT * squares.median()).clamp_min(1e-30)


def _normalise(squares: Tensor) -> None:
    # The floor stands for what a local gradient cannot see, such as the harm of clipping a token that is ignored.
    squares.mul_(0.9 / squares.mean().clamp_min(1e-30)).add_(0.1)


class Importance:
    """Of the outputs of some modules, on their first use in a forward pass. Each factor averages 1."""

    def __init__(
        self,
        model: nn.Module,
        chunks: list[Tensor],
        task: Task,
        watched: dict[nn.Module, int],
        whole: Iterable[nn.Linear] = (),
    ) -> None:
        """``watched`` gives the number of chunks to measure each module on. ``whole`` layers are measured on all."""
        self._gradients: dict[nn.Module, Covariance] = {m: Covariance(m.weight, m.out_features) for m in whole}
        watched = watched | dict.fromkeys(self._gradients, len(chunks))
        self._starts = [0, *accumulate(map(len, chunks))]
        self._factors: dict[nn.Module, _Factors] = {}
        generator = torch.Generator().manual_seed(0)
        needed = chunks[: max(watched.values(), default=0)]
        for index, chunk in enumerate(track(needed, WEIGHING_ACTIVATIONS, len(needed), "batches")):
            for gradients in self._gradients.values() if index == first_held_out(len(chunks)) else ():
                gradients.hold_out()
            receivers = {m: partial(self._add, index, count) for m, count in watched.items() if index < count}
            backpropagate(model, chunk, task, generator, receivers)
        for factors in self._factors.values():
            _normalise(factors.tokens)
            _normalise(factors.channels)

    def _add(self, index: int, chunks: int, module: nn.Module, output: Tensor, grad: Tensor) -> None:
        images, grad = self._starts[index + 1] - self._starts[index], grad.flatten(0, -2)
        if module not in self._factors:
            # Allocated once: small pieces kept from each pass would pin the large blocks freed around them.
            tokens = grad.new_zeros(self._starts[chunks], len(grad) // images)
            self._factors[module] = _Factors(tokens, grad.new_zeros(grad.shape[1]))
        squares = grad.square()
        self._rows(module, index).copy_(squares.mean(1).view(images, -1))
        self._factors[module].channels += squares.sum(0)
        if module in self._gradients:
            self._gradients[module].add_gradients(grad)

    def take_feedback(self, layer: nn.Module) -> Feedback | None:
        """How the rows of one of the ``whole`` layers should pass their rounding errors on."""
        return self._gradients.pop(layer).feedback(1, own_steps=False) if layer in self._gradients else None

    def _rows(self, module: nn.Module, index: int) -> Tensor:
        return self._factors[module].tokens[self._starts[index] : self._starts[index + 1]]

    def tokens(self, module: nn.Module, index: int, like: Tensor) -> Tensor:
        """For the chunk at ``index``, in the shape of ``like`` with 1 for the last axis."""
        if module not in self._factors:  # no gradient reaches it
            return torch.ones_like(like[..., :1])
        return self._rows(module, index).view(*like.shape[:-1], 1)

    def tempered(self, module: nn.Module, index: int, like: Tensor) -> Tensor:
        """Token weights for fitting many parameters, which full weights would fit to a few class tokens."""
        return self.tokens(module, index, like).sqrt()

    def channels(self, module: nn.Module, like: Tensor) -> Tensor:
        return self._factors[module].channels if module in self._factors else like.new_ones(like.shape[-1])
