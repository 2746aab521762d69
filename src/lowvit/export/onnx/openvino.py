"""OpenVINO, which is an optional extra, as the judge of the QDQ files made for it."""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.errors import FellShort, some
from lowvit.export.onnx.check import differing_layers
from lowvit.export.onnx.lowering import Lowered
from lowvit.export.onnx.model import INPUT
from lowvit.quant.running import evaluating

_LAYERS = ("FullyConnected", "Convolution")
# By default it takes bf16 on some processors, and quantizes the float inputs of quantized weights.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


@cache
def _core() -> Any:
    """Each swaps the stack that signals run on. Two that end out of order leave a freed one, and Ctrl-C crashes."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # importing it would report to Intel
    import openvino

    return openvino.Core()


def compiled(graph: bytes, shape: list[int] | None = None, **settings: Any) -> Any:
    """For the CPU, and with the arithmetic that the file states."""
    core = _core()
    try:
        model = core.read_model(graph)
        if shape:
            model.reshape(shape)
        return core.compile_model(model, "CPU", _EXACT | settings)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[-300:]  # its messages end with the cause
        raise FellShort(f"The file is written for ONNX Runtime, but OpenVINO refuses it: {reason}") from error


def float_layers(model: Any) -> int:
    """How many linear and convolution layers of a compiled model are not on an int8 kernel."""
    described = [node.get_rt_info() for node in model.get_runtime_model().get_ops()]
    layers = [node for node in described if node["layerType"].astype(str).startswith(_LAYERS)]
    return sum(node["runtimePrecision"].astype(str) not in ("i8", "u8") for node in layers)


def check(model: nn.Module, lowered: Lowered, images: Tensor) -> None:
    graph, names = lowered.exposing(lowered.between_layers())
    found = compiled(graph)(images.numpy())
    values = {INPUT: images} | {name: torch.from_numpy(found[index]) for index, name in enumerate(names)}
    with evaluating(model):
        if differing := differing_layers(model, lowered, values):
            raise FellShort(
                f"The file is written, and ONNX Runtime agrees with it. But on this processor OpenVINO differs from "
                f"the model in {some(differing, 2)}. Make the model with --target qdq, or do not run it in OpenVINO."
            )
