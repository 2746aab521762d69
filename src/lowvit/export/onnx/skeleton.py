"""The float parts of a model as an ONNX graph, with a placeholder node for each use of a quantized layer."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from lowvit import ops
from lowvit.errors import LowvitError
from lowvit.export.onnx.model import INPUT
from lowvit.models.structure.deriving import structure_of
from lowvit.models.structure.products import Attention
from lowvit.ops.reference import Reference
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import quantized_layers
from lowvit.quant.running import hooked, outputs, sharing_copy

DOMAIN = "lowvit"


class FixedBatch(LowvitError):
    """The model cannot be traced for any batch size."""


@dataclass(frozen=True)
class Skeleton:
    proto: onnx.ModelProto
    attentions: dict[str, Attention]
    opset: int


def _placeholder(inputs: list[Tensor], shape: tuple, **attributes: str | float | list[int]) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Layer", inputs, dict(attributes), dtype=torch.float32, shape=shape, version=1
    )


class _Placeholders(Reference):
    """The back end under which torch traces the model."""

    def __init__(self, model: nn.Module, hiding: set[str]) -> None:
        self.hiding = hiding
        for name, layer in quantized_layers(model).items():
            vars(layer)["exported_as"] = name  # torch traces proxies of the modules, if any is used twice

    def qlinear(self, layer: Any, x: Tensor) -> Tensor:
        if layer.weight.ndim > 2:
            shape = layer._conv_forward(x, x.new_empty(layer.weight.shape), None).shape
            return _placeholder([x], shape, layer=layer.exported_as, sides=list(x.shape[2:]))
        return _placeholder([x], (*x.shape[:-1], len(layer.weight)), layer=layer.exported_as)

    def qattention(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        inputs, sizes = [q, k, v] if mask is None else [q, k, v, mask], [q.ndim, int(q.shape[-1])]
        shape, name = (*q.shape[:-1], v.shape[-1]), layer.exported_as
        hides_rows = name in self.hiding
        return _placeholder(inputs, shape, layer=name, scale=float(scale), rank_and_row=sizes, hides_rows=hides_rows)

    def qattention_product(self, layer: Any, left: Tensor, right: Tensor, is_second: bool) -> Tensor:
        batch, sizes = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), [left.ndim, int(left.shape[-1])]
        shape = *batch, left.shape[-2], right.shape[-1 if is_second else -2]
        return _placeholder([left, right], shape, layer=layer.exported_as, is_second=is_second, rank_and_row=sizes)


class _AllOutputs(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(outputs(self.model, images).values())


@torch.no_grad()
def _try(model: nn.Module, example: Tensor) -> tuple[list[str], set[str]]:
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
    return names, {name for name, layer in model.named_modules() if layer in hiding}


def export_skeleton(model: nn.Module, example: Tensor, opset: int, fixes_batch: bool = False) -> Skeleton:
    names, hiding = _try(model, example)
    traced = sharing_copy(model)
    # The exporter warns about its own internals, which users can do nothing about.
    for name in "torch.onnx", "onnxscript":
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), ops.using(_Placeholders(traced, hiding)):
            program = torch.onnx.export(
                _AllOutputs(traced).eval(),
                (example,),
                input_names=[INPUT],
                output_names=names,
                opset_version=opset,
                dynamic_shapes=None if fixes_batch else ({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = " ".join(str(error.__cause__ or error).split())[:300].rstrip(".")
        kind = FixedBatch if not fixes_batch and "inferred a static shape" in reason else LowvitError
        raise kind(f"torch cannot export this model to ONNX: {reason}. Export it as .safetensors.") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with local paths
    for item in proto.graph.value_info, proto.graph.metadata_props:
        del item[:]
    for value in *proto.graph.input, *proto.graph.output, *proto.graph.initializer:
        del value.metadata_props[:]
    return Skeleton(proto, structure_of(model, example).attentions, opset)
