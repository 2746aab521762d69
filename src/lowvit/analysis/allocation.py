"""Spend a budget of BitOps or bytes on the quantizers that need it most."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lowvit.analysis.sensitivity import operands
from lowvit.errors import LowvitError
from lowvit.quant.bitops import mixer_bitops, stored_bytes
from lowvit.quant.layers import Weighted, quantized_layers
from lowvit.quant.quantizer import MAX_BITS, MIN_LEARNED_BITS, STEP_PER_BIT

Widths = dict[str, float]  # a mean, where heads have learned different widths


@dataclass(frozen=True)
class _Product:
    operands: tuple[str, str]
    macs: float
    weights: int


class Allocator:
    def __init__(self, model: nn.Module, harm: dict[str, float]) -> None:
        """``harm`` is the KL divergence that each quantizer causes alone, at its present width."""
        self.harm = harm
        self.present = {name: quantizer.bits().mean().item() for name, (_, quantizer) in operands(model).items()}
        self.products = []
        for name, layer in quantized_layers(model).items():
            if isinstance(layer, Weighted):
                weights = layer.weight.numel() * (layer.weight_quantizer is not None)
                self.products.append(_Product((f"{name}.input", f"{name}.weight"), layer.plan.macs, weights))
            else:
                for left, right in ("q", "k"), ("softmax", "v"):
                    self.products.append(_Product((f"{name}.{left}", f"{name}.{right}"), layer.plan.macs / 2, 0))
        self.other_bitops = sum(mixer_bitops(layer.plan) for layer in quantized_layers(model).values())
        self.other_bytes = stored_bytes(model) - sum(self._bytes(p, self.present) for p in self.products)

    @staticmethod
    def _bitops(product: _Product, widths: Widths) -> float:
        return product.macs * widths.get(product.operands[0], 32) * widths.get(product.operands[1], 32)

    @staticmethod
    def _bytes(product: _Product, widths: Widths) -> float:
        return product.weights * widths.get(product.operands[1], 0) / 8

    def bitops(self, widths: Widths) -> float:
        return self.other_bitops + sum(self._bitops(product, widths) for product in self.products)

    def bytes(self, widths: Widths) -> float:
        return self.other_bytes + sum(self._bytes(product, widths) for product in self.products)

    def _spend(self, names: list[str], cost: Callable[[_Product, Widths], float], spare: float) -> Widths | None:
        """From the narrowest widths, keep adding the bit that removes most harm for its cost."""
        widths: Widths = {
            name: MIN_LEARNED_BITS if name in names else round(bits) for name, bits in self.present.items()
        }
        owner = {name: product for product in self.products for name in product.operands}
        spare -= sum(cost(product, widths) for product in self.products)
        if spare < 0:
            return None
        while True:
            offers = []
            for name in names:
                pair = {operand: widths[operand] for operand in owner[name].operands if operand in widths}
                price = cost(owner[name], pair | {name: pair[name] + 1}) - cost(owner[name], pair)
                # Harm follows the squared step.
                harm = self.harm[name] * STEP_PER_BIT ** (2 * (widths[name] - self.present[name]))
                if widths[name] < MAX_BITS and price <= spare:
                    offers.append((harm / price, price, name))
            if not offers:
                return widths
            _, price, name = max(offers)
            widths[name] += 1
            spare -= price

    def for_bitops(self, budget: float) -> Widths:
        if widths := self._spend(list(self.present), self._bitops, budget - self.other_bitops):
            return widths
        least = self.bitops(dict.fromkeys(self.present, MIN_LEARNED_BITS)) / 1e9
        raise LowvitError(f"Even 2 bits everywhere takes {least:.4g} G BitOps. Raise --bitops-budget.")

    def for_bytes(self, budget: float) -> Widths:
        names = [name for name in self.present if name.endswith(".weight")]
        if widths := self._spend(names, self._bytes, budget - self.other_bytes):
            return widths
        least = self.bytes(self.present | dict.fromkeys(names, MIN_LEARNED_BITS)) / 1e6
        raise LowvitError(f"Even 2-bit weights everywhere take {least:.4g} MB. Raise --size-budget.")


def overrides(widths: Widths) -> list[str]:
    return [f"{name}={'w' if name.endswith('.weight') else 'a'}{bits:g}" for name, bits in widths.items()]
