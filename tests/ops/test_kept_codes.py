import copy
import pickle

import pytest
import torch
from helpers import images, quantized

import lowvit
from lowvit.ops import functional as fn
from lowvit.ops.cpu.weight import IntegerWeight
from lowvit.quant.quantizer import WeightQuantizer

CHANGES = {
    "in place": lambda layer: layer.weight.copy_(layer.weight.roll(1, 1)),
    "data": lambda layer: layer.weight.data.neg_(),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.flip(0)),
    "step": lambda layer: layer.weight_quantizer.log_gain.data.add_(0.7),
    "switched off": lambda layer: setattr(layer.weight_quantizer, "enabled", False),
    "loaded": lambda layer: layer.load_state_dict({key: 2 * t for key, t in layer.state_dict().items()}),
}


@pytest.fixture
def packed(tmp_path):
    lowvit.save(quantized(), tmp_path / "m.safetensors", packed=True)
    return lambda: lowvit.load(tmp_path / "m.safetensors")


@pytest.mark.parametrize("options", [{}, {"abits": None}, {"wbits": 1}, {"learn_widths": "head"}])
def test_evaluation_quantizes_each_weight_once(options, monkeypatch):
    model = quantized(**options).eval()
    expected = model(images(3))
    with torch.no_grad():
        model(images(2))
        monkeypatch.delattr(WeightQuantizer, "codes")
        monkeypatch.setattr(WeightQuantizer, "grid", None)
        torch.testing.assert_close(model(images(3)), expected)


@pytest.mark.parametrize("options", [{}, {"input_steps": "token"}, {"softmax": "plain", "abits": 8}])
@pytest.mark.parametrize("piece", [1, 1500])
def test_evaluation_in_pieces_gives_the_same(monkeypatch, options, piece):
    model = quantized(**options).eval()
    attention, (q, k, v) = model.blocks[0].attn.sdpa, torch.randn(3, 5, 2, 17, 8)
    masks = torch.rand(17, 17) > 0.3, torch.randn(1, 2, 17, 17), torch.randn(5, 1, 1, 17)
    calls = [lambda: model(images(5)), *(lambda mask=mask: attention(q, k, v, mask) for mask in masks)]
    expected = [call() for call in calls]
    monkeypatch.setattr(fn, "PIECE", piece)
    with torch.no_grad():
        torch.testing.assert_close([call() for call in calls], expected)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_packed", [False, True])
def test_evaluation_sees_every_change(packed, change, is_packed):
    layer, x = (packed() if is_packed else quantized().eval()).blocks[0].mlp.fc1, torch.randn(5, 16)
    with torch.no_grad():
        before = layer(x)
        CHANGES[change](layer)
        after = layer(x)
    assert torch.equal(after, layer(x))
    assert not torch.equal(before, after) or (is_packed and change == "switched off")


def test_a_packed_file_is_evaluated_without_float_weights(packed):
    model = packed().to("cpu").float()
    with torch.inference_mode():
        found = model(images(2))
    assert sum(isinstance(parameter, IntegerWeight) for parameter in model.parameters()) == 10
    torch.testing.assert_close(found, quantized().eval()(images(2)))


def _after_inference_mode(model, x):
    with torch.inference_mode():
        model.state_dict()
    with torch.enable_grad():
        model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    return model(x)


def _compiled_after_a_reset(model, x):
    torch.compiler.reset()
    return USES["compile"](model, x)


USES = {
    "reset": _compiled_after_a_reset,
    "copy": lambda model, x: copy.deepcopy(model)(x),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model))(x),
    "cast": lambda model, x: model.double().float()(x),
    "compile": lambda model, x: torch.compile(lambda: model(x.to(model.head.weight.dtype)), backend="eager")(),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "train": _after_inference_mode,
}


@pytest.mark.parametrize("use", USES)
def test_a_packed_model_becomes_an_ordinary_one_for_other_uses(packed, use):
    model, x = packed(), images(2)
    parameters = list(model.parameters())
    with torch.no_grad():
        expected = model(x)
        torch.testing.assert_close(USES[use](model, x), expected)
    assert all(type(p) is torch.nn.Parameter and p is q for p, q in zip(parameters, model.parameters(), strict=True))
