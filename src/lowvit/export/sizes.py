"""How large a model's file is, and would be at other weight widths."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import onnx
import torch
from torch import nn

from lowvit.export import packed
from lowvit.export.c.matrices import PANEL, RUN, padded
from lowvit.export.c.memory import Memory
from lowvit.export.c.program import program_of
from lowvit.export.c.serializing import serialize
from lowvit.export.onnx.model import metadata
from lowvit.export.onnx.skeleton import export_skeleton
from lowvit.export.onnx.writing import DIALECTS
from lowvit.models.card import card_of
from lowvit.models.describing import probe
from lowvit.quant.entropy import mean_bits
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import outside_quantizers
from lowvit.quant.running import evaluating, on_cpu
from lowvit.quant.targets import onnx_widths

SizedFormat = Literal["onnx", "packed", "c"]  # qdq and qonnx files have one size at any width


def float_bytes(model: nn.Module) -> int:
    """Of its weights in float32."""
    return 4 * sum(parameter.numel() for parameter in outside_quantizers(dict(model.named_parameters())).values())


@torch.no_grad()
def check_fits(model: nn.Module, format: str) -> None:
    """Fail if ``format`` lacks one of the model's operators."""
    card, model = card_of(model), on_cpu(model)
    with evaluating(model):
        if format == "c":
            Memory(program_of(model, card.preprocessing))
        elif format in DIALECTS:
            export_skeleton(model, probe(card, 2), DIALECTS[format].opset, fixes_batch=False)


@torch.no_grad()
def file_bytes(model: nn.Module, format: str) -> int:
    """What ``lowvit export`` would report, without the time that its checks take."""
    card, model = card_of(model), on_cpu(model)
    with evaluating(model):
        if format == "c":
            program = program_of(model, card.preprocessing)
            return len(serialize(program, card, Memory(program))[0])
        if format in DIALECTS:
            skeleton = export_skeleton(model, probe(card, 2), DIALECTS[format].opset, fixes_batch=False)
            proto = DIALECTS[format].lowering(skeleton, model).lowered().proto
            onnx.helper.set_model_props(proto, metadata(card, format))
            return proto.ByteSize()
        with tempfile.TemporaryDirectory() as scratch:
            packed.write_packed(path := Path(scratch, "model"), model, card)
            return path.stat().st_size


@torch.no_grad()
def stored_widths(model: nn.Module, format: SizedFormat) -> dict[str, float]:
    """The bits that each layer's weights take."""
    return {
        name: quantizer.bits().max().item() if format == "onnx" else mean_bits([layer])
        for name, (layer, quantizer) in quantized_weights(model).items()
    }


class Sizes:
    """One file is measured. All but its codes is taken to stay the same at other widths."""

    def __init__(self, model: nn.Module, format: SizedFormat) -> None:
        self.format, self._codes = format, dict[str, int]()
        for name, (layer, _) in quantized_weights(model).items():
            rows, columns = layer.weight.flatten(1).shape
            self._codes[name] = padded(rows, PANEL) * padded(columns, RUN) if format == "c" else rows * columns
        self._rest = file_bytes(model, format) - self._of_codes(stored_widths(model, format))

    def _of_codes(self, widths: Mapping[str, float]) -> float:
        if self.format == "onnx":
            widths = {
                name: min(w for w in onnx_widths(count) if w >= widths[name]) for name, count in self._codes.items()
            }
        return sum(count * widths[name] for name, count in self._codes.items()) / 8

    def of_file(self, widths: Mapping[str, float]) -> int:
        """``widths`` are by the name of each layer that has quantized weights."""
        return round(self._rest + self._of_codes(widths))
