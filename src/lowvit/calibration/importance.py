"""How much each activation matters to the model's outputs, from its gradients. Needs no labels."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.console import track
from lowvit.quant.running import hooked, output_tensor, outputs
from lowvit.tasks.task import Task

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

    def __init__(self, model: nn.Module, chunks: list[Tensor], task: Task, watched: dict[nn.Module, int]) -> None:
        """``watched`` gives the number of chunks to measure each module on."""
        self._starts = [0, *accumulate(map(len, chunks))]
        self._factors: dict[nn.Module, _Factors] = {}
        generator = torch.Generator().manual_seed(0)
        needed = chunks[: max(watched.values(), default=0)]
        for index, chunk in enumerate(track(needed, "Weighing activations", len(needed), "batches")):
            self._add(model, chunk, index, task, {m: n for m, n in watched.items() if index < n}, generator)
        for factors in self._factors.values():
            _normalise(factors.tokens)
            _normalise(factors.channels)

    def _add(
        self,
        model: nn.Module,
        chunk: Tensor,
        index: int,
        task: Task,
        watched: dict[nn.Module, int],
        generator: torch.Generator,
    ) -> None:
        seen: dict[nn.Module, Tensor] = {}

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            if output_tensor(output).requires_grad:
                seen.setdefault(module, output_tensor(output))

        with torch.enable_grad(), hooked(watched, after=keep):
            found = outputs(model, chunk.clone().requires_grad_())
        directions = task.directions({name: tensor.detach() for name, tensor in found.items()}, generator)
        names = [name for name in directions if found[name].requires_grad]
        if not (names and seen):
            return
        grads = torch.autograd.grad(
            [found[name] for name in names], list(seen.values()), [directions[n] for n in names], materialize_grads=True
        )
        for module, grad in zip(seen, grads, strict=True):
            if module not in self._factors:
                # Allocated once: small pieces kept from each pass would pin the large blocks freed around them.
                tokens = grad.new_empty(self._starts[watched[module]], grad[..., 0].numel() // len(chunk))
                self._factors[module] = _Factors(tokens, grad.new_zeros(grad.shape[-1]))
            squares = grad.square().flatten(0, -2)
            self._rows(module, index).copy_(squares.mean(1).view(len(chunk), -1))
            self._factors[module].channels += squares.sum(0)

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
