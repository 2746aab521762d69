"""Convert a stock model in place, and describe a converted one."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from torch import nn

from lowvit.errors import some
from lowvit.quant.attention import CHILD, QAttention, route
from lowvit.quant.entropy import block_weights, is_coded, mean_bits
from lowvit.quant.layers import (
    EDGE_ROLES,
    LayerPlan,
    Quantized,
    Weighted,
    quantized_class,
    quantized_layers,
    quantized_weights,
)
from lowvit.quant.mixing import mixers

Plan = dict[str, LayerPlan]


def apply_plan(model: nn.Module, plan: Plan) -> None:
    """Convert ``model`` in place. Parameters and shared modules stay the objects they were."""
    device = next(model.parameters()).device
    for name, layer_plan in plan.items():
        layer: Any
        if layer_plan.role == "attention":
            layer = route(model.get_submodule(name.removesuffix(CHILD).rstrip(".")), layer_plan.written_out)
        else:
            layer = model.get_submodule(name)
            layer.__class__ = quantized_class(layer)
        layer.attach(layer_plan, device)


def convert_like(plain: nn.Module, model: nn.Module) -> None:
    """Give the float model ``plain`` the plan and the mixers of ``model``. Its outputs stay, with quantizers off."""
    apply_plan(plain, plan_of(model))
    for name, mixer in mixers(model).items():
        layer: Any = plain.get_submodule(name)
        layer.input_mixer.load_state_dict(mixer.state_dict())
        layer.input_mixer.fold(layer.weight, layer.bias)
    for (_, own), (_, theirs) in zip(quantized_weights(plain).values(), quantized_weights(model).values(), strict=True):
        if own.spec.coded:  # its steps stand for its width
            own.assign(theirs.step().detach())
            own.is_placed = True


def plan_of(model: nn.Module) -> Plan:
    return {name: layer.plan for name, layer in quantized_layers(model).items()}


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {name: asdict(layer) for name, layer in plan.items()}


def _width(layer: Quantized, *operands: str) -> str:
    found = [layer.quantizer(operand) for operand in operands]
    return f"{sum(32 if q is None else q.bits().mean().item() for q in found) / len(found):.3g}"


def width_label(layer: Quantized) -> str:
    """Such as ``W4A8``, with 32 for float and a mean where widths differ."""
    if not isinstance(layer, Weighted):
        return f"A{_width(layer, *layer.OPERANDS)}"
    weight = f"{mean_bits([layer]):.3g}" if is_coded(layer) else _width(layer, "weight")
    return f"W{weight}A{_width(layer, 'input')}"


def _kind(layer: Quantized) -> str:
    if is_coded(layer):
        return f"coded layers at A{_width(layer, 'input')}"
    return f"{'attention modules' if isinstance(layer, QAttention) else 'layers'} at {width_label(layer)}"


def coverage(model: nn.Module) -> str:
    """One line that says which widths are in use, and names what is wider or stays float."""
    layers = quantized_layers(model)
    counts = Counter((isinstance(layer, QAttention), _kind(layer)) for layer in layers.values())
    line = f"Quantized {', '.join(f'{count} {kind}' for (_, kind), count in sorted(counts.items()))}."
    if is_coded(model):
        line += f" The blocks' weights take {mean_bits(block_weights(model).values()):.2f} bits each."
    widths = [
        (name, layer.plan.role in EDGE_ROLES, operand == "weight", spec.bits)
        for name, layer in layers.items()
        for operand, spec in layer.plan.specs.items()
    ]
    least = {
        kind: min((bits for _, is_edge, is_weight, bits in widths if is_weight == kind and not is_edge), default=8)
        for kind in (True, False)
    }
    if wider := {name: None for name, is_edge, is_weight, bits in widths if is_edge and bits > least[is_weight]}:
        line += f" Wider, because they are outside the blocks: {some(wider)}."
    if floats := [name for name, layer in layers.items() if not layer.plan.specs]:
        line += f" Left in float: {some(floats)}."
    if mixed := mixers(model):
        line += f" {len(mixed)} layers scale or mix their input at run time, which --no-mix turns off."
    return line
