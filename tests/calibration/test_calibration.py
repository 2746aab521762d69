import copy

import pytest
import torch
from helpers import images, quantized, tiny

import lowvit
from lowvit import LowvitError
from lowvit.calibration.importance import Importance
from lowvit.calibration.pipeline import _fit_to_float
from lowvit.calibration.reconstruction import reconstruct
from lowvit.calibration.rounding import round_weights
from lowvit.calibration.transforms import remove_outliers
from lowvit.quant.quantizer import quantizers


@pytest.mark.parametrize(
    ("model", "skipped"),
    [
        ({}, []),
        ({"architecture": "deit_tiny_distilled_patch16_224"}, []),
        ({"init_values": 0.5, "reg_tokens": 2, "global_pool": "avg"}, []),
        ({"architecture": "swin_tiny_patch4_window7_224"}, ["residual stream"]),
        ({"architecture": "sret_t", "side": 32, "width": 8}, ["residual stream"]),
        ({"pre_norm": True}, ["residual stream"]),
        ({"qk_norm": True}, ["attention heads"]),
    ],
)
def test_transforms_keep_the_logits_or_say_that_they_were_skipped(model, skipped, caplog):
    model = tiny(**model)
    original, side = copy.deepcopy(model), model.card.preprocessing.size[0]
    remove_outliers(model, images(16, side), seed=0)
    unseen = images(8, side, seed=5)
    torch.testing.assert_close(model(unseen), original(unseen), atol=1e-4, rtol=0)
    assert [name for name in ("residual stream", "attention heads") if name in caplog.text] == skipped
    assert any(not torch.equal(a, b) for a, b in zip(model.parameters(), original.parameters(), strict=True))


def _error(model, **options):
    result = lowvit.quantize(copy.deepcopy(model), 4, 4, calibration=images(512), **options)
    unseen = images(256, seed=9)
    return (result(unseen) - model(unseen)).square().mean().item()


def test_rotation_tames_an_outlier_channel():
    model = tiny()
    model.pos_embed.data[..., 3] += 12
    assert _error(model, calib="ranges") < 0.5 * _error(model, calib="ranges", rotate=False)


def test_refitting_leaves_less_error_on_unseen_images():
    assert _error(tiny(), calib="quick") < 0.8 * _error(tiny(), calib="ranges")


def _with_outlier_token():
    """One token fires a neuron far harder than any other token fires any."""
    model = tiny()
    direction = torch.eye(16)[3] - 1 / 16
    model.pos_embed.data[0, 5] += 50 * direction
    mlp = model.blocks[0].mlp
    mlp.fc1.weight.data[0], mlp.fc1.bias.data[0] = 200 * direction, -500
    return model


def test_only_outlier_tokens_bring_token_steps(caplog):
    def by_token(model):
        return {name.split(".")[-2] for name, q in quantizers(model).items() if q.spec.by_token}

    assert not by_token(quantized()) and "each token" not in caplog.text
    assert by_token(quantized(model=_with_outlier_token())) == {"proj", "fc2"} and "each token" in caplog.text
    assert not by_token(quantized(model=_with_outlier_token(), input_steps="tensor"))
    assert not by_token(quantized(abits=8, model=_with_outlier_token()))


def test_refitting_does_not_chase_a_few_wrong_tokens():
    layer, x = quantized(8, 8).blocks[0].mlp.fc1, torch.randn(64, 17, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = layer(x)
        wanted = expected + 0.1 * torch.randn_like(expected)
        wanted[:, 5] += 100
        round_weights(layer, x, wanted, torch.ones(64, 17, 1))
        assert (layer(x) - expected).abs().mean() < 0.05


def test_a_block_undoes_error_that_the_residual_stream_came_with():
    original, x = tiny(depth=1), images(64)
    model = quantized(8, 8, model=tiny(depth=1), rotate=False)
    model.pos_embed.data += torch.linspace(-1, 1, 16)
    _fit_to_float(model, original, x, steps=0, seed=0)
    model.norm = original.norm = torch.nn.Identity()
    assert (model.forward_features(x) - original.forward_features(x)).mean((0, 1)).abs().max() < 0.05


def test_reconstruction_brings_a_block_closer_and_keeps_its_codes():
    block, x = quantized().blocks[0], torch.randn(64, 17, 16)
    with torch.no_grad():
        before, weight = block(x), block.mlp.fc1.weight.clone()
        target = before + 0.1
        after = reconstruct(block, ((x,), {}, before), target, Importance(torch.ones(64, 17, 1), torch.ones(16)), 60, 0)
    assert (after - target).square().mean() < 0.8 * (before - target).square().mean()
    assert torch.equal(block.mlp.fc1.weight, weight)


def test_eight_bits_keep_the_model():
    torch.testing.assert_close(quantized(8, 8, calib="quick")(images(8)), tiny()(images(8)), atol=0.05, rtol=0)


@pytest.mark.parametrize("effort", ["ranges", "quick"])
def test_an_all_zero_classifier_calibrates(effort):
    model = tiny()
    model.head.weight.data.zero_()
    quantized(model=model, calib=effort)
    assert model(images()).isfinite().all() and all((q.step() > 0).all() for q in quantizers(model).values())


def test_training_mode_and_gradients_are_left_as_they_were():
    model = quantized(model=tiny().train(), calib="thorough", calib_steps=2)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("batches", [[], [torch.zeros(2, 3, 16, 16, dtype=torch.uint8)]])
def test_useless_calibration_data_is_an_error(batches):
    with pytest.raises(LowvitError, match="alibration"):
        lowvit.quantize(tiny(), 4, 4, calibration=batches)
