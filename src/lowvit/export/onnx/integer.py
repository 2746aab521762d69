"""Layers as integer products in standard operators, in the forms that ONNX Runtime fuses."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from lowvit.export.onnx.attention import AttentionLowering
from lowvit.export.onnx.builder import Builder, Coded, Use, array, may_saturate
from lowvit.export.onnx.lowering import Lowering, conv_attributes
from lowvit.export.onnx.qkv import joint_qkv
from lowvit.export.onnx.skeleton import Skeleton
from lowvit.quant.layers import QConv2d, Weighted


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
        return g("Conv", x, values, *bias, **conv_attributes(layer))
    return g("Add", g("MatMul", x, values), *bias) if bias else g("MatMul", x, values)


def _windows(g: Builder, layer: QConv2d, x: str, sides: list[int], zero: Any = None) -> str:
    """(batch, height, width, values): what each output pixel reads, by row, column and channel."""
    pads, codes = conv_attributes(layer)["pads"], g("Transpose", x, perm=[0, 2, 3, 1])
    if any(pads):
        codes = g("Pad", codes, [0, *pads[:2], 0, 0, *pads[2:], 0], zero)
    for axis in 1, 0:
        size, stride, gap = layer.kernel_size[axis], layer.stride[axis], layer.dilation[axis]
        reach = sides[axis] + pads[axis] + pads[axis + 2] - gap * (size - 1)
        if size > 1 or stride > 1:
            shifted = [g("Slice", codes, [gap * i], [gap * i + reach], [axis + 1], [stride]) for i in range(size)]
            codes = g("Concat", *shifted, axis=3) if size > 1 else shifted[0]
    return codes


def _integer_weighted(
    g: Builder, layer: Weighted, x: Coded, sides: list[int], unit: Any = 1, origin: Any = None
) -> str:
    """The layer's output, measured from ``origin`` in each column's ``unit``."""
    assert layer.weight_quantizer is not None
    codes = array(layer.weight_quantizer.codes(layer.weight))
    rows, step = codes.reshape(len(codes), -1), array(layer.weight_quantizer.grid(layer.weight).step).flatten()
    step = step / unit
    scale = x.step * step

    def bias() -> np.ndarray:
        """The layer's bias, plus what the input's value at code 0 adds."""
        own = 0 if layer.bias is None else array(layer.bias)
        own = (own - (0 if origin is None else origin)) / unit
        return (own + np.float64(0 if x.offset is None else x.offset) * step * rows.sum(1)).astype(np.float32)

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
        return g("Add", y, bias())

    g.integer_products += 1
    if not isinstance(layer, QConv2d):
        return product(x.name)
    if layer.by_pixel:
        return g("Transpose", product(x.name), perm=[0, 3, 1, 2])
    if layer.tiles(sides) and layer.kernel_size != (1, 1):
        kh, kw = layer.kernel_size
        h, w = sides[0] // kh, sides[1] // kw
        patches = g("Transpose", g("Reshape", x.name, [0, 0, h, kh, w, kw]), perm=[0, 2, 4, 1, 3, 5])
        tokens = product(g("Reshape", patches, [0, h * w, rows.shape[1]]))
        return g("Reshape", g("Transpose", tokens, perm=[0, 2, 1]), [0, 0, h, w])
    if layer.groups == 1:
        # With channels last, ONNX Runtime cancels the transpositions between layers. Its ConvInteger is far slower.
        pixels = product(_windows(g, layer, x.name, sides, x.zero), codes.transpose(0, 2, 3, 1).reshape(len(codes), -1))
        return g("Transpose", pixels, perm=[0, 3, 1, 2])
    sums = g("ConvInteger", x.name, g.unsigned(g.weight_codes(codes)), x.zero, np.uint8(128), **conv_attributes(layer))
    return g("Add", g("Mul", g.to_float(sums), scale[:, None, None]), bias()[:, None, None])


class IntegerLowering(Lowering):
    USES_TABLES = True

    def __init__(self, skeleton: Skeleton, model: nn.Module, quantized: bool = True) -> None:
        super().__init__(skeleton, model, quantized)
        self.qkv_codes: dict[str, dict[str, Coded]] = {}  # made ahead of their attention, by the name of its q

    def weighted(self, use: Use, layer: Weighted, sides: list[int]) -> str:
        g, quantized, source = self.g, self.quantized, use.inputs[0]
        if quantized and layer.input_mixer:
            source = use.transformed["input"] = g.mix(source, layer.input_mixer)
        if not (quantized and layer.input_quantizer):
            return _float_weighted(g, layer, source, quantized)
        if isinstance(layer, QConv2d) and layer.by_pixel:
            pixels = _windows(g, layer, source, sides)
            x = replace(g.quantize_by_token(pixels, layer.input_quantizer), source=pixels)
        elif layer.input_quantizer.spec.by_token:
            x = g.quantize_by_token(source, layer.input_quantizer)
        else:
            x = g.quantize(source, layer.input_quantizer)
        use.codes["input"] = x
        if not layer.weight_quantizer:
            return _float_weighted(g, layer, g.dequantize(x), quantized)
        if isinstance(layer, QConv2d) or not (joint := joint_qkv(self.skeleton, self.model, g.scope, use.output)):
            return _integer_weighted(g, layer, x, sides)
        steps, offsets = joint.by_column()
        in_steps = _integer_weighted(g, layer, x, sides, steps, offsets)
        self.qkv_codes[joint.operands[0]], mean = joint.quantize(g, in_steps)
        self.means |= {joint.operands[2]: mean} if mean else {}
        output = g("Mul", in_steps, steps)  # which as a rule only the check reads
        return output if offsets is None else g("Add", output, offsets)

    def logits(self, use: Use, rank: int, scale: float, features: int | None = None) -> str:
        queries, keys = use.inputs[:2]
        use.codes |= self.qkv_codes.pop(queries, {})
        return AttentionLowering(self.g, use, self.quantized, rank).logits(queries, keys, scale, features)

    def mix(self, use: Use, rank: int, weights: str, values: str) -> str:
        return AttentionLowering(self.g, use, self.quantized, rank).mix(weights, values)
