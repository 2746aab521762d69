"""The float parts of a model as an ONNX graph, with a placeholder node for each use of a quantized layer."""

import logging
import warnings
from dataclasses import dataclass
from functools import partial

import onnx
import torch
from torch import Tensor, nn

from lowvit.errors import LowvitError
from lowvit.export.onnx.model import INPUT
from lowvit.models.structure.deriving import structure_of
from lowvit.models.structure.products import Attention
from lowvit.quant.attention import QAttention, QWrittenAttention
from lowvit.quant.layers import QConv2d, Weighted, quantized_layers
from lowvit.quant.running import hooked, outputs, sharing_copy

DOMAIN = "lowvit"


@dataclass(frozen=True)
class Skeleton:
    proto: onnx.ModelProto
    attentions: dict[str, Attention]
    opset: int


def _placeholder(inputs: list[Tensor], shape: tuple, **attributes: str | float | list[int]) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Layer", inputs, dict(attributes), dtype=torch.float32, shape=shape, version=1
    )


def _weighted(name: str, layer: Weighted, x: Tensor) -> Tensor:
    if isinstance(layer, QConv2d):
        shape = layer._conv_forward(x, x.new_empty(layer.weight.shape), None).shape
        return _placeholder([x], shape, layer=name, sides=list(x.shape[2:]))
    return _placeholder([x], (*x.shape[:-1], len(layer.weight)), layer=name)


def _attention(
    name: str, hides_rows: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    inputs, sizes = [q, k, v] if mask is None else [q, k, v, mask], [q.ndim, int(q.shape[-1])]
    shape = *q.shape[:-1], v.shape[-1]
    return _placeholder(inputs, shape, layer=name, scale=float(scale), rank_and_row=sizes, hides_rows=hides_rows)


def _written(name: str, left: Tensor, right: Tensor, is_second: bool) -> Tensor:
    """``left`` and ``right`` are q and k, or the weights and v."""
    shape = (
        *torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]),
        left.shape[-2],
        right.shape[-1 if is_second else -2],
    )
    return _placeholder(
        [left, right], shape, layer=name, is_second=is_second, rank_and_row=[left.ndim, int(left.shape[-1])]
    )


class _AllOutputs(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(outputs(self.model, images).values())


@torch.no_grad()
def _try(model: nn.Module, example: Tensor) -> tuple[list[str], set[nn.Module]]:
    """The names of the outputs, and the attentions whose masks can hide all keys of a query."""
    hiding: set[nn.Module] = set()

    def see(layer: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> None:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        if mask is not None and (mask.dtype == torch.bool or mask.isneginf().any()):
            hiding.add(layer)

    with hooked([layer for layer in model.modules() if type(layer) is QAttention], after=see, with_kwargs=True):
        names = list(outputs(model, example))
    if not names or INPUT in names:
        raise LowvitError(f"The model's outputs are {names}. It must return tensors, none of them named {INPUT}.")
    return names, hiding


def export_skeleton(model: nn.Module, example: Tensor, opset: int, fixes_batch: bool = False) -> Skeleton:
    names, hiding = _try(model, example)
    hollow = sharing_copy(model)
    for name, layer in quantized_layers(hollow).items():
        if isinstance(layer, QWrittenAttention):
            vars(layer)["forward"] = partial(_written, name)
        elif isinstance(layer, QAttention):
            vars(layer)["attend"] = partial(_attention, name, model.get_submodule(name) in hiding)
        elif isinstance(layer, Weighted):
            vars(layer)["forward"] = partial(_weighted, name, layer)
    # The exporter warns about its own internals, which users can do nothing about.
    for name in "torch.onnx", "onnxscript":
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _AllOutputs(hollow).eval(),
                (example,),
                input_names=[INPUT],
                output_names=names,
                opset_version=opset,
                dynamic_shapes=None if fixes_batch else ({0: "batch"},),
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
    return Skeleton(proto, structure_of(model, example).attentions, opset)
