"""How many bits weights take. Where they are entropy-coded, rows of like spread share one table of frequencies."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lowvit.quant.layers import EDGE_ROLES, Weighted, quantized_weights

TABLES, SYMBOLS = 48, 256
LEAST_CODED = 4096  # values, in a float tensor that is worth coding
_TABLES_AN_OCTAVE, _LEAST_SPREAD = 4, 2**-4


def tables_for(codes: Tensor) -> Tensor:
    """For each row of ``codes``. Table 0 is for rows of zeros."""
    spreads = codes.double().square().mean(1).sqrt()
    places = (_TABLES_AN_OCTAVE * (spreads / _LEAST_SPREAD).log2()).round().clamp(1, TABLES - 1)
    return places.long() * (spreads > 0)


class BitCount:
    """Of some layers' codes, in a packed file. Steps are not counted, and the byte that names a row's table is."""

    def __init__(self, layers: Iterable[Weighted] = ()) -> None:
        self.counts, self.plain = torch.zeros(TABLES, SYMBOLS, dtype=torch.float64), 0.0
        for layer in layers:
            self.add(layer)

    @torch.no_grad()
    def add(self, layer: Weighted) -> None:
        assert layer.weight_quantizer
        if not layer.weight_quantizer.spec.coded:
            self.plain += layer.weight.numel() * layer.weight_quantizer.bits().mean().item()
            return
        codes = layer.weight_quantizer.codes(layer.weight).flatten(1).cpu()
        places = codes.int() + (SYMBOLS * tables_for(codes).int()[:, None] + SYMBOLS // 2)
        self.counts += places.flatten().bincount(minlength=TABLES * SYMBOLS).view(TABLES, SYMBOLS)
        self.plain += 8 * len(codes)

    @property
    def total(self) -> float:
        shares = self.counts / self.counts.sum(1, keepdim=True).clamp_min(1)
        return self.plain - torch.xlogy(self.counts, shares).sum().item() / math.log(2)


def block_weights(model: nn.Module) -> dict[str, Weighted]:
    """The layers whose bits ``--bits`` counts: all of them, in a model without blocks."""
    layers = {name: layer for name, (layer, _) in quantized_weights(model).items()}
    return {name: layer for name, layer in layers.items() if layer.plan.role not in EDGE_ROLES} or layers


def mean_bits(layers: Iterable[Weighted]) -> float:
    layers = list(layers)
    return BitCount(layers).total / max(sum(layer.weight.numel() for layer in layers), 1)


def is_coded(model: nn.Module) -> bool:
    return any(quantizer.spec.coded for _, quantizer in quantized_weights(model).values())
