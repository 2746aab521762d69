"""Quantize one part of a float model at a time, and measure how far its predictions move."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.quant.attention import QAttention
from lowvit.quant.convert import EDGE_ROLES, blocks_of
from lowvit.quant.layers import quantized_layers
from lowvit.quant.quantizer import Quantizer, set_enabled
from lowvit.quant.trace import hooked, within


@dataclass(frozen=True)
class Part:
    """Some quantizers, or one head's share of them."""

    view: str  # all, kind, block, head or quantizer
    name: str
    quantizers: list[Quantizer]
    head: int | None = None


def operands(model: nn.Module) -> dict[str, tuple[str, Quantizer]]:
    """Each quantizer and its kind, under the name that ``--override`` matches."""
    found = {}
    for name, layer in quantized_layers(model).items():
        for operand in layer.OPERANDS:
            if quantizer := layer.quantizer(operand):
                role = layer.plan.role
                kind = operand if role == "attention" else "stem and classifier" if role in EDGE_ROLES else role
                found[f"{name}.{operand}"] = "qkv layer" if kind == "qkv" else kind, quantizer
    return found


@torch.no_grad()
def _head_counts(model: nn.Module, image: Tensor) -> dict[nn.Module, int]:
    counts: dict[nn.Module, int] = {}
    attentions = [
        layer for layer in quantized_layers(model).values() if isinstance(layer, QAttention) and layer.plan.specs
    ]
    with hooked(attentions, before=lambda layer, args: counts.update({layer: args[0].shape[-3]})):
        model(image)
    return counts


def list_parts(model: nn.Module, image: Tensor) -> list[Part]:
    named, kinds = operands(model), defaultdict(list)
    for kind, quantizer in named.values():
        kinds[kind].append(quantizer)
    parts = [Part("all", "all", [quantizer for _, quantizer in named.values()])]
    parts += [Part("kind", kind, quantizers) for kind, quantizers in kinds.items()]
    for block in blocks_of(model):
        parts.append(Part("block", block, [q for name, (_, q) in named.items() if within(name, block)]))
    heads = _head_counts(model, image)
    for name, layer in quantized_layers(model).items():
        own = [q for path, (_, q) in named.items() if within(path, name)]
        parts += [Part("head", name.rpartition(".")[0], own, head) for head in range(heads.get(layer, 0))]
    return parts + [Part("quantizer", name, [quantizer]) for name, (_, quantizer) in named.items()]


class Probe:
    """A calibrated model that holds the float weights, and a sample to try it on."""

    def __init__(self, model: nn.Module, batches: list[Tensor], labels: Tensor) -> None:
        self.model, self.batches = model, batches
        set_enabled(model, False)
        self.expected = self._predict()
        self.labels = labels if labels.min() >= 0 else self.expected.argmax(1)
        self.float_top1 = self._top1(self.expected)

    @torch.no_grad()
    def _predict(self) -> Tensor:
        return torch.cat([self.model(batch) for batch in self.batches]).double().log_softmax(1)

    def _top1(self, predicted: Tensor) -> float:
        return 100 * (predicted.argmax(1) == self.labels).double().mean().item()

    def measure(self, part: Part) -> dict[str, Any]:
        def one_head(quantizer: nn.Module, args: tuple, output: Tensor) -> Tensor:
            assert part.head is not None
            return args[0].select_scatter(output.select(-3, part.head), -3, part.head)

        set_enabled(self.model, False)
        for quantizer in part.quantizers:
            quantizer.enabled = True
        with hooked([] if part.head is None else part.quantizers, after=one_head):
            predicted = self._predict()
        kl = F.kl_div(predicted, self.expected, reduction="batchmean", log_target=True).item()
        return {
            "view": part.view,
            "name": part.name,
            "head": part.head,
            "kl": max(kl, 0),
            "top1": self._top1(predicted),
        }
