"""Defaults that depend on the model, the widths and the data."""

import statistics

import torch
from torch import nn

from lowvit import distributed
from lowvit.models.card import card_of
from lowvit.quant.convert import blocks_of
from lowvit.quant.layers import quantized_layers
from lowvit.quant.quantizer import WeightQuantizer, quantizers
from lowvit.quant.trace import evaluating, hooked

# Compiling one shape of block takes about as long as it saves on this many quantized values.
_VALUES_PER_COMPILE = 5e9


def batch_size(model: nn.Module, multiple: int) -> int:
    height, width = card_of(model).preprocessing.size
    wanted = 128 if distributed.device().type == "cuda" else 64 if height * width <= 32**2 else 32
    return max(round(wanted / multiple), 1) * multiple


@torch.no_grad()
def learning_rate(model: nn.Module, bits: int | None, random_weights: bool) -> float:
    """Adam moves each weight by about the rate, so the rate follows the size of the weights."""
    if random_weights:
        return 1e-3
    size = statistics.median(m.weight.std().item() for m in model.modules() if isinstance(m, nn.Linear))
    # Those moves add up over a layer's inputs, so the rate that suits a narrow model wrecks a wide one.
    width = statistics.median(m.in_features for m in model.modules() if isinstance(m, nn.Linear))
    share = 1e-3 if bits is None else 4e-3 * 3 ** (4 - max(bits, 2)) * min(96 / width, 1) ** 2
    return float(f"{size * share:.2g}")


def step_rate(steps: int) -> float:
    return float(f"{min(0.1 / max(steps, 1) ** 0.5, 0.0035):.2g}")


@torch.no_grad()
def activation_sizes(model: nn.Module) -> dict[nn.Module, int]:
    """The number of values that each activation quantizer sees for one image."""
    sizes: dict[nn.Module, int] = {}

    def count(module: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        sizes[owners[module]] = args[0].numel()

    # A linear layer on the integer path does not call its input quantizer, so watch the layer.
    owners: dict[nn.Module, nn.Module] = {q: q for q in quantizers(model).values() if type(q) is not WeightQuantizer}
    owners |= {layer: q for layer in quantized_layers(model).values() if (q := getattr(layer, "input_quantizer", None))}
    with evaluating(model), hooked(owners, before=count):
        model(torch.zeros(1, 3, *card_of(model).preprocessing.size, device=next(model.parameters()).device))
    return sizes


def repays_compiling(model: nn.Module, samples: int) -> bool:
    shapes = {tuple(p.shape for p in block.parameters()) for block in blocks_of(model).values()}
    # A float model gains less, and has no quantizers to count: its weights stand in for its size.
    values = sum(activation_sizes(model).values()) or sum(p.numel() for p in model.parameters()) // 200
    return bool(shapes) and values * samples > _VALUES_PER_COMPILE * len(shapes)
