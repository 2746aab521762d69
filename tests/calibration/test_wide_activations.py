"""At 8 bits, in models that no rotation reaches."""

import pytest
import torch
from families import SIDE, save_family
from helpers import cli, images
from torch import nn

import lowvit
from lowvit.calibration.planning import make_plan
from lowvit.calibration.ranges import RangeFit
from lowvit.calibration.transforms.scaling import even_out_channels
from lowvit.quant.layers import quantized_layers
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import Quantizer, Spec


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_what_follows_a_relu_is_not_clipped():
    x = torch.rand(4, 1000, 500, generator=torch.Generator().manual_seed(0))
    x[0, 0, 0] = 3
    steps = {}
    for bits in 7, 8:
        fit = RangeFit(Quantizer(Spec(bits, signed=False)))
        fit.add(x, torch.ones_like(x))
        fit.fit()
        steps[bits] = fit.quantizer.step().item()
    assert 255 * steps[8] == pytest.approx(3, rel=1e-3) and 127 * steps[7] < 2


def test_a_channel_is_only_scaled_up_if_it_is_quiet_in_every_image():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.rand(4, 1, 50, 8)
    x[..., 1:] /= 40
    model[0].weight.data[:, 0] /= 40
    plan = make_plan(model, x[:, 0], QuantOptions(8, 8))
    assert even_out_channels(model, plan, list(x))["0"].scale[1:].min() > 5
    x[0, ..., 1] *= 40
    x[3, ..., 2] *= 40
    assert not even_out_channels(model, plan, list(x))


def test_quiet_pixels_keep_their_detail_with_steps_of_their_own():
    def quiet_error(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 1, stride=2, bias=False))
        x = images(16, 8)
        x[..., 4:] /= 100
        expected = model(x)
        return error(lowvit.quantize(model, 8, 8, calibration=x, **options)(x)[..., 2:], expected[..., 2:])

    assert quiet_error(calib="quick") < 0.02 and quiet_error(calib="quick", input_steps="tensor") > 0.2


@pytest.mark.parametrize(("format", "out"), [("onnx", "m.onnx"), ("c", "c"), ("packed", "m.safetensors")])
def test_a_detector_gets_a_step_for_each_token_and_pixel_in_every_export(format, out, tmp_path):
    save_family("detr", tmp_path / "float")
    x = images(4, SIDE)
    model = lowvit.quantize(lowvit.load(tmp_path / "float"), 8, 8, calibration=x).eval()
    layers = [layer for layer in quantized_layers(model).values() if "input" in layer.plan.specs]
    assert all(each.plan.specs["input"].by_token == (each.weight[0, 0].numel() == 1) for each in layers)
    assert any(getattr(layer, "by_pixel", False) and layer.stride == (2, 2) for layer in layers)
    lowvit.save(model, tmp_path / "model")
    cli("export", tmp_path / "model", "--format", format, "--out", tmp_path / out)
    found, expected = (lowvit.outputs(each, x) for each in (lowvit.load(tmp_path / out), model))
    assert error(found["logits"], expected["logits"]) < 0.01
