"""Decide how each product of a stock model is quantized, and convert the model in place."""

from collections import Counter
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from lowvit.errors import LowvitError, some, suggestion
from lowvit.quant.attention import CHILD, QAttention, route, use_sdpa
from lowvit.quant.layers import LayerPlan, Quantized, quantized_class, quantized_layers
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import MAX_BITS, Spec
from lowvit.quant.trace import Product, find_blocks, trace, within

Plan = dict[str, LayerPlan]
EDGE_ROLES = ("stem", "between", "classifier")  # small and sensitive, so kept at 8 bits


def _roles(model: nn.Module, products: list[tuple[str, Product]]) -> list[tuple[str, Product | None]]:
    """Each product's role, and for a q/k/v layer the attention that it feeds."""
    attentions = [(i, name, product) for i, (name, product) in enumerate(products) if product.kind == "attention"]
    blocks = find_blocks(model, [name for _, name, _ in attentions])
    inner = [i for i, (name, _) in enumerate(products) if not blocks or any(within(name, b) for b in blocks)]
    roles: list[tuple[str, Product | None]] = []
    for i, (name, product) in enumerate(products):
        fed = next((p for at, owner, p in attentions if at > i and within(name, owner)), None)
        if product.kind == "attention":
            roles.append(("attention", product))
        elif fed and isinstance(model.get_submodule(name), nn.Linear):
            roles.append(("qkv", fed))
        elif i and products[i - 1][1].kind == "attention":
            roles.append(("projection", None))
        elif i < max(inner[0], 1):
            roles.append(("stem", None))
        elif i > min(inner[-1], len(products) - 2):
            roles.append(("classifier", None))
        else:
            roles.append(("mlp" if i in inner else "between", None))
    return roles


class _Planner:
    def __init__(self, options: QuantOptions) -> None:
        self.options = options
        self.overrides = options.overrides()
        self.unused = {override.pattern for override in self.overrides}

    def bits(self, layer: str, operand: str, role: str) -> int | None:
        side = "w" if operand == "weight" else "a"
        bits = self.options.wbits if side == "w" else self.options.abits
        if bits and role in EDGE_ROLES:
            bits = MAX_BITS
        path = f"{layer}.{operand}".split(".")
        for pattern, widths in self.overrides:
            if any(fnmatchcase(".".join(path[:depth]), pattern) for depth in range(1, len(path) + 1)):
                self.unused.discard(pattern)
                bits = widths.get(side, bits)
        return bits

    def widths(self, bits: int, role: str, parts: int, heads: int) -> int:
        if self.options.learn_widths == "none" or role in EDGE_ROLES or bits == 1:
            return 0
        return parts * (heads if self.options.learn_widths == "head" else 1)

    def activation(self, bits: int, operand: str, role: str, product: Product, padded: bool = False) -> Spec:
        options = self.options
        offsets = options.offsets if options.offsets != "auto" else "gelu" if bits >= 4 else "all"
        one_sided = operand == "softmax" or product.after_activation
        if operand == "softmax" or padded:  # zero must stay exact for masked keys and for padding
            offset = False
        elif operand == "input":
            offset = one_sided or (offsets != "gelu" and role not in ("stem", "between"))
        else:
            offset = offsets == "all"
        if bits == 1:  # sign(x) * s is the codes 0 and 1 with a step of 2s and an offset of -s
            signed, offset = False, operand != "softmax" and not padded
        else:
            signed = padded or not (one_sided or (options.act_unsigned and role not in EDGE_ROLES))
        groups = product.heads if options.attention_steps == "head" else 1
        return Spec(bits, signed, offset, groups, self.widths(bits, role, 1, product.heads))

    def attention(self, name: str, product: Product) -> LayerPlan:
        product.after_activation = False
        widths = {operand: self.bits(name, operand, "attention") for operand in QAttention.OPERANDS}
        specs = {op: self.activation(bits, op, "attention", product) for op, bits in widths.items() if bits}
        return LayerPlan("attention", product.macs, specs, peak=self.options.softmax == "peak" and "softmax" in specs)

    def weighted(self, name: str, layer: nn.Module, product: Product, role: str, fed: Product | None) -> LayerPlan:
        rows = len(layer.get_parameter("weight"))
        parts, heads = (rows // fed.width, fed.heads) if fed and rows % fed.width == 0 else (1, 1)
        specs = {}
        if bits := self.bits(name, "input", role):
            padded = isinstance(layer, nn.Conv2d) and layer.padding not in ("valid", (0, 0))
            specs["input"] = self.activation(bits, "input", role, product, padded)
            uneven = role == "projection" or (role == "mlp" and product.after_activation)  # no norm comes before
            if self.options.input_steps == "token" and uneven and isinstance(layer, nn.Linear):
                specs["input"] = replace(specs["input"], signed=False, offset=True, by_token=True)
        if bits := self.bits(name, "weight", role):
            groups = {"row": rows, "head": parts * heads, "tensor": parts}[self.options.weight_steps]
            specs["weight"] = Spec(bits, groups=groups, widths=self.widths(bits, role, parts, heads))
        return LayerPlan(role, product.macs, specs, parts)


def make_plan(model: nn.Module, images: Tensor, options: QuantOptions) -> Plan:
    """Plan every matrix product that ``model`` runs on ``images``, or fail naming those out of reach."""
    if quantized_layers(model):
        raise LowvitError("The model is already quantized. Quantize a float copy of it.")
    for module in model.modules():
        use_sdpa(module)
    products = trace(model, images)
    if not products:
        raise LowvitError("The model runs no matrix product, so there is nothing to quantize.")
    planner, plan, missed = _Planner(options), {}, []
    for (name, product), (role, fed) in zip(products, _roles(model, products), strict=True):
        module = model.get_submodule(name)
        if product.kind == "attention":
            child = f"{name}.{CHILD}".lstrip(".")
            plan[child] = planner.attention(child, product)
        elif product.kind == "layer":
            plan[name] = planner.weighted(name, module, product, role, fed)
        elif any(planner.bits(f"{name}.products".lstrip("."), operand, role) for operand in ("input", "weight")):
            missed.append((name, type(module).__name__))
    if missed:
        example = f"{missed[0][0]}.products".lstrip(".")
        raise LowvitError(
            f"Matrix products in {some(f'{name or kind} ({kind})' for name, kind in missed)} would stay float: they "
            "use neither nn.Linear, nn.Conv2d nor F.scaled_dot_product_attention. Choose another model, or accept "
            f"each with --exclude, such as '{example}'."
        )
    for pattern in sorted(planner.unused):
        raise LowvitError(
            f"The pattern {pattern!r} matches no layer.{suggestion(pattern, plan)} Layers have names like {some(plan)}."
        )
    return plan


def apply_plan(model: nn.Module, plan: Plan) -> None:
    """Convert ``model`` in place. Parameters and shared modules stay the objects they were."""
    device = next(model.parameters()).device
    for name, layer_plan in plan.items():
        layer: Any
        if layer_plan.role == "attention":
            layer = route(model.get_submodule(name.removesuffix(CHILD).rstrip(".")))
        else:
            layer = model.get_submodule(name)
            layer.__class__ = quantized_class(layer)
        layer.attach(layer_plan, device)


def plan_of(model: nn.Module) -> Plan:
    return {name: layer.plan for name, layer in quantized_layers(model).items()}


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The repeated blocks of a converted model, or of a float timm model."""
    owners = [name for name, m in model.named_modules() if hasattr(m, "fused_attn") or hasattr(m, CHILD)]
    return find_blocks(model, owners)


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {name: asdict(layer) for name, layer in plan.items()}


def width_label(layer: Quantized) -> str:
    """Such as ``W4A8``, with 32 for float and a mean where widths differ."""

    def mean(*operands: str) -> str:
        found = [layer.quantizer(operand) for operand in operands]
        return f"{sum(32 if q is None else q.bits().mean().item() for q in found) / len(found):.3g}"

    return f"A{mean(*layer.OPERANDS)}" if isinstance(layer, QAttention) else f"W{mean('weight')}A{mean('input')}"


def coverage(model: nn.Module) -> str:
    """One line that says which widths are in use, and names what stays float."""
    layers = quantized_layers(model)
    counts = Counter((isinstance(layer, QAttention), width_label(layer)) for layer in layers.values())
    parts = [f"{n} {'attention modules' if a else 'layers'} at {label}" for (a, label), n in sorted(counts.items())]
    floats = [name for name, layer in layers.items() if not layer.plan.specs]
    return f"Quantized {', '.join(parts)}." + (f" Left in float: {some(floats)}." if floats else "")
