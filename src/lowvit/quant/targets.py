"""What the QDQ and QONNX formats cannot hold, each with the option that brings it about."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from lowvit.errors import some
from lowvit.quant.convert import Plan
from lowvit.quant.layers import LayerPlan
from lowvit.quant.quantizer import MAX_BITS, Spec

Target = Literal["qdq", "qonnx", "onnx"]
RIGHT_OPERANDS = ("weight", "k", "v")


def onnx_widths(count: int) -> tuple[int, ...]:
    """That a weight of ``count`` codes is stored in. Those without a type take nodes, which only a large one repays."""
    return tuple(range(2, MAX_BITS + 1)) if count >= 2**15 else (2, 4, MAX_BITS)


def exceeds_int8(spec: Spec) -> bool:
    return not spec.signed and spec.bits == MAX_BITS


def _activations(layer: LayerPlan) -> list[Spec]:
    return [spec for operand, spec in layer.specs.items() if operand != "weight"]


class _Limit(NamedTuple):
    targets: tuple[Target, ...]
    what: str
    applies: Callable[[LayerPlan], object]


_LIMITS = (
    _Limit(
        ("qdq", "qonnx"),
        "a step for each token (--input-steps)",
        lambda layer: any(spec.by_token for spec in layer.specs.values()),
    ),
    _Limit(
        ("qdq", "qonnx"),
        "offsets on q, k or v (--offsets, or a width of 1 bit)",
        lambda layer: layer.role == "attention" and any(spec.offset for spec in layer.specs.values()),
    ),
    _Limit(("qdq",), "unsigned 8-bit codes (--abits 8)", lambda layer: any(map(exceeds_int8, _activations(layer)))),
    _Limit(
        ("qdq",),
        "learned widths of activations (--learn-widths)",
        lambda layer: any(spec.widths for spec in _activations(layer)),
    ),
    _Limit(
        ("qonnx",),
        "several widths in one tensor (--learn-widths)",
        lambda layer: any(spec.widths > 1 for spec in layer.specs.values()),
    ),
    _Limit(  # FINN reads any Quant of one bit as -1 and 1
        ("qonnx",),
        "activations of 1 bit (--abits, --override)",
        lambda layer: any(spec.bits == 1 for spec in _activations(layer)),
    ),
    _Limit(("qonnx",), "a softmax relative to its peak (--softmax)", lambda layer: layer.peak),
    _Limit(
        ("qonnx",),
        "transforms at run time (--mix)",
        lambda layer: layer.centred or (layer.mixing and layer.mixing.block > 1),
    ),
)


def unsupported(plan: Plan, target: Target) -> str:
    """What ``target`` cannot hold and where, or nothing if it holds all of ``plan``."""
    found = {
        limit.what: [name for name, layer in plan.items() if limit.applies(layer)]
        for limit in _LIMITS
        if target in limit.targets
    }
    return "; ".join(f"{what} in {some(names, 1)}" for what, names in found.items() if names)
