"""Decide how each product of a float model is quantized."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import Tensor, nn

from lowvit.console import log
from lowvit.errors import LowvitError, some, suggestion
from lowvit.models.structure.deriving import Structure, structure_of
from lowvit.models.structure.products import Product
from lowvit.quant.attention import CHILD, QAttention
from lowvit.quant.convert import Plan
from lowvit.quant.edits import BASIS, can_unfuse, edit
from lowvit.quant.layers import LayerPlan, is_pointwise, quantized_layers
from lowvit.quant.mixing import Mixing
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import MAX_BITS, Spec
from lowvit.quant.targets import RIGHT_OPERANDS, exceeds_int8, unsupported


def _matches(operand: str, pattern: str) -> bool:
    """Whether ``pattern`` names it, or a module that holds it."""
    path = operand.split(".")
    return any(fnmatchcase(".".join(path[:depth]), pattern) for depth in range(1, len(path) + 1))


def is_placed(layer: str, options: QuantOptions) -> bool:
    """Whether ``--bits`` decides the size of its weight, and no override."""
    overridden = any("w" in bits and _matches(f"{layer}.weight", pattern) for pattern, bits in options.overrides())
    return bool(options.bits) and not overridden


class _Planner:
    def __init__(self, options: QuantOptions) -> None:
        self.options = options
        self.overrides = options.overrides()
        self.unused = {override.pattern for override in self.overrides}
        self.idle = set(self.unused)  # also those that match only tensors of the other kind

    def bits(self, layer: str, operand: str, in_block: bool = True, alias: str = "") -> int | None:
        side = "w" if operand == "weight" else "a"
        bits = self.options.width(side)
        if bits and not in_block:  # small and sensitive
            bits = MAX_BITS
        for pattern, widths in self.overrides:
            if _matches(f"{layer}.{operand}", pattern) or (alias and fnmatchcase(alias, pattern)):
                self.unused.discard(pattern)
                self.idle -= {pattern} if side in widths else set()
                bits = widths.get(side, bits)
        if bits == MAX_BITS and self.options.target == "qdq" and operand in RIGHT_OPERANDS:
            return bits - 1  # without VNNI, x86 would saturate their products
        return bits

    def accepts_in_float(self, module: str) -> bool:
        """Whether the user left out the products that ``module`` runs itself."""
        name = f"{module}.products".lstrip(".")
        return {self.bits(name, operand) for operand in ("input", "weight")} == {None}

    def widths(self, bits: int, product: Product, parts: int, heads: int) -> int:
        if self.options.learn_widths == "none" or not product.in_block or bits == 1:
            return 0
        if self.options.target == "qonnx":
            return 1
        return parts * (heads if self.options.learn_widths == "head" else 1)

    def activation(self, bits: int, operand: str, product: Product, heads: int = 1, padded: bool = False) -> Spec:
        options = self.options
        widest = "inputs" if options.is_static else "all"
        offsets = options.offsets if options.offsets != "auto" else "gelu" if bits >= 4 else widest
        one_sided = operand == "softmax" or product.follows in ("relu", "activation")
        if operand == "softmax" or padded:  # zero must stay exact for masked keys and for padding
            offset = False
        elif operand == "input":
            offset = one_sided or (offsets != "gelu" and product.role not in ("stem", "between"))
        else:
            offset = offsets == "all"
        if bits == 1:  # sign(x) * s is the codes 0 and 1 with a step of 2s and an offset of -s
            signed, offset = False, operand != "softmax" and not padded
        elif padded:
            signed = product.follows != "relu"
        else:
            signed = not (one_sided or (options.act_unsigned and product.in_block))
        groups = heads if options.attention_steps == "head" else 1
        spec = Spec(bits, signed, offset, groups, self.widths(bits, product, 1, heads))
        if options.target == "qdq" and exceeds_int8(spec):  # an offset can move signed codes to the same values
            return replace(spec, signed=True) if offset else replace(spec, bits=bits - 1)
        return spec

    def attention(self, name: str, product: Product, centres: bool) -> LayerPlan:
        assert product.attention
        alias = f"{product.module}.products".lstrip(".") * product.attention.written_out
        widths = {operand: self.bits(name, operand, product.in_block, alias) for operand in QAttention.OPERANDS}
        specs = {op: self.activation(bits, op, product, product.attention.heads) for op, bits in widths.items() if bits}
        peak = self.options.softmax == "peak" and "softmax" in specs and self.options.target != "qonnx"
        written_out, centred = product.attention.written_out, centres and not specs.keys().isdisjoint(("v", "softmax"))
        return LayerPlan("attention", product.macs, specs, peak=peak, written_out=written_out, centred=centred)

    def _by_token(self, layer: nn.Module, product: Product, bits: int) -> bool:
        """Without a norm before it, a layer's tokens differ widely in size."""
        if isinstance(layer, nn.Conv2d):
            has_codes = self.bits(product.module, "weight", product.in_block) is not None
            return self.options.input_steps == "all" and is_pointwise(layer) and bits == MAX_BITS and has_codes
        if self.options.input_steps == "all":
            return True
        if product.role == "basis":
            return product.follows != "norm" and not self.options.is_static
        uneven = product.role == "projection" or (product.role == "mlp" and product.follows in ("relu", "activation"))
        return uneven and self.options.input_steps == "token"

    def weighted(self, layer: nn.Module, product: Product, mixing: Mixing | None) -> LayerPlan:
        rows, fed = len(layer.get_parameter("weight")), product.attention
        parts, heads = (rows // fed.width, fed.heads) if fed and rows % fed.width == 0 else (1, 1)
        specs = {}
        if bits := self.bits(product.module, "input", product.in_block):
            padded = isinstance(layer, nn.Conv2d) and layer.padding not in ("valid", (0, 0))
            is_spread = mixing is not None and mixing.block > 1  # and so bell-shaped, whatever it follows
            spec = self.activation(
                bits, "input", replace(product, follows="other") if is_spread else product, 1, padded
            )
            if bits == MAX_BITS and product.follows == "relu" and not (is_spread or (mixing and mixing.shifted)):
                spec = replace(spec, offset=False) if self.options.target != "qdq" else spec
                spec = replace(spec, by_token=self._by_token(layer, product, bits))
            elif self._by_token(layer, product, bits):
                is_centred = is_spread and spec.signed and not spec.offset
                spec = replace(spec, signed=is_centred, offset=not is_centred, by_token=True)
            specs["input"] = spec
        if bits := self.bits(product.module, "weight", product.in_block):
            groups = {"row": rows, "head": parts * heads, "tensor": parts}[self.options.weight_steps]
            coded = is_placed(product.module, self.options) and self.options.is_coded
            specs["weight"] = Spec(bits, groups=groups, widths=self.widths(bits, product, parts, heads), coded=coded)
        values = product.macs // layer.get_parameter("weight")[:, 0].numel() * math.prod(getattr(layer, "stride", ()))
        return LayerPlan(product.role, product.macs, specs, parts, mixing=mixing, mixed_values=values if mixing else 0)


def unfuse(model: nn.Module, options: QuantOptions) -> None:
    """Take apart each module that hides its products, unless the user accepts those in float."""
    if quantized_layers(model):
        raise LowvitError("The model is already quantized. Quantize a float copy of it.")
    for name, module in list(model.named_modules()):
        names_inside = any(o.pattern.startswith(f"{name}.") and any(o.bits.values()) for o in options.overrides())
        if can_unfuse(module) and (names_inside or not _Planner(options).accepts_in_float(name)):
            edit(module, "unfuse")


def plan_for(
    model: nn.Module,
    structure: Structure,
    options: QuantOptions,
    may_gain_bases: bool = False,
    mixings: Mapping[str, Mixing] | None = None,
    centres_values: bool = False,
    tells_idle: bool = False,
) -> Plan:
    """Plan every matrix product, or fail naming those out of reach."""
    if not structure.products:
        raise LowvitError("The model runs no matrix product, so there is nothing to quantize.")
    planner, plan, missed = _Planner(options), {}, []
    for product in structure.products:
        name, module = product.module, model.get_submodule(product.module)
        if product.kind == "layer":
            plan[name] = planner.weighted(module, product, (mixings or {}).get(name))
        elif product.kind == "attention":
            child = f"{name}.{CHILD}".lstrip(".")
            plan[child] = planner.attention(child, product, centres_values)
        elif not planner.accepts_in_float(name) and product.kind == "other":
            missed.append((name, type(module).__name__))
    if missed:
        example = f"{missed[0][0]}.products".lstrip(".")
        raise LowvitError(
            f"Matrix products in {some(f'{name or kind} ({kind})' for name, kind in missed)} would stay float: they "
            "are neither nn.Linear, nn.Conv2d nor attention. Choose another model, or accept each with --exclude, "
            f"such as '{example}'."
        )
    for pattern in sorted(pattern for pattern in planner.unused if not (may_gain_bases and BASIS in pattern)):
        raise LowvitError(
            f"The pattern {pattern!r} matches no layer.{suggestion(pattern, plan)} Layers have names like {some(plan)}."
        )
    if tells_idle and (idle := sorted(planner.idle - planner.unused)):
        log.warning("--override has no effect on %s: w is for weights, and a for activations.", some(map(repr, idle)))
    if options.target and (reasons := unsupported(plan, options.target)):
        raise LowvitError(f"--target {options.target} cannot hold {reasons}. Change that option, or drop --target.")
    return plan


def make_plan(
    model: nn.Module, images: Tensor, options: QuantOptions, mixings: Mapping[str, Mixing] | None = None
) -> Plan:
    """The plan for ``model`` without rotations. It unfuses the model."""
    unfuse(model, options)
    return plan_for(model, structure_of(model, images), options, may_gain_bases=True, mixings=mixings)
