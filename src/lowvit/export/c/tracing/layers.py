"""The steps for a linear layer or a convolution."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.errors import some
from lowvit.export.c.matrices import Encoding, Matrix, View, refused
from lowvit.export.c.operators.image import Image
from lowvit.export.c.operators.linear import Convolution, Depthwise, FloatLinear, Linear, Pair, Windows
from lowvit.export.c.operators.rows import Rows
from lowvit.export.c.tracing.recorder import Recorder
from lowvit.quant.layers import QConv2d, Weighted, quantized_layers
from lowvit.quant.quantizer import Quantizer

_MOST_INPUTS = 1 << 16  # over which 8-bit products fit in 32 bits
_ONES = (1, 1)


def check_quantizers(model: nn.Module) -> None:
    layers = quantized_layers(model)
    if not layers:
        raise refused("a float model", "Quantize it with `lowvit quantize`, or export it as ONNX.")
    floats = [
        f"{name}.{operand}"
        for name, layer in layers.items()
        for operand in layer.OPERANDS
        if layer.plan.specs and operand not in layer.plan.specs
    ]
    if floats:
        fix = "Give them 8 bits or fewer, --exclude their whole layers, or export it as ONNX."
        raise refused(f"float operands beside quantized ones: {some(floats)}", fix)
    if binary := [name for name, layer in layers.items() if any(spec.binary for spec in layer.plan.specs.values())]:
        raise refused(f"1-bit weights: {some(binary)}", "Give them 2 bits or more, or export it as ONNX.")


def _encoding(quantizer: Quantizer | None) -> Encoding:
    assert quantizer
    bits, step, offset = int(quantizer.bits()), float(quantizer.step()), quantizer.offset()
    top, zero = 2**bits - 1, 2.0 ** (bits - 1) * quantizer.spec.signed
    if not quantizer.spec.by_token:
        return Encoding("FIXED", top, step, zero - (0 if offset is None else float(offset) / step))
    return (
        Encoding("BY_SIZE", top, step, zero) if offset is None else Encoding("BY_RANGE", top, step, zero, float(offset))
    )


def _mixing(layer: Weighted, width: int) -> dict[str, Any]:
    """As fields of Rows, in which each channel may fill several columns."""
    if not (mixer := layer.input_mixer):
        return {}
    block = mixer.mixing.block
    scale, shift = (
        (torch.tensor([default]) if given is None else given.flatten()).double() * block**-0.5
        for given, default in ((mixer.scale, 1.0), (mixer.shift, 0.0))
    )
    scale, shift = (part.repeat_interleave(width // len(part)) for part in (scale, shift))
    return {"scale": scale, "shift": shift, "hadamard": block}


class _Weights(NamedTuple):
    """The fields of Linear. ``weights`` may still have a convolution's axes."""

    weights: Tensor
    bits: Tensor | None
    scale: Tensor
    shift: Tensor

    @classmethod
    def in_float(cls, weight: Tensor, bias: Tensor | None) -> "_Weights":
        ones = torch.ones(len(weight)).double()
        return cls(weight, None, ones, 0 * ones if bias is None else bias.double())

    @classmethod
    def of(cls, layer: Weighted, encoding: Encoding) -> "_Weights":
        weight, quantizer = layer.weight.flatten(1), layer.weight_quantizer
        assert quantizer
        codes, scale = quantizer.codes(weight), quantizer.grid(weight).step.flatten().double()
        shift = torch.zeros_like(scale) if layer.bias is None else layer.bias.double()
        if encoding.kind == "FIXED":
            scale = scale * encoding.step
            shift = shift - scale * encoding.zero * codes.sum(1)
        bits = None if quantizer.spec.coded else quantizer.align(quantizer.bits(), weight).flatten().long()
        return cls(codes.to(torch.int8).view(layer.weight.shape), bits, scale, shift)


def _product(recorder: Recorder, kind: type[Linear], source: Matrix, rows: int, own: _Weights, **more: Any) -> Tensor:
    weights = own.weights.flatten(1)
    if weights.shape[1] > _MOST_INPUTS:
        raise refused(f"{recorder.name}, which has over {_MOST_INPUTS} inputs")
    more["call"] = sum(isinstance(step, Linear) and step.name == recorder.name for step in recorder.steps)
    return recorder.add(kind(recorder.name, Matrix(rows, len(weights)), source, rows, weights, *own[1:], **more))


def linear(recorder: Recorder, layer: Weighted, x: Tensor) -> Tensor:
    rows, encoding = x.reshape(-1, x.shape[-1]), _encoding(layer.input_quantizer)
    source = recorder.encoded(rows, encoding, **_mixing(layer, rows.shape[1]))
    return _product(recorder, Linear, source, len(rows), _Weights.of(layer, encoding)).view(*x.shape[:-1], -1)


def float_linear(recorder: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    source = recorder.rows(rows, in_order=True, whole=True).matrix
    windows = Windows((source.rows, 1), _ONES, _ONES, (0, 0), _ONES, 1, source.width)
    own = _Weights.in_float(weight, bias)
    return _product(recorder, FloatLinear, source, len(rows), own, windows=windows).view(*x.shape[:-1], -1)


class Geometry(NamedTuple):
    stride: Pair
    padding: Pair  # on both sides together
    dilation: Pair
    groups: int

    @classmethod
    def of(cls, layer: QConv2d) -> "Geometry":
        same = tuple(spacing * (size - 1) for spacing, size in zip(layer.dilation, layer.kernel_size, strict=True))
        named: dict[Any, Pair] = {"valid": (0, 0), "same": same}
        padding = named.get(layer.padding) or tuple(2 * int(side) for side in layer.padding)
        return cls(layer.stride, padding, layer.dilation, layer.groups)


def _pixels(recorder: Recorder, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """As rows. For a depthwise convolution, a channel is there once for each output that reads it."""
    if x.ndim != 4 or len(x) != 1:
        raise refused(f"the convolution {recorder.name}, whose input is not one image")
    repeats = len(weight) // geometry.groups if weight.shape[1] == 1 < geometry.groups else 1
    return x[0].flatten(1).T if repeats == 1 else x[0].flatten(1).T.repeat_interleave(repeats, 1)


def _convolved(recorder: Recorder, source: Matrix, sides: Pair, own: _Weights, geometry: Geometry) -> Tensor:
    (stride, padding, dilation, groups), weights = geometry, own.weights
    kernel = tuple(weights.shape[2:])
    down, across = ((sides[i] + padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in range(2))
    fill = source.encoding.zero if source.encoding and any(padding) else 0.0
    if fill % 1:
        raise refused(f"the padding of {recorder.name}, whose input has an offset")
    kind: type[Linear] = Convolution if source.encoding else FloatLinear
    if weights.shape[1] == 1 < groups:
        kind = Depthwise
    elif groups > 1:
        blocks = (
            torch.eye(groups).to(weights)[:, None, :, None, None, None] * weights.unflatten(0, (groups, -1))[:, :, None]
        )
        weights = blocks.flatten(2, 3).flatten(0, 1)
    own = own._replace(weights=weights.permute(0, 2, 3, 1))
    if kind is Convolution and kernel == stride == _ONES and not any(padding) and not source.is_packed:
        product = _product(recorder, Linear, source, down * across, own)
    else:
        before = tuple(total // 2 for total in padding)
        windows = Windows(sides, kernel, stride, before, dilation, across, source.width, int(fill))
        product = _product(recorder, kind, source, down * across, own, windows=windows)
    return product.T.view(1, -1, down, across)


def convolution(recorder: Recorder, layer: QConv2d, x: Tensor) -> Tensor:
    geometry, sides, name = Geometry.of(layer), tuple(x.shape[2:]), f"{recorder.name}.input"
    if layer.padding_mode != "zeros":
        raise refused(f"the {layer.padding_mode} padding of {recorder.name}")
    if layer.by_pixel:
        return linear(recorder, layer, layer.tokens(x)).movedim(-1, -3)
    encoding = _encoding(layer.input_quantizer)
    own, is_image = _Weights.of(layer, encoding), x.equal(recorder.pixels) and layer.groups == 1
    if is_image and layer.tiles(sides):
        down, across = (side // size for side, size in zip(sides, layer.kernel_size, strict=True))
        patches = Matrix(down * across, layer.weight[0].numel(), patch=(layer.kernel_size[0], layer.kernel_size[1]))
        source = Matrix(patches.rows, patches.width, encoding)
        recorder.steps.append(Rows(name, source, View.of(patches), **_mixing(layer, patches.width)))
        return _product(recorder, Linear, source, source.rows, own).T.view(1, -1, down, across)
    rows = _pixels(recorder, x, layer.weight, geometry)
    mixing = _mixing(layer, rows.shape[1])
    if is_image:
        source, ones = Matrix(len(rows), rows.shape[1], encoding, is_packed=True), torch.ones(rows.shape[1])
        recorder.steps.append(Image(name, source, sides[1], mixing.get("scale", ones), mixing.get("shift", 0 * ones)))
    else:
        source = recorder.encoded(rows, encoding, **mixing)
    return _convolved(recorder, source, sides, own, geometry)


def float_convolution(recorder: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Tensor:
    """With the arguments of torch's operator."""
    stride, padding, dilation, is_transposed, extra, groups = args
    geometry = Geometry(tuple(stride), tuple(2 * side for side in padding), tuple(dilation), groups)
    if is_transposed and x.ndim == 4:  # an ordinary convolution with the filter turned, on pixels with zeros between
        spread = x.new_zeros(*x.shape[:2], *((x.shape[2 + i] - 1) * stride[i] + 1 for i in range(2)))
        spread[..., :: stride[0], :: stride[1]] = x
        top, left = (dilation[i] * (weight.shape[2 + i] - 1) - padding[i] for i in range(2))
        x, geometry = (
            F.pad(spread, (left, left + extra[1], top, top + extra[0])),
            Geometry(_ONES, (0, 0), *geometry[2:]),
        )
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    source = recorder.rows(_pixels(recorder, x, weight, geometry), in_order=True, whole=True).matrix
    return _convolved(recorder, source, tuple(x.shape[2:]), _Weights.in_float(weight, bias), geometry)
