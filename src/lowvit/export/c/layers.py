"""The steps for a quantized layer."""

import torch
from torch import Tensor, nn

from lowvit.errors import some
from lowvit.export.c.steps import Encoding, Linear, Matrix, Rows, View, refused
from lowvit.quant.layers import Weighted, quantized_layers
from lowvit.quant.quantizer import Quantizer

_MOST_INPUTS = 1 << 16  # over which 8-bit products fit in 32 bits
_HIDDEN = -1e4  # no lower mask changes a softmax


def check_quantizers(model: nn.Module) -> None:
    layers = quantized_layers(model)
    if not layers:
        raise refused("a float model", "Quantize it with `lowvit quantize`, or export it as ONNX.")
    floats = [f"{name}.{op}" for name, layer in layers.items() for op in layer.OPERANDS if op not in layer.plan.specs]
    if floats:
        raise refused(f"operands in float: {some(floats)}", "Give them 8 bits or fewer, or export it as ONNX.")
    if binary := [name for name, layer in layers.items() if any(spec.binary for spec in layer.plan.specs.values())]:
        raise refused(f"1-bit weights: {some(binary)}", "Give them 2 bits or more, or export it as ONNX.")
    if written := [name for name, layer in layers.items() if layer.plan.written_out]:
        raise refused(f"attention that is written out as matmul and softmax: {some(written)}")
    if long := [
        n for n, layer in layers.items() if isinstance(layer, Weighted) and layer.weight[0].numel() > _MOST_INPUTS
    ]:
        raise refused(f"layers with over {_MOST_INPUTS} inputs: {some(long)}")


def _encoding(quantizer: Quantizer) -> Encoding:
    bits, step, offset = int(quantizer.bits()), float(quantizer.step()), quantizer.offset()
    top, zero = 2**bits - 1, 2.0 ** (bits - 1) * quantizer.spec.signed
    if not quantizer.spec.by_token:
        return Encoding("FIXED", top, step, zero - (0 if offset is None else float(offset) / step))
    return (
        Encoding("BY_SIZE", top, step, zero) if offset is None else Encoding("BY_RANGE", top, step, zero, float(offset))
    )


def weighted_steps(name: str, layer: Weighted, source: View) -> tuple[Rows, Linear]:
    """One that quantizes the input, and the product."""
    assert layer.input_quantizer and layer.weight_quantizer
    weight, rows, encoding = layer.weight.flatten(1), len(source.table), _encoding(layer.input_quantizer)
    encode = Rows(f"{name}.input", source, Matrix(rows, weight.shape[1], encoding))
    if mixer := layer.input_mixer:
        encode.hadamard = mixer.mixing.block
        encode.scale, encode.shift = (
            (torch.tensor([default]) if given is None else given.flatten()).double() * encode.hadamard**-0.5
            for given, default in ((mixer.scale, 1.0), (mixer.shift, 0.0))
        )
        encode.scale = encode.scale.repeat_interleave(weight.shape[1] // len(encode.scale))
        encode.shift = encode.shift.repeat_interleave(weight.shape[1] // len(encode.shift))
    quantizer = layer.weight_quantizer
    codes, scale = quantizer.codes(weight), quantizer.grid(weight).step.flatten().double()
    shift = torch.zeros_like(scale) if layer.bias is None else layer.bias.double()
    if not encode.target.by_token:
        scale = scale * encoding.step
        shift = shift - scale * encoding.zero * codes.sum(1)
    bits = None if quantizer.spec.coded else quantizer.align(quantizer.bits(), weight).flatten().long()
    target = Matrix(rows, len(weight))
    return encode, Linear(name, layer, encode.target, target, rows, codes.to(torch.int8), bits, scale, shift)


def split_mask(name: str, mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """``mask`` (windows, heads, queries, keys) as a bias for each head plus a mask for each window."""
    mask = mask.clamp_min(_HIDDEN)
    biases = mask.amax(0)
    masks = (mask - biases)[:, 0].round()
    if not (biases + masks[:, None]).clamp_min(_HIDDEN).allclose(mask, rtol=1e-3, atol=1e-4):
        raise refused(f"the attention mask of {name}, which is not a bias for each head plus a mask for each window")
    return biases, masks if masks.any() else None
