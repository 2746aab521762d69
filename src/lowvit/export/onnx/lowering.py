"""Replace the skeleton's placeholders by integer products in standard ONNX operators."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import nn

from lowvit import __version__
from lowvit.errors import LowvitError
from lowvit.export.onnx.attention import AttentionLowering
from lowvit.export.onnx.builder import Builder, Coded, Use, array, may_saturate
from lowvit.export.onnx.qkv import quantize_together
from lowvit.export.onnx.skeleton import DOMAIN, OPSET, Skeleton
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import QConv2d, Weighted

_INT2_OPSET = 25


@dataclass(frozen=True)
class Lowered:
    proto: onnx.ModelProto
    nodes: list[onnx.NodeProto]  # with those that only the check reads
    uses: list[Use]
    integer_products: int
    float_products: int


def _conv_attributes(layer: QConv2d) -> dict[str, Any]:
    if layer.padding_mode != "zeros":
        raise LowvitError(f"A convolution has {layer.padding_mode} padding, and only zeros can be exported to ONNX.")
    if isinstance(layer.padding, str):
        reach = [
            d * (k - 1) * (layer.padding == "same") for d, k in zip(layer.dilation, layer.kernel_size, strict=True)
        ]
        pads = [*(total // 2 for total in reach), *(total - total // 2 for total in reach)]
    else:
        pads = [*layer.padding, *layer.padding]
    return {"strides": layer.stride, "pads": pads, "dilations": layer.dilation, "group": layer.groups}


def _float_weighted(g: Builder, layer: Weighted, x: str, quantized: bool) -> str:
    is_conv = isinstance(layer, QConv2d)
    weight, own_bias = layer.weight.clone(), None if layer.bias is None else layer.bias.clone()
    if layer.input_mixer and not quantized:
        layer.input_mixer.unfold(weight, own_bias)
    if quantized and (quantizer := layer.weight_quantizer):
        codes, step = array(quantizer.codes(layer.weight)), array(quantizer.grid(layer.weight).step)
        values = g("Mul", g.to_float(g.weight_codes(codes if is_conv else codes.T)), step if is_conv else step.T)
    else:
        values = g.constant(array(weight if is_conv else weight.T))
    bias = [] if own_bias is None else [array(own_bias)]
    g.float_products += 1
    if isinstance(layer, QConv2d):
        return g("Conv", x, values, *bias, **_conv_attributes(layer))
    return g("Add", g("MatMul", x, values), *bias) if bias else g("MatMul", x, values)


def _windows(g: Builder, layer: QConv2d, x: Coded, sides: list[int]) -> str:
    """(batch, height, width, codes): what each output pixel reads, by row, column and channel."""
    pads, codes = _conv_attributes(layer)["pads"], g("Transpose", x.name, perm=[0, 2, 3, 1])
    if any(pads):
        codes = g("Pad", codes, [0, *pads[:2], 0, 0, *pads[2:], 0], x.zero)
    for axis in 1, 0:
        size, stride, gap = layer.kernel_size[axis], layer.stride[axis], layer.dilation[axis]
        reach = sides[axis] + pads[axis] + pads[axis + 2] - gap * (size - 1)
        if size > 1 or stride > 1:
            shifted = [g("Slice", codes, [gap * i], [gap * i + reach], [axis + 1], [stride]) for i in range(size)]
            codes = g("Concat", *shifted, axis=3) if size > 1 else shifted[0]
    return codes


def _integer_weighted(g: Builder, layer: Weighted, x: Coded, sides: list[int]) -> str:
    assert layer.weight_quantizer is not None
    codes = array(layer.weight_quantizer.codes(layer.weight))
    rows, step = codes.reshape(len(codes), -1), array(layer.weight_quantizer.grid(layer.weight).step).flatten()
    scale = x.step * step

    def bias(origin: Any) -> np.ndarray:
        """The layer's bias, plus what the input's value at code 0 adds."""
        own = 0 if layer.bias is None else array(layer.bias)
        return (own + np.float64(origin) * step * rows.sum(1)).astype(np.float32)

    def product(tokens: str, ordered: np.ndarray = rows) -> str:
        weight = g.weight_codes(ordered.T)
        if may_saturate(x.largest, int(np.abs(rows).max())):
            sums = g("MatMulInteger", tokens, g.unsigned(weight), x.zero, np.uint8(128))
        else:
            sums = g("MatMulInteger", tokens, weight, x.zero)
        y = g.scaled(sums, scale)
        if x.tokens and x.tokens.shift:
            y = g("Add", y, g("Mul", x.tokens.shift, step * rows.sum(1)))
        if x.tokens:
            y = g("Mul", y, x.tokens.step)
        return g("Add", y, bias(0 if x.offset is None else x.offset))

    g.integer_products += 1
    if not isinstance(layer, QConv2d):
        return product(x.name)
    if layer.tiles(sides) and layer.kernel_size != (1, 1):
        kh, kw = layer.kernel_size
        h, w = sides[0] // kh, sides[1] // kw
        patches = g("Transpose", g("Reshape", x.name, [0, 0, h, kh, w, kw]), perm=[0, 2, 4, 1, 3, 5])
        tokens = product(g("Reshape", patches, [0, h * w, rows.shape[1]]))
        return g("Reshape", g("Transpose", tokens, perm=[0, 2, 1]), [0, 0, h, w])
    if layer.groups == 1:
        # With channels last, ONNX Runtime cancels the transpositions between layers. Its ConvInteger is far slower.
        pixels = product(_windows(g, layer, x, sides), codes.transpose(0, 2, 3, 1).reshape(len(codes), -1))
        return g("Transpose", pixels, perm=[0, 3, 1, 2])
    sums = g("ConvInteger", x.name, g.unsigned(g.weight_codes(codes)), x.zero, np.uint8(128), **_conv_attributes(layer))
    shift = bias(0 if x.offset is None else x.offset)
    return g("Add", g("Mul", g.to_float(sums), scale[:, None, None]), shift[:, None, None])


def _weighted(g: Builder, use: Use, layer: Weighted, quantized: bool, sides: list[int]) -> str:
    source = use.inputs[0]
    if quantized and layer.input_mixer:
        source = use.transformed["input"] = g.mix(source, layer.input_mixer)
    if not (quantized and layer.input_quantizer):
        return _float_weighted(g, layer, source, quantized)
    if layer.input_quantizer.spec.by_token:
        x = g.quantize_by_token(source, layer.input_quantizer, layer.weight.shape[1])
    else:
        x = g.quantize(source, layer.input_quantizer)
    use.codes["input"] = x
    if layer.weight_quantizer:
        return _integer_weighted(g, layer, x, sides)
    return _float_weighted(g, layer, g.dequantize(x), quantized)


def _attention(g: Builder, use: Use, quantized: bool, attributes: dict[str, Any]) -> str:
    rank, row = attributes.get("rank_and_keys") or attributes["rank_and_row"]
    lowering = AttentionLowering(g, use, quantized, rank)
    if not use.layer.plan.written_out:
        return lowering.sdpa(use.inputs, attributes["scale"], row, bool(attributes["hides_rows"]))
    left, right = use.inputs
    return lowering.mix(left, right, row, True) if attributes["is_second"] else lowering.logits(left, right, 1, row)


def _needed(nodes: list[onnx.NodeProto], outputs: list[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


@torch.no_grad()
def lower(skeleton: Skeleton, model: nn.Module, quantized: bool = True) -> Lowered:
    """With ``quantized`` off, the same graph with float products, to compare against."""
    g, uses = Builder(), []
    for node in skeleton.proto.graph.node:
        if node.domain != DOMAIN:
            g.nodes.append(node)
            continue
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        g.scope = attributes["layer"].decode()
        layer: Any = model.get_submodule(g.scope)
        uses.append(Use(layer, list(node.input), node.output[0]))
        if isinstance(layer, QAttention):
            described = skeleton.attentions.get(g.scope.rpartition(".")[0])
            if quantized and described and described.q and len(uses) > 1:
                source = model.get_submodule(described.q.layer)
                if uses[-2].layer is source:
                    uses[-1].codes = quantize_together(g, described, source, layer, uses[-1].inputs, uses[-2].output)
            _attention(g, uses[-1], quantized, attributes)
        else:
            _weighted(g, uses[-1], layer, quantized, attributes.get("sides", []))
        g.nodes[-1].output[0] = node.output[0]
    constants = [*skeleton.proto.graph.initializer, *g.constants.values()]
    ends = skeleton.proto.graph.input, skeleton.proto.graph.output
    graph = helper.make_graph(_needed(g.nodes, [output.name for output in ends[1]]), "lowvit", *ends, constants)
    opset = _INT2_OPSET if any(constant.data_type == TensorProto.INT2 for constant in constants) else OPSET
    proto = helper.make_model_gen_version(
        graph,
        opset_imports=[helper.make_opsetid("", opset)],
        producer_name="lowvit",
        producer_version=__version__,
    )
    return Lowered(proto, g.nodes, uses, g.integer_products, g.float_products)
