"""Gradients of a model's outputs along random directions. Their squares tell what an error costs, with no labels."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.devices import return_freed_memory
from lowvit.quant.running import hooked, output_tensor, outputs
from lowvit.tasks.task import Task

_MOST_WEIGHT = 300  # of a token's squared gradient, as a multiple of the median
Receiver = Callable[[nn.Module, Tensor, Tensor], None]


def softened(squares: Tensor) -> Tensor:
    """Factors for tokens' squared gradients. A huge one marks a tipping point, and holds only for tiny errors."""
    return 1 / (1 + squares / (_MOST_WEIGHT * squares[squares > 0].nanmedian().nan_to_num(1.0)).clamp_min(1e-30))


def first_held_out(chunks: int) -> int:
    """The last quarter of the chunks judge what was gathered from the others."""
    return max(chunks * 3 // 4, 1)


def backpropagate(
    model: nn.Module,
    chunk: Tensor,
    task: Task,
    generator: torch.Generator,
    at_outputs: Mapping[nn.Module, Receiver],
    at_inputs: Mapping[nn.Module, Receiver] | None = None,
    of: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """Hand each receiver its module, the tensor of its first use, and that tensor's gradient, as soon as it comes.

    Returns the gradients ``of`` some parameters.
    """

    def watcher(receivers: Mapping[nn.Module, Receiver]) -> Callable:
        waiting = set(receivers)

        def watch(module: nn.Module, args: Any, output: Any = None) -> None:
            tensor = args[0] if output is None else output_tensor(output)
            if module in waiting and tensor.requires_grad:
                waiting.remove(module)
                held = [tensor.detach()]  # until the gradient comes, and no longer
                tensor.register_hook(lambda grad: receivers[module](module, held.pop(), grad))

        return watch

    return_freed_memory()
    before, after = hooked(at_inputs or {}, watcher(at_inputs or {})), hooked(at_outputs, after=watcher(at_outputs))
    with torch.enable_grad(), frozen(list(model.parameters())), before, after:
        sources = [tensor.requires_grad_() for tensor in (chunk.clone(), *of)]
        found = outputs(model, sources[0].clone())
        directions = task.directions({name: tensor.detach() for name, tensor in found.items()}, generator)
        names = [name for name in directions if found[name].requires_grad]
        ends, along = [found[name] for name in names], [directions[name] for name in names]
        return torch.autograd.grad(ends, sources, along, materialize_grads=True)[1:]


@contextmanager
def frozen(parameters: Collection[nn.Parameter]) -> Iterator[None]:
    """Spare a forward pass from keeping what only the gradients of ``parameters`` need."""
    trained = [parameter.requires_grad for parameter in parameters]
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter, is_trained in zip(parameters, trained, strict=True):
            parameter.requires_grad_(is_trained)
