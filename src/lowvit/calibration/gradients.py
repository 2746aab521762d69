"""Gradients of a model's outputs along random directions. Their squares tell what an error costs, with no labels."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.quant.running import hooked, output_tensor, outputs
from lowvit.tasks.task import Task

_MOST_WEIGHT = 300  # of a token's squared gradient, as a multiple of the median
Receiver = Callable[[nn.Module, Tensor, Tensor], None]


def softened(squares: Tensor) -> Tensor:
    """Factors for tokens' squared gradients. A huge one marks a tipping point, and holds only for tiny errors."""
    return 1 / (1 + squares / (_MOST_WEIGHT * squares[squares > 0].nanmedian().nan_to_num(1.0)).clamp_min(1e-30))


def backpropagate(
    model: nn.Module,
    chunk: Tensor,
    task: Task,
    generator: torch.Generator,
    at_outputs: Mapping[nn.Module, Receiver],
    at_inputs: Mapping[nn.Module, Receiver] | None = None,
) -> None:
    """Hand each receiver its module, the tensor of its first use, and that tensor's gradient, as soon as it comes."""

    def watcher(receivers: Mapping[nn.Module, Receiver]) -> Callable:
        waiting = set(receivers)

        def watch(module: nn.Module, args: Any, output: Any = None) -> None:
            tensor = args[0] if output is None else output_tensor(output)
            if module in waiting and tensor.requires_grad:
                waiting.remove(module)
                held = [tensor.detach()]  # until the gradient comes, and no longer
                tensor.register_hook(lambda grad: receivers[module](module, held.pop(), grad))

        return watch

    before, after = hooked(at_inputs or {}, watcher(at_inputs or {})), hooked(at_outputs, after=watcher(at_outputs))
    with torch.enable_grad(), frozen(list(model.parameters())), before, after:
        found = outputs(model, chunk.clone().requires_grad_().clone())
    directions = task.directions({name: tensor.detach() for name, tensor in found.items()}, generator)
    if names := [name for name in directions if found[name].requires_grad]:
        torch.autograd.backward([found[name] for name in names], [directions[name] for name in names])


@contextmanager
def frozen(parameters: Collection[nn.Parameter]) -> Iterator[None]:
    """Spare a forward pass from keeping what only the gradients of ``parameters`` need."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)
