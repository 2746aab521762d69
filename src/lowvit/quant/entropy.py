"""How many bits weights take. Where they are entropy-coded, rows of like spread share one table of frequencies."""

import math
from collections.abc import Iterable

import numpy as np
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


def as_codes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Floats as int8 rows and a power of two for each, if they are just that, as embeddings are after ``--bits``."""
    if values.size < LEAST_CODED or values.dtype != np.float32 or not np.isfinite(values).all():
        return None
    rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
    steps = 2 ** np.ceil(np.log2(np.maximum(np.abs(rows).max(1, keepdims=True) / 127, 2.0**-100)))
    if not np.array_equal(codes := (rows / steps).astype(np.int8), rows / steps):
        return None
    used = np.bitwise_or.reduce(codes, 1, keepdims=True)
    common = np.maximum(used & -used, 1)
    return codes // common, (steps * common).astype(np.float32)[:, 0]


def coded_embeddings(model: nn.Module) -> set[Tensor]:
    """The float parameters of a quantized model that files hold as codes, for as long as they are not changed."""
    weights = {layer.weight for layer, _ in quantized_weights(model).values()}
    floats = (p for p in model.parameters() if weights and p not in weights and p.ndim > 1 and p.any())
    return {p for p in floats if as_codes(p.detach().float().cpu().numpy())}
