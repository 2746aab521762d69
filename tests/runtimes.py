"""Export tiny models to the ONNX formats quickly, and run the files in the runtimes that they are for."""

import pytest
import torch
from helpers import quantized

from lowvit.export.onnx import openvino, writing
from lowvit.export.onnx.skeleton import export_skeleton
from lowvit.quant.bitops import learned_widths
from lowvit.quant.layers import quantized_layers

_skeletons = {}


def _remembered_skeleton(model, example, opset, fixes_batch):
    layers = quantized_layers(model)
    floats = [t.numpy().tobytes() for key, t in model.state_dict().items() if not key.startswith(tuple(layers))]
    key = (*layers, *floats, example.shape, opset, fixes_batch)
    if key not in _skeletons:
        _skeletons[key] = export_skeleton(model, example, opset, fixes_batch)
    return _skeletons[key]


@pytest.fixture
def traced_once(monkeypatch):
    """Tracing takes seconds, and gives the same for models that differ only in their quantized layers."""
    monkeypatch.setattr(writing, "export_skeleton", _remembered_skeleton)


def as_if_trained(options):
    model = quantized(**options)
    for layer in quantized_layers(model).values():
        for parameter in layer.parameters():
            parameter.data += torch.randn_like(parameter) * 0.01
    for width in learned_widths(model):
        width.data = torch.randint_like(width, 2, 9)
    return model


def in_openvino(path, x):
    return torch.from_numpy(openvino.compiled(path.read_bytes(), INFERENCE_NUM_THREADS=1)(x.numpy())[0])


def most_agree(found, expected):
    """A value that rounds the other way changes all of one image's outputs, so a few images may differ."""
    errors = (found - expected).flatten(1).abs().amax(1) / expected.abs().max()
    return found.shape == expected.shape and errors.median() < 1e-4 and errors.max() < 0.3
