"""Thorough calibration, and the last step of the default one."""

import copy
import signal

import pytest
import torch
from helpers import images, quantized, same, summary, tiny, weights

import lowvit
from lowvit.calibration import tuning
from lowvit.calibration.confidence import restore_confidence
from lowvit.calibration.pipeline import train_weights
from lowvit.calibration.views import hold_out, random_views
from lowvit.quant.layers import quantized_weights
from lowvit.signals import Stopped
from lowvit.stepping.stepper import Stepper
from lowvit.tasks.classes import Classes


def _smooth(count, seed):
    """Like photos, and unlike noise, these look much the same when cropped."""
    return torch.nn.functional.interpolate(images(count, 4, seed), size=16, mode="bicubic")


@pytest.mark.parametrize("classes", [(), tuple("abc"), tuple(map(str, range(40)))])
def test_training_the_weights_leaves_less_error_on_unseen_images(classes, caplog):
    reference, unseen = tiny(classes=classes), _smooth(256, 9)
    model = lowvit.quantize(copy.deepcopy(reference), 2, 4, calibration=_smooth(256, 1), calib="ranges", rotate=False)
    start = copy.deepcopy(model)
    train_weights(model, reference, _smooth(256, 1), steps=30)
    after, before = (each(unseen) - reference(unseen) for each in (model, start))
    # No loss sees what all logits share, so a bound on their plain squared error would be one on chance.
    assert after.var(1).mean() < 0.3 * before.var(1).mean()
    assert "for 60 steps will take about" in caplog.text
    (ours, now), (theirs, then) = (quantized_weights(m)["blocks.1.mlp.fc2"] for m in (model, start))
    assert not now.codes(ours.weight).equal(then.codes(theirs.weight))


def test_training_that_does_harm_is_undone(monkeypatch, caplog):
    monkeypatch.setattr(tuning, "_WEIGHT_DRIFT", 100)
    model = quantized(rotate=False)
    start = copy.deepcopy(model.state_dict())
    train_weights(model, tiny(), images(), steps=3)
    assert same(model.state_dict(), start) and "was undone" in caplog.text


def test_training_is_judged_on_whole_images_that_no_calibration_saw(monkeypatch):
    x, seen, real = images(100), [], tuning._Objective.errors
    monkeypatch.setattr(tuning._Objective, "errors", lambda own, views: seen.append(views) or real(own, views))
    train_weights(quantized(rotate=False), tiny(), x, steps=1)
    assert seen[0].equal(x[90:].flip(-1)) and seen[-1].equal(seen[0])


def test_frozen_weights_stay_as_they_are():
    model = quantized(2, 4, rotate=False)
    frozen = copy.deepcopy(model.blocks[0].requires_grad_(False).state_dict())
    other = model.blocks[1].norm1.weight.clone()
    train_weights(model, tiny(), images(), steps=10)
    assert same(model.blocks[0].state_dict(), frozen) and not model.blocks[1].norm1.weight.equal(other)


def test_a_calibrated_run_is_trained_and_continues_after_a_stop(train, monkeypatch):
    options, real, steps = "--wbits 2 --abits 2 --epochs 0 --calib thorough --calib-steps 10", Stepper.__call__, []
    start = train("--wbits 2 --abits 2 --epochs 0 --calib ranges", out="start")

    def counted(*args):
        steps.append(None)
        if len(steps) == 10:
            signal.raise_signal(signal.SIGTERM)
        real(*args)

    whole = train(options, model=start, out="whole")
    assert summary(whole)["scores"]["start"]["kl"] < 0.5 * summary(start)["scores"]["start"]["kl"]
    monkeypatch.setattr(Stepper, "__call__", counted)
    with pytest.raises(Stopped, match="while calibrating"):
        train(options, model=start)
    assert same(weights(train(options, "--resume must", model=start)), weights(whole)) and len(steps) == 10 + 12


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
def test_shrunken_logits_get_their_size_back(architecture):
    reference, model = tiny(architecture), quantized(8, 8, model=tiny(architecture))
    for name, parameter in reference.named_parameters():
        parameter.data *= 2 if name.startswith("head") else 1
    expected = 2 * model(images())
    restore_confidence(model, reference, [images(64, seed=3)], Classes())
    torch.testing.assert_close(model(images()), expected, atol=0, rtol=0.02)


def test_held_out_images_are_not_fitted_to():
    x = torch.arange(100.0).view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
    fitted, judged = hold_out(x, seed=0)
    assert len(fitted) == 90 and judged.round().unique().tolist() == list(range(90, 100))


def test_views_move_pixels_and_never_blend_them():
    x = images(1, 32)
    views = random_views(x, 8, [0])
    assert views.shape == (8, 3, 32, 32) and torch.isin(views, x).all() and len(views.unique(dim=0)) > 4


def test_a_model_of_tokens_calibrates_without_views():
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(8, 16),
        torch.nn.GELU(),
        torch.nn.Linear(16, 4),
        torch.nn.Flatten(),
        torch.nn.Linear(20, 3),
    ]
    model, x = torch.nn.Sequential(*layers), torch.randn(32, 5, 8)
    expected = model(x)
    lowvit.quantize(model, 8, 8, calibration=x, calib="thorough", calib_steps=2)
    torch.testing.assert_close(model(x), expected, atol=0.02, rtol=0)
