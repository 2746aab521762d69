"""Defaults that depend on the model, the widths and the data."""

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from lowvit import devices
from lowvit.models.card import card_of
from lowvit.quant.blocks import blocks_of
from lowvit.quant.layers import activation_readers
from lowvit.quant.running import evaluating, hooked, outputs
from lowvit.tasks.task import Task

# Compiling one shape of block takes about as long as it saves on this many quantized values.
_VALUES_PER_COMPILE = 5e9
# Of each weight: itself, its gradient, two Adam moments, DDP's bucket, the float model's, and four for oscillation.
_COPIES = 10
_PEAK_OVER_SAVED = 1.4  # of an eager step. A compiled one needs about half as much.
_LEAST_GPU_SAMPLES = 200_000  # between validations, since a GPU trains on thousands while a checkpoint is written
_USABLE = 0.85  # of a GPU. The rest is for its context, its libraries and gaps between blocks.


def batch_size(model: nn.Module, multiple: int, device: torch.device) -> int:
    height, width = card_of(model).preprocessing.size
    wanted = 128 if device.type != "cpu" else 64 if height * width <= 32**2 else 32
    return max(round(wanted / multiple), 1) * multiple


def val_interval(epochs: int, images: int, scored: int, device: torch.device) -> int:
    """Epochs between validations, so that they take about a twentieth of a long run, and any run has four."""
    samples = max(10 * scored, 0 if device.type == "cpu" else _LEAST_GPU_SAMPLES)
    return max(min(round(samples / images), epochs // 4), 1)


def saved_bytes(model: nn.Module, images: int) -> int:
    """What an eager forward pass keeps for the backward one, parameters included."""
    device, sizes = next(model.parameters()).device, {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[id(tensor.untyped_storage())] = tensor.untyped_storage()  # held, so that no id comes twice
        return tensor.detach()

    with evaluating(model), devices.mixed_precision(device), saved_tensors_hooks(note, lambda tensor: tensor):
        outputs(model, torch.zeros(images, *card_of(model).preprocessing.shape, device=device))
    return sum(storage.nbytes() for storage in sizes.values())


def accumulation_steps(model: nn.Module, teacher: nn.Module | None, crops: int, memory: int) -> int:
    """The fewest equal passes in which ``crops`` fit in ``memory`` bytes. The batch, and so the result, is the same."""
    one, two = saved_bytes(model, 1), saved_bytes(model, 2)
    weights = [sum(p.nbytes for p in m.parameters()) if m is not None else 0 for m in (model, teacher)]
    spare = _USABLE * memory - _COPIES * weights[0] - weights[1] - (2 * one - two)
    fits = (n for n in range(1, crops) if crops % n == 0 and crops / n * (two - one) * _PEAK_OVER_SAVED <= spare)
    return next(fits, crops)


@torch.no_grad()
def activation_sizes(model: nn.Module) -> dict[nn.Module, int]:
    """The number of values that each activation quantizer sees for one image."""
    sizes: dict[nn.Module, int] = {}

    def count(module: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        sizes[owners[module]] = args[0].numel()

    owners = activation_readers(model)
    with evaluating(model), hooked(owners, before=count):
        outputs(model, torch.zeros(1, *card_of(model).preprocessing.shape, device=next(model.parameters()).device))
    return sizes


def unused_parameters(model: nn.Module, task: Task) -> list[nn.Parameter]:
    """Those that the loss does not depend on, such as a mask token."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with evaluating(model):
        found = outputs(model, torch.ones(1, *card_of(model).preprocessing.shape, device=trained[0].device))
    loss = task.loss(found, {name: tensor.detach() for name, tensor in found.items()}, 1.0)
    return [
        p
        for p, grad in zip(trained, torch.autograd.grad(loss, trained, allow_unused=True), strict=True)
        if grad is None
    ]


def repays_compiling(model: nn.Module, samples: int) -> bool:
    shapes = {tuple(p.shape for p in block.parameters()) for block in blocks_of(model).values()}
    # A float model gains less, and has no quantizers to count: its weights stand in for its size.
    values = sum(activation_sizes(model).values()) or sum(p.numel() for p in model.parameters()) // 200
    return bool(shapes) and values * samples > _VALUES_PER_COMPILE * len(shapes)
