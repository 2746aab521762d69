import copy
import weakref

import pytest
import torch
from helpers import images, quantized, rotated, tiny
from torch.utils._python_dispatch import TorchDispatchMode

import lowvit
from lowvit import LowvitError
from lowvit.calibration.fitting import fit_to_float
from lowvit.calibration.ranges import RangeFit
from lowvit.calibration.refitting import WeightFit
from lowvit.models.structure.deriving import structure_of
from lowvit.quant.edits import edits_of
from lowvit.quant.quantizer import Quantizer, Spec, quantizers
from lowvit.tasks.classes import Classes

SWIN = {"architecture": "swin_tiny_patch4_window7_224"}


@pytest.mark.parametrize(
    ("model", "bases", "skipped"),
    [
        ({}, [], []),
        ({"architecture": "deit_tiny_distilled_patch16_224"}, [], []),
        ({"init_values": 0.5, "reg_tokens": 2, "global_pool": "avg", "qkv_bias": False}, [], []),
        ({"classes": ()}, ["norm"], []),
        ({"classes": (), "global_pool": "avg"}, ["blocks.1"], []),
        ({"pre_norm": True}, ["norm_pre"], []),
        (SWIN, ["patch_embed.norm"], []),
        (SWIN | {"window_size": 3}, ["patch_embed.norm"], []),  # whose windows are padded
        ({"architecture": "sret_t", "side": 32, "width": 8}, [], ["residual stream"]),
        ({"qk_norm": True}, [], ["queries and keys"]),
        ({"norm_layer": "rmsnorm"}, [], ["residual stream"]),
    ],
)
def test_transforms_keep_all_outputs_or_say_that_they_were_skipped(model, bases, skipped, caplog, shallow_sret):
    original = tiny(**model)
    side = original.card.preprocessing.size[0]
    model, unseen = rotated(original, images(16, side)), images(8, side, seed=5)
    torch.testing.assert_close(lowvit.outputs(model, unseen), lowvit.outputs(original, unseen), atol=1e-4, rtol=0)
    assert list(dict.fromkeys(r.args[0] for r in caplog.records if "Not rotating" in r.msg)) == skipped
    assert [name for name, kinds in edits_of(model).items() if "basis" in kinds] == bases
    if "residual stream" not in skipped:
        assert all((m.weight == 1).all() for name, m in model.named_modules() if name.endswith(("norm1", "norm2")))


def _error(model, **options):
    result = lowvit.quantize(copy.deepcopy(model), 4, 4, calibration=images(512), **options)
    unseen = images(256, seed=9)
    return (result(unseen) - model(unseen)).square().mean().item()


@pytest.mark.parametrize("classes", [("a", "b", "c"), ()])
def test_rotation_tames_an_outlier_channel(classes):
    model = tiny(classes=classes)
    model.pos_embed.data[..., 3] += 12
    assert _error(model, calib="ranges") < 0.5 * _error(model, calib="ranges", rotate=False)


def test_refitting_leaves_less_error_on_unseen_images():
    assert _error(tiny(), calib="quick") < 0.8 * _error(tiny(), calib="ranges")


def _convolutions():
    torch.manual_seed(0)
    layers = [
        torch.nn.Conv2d(3, 8, 3, 2, 1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(8, 8, (3, 2), padding=(2, 0), dilation=2),
    ]
    return torch.nn.Sequential(*layers, torch.nn.ReLU(), torch.nn.Conv2d(8, 8, 1), torch.nn.Conv2d(8, 4, 1))


def test_convolutions_are_refitted_too():
    assert _error(_convolutions(), calib="quick", rotate=False) < 0.8 * _error(
        _convolutions(), calib="ranges", rotate=False
    )


def test_without_a_rotation_a_loud_channel_is_evened_out(tmp_path, caplog):
    def loud():
        model = _convolutions()
        model[0].weight.data[3] *= 30
        model[2].weight.data[:, 3] /= 30
        return model

    assert _error(loud()) < 0.3 * _error(loud(), rotate=False) and "at run time" in caplog.text
    model = lowvit.quantize(loud(), 4, 4, calibration=images())
    assert not model[2].input_quantizer.spec.signed
    lowvit.save(model, tmp_path / "m", packed=True)
    lowvit.export_onnx(model, tmp_path / "m.onnx", example=images())
    for back in lowvit.load(tmp_path / "m", into=loud()), lowvit.load(tmp_path / "m.onnx"):
        assert (back(images()) - model(images())).abs().mean() < 1e-4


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
        fit = WeightFit(layer, 64)
        fit.add(x, wanted, torch.ones(64, 17, 1), 64)
        fit.fit()
        assert (layer(x) - expected).abs().mean() < 0.05


def test_a_block_undoes_error_that_the_residual_stream_came_with():
    original, x = tiny(depth=1), images(64)
    model = quantized(8, 8, model=tiny(depth=1), rotate=False)
    model.pos_embed.data += torch.linspace(-1, 1, 16)
    fit_to_float(model, original, structure_of(original, x), list(x.split(16)), Classes())
    model.norm = original.norm = torch.nn.Identity()
    assert (model.forward_features(x) - original.forward_features(x)).mean((0, 1)).abs().max() < 0.05


@pytest.mark.parametrize(
    "spec", [Spec(4, offset=True, groups=2), Spec(4, False, True, by_token=True), Spec(4, by_token=True)]
)
def test_ranges_gathered_in_chunks_are_as_good_as_those_of_all_values_at_once(spec):
    x = (
        torch.randn(64, 2, 50, 32, generator=torch.Generator().manual_seed(0))
        * torch.linspace(0.2, 3, 64)[:, None, None, None]
    )
    errors = []
    for chunks in 1, 16:
        fit = RangeFit(Quantizer(spec), chunks)
        for chunk in x.chunk(chunks):
            fit.add(chunk, torch.ones_like(chunk))
        fit.fit()
        errors.append((fit.quantizer(x) - x).square().mean().item())
    assert errors[1] == pytest.approx(errors[0], rel=0.02)


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made under it have held at once."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self.known = 0, 0, set()

    def release(self, key, size):
        self.now -= size
        self.known.discard(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            isinstance(result, torch.Tensor)
            and not result.is_meta
            and id(storage := result.untyped_storage()) not in self.known
        ):
            self.known.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self.release, id(storage), storage.nbytes())
        return result


def test_memory_grows_only_by_the_activations_between_two_blocks(monkeypatch):
    monkeypatch.setattr("lowvit.calibration.fitting._RANGE_CHUNKS", 2)
    peaks = []
    for count in 256, 768:
        model, x = tiny(embed_dim=32, depth=3, mlp_ratio=8), images(count)
        with PeakMemory() as memory:
            lowvit.quantize(model, 4, 4, calibration=x, rotate=False)
        peaks.append(memory.peak)
    image, stream = x[0].nbytes, 17 * 32 * 4
    # Two images, because the caller's are counted when they are sliced. The MLP alone takes eight streams.
    assert (peaks[1] - peaks[0]) / 512 < 2 * image + 3 * stream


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
