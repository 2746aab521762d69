"""Replace the skeleton's placeholders by integer products in standard ONNX operators."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import nn

from lowvit import __version__
from lowvit.errors import LowvitError
from lowvit.export.onnx.builder import Builder, Coded, Peak, array, may_saturate
from lowvit.export.onnx.model import OUTPUT
from lowvit.export.onnx.qkv import quantize_together
from lowvit.export.onnx.skeleton import DOMAIN, OPSET
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import QConv2d, Quantized, Weighted

_INT2_OPSET = 25


@dataclass
class Use:
    """Where one use of a layer sits in the graph."""

    layer: Quantized
    inputs: list[str]
    output: str
    codes: dict[str, Coded] = field(default_factory=dict)


@dataclass(frozen=True)
class Lowered:
    proto: onnx.ModelProto
    nodes: list[onnx.NodeProto]  # with those that only the check reads
    uses: list[Use]
    integer_products: int
    float_products: int


def _conv_attributes(layer: QConv2d) -> dict[str, Any]:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        raise LowvitError("A convolution has other padding than a number of zeros, which cannot be exported to ONNX.")
    return {"strides": layer.stride, "pads": layer.padding * 2, "dilations": layer.dilation, "group": layer.groups}


def _float_weighted(g: Builder, layer: Weighted, x: str, quantized: bool) -> str:
    is_conv = isinstance(layer, QConv2d)
    weight = array(layer.weight)
    if quantized and (quantizer := layer.weight_quantizer):
        codes, step = array(quantizer.codes(layer.weight)), array(quantizer.grid(layer.weight).step)
        values = g("Mul", g.to_float(g.weight_codes(codes if is_conv else codes.T)), step if is_conv else step.T)
    else:
        values = g.constant(weight if is_conv else weight.T)
    bias = [] if layer.bias is None else [array(layer.bias)]
    g.float_products += 1
    if isinstance(layer, QConv2d):
        return g("Conv", x, values, *bias, **_conv_attributes(layer))
    return g("Add", g("MatMul", x, values), *bias) if bias else g("MatMul", x, values)


def _integer_weighted(g: Builder, layer: Weighted, x: Coded, sides: list[int]) -> str:
    assert layer.weight_quantizer is not None
    codes = array(layer.weight_quantizer.codes(layer.weight))
    rows, step = codes.reshape(len(codes), -1), array(layer.weight_quantizer.grid(layer.weight).step).flatten()
    scale = x.step * step

    def bias(origin: Any) -> np.ndarray:
        """The layer's bias, plus what the input's value at code 0 adds."""
        own = 0 if layer.bias is None else array(layer.bias)
        return (own + np.float64(origin) * step * rows.sum(1)).astype(np.float32)

    def product(tokens: str) -> str:
        weight = g.weight_codes(rows.T)
        if may_saturate(x.largest, int(np.abs(rows).max())):
            sums = g("MatMulInteger", tokens, g.unsigned(weight), x.zero, np.uint8(128))
        else:
            sums = g("MatMulInteger", tokens, weight, x.zero)
        y = g.scaled(sums, scale)
        if x.tokens:
            y = g("Mul", g("Add", y, g("Mul", x.tokens.shift, step * rows.sum(1))), x.tokens.step)
        return g("Add", y, bias(0 if x.offset is None else x.offset))

    g.integer_products += 1
    if not isinstance(layer, QConv2d):
        return product(x.name)
    if layer.tiles(sides):
        kh, kw = layer.kernel_size
        h, w = sides[0] // kh, sides[1] // kw
        patches = g("Transpose", g("Reshape", x.name, [0, 0, h, kh, w, kw]), perm=[0, 2, 4, 1, 3, 5])
        tokens = product(g("Reshape", patches, [0, h * w, rows.shape[1]]))
        return g("Reshape", g("Transpose", tokens, perm=[0, 2, 1]), [0, 0, h, w])
    sums = g("ConvInteger", x.name, g.unsigned(g.weight_codes(codes)), x.zero, np.uint8(128), **_conv_attributes(layer))
    shift = bias(0 if x.offset is None else x.offset)
    return g("Add", g("Mul", g.to_float(sums), scale[:, None, None]), shift[:, None, None])


def _weighted(g: Builder, use: Use, layer: Weighted, quantized: bool, sides: list[int]) -> str:
    if not (quantized and layer.input_quantizer):
        return _float_weighted(g, layer, use.inputs[0], quantized)
    if layer.input_quantizer.spec.by_token:
        x = g.quantize_by_token(use.inputs[0], layer.input_quantizer, layer.weight.shape[1])
    else:
        x = g.quantize(use.inputs[0], layer.input_quantizer)
    use.codes["input"] = x
    if layer.weight_quantizer:
        return _integer_weighted(g, layer, x, sides)
    return _float_weighted(g, layer, g.dequantize(x), quantized)


def _attention(g: Builder, use: Use, layer: QAttention, quantized: bool, scale: float, rank: int, row: int) -> str:
    def encode(operand: str, x: str, beside: Any = None, peak: Peak | None = None) -> Any:
        if not (quantized and (quantizer := layer.quantizer(operand))):
            return x
        if operand not in use.codes:
            use.codes[operand] = g.quantize(x, quantizer, beside if isinstance(beside, Coded) else None, peak)
        return use.codes[operand]

    def in_float(left: Coded | str, right: Coded | str, transpose: bool) -> str:
        left, right = (g.dequantize(x) if isinstance(x, Coded) else x for x in (left, right))
        g.float_products += 1
        return g("MatMul", left, g("Transpose", right, perm=swap) if transpose else right)

    def sums_along(x: Coded, name: str, axis: int) -> str:
        return g("ReduceSum", g("Sub", g.to_float(name), np.float32(x.zero)), [axis])

    swap = [*range(rank - 2), rank - 1, rank - 2]
    q = encode("q", use.inputs[0])
    k = encode("k", use.inputs[1], q)
    if isinstance(q, Coded) and isinstance(k, Coded):
        keys = g("Transpose", k.name, perm=swap)
        g.integer_products += 1
        unit = g.for_each_column(q.step * k.step * np.float32(scale), keys, rank)
        logits = g.scaled(g("MatMulInteger", q.name, keys, q.zero, k.zero), unit)
        if q.offset is not None:  # k's offset adds the same to every key, which the softmax ignores
            logits = g("Add", logits, g("Mul", sums_along(k, keys, -2), q.offset * k.step * np.float32(scale)))
    else:
        logits = g("Mul", in_float(q, k, transpose=True), np.float32(scale))
    weights = g("Softmax", g("Add", logits, use.inputs[3]) if len(use.inputs) > 3 else logits, axis=-1)

    peak = Peak(g("ReduceMax", weights, [-1]), row) if quantized and layer.plan.peak else None
    p = encode("softmax", weights, peak=peak)
    v = encode("v", use.inputs[2], p)
    if isinstance(p, Coded) and isinstance(v, Coded):
        g.integer_products += 1
        unit = g.for_each_column(p.step * v.step, v.name, rank)
        output = g.scaled(g("MatMulInteger", p.name, v.name, p.zero, v.zero), unit)
        if v.offset is not None:
            output = g("Add", output, g("Mul", sums_along(p, p.name, -1), p.step * v.offset))
    else:
        output = in_float(p, v, transpose=False)
    return g("Mul", output, peak.name) if peak else output


def _needed(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    wanted, kept = {OUTPUT}, []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


@torch.no_grad()
def lower(skeleton: onnx.ModelProto, model: nn.Module, quantized: bool = True) -> Lowered:
    """With ``quantized`` off, the same graph with float products, to compare against."""
    g, uses = Builder(), []
    for node in skeleton.graph.node:
        if node.domain != DOMAIN:
            g.nodes.append(node)
            continue
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        g.scope = attributes["layer"].decode()
        layer: Any = model.get_submodule(g.scope)
        uses.append(Use(layer, list(node.input), node.output[0]))
        if isinstance(layer, QAttention):
            owner = model.get_submodule(g.scope.rpartition(".")[0])
            if quantized and len(uses) > 1 and uses[-2].layer is getattr(owner, "qkv", None):
                uses[-1].codes = quantize_together(g, owner, layer, uses[-1].inputs, uses[-2].output)
            _attention(g, uses[-1], layer, quantized, attributes["scale"], *attributes["rank_and_keys"])
        else:
            _weighted(g, uses[-1], layer, quantized, attributes.get("sides", []))
        g.nodes[-1].output[0] = node.output[0]
    constants = [*skeleton.graph.initializer, *g.constants.values()]
    graph = helper.make_graph(_needed(g.nodes), "lowvit", skeleton.graph.input, skeleton.graph.output, constants)
    opset = _INT2_OPSET if any(constant.data_type == TensorProto.INT2 for constant in constants) else OPSET
    proto = helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="lowvit",
        producer_version=__version__,
    )
    return Lowered(proto, g.nodes, uses, g.integer_products, g.float_products)
