"""A timm ViT quantized with Brevitas or torchao, with the same coverage as lowvit: every linear, the stem and both
attention products, with the stem and the classifier at 8 bits, and weight steps by row."""

import torch
from timm.layers import Attention
from torch import nn


class _Attention(nn.Module):
    def __init__(self, stock, q, k, v, softmax):
        super().__init__()
        self.qkv, self.proj, self.heads, self.scale = stock.qkv, stock.proj, stock.num_heads, stock.scale
        self.q, self.k, self.v, self.softmax = q, k, v, softmax

    def forward(self, x, **_):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = ((self.q(q) * self.scale) @ self.k(k).mT).softmax(-1)
        return self.proj((self.softmax(weights) @ self.v(v)).transpose(1, 2).flatten(2))


def _convert(model, bits, make_layer, make_activation):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear | nn.Conv2d):
            width = bits if name.startswith("blocks") else 8
            model.set_submodule(name, make_layer(module, width, name.endswith("fc2")))
    for name, module in list(model.named_modules()):
        if isinstance(module, Attention):
            quantizers = [make_activation(bits, signed) for signed in (True, True, True, False)]
            model.set_submodule(name, _Attention(module, *quantizers))
    return model


def with_brevitas(model, bits, images):
    """Learned steps, started by Brevitas's own least-squares search for weights and percentiles for activations."""
    from brevitas import nn as qnn
    from brevitas import quant
    from brevitas.graph.calibrate import calibration_mode

    # A percentile that suits 8 bits wastes most of 2 or 4.
    def percentiles(width):
        top = {2: 95.0, 3: 99.0, 4: 99.8}.get(width, 99.999)
        return {"high_percentile_q": top, "low_percentile_q": 100 - top}

    def activation(width, signed, shifted=False):
        kind = quant.Int8ActPerTensorFloat if signed else quant.Uint8ActPerTensorFloat
        kind = quant.ShiftedUint8ActPerTensorFloat if shifted else kind
        return kind.let(bit_width=width, **percentiles(width))

    def layer(stock, width, after_gelu):
        settings = {
            "weight_quant": quant.Int8WeightPerChannelFloatMSE.let(bit_width=width, narrow_range=False),
            "input_quant": activation(width, True, after_gelu),
        }
        if isinstance(stock, nn.Linear):
            new = qnn.QuantLinear(stock.in_features, stock.out_features, **settings)
        else:
            new = qnn.QuantConv2d(stock.in_channels, stock.out_channels, stock.kernel_size, stock.stride, **settings)
        new.weight.data.copy_(stock.weight)
        new.bias.data.copy_(stock.bias)
        return new

    _convert(model, bits, layer, lambda width, signed: qnn.QuantIdentity(activation(width, signed)))
    with torch.no_grad():
        with calibration_mode(model):
            model(images)
        model.train()(images[:2])  # turns the collected statistics into parameters
    return model


class _Layer(nn.Module):
    def __init__(self, stock, input_quantizer, weight_quantizer):
        super().__init__()
        self.stock, self.input_quantizer, self.weight_quantizer = stock, input_quantizer, weight_quantizer

    def forward(self, x):
        x, weight = self.input_quantizer(x), self.weight_quantizer(self.stock.weight)
        if isinstance(self.stock, nn.Linear):
            return nn.functional.linear(x, weight, self.stock.bias)
        return self.stock._conv_forward(x, weight, self.stock.bias)


def with_torchao(model, bits, images):
    """torchao's learnable fake quantizers, placed by hand."""
    from torchao.quantization.pt2e import MovingAverageMinMaxObserver, MovingAveragePerChannelMinMaxObserver
    from torchao.quantization.pt2e.learnable_fake_quantize import LearnableFakeQuantize

    def quantizer(width, signed, rows=False):
        lo, hi = (-(2 ** (width - 1)), 2 ** (width - 1) - 1) if signed else (0, 2**width - 1)
        symmetric = torch.per_channel_symmetric if rows else torch.per_tensor_symmetric
        return LearnableFakeQuantize(
            MovingAveragePerChannelMinMaxObserver if rows else MovingAverageMinMaxObserver,
            lo,
            hi,
            dtype=torch.int8 if signed else torch.uint8,
            qscheme=symmetric if signed else torch.per_tensor_affine,
        )

    def layer(stock, width, after_gelu):
        return _Layer(stock, quantizer(width, not after_gelu), quantizer(width, True, rows=True))

    _convert(model, bits, layer, quantizer)
    with torch.no_grad():
        model(images)
    for module in model.modules():
        if isinstance(module, LearnableFakeQuantize):
            module.enable_range_learning()
    return model
