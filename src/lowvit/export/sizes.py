"""How large a model's file is, and would be at other weight widths."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import onnx
import torch
from torch import nn

from lowvit.export import packed
from lowvit.export.c.fusing import fuse
from lowvit.export.c.memory import Memory
from lowvit.export.c.serializing import serialize
from lowvit.export.c.tracing import trace_steps
from lowvit.export.c.weights import PANEL, RUN, padded
from lowvit.export.onnx.integer import IntegerLowering
from lowvit.export.onnx.model import metadata
from lowvit.export.onnx.skeleton import export_skeleton
from lowvit.export.onnx.writing import DIALECTS
from lowvit.models.card import card_of
from lowvit.models.describing import probe
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import MAX_BITS, MIN_LEARNED_BITS, outside_quantizers
from lowvit.quant.running import evaluating, on_cpu

SizedFormat = Literal["onnx", "packed", "c"]  # qdq and qonnx files have one size at any width
_ONNX_WIDTHS = (2, 4, 8)


def widths_in(format: SizedFormat) -> tuple[int, ...]:
    """Those worth having: any other takes as much room as the next."""
    return _ONNX_WIDTHS if format == "onnx" else tuple(range(MIN_LEARNED_BITS, MAX_BITS + 1))


def float_bytes(model: nn.Module) -> int:
    """Of its weights in float32."""
    return 4 * sum(parameter.numel() for parameter in outside_quantizers(dict(model.named_parameters())).values())


@torch.no_grad()
def file_bytes(model: nn.Module, format: SizedFormat) -> int:
    """What ``lowvit export`` would report, without the time that its checks take."""
    card, model = card_of(model), on_cpu(model)
    with evaluating(model):
        if format == "c":
            program = fuse(trace_steps(model, card.preprocessing.shape))
            return len(serialize(program, card, Memory(program))[0])
        if format == "onnx":
            skeleton = export_skeleton(model, probe(card, 2), DIALECTS[format].opset, fixes_batch=False)
            proto = IntegerLowering(skeleton, model).lowered().proto
            onnx.helper.set_model_props(proto, metadata(card, format))
            return proto.ByteSize()
        with tempfile.TemporaryDirectory() as scratch:
            packed.write_packed(path := Path(scratch, "model"), model, card)
            return path.stat().st_size


class Sizes:
    """One file is measured. All but its codes is taken to stay the same at other widths."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, format: SizedFormat) -> None:
        self.format, self._codes, widths = format, dict[str, int](), {}
        for name, (layer, quantizer) in quantized_weights(model).items():
            rows, columns = layer.weight.flatten(1).shape
            self._codes[name] = padded(rows, PANEL) * padded(columns, RUN) if format == "c" else rows * columns
            widths[name] = (quantizer.bits().max() if format == "onnx" else quantizer.bits().mean()).item()
        self._rest = file_bytes(model, format) - sum(self.of_layer(name, bits) for name, bits in widths.items())

    def of_layer(self, name: str, bits: float) -> float:
        stored = min(width for width in _ONNX_WIDTHS if width >= bits) if self.format == "onnx" else bits
        return self._codes[name] * stored / 8

    def of_file(self, widths: Mapping[str, float]) -> int:
        """``widths`` are by the name of each layer that has quantized weights."""
        return round(self._rest + sum(self.of_layer(name, widths[name]) for name in self._codes))
