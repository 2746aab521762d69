"""Choose the transforms that layers apply to their inputs at run time.

Each channel is centred and scaled by what its errors cost. A Hadamard transform then spreads each large value over
its neighbours, so that no step has to cover it alone.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.transforms.statistics import Channels, Statistics, best_factors
from lowvit.models.structure.deriving import Structure
from lowvit.quant.convert import Plan
from lowvit.quant.mixing import Mixing
from lowvit.quant.quantizer import MAX_BITS
from lowvit.quant.running import hooked, outputs

_WIDE = 384  # outputs. In a model with narrower layers, such as Swin, mixers cost more time and gain nothing.
_BLOCKS = {64: 768, 32: _WIDE, 16: 0}  # each with the outputs from which it costs under a tenth of a model's time


@dataclass(frozen=True)
class MixerParameters:
    block: Any
    scale: Tensor | None = None
    shift: Tensor | None = None

    @property
    def mixing(self) -> Mixing:
        return Mixing(self.block, self.scale is not None, self.shift is not None)

    def install(self, layer: Any) -> None:
        """Into a converted layer that still has its float weights."""
        for buffer, values in (layer.input_mixer.scale, self.scale), (layer.input_mixer.shift, self.shift):
            if values is not None:
                buffer.view(-1).copy_(values)
        layer.input_mixer.fold(layer.weight, layer.bias)


def is_wide(layer: Any) -> bool:
    return len(layer.weight) >= _WIDE


def untied(model: nn.Module, plan: Plan) -> dict[str, Any]:
    """The layers with quantizers whose weights no other module holds, and which can therefore be changed."""
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    layers = {name: model.get_submodule(name) for name, p in plan.items() if p.specs and p.role != "attention"}
    return {name: layer for name, layer in layers.items() if all(holders[p] == 1 for p in layer.parameters())}


def layers_to_mix(model: nn.Module, structure: Structure, plan: Plan, is_rotated: bool) -> list[str]:
    """The linear layers of the blocks, less those whose input gets a rotation that costs nothing at run time."""
    inner = {product.module for product in structure.products if product.in_block}
    if is_rotated:
        inner -= {attention.projection for attention in structure.attentions.values() if attention.v}
        inner -= {name for s in structure.streams if not s.obstacle for norm in s.norms for name in norm.readers}
    return [name for name, layer in untied(model, plan).items() if name in inner and isinstance(layer, nn.Linear)]


def edge_layers(model: nn.Module, plan: Plan) -> list[str]:
    """The classifier, and the layers that change the basis. Near int8's quality, their inputs' errors count."""
    layers = (name for name, layer in untied(model, plan).items() if isinstance(layer, nn.Linear))
    return [name for name in layers if plan[name].role in ("basis", "classifier") and "input" in plan[name].specs]


def pixel_mixers(model: nn.Module, plan: Plan, images: Tensor) -> dict[str, MixerParameters]:
    """For a patch embedding: undo the normalisation, so that its 8-bit codes are the pixels, with no error."""
    stems = {
        layer: name
        for name, layer in untied(model, plan).items()
        if isinstance(layer, nn.Conv2d) and layer.padding in ("valid", (0, 0)) and layer.groups == 1
    }
    chosen = {}

    def see(layer: Any, args: tuple[Tensor, ...]) -> None:
        spec = plan[stems[layer]].specs.get("input")
        if spec and spec.bits == MAX_BITS and layer.bias is not None and args[0].equal(images[:1]):
            low, high = images.amin((0, 2, 3)), images.amax((0, 2, 3))
            if (spans := high - low).all():
                scale = spans.mean() / spans
                chosen[stems[layer]] = MixerParameters(1, scale, -low * scale - spans.mean() * 128 / 255)

    with hooked(stems, before=see):
        outputs(model, images[:1].clone())
    return chosen


def _choose(layer: Any, channels: Channels, generator: torch.Generator) -> MixerParameters:
    is_centred = layer.bias is not None
    scale = best_factors(channels.spread(is_centred).flatten(), channels.cost.flatten()).float()
    # The weights keep their size, which the default learning rate follows.
    columns = layer.weight.square().sum(0) + 1e-20
    scale *= ((columns / scale.square()).sum() / columns.sum()).sqrt()
    block = math.gcd(layer.in_features, max(size for size, least in _BLOCKS.items() if layer.out_features >= least))
    if block > 1:  # without signs, what the channels have in common would pile up in the first of each block
        scale *= 2 * torch.randint(2, scale.shape, generator=generator).to(scale) - 1
    return MixerParameters(block, scale, -scale * channels.mean.flatten().float() if is_centred else None)


def choose_mixers(model: nn.Module, found: Statistics, seed: int) -> dict[str, MixerParameters]:
    generator = torch.Generator().manual_seed(seed)
    return {name: _choose(model.get_submodule(name), channels, generator) for name, channels in found.inputs.items()}
