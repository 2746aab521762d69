"""Spend a budget of BitOps on the quantizers that need it most, or turn one of bytes into ``--bits``."""

import math
from dataclasses import dataclass

from torch import nn

from lowvit.analysis.sensitivity import operands
from lowvit.calibration.transforms.mixers import is_wide
from lowvit.errors import LowvitError
from lowvit.export.sizes import Sizes
from lowvit.quant.bitops import mixer_bitops
from lowvit.quant.entropy import SYMBOLS, TABLES, block_weights, mean_bits
from lowvit.quant.layers import Weighted, quantized_layers, quantized_weights
from lowvit.quant.quantizer import MAX_BITS, MIN_LEARNED_BITS, STEP_PER_BIT

Widths = dict[str, float]  # a mean, where heads have learned different widths
_WEIGHT = ".weight"
_MIXER_BYTES = 512  # of its names and nodes
_TABLE_BYTES, _CODER_BITS = 2 * TABLES * SYMBOLS, 0.03  # what the coder adds at most, in all and to each weight


@dataclass(frozen=True)
class _Product:
    operands: tuple[str, str]
    macs: float

    def bitops(self, widths: Widths) -> float:
        return self.macs * widths.get(self.operands[0], 32) * widths.get(self.operands[1], 32)


class Allocator:
    def __init__(self, model: nn.Module, sensitivity: dict[str, float], sizes: Sizes) -> None:
        """``sensitivity`` is the KL divergence that each quantizer causes alone, at its present width."""
        self.model, self.sensitivity, self.sizes = model, sensitivity, sizes
        self.present = {name: quantizer.bits().mean().item() for name, (_, quantizer) in operands(model).items()}
        self.present |= {name + _WEIGHT: mean_bits([layer]) for name, (layer, _) in quantized_weights(model).items()}
        self.products = []
        for name, layer in quantized_layers(model).items():
            if isinstance(layer, Weighted):
                self.products.append(_Product((f"{name}.input", f"{name}.weight"), layer.plan.macs))
            else:
                for left, right in ("q", "k"), ("softmax", "v"):
                    self.products.append(_Product((f"{name}.{left}", f"{name}.{right}"), layer.plan.macs / 2))
        self.other_bitops = sum(mixer_bitops(layer.plan) for layer in quantized_layers(model).values())

    def bitops(self, widths: Widths) -> float:
        return self.other_bitops + sum(product.bitops(widths) for product in self.products)

    def bytes(self, widths: Widths) -> int:
        return self.sizes.of_file({name.removesuffix(_WEIGHT): bits for name, bits in widths.items()})

    def _divergence_at(self, name: str, bits: float) -> float:
        return self.sensitivity[name] * STEP_PER_BIT ** (2 * (bits - self.present[name]))  # it follows the squared step

    def for_bitops(self, budget: float) -> Widths:
        """From the narrowest widths, keep adding the bit that removes most divergence for its cost."""
        widths: Widths = dict.fromkeys(self.present, MIN_LEARNED_BITS)
        owner = {name: product for product in self.products for name in product.operands}
        if (spare := budget - self.bitops(widths)) < 0:
            least = self.bitops(widths) / 1e9
            raise LowvitError(f"Even 2 bits everywhere takes {least:.4g} G BitOps. Raise --bitops-budget.")
        while True:
            offers = []
            for name, bits in widths.items():
                pair = {operand: widths[operand] for operand in owner[name].operands if operand in widths}
                price = owner[name].bitops(pair | {name: bits + 1}) - owner[name].bitops(pair)
                if bits < MAX_BITS and price <= spare:
                    offers.append((self._divergence_at(name, bits) / price, price, name))
            if not offers:
                return widths
            _, price, name = max(offers)
            widths[name] += 1
            spare -= price

    def bits_within(self, budget: float) -> float:
        """For ``--bits``. It errs low, by giving the other layers 8, and a mixer to each that may gain one."""
        layers = {name: layer for name, (layer, _) in quantized_weights(self.model).items()}
        inner = {name: layer.weight.numel() for name, layer in block_weights(self.model).items()}
        least = MIN_LEARNED_BITS
        at_least = self.sizes.of_file({name: least if name in inner else MAX_BITS for name in layers})
        if self.sizes.format != "onnx":
            at_least += min(_TABLE_BYTES, sum(inner.values()) * 2 // 3) + round(_CODER_BITS * sum(inner.values()) / 8)
        for name, layer in layers.items():
            rows, columns = layer.weight.flatten(1).shape
            gains_mixer = not layer.input_mixer and (name not in inner or is_wide(layer))
            at_least += (8 * columns + _MIXER_BYTES) * gains_mixer + 6 * rows * (self.sizes.format == "c")
        if at_least > budget:
            raise LowvitError(
                f"Even with {least}-bit weights, the {self.sizes.format} file is {at_least / 1e6:.4g} MB. Raise "
                "--size-budget."
            )
        return min(math.floor(100 * (least + 8 * (budget - at_least) / sum(inner.values()))) / 100, MAX_BITS)


def overrides(widths: Widths) -> list[str]:
    return [f"{name}={'w' if name.endswith('.weight') else 'a'}{bits:g}" for name, bits in widths.items()]
