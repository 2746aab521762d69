"""How well each quantizer fits the values that it sees."""

from typing import Any

import torch
from torch import Tensor, nn

from lowvit.analysis.sensitivity import operands
from lowvit.ops import functional as fn
from lowvit.quant.layers import Weighted, quantized_layers
from lowvit.quant.quantizer import Quantizer, WeightQuantizer
from lowvit.quant.running import hooked, outputs

OUTLIER = 6  # standard deviations from the mean


def describe(quantizer: Quantizer, x: Tensor) -> dict[str, float]:
    grid = quantizer.grid(x)
    steps = fn.in_steps(x, grid)
    codes = quantizer.codes(x) if isinstance(quantizer, WeightQuantizer) else fn.to_codes(x, grid)
    noise = (fn.from_codes(codes, grid) - x).square().mean()
    return {
        "bits": quantizer.bits().mean().item(),
        "snr_db": 10 * (x.square().mean().clamp_min(1e-30) / noise.clamp_min(1e-30)).log10().item(),
        "clipped": ((steps < grid.lo - 0.5) | (steps > grid.hi + 0.5)).float().mean().item(),
        "levels_used": int(torch.bincount((codes + 128).flatten().long()).count_nonzero()),
        "outliers": ((x - x.mean()).abs() > OUTLIER * x.std()).float().mean().item(),
        "mean_abs": x.abs().mean().item(),
    }


@torch.no_grad()
def describe_all(model: nn.Module, images: Tensor) -> dict[str, Any]:
    """Each quantizer's fit, and the standard deviation of ``mean|x|`` across modules."""
    found: dict[nn.Module, dict[str, float]] = {}

    def see(module: nn.Module, args: tuple) -> None:
        pairs: Any = [(module, args[0])]
        if isinstance(module, Weighted):
            x = module.tokens(module.mixed(args[0]))
            pairs = [(module.input_quantizer, x), (module.weight_quantizer, module.weight)]
        found.update({q: describe(q, x) for q, x in pairs if q is not None and q not in found})

    layers = quantized_layers(model).values()
    watched = [part for layer in layers for part in ([layer] if isinstance(layer, Weighted) else layer.children())]
    with hooked(watched, before=see):
        outputs(model, images)
    rows = [{"name": name, "kind": kind, **found[q]} for name, (kind, q) in operands(model).items()]
    spread = {}
    for side, is_weight in ("weights", True), ("activations", False):
        if sizes := [row["mean_abs"] for row in rows if str(row["name"]).endswith(".weight") == is_weight]:
            spread[side] = torch.tensor(sizes).std(correction=0).item()
    return {"quantizers": rows, "spread": spread}
