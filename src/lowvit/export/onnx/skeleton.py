"""The float parts of a model as an ONNX graph, with a placeholder node for each use of a quantized layer."""

import copy
import logging
import warnings
from functools import partial

import onnx
import torch
from torch import Tensor, nn

from lowvit.errors import LowvitError
from lowvit.export.onnx.model import INPUT, OUTPUT
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import QConv2d, Weighted, quantized_layers
from lowvit.quant.trace import output_tensor

DOMAIN = "lowvit"
OPSET = 21  # the first with INT4


def _placeholder(inputs: list[Tensor], shape: tuple, **attributes: str | float | list[int]) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Layer", inputs, dict(attributes), dtype=torch.float32, shape=shape, version=1
    )


def _weighted(name: str, layer: Weighted, x: Tensor) -> Tensor:
    if isinstance(layer, QConv2d):
        shape = layer._conv_forward(x, x.new_empty(layer.weight.shape), None).shape
        return _placeholder([x], shape, layer=name, sides=list(x.shape[2:]))
    return _placeholder([x], (*x.shape[:-1], len(layer.weight)), layer=name)


def _attention(name: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
    inputs = [q, k, v] if mask is None else [q, k, v, mask]
    shape = *q.shape[:-1], v.shape[-1]
    return _placeholder(inputs, shape, layer=name, scale=float(scale), rank_and_keys=[q.ndim, int(k.shape[-2])])


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return output_tensor(self.model(images))


def export_skeleton(model: nn.Module, example: Tensor) -> onnx.ModelProto:
    # The copy shares its parameters with the model: only its forward methods change.
    hollow = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for name, layer in quantized_layers(hollow).items():
        if isinstance(layer, QAttention):
            vars(layer)["attend"] = partial(_attention, name)
        elif isinstance(layer, Weighted):
            vars(layer)["forward"] = partial(_weighted, name, layer)
    # The exporter warns about its own internals, which users can do nothing about.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _Logits(hollow).eval(),
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        raise LowvitError(f"torch cannot export this model to ONNX: {reason}. Export it as .safetensors.") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with local paths
    for item in proto.graph.value_info, proto.graph.metadata_props:
        del item[:]
    for value in *proto.graph.input, *proto.graph.output, *proto.graph.initializer:
        del value.metadata_props[:]
    return proto
