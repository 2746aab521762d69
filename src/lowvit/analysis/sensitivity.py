"""Quantize one part of a float model at a time, and measure how far its predictions move."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.models.card import card_of
from lowvit.quant.attention import QAttention
from lowvit.quant.blocks import blocks_of, within
from lowvit.quant.layers import EDGE_ROLES, quantized_layers
from lowvit.quant.quantizer import Quantizer, set_enabled
from lowvit.quant.running import Outputs, hooked, outputs
from lowvit.tasks.task import Task, joined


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
    with hooked(attentions, before=lambda layer, args: counts.update({layer: args[0].shape[-3] * (args[0].ndim > 3)})):
        outputs(model, image)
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

    def __init__(self, model: nn.Module, task: Task, batches: list[Tensor], labels: Tensor) -> None:
        self.model, self.task, self.batches = model, task, batches
        self.labels = labels.split(list(map(len, batches))) if labels.min() >= 0 else [None] * len(batches)
        set_enabled(model, False)
        self.expected = self._predict()
        self.float_score = self._score(self.expected)

    @torch.no_grad()
    def _predict(self) -> list[Outputs]:
        return [outputs(self.model, batch) for batch in self.batches]

    def _score(self, predicted: list[Outputs]) -> float:
        """The task's headline."""
        measures = list(map(self.task.measure, predicted, self.expected, self.labels))
        return self.task.headline_of(joined(measures), card_of(self.model))

    def measure(self, part: Part) -> dict[str, Any]:
        def one_head(quantizer: nn.Module, args: tuple, output: Tensor) -> Tensor:
            assert part.head is not None
            return args[0].select_scatter(output.select(-3, part.head), -3, part.head)

        set_enabled(self.model, False)
        for quantizer in part.quantizers:
            quantizer.enabled = True
        with hooked([] if part.head is None else part.quantizers, after=one_head):
            predicted = self._predict()
        return {
            "view": part.view,
            "name": part.name,
            "head": part.head,
            "kl": torch.cat(list(map(self.task.divergence, predicted, self.expected))).mean().item(),
            self.task.headline: self._score(predicted),
        }
