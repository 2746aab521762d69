"""What each option of ``lowvit train`` does to a run, by the value that it should give."""

import copy
import functools
import math
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from helpers import cli, images, quantized, same, tiny, weights
from PIL import Image
from torch.nn import functional as F

import lowvit
from lowvit.calibration import pipeline
from lowvit.checkpoint.container import ModelFile
from lowvit.data.crops import CropOptions, Cropper
from lowvit.data.sources.folders import scan
from lowvit.models.card import Normalize
from lowvit.quant.basis.float_basis import rotated
from lowvit.quant.convert import plan_of
from lowvit.quant.entropy import block_weights, mean_bits
from lowvit.quant.layers import quantized_weights
from lowvit.stepping import constraints, rates
from lowvit.stepping.averaging import Average
from lowvit.stepping.oscillation import Oscillation
from lowvit.stepping.stepper import Stepper
from lowvit.training import evaluation, new_run
from lowvit.training.run.metrics import read_metrics

W4 = "--wbits 4 --abits 4"
QUICK = f"{W4} --calib ranges"
WEIGHT, STEP = "blocks.0.mlp.fc1.weight", "blocks.0.mlp.fc1.input_quantizer.log_gain"


@pytest.fixture
def watch(train, monkeypatch):
    """Train, and keep the model before its first step, what that step moved, and each step's batch, rate and loss."""
    real, runs = Stepper.__call__, []

    def step(stepper, number, batch):
        run = runs[-1]
        if not number:
            run.start = copy.deepcopy(stepper.model)
        result = real(stepper, number, batch)
        if not number:
            run.moved = {k: t - run.start.state_dict()[k] for k, t in stepper.model.state_dict().items()}
            run.optimizer = copy.deepcopy(stepper.optimizer.state_dict())
        run.batches.append(batch)
        run.rates.append(stepper.optimizer.param_groups[0]["lr"])
        run.losses.append(result[0].item())
        return result

    def watch(*words):
        runs.append(SimpleNamespace(batches=[], rates=[], losses=[]))
        runs[-1].folder = train(*words, out=f"run{len(runs)}")
        return runs[-1]

    monkeypatch.setattr(Stepper, "__call__", step)
    return watch


@pytest.fixture
def spy(monkeypatch):
    """The arguments and the result of each call."""

    def spy(owner, name):
        real, calls = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append((*a, real(*a, **k))) or calls[-1][-1])
        return calls

    return spy


def test_adams_first_step_moves_weights_and_steps_by_their_rates(watch):
    run = watch(QUICK, "--lr 0.01 --step-lr 0.1 --opt-betas 0.5,0.6 --opt-eps 1e-15")
    assert [run.moved[key].abs().max().item() for key in (WEIGHT, STEP)] == pytest.approx([0.01, 0.1], rel=0.01)
    state = run.optimizer["state"][0]
    assert (state["exp_avg"].square() / state["exp_avg_sq"]).nanmedian().item() == pytest.approx(0.5**2 / 0.4)


def test_adamw_decays_apart_from_the_gradient_and_adam_through_it(watch):
    run = watch("--lr 0.01 --weight-decay 0.5 --opt-eps 1e9")  # so that the gradient does nothing
    torch.testing.assert_close(run.moved[WEIGHT], -0.005 * run.start.state_dict()[WEIGHT], atol=1e-7, rtol=0)
    run = watch("--lr 0.01 --weight-decay 1e9 --opt adam")
    torch.testing.assert_close(run.moved[WEIGHT], -0.01 * run.start.state_dict()[WEIGHT].sign())


def test_clipping_and_momentum_set_the_length_of_a_step(watch):
    run = watch("--opt sgd --lr 1 --weight-decay 0 --clip-grad 0.01 --momentum 0.5")  # timm's SGD is Nesterov's
    assert torch.cat([t.flatten() for t in run.moved.values()]).norm().item() == pytest.approx(0.015, rel=0.01)
    assert {g["momentum"] for g in watch("--opt rmsprop --lr 0.01 --momentum 0.5").optimizer["param_groups"]} == {0.5}


def test_step_gradients_are_scaled_as_in_vvtq(watch):
    plain, scaled = (watch(QUICK, "--opt sgd --lr 0.01 --step-lr 1", *w) for w in ([], ["--scale-step-grads"]))
    assert (plain.moved[STEP] / scaled.moved[STEP]).item() == pytest.approx(7 * math.sqrt(8 * 17 * 16), rel=1e-3)


def test_only_what_is_not_fixed_moves(watch):
    def changed(run):
        end = weights(run.folder / "last.safetensors")
        return {key for key, tensor in run.start.state_dict().items() if not torch.equal(tensor, end[key])}

    assert changed(watch(QUICK, "--fixed-steps")) == set(weights(watch("--epochs 0").folder))
    assert changed(watch("--classifier-only")) == {"head.weight", "head.bias"}


@pytest.mark.parametrize(("temperature", "share"), [(1, 0), (3, 0), (1, 2)])
def test_the_loss_has_its_temperature_and_its_share_of_the_features(watch, temperature, share):
    run = watch(QUICK, f"--temperature {temperature} --feature-weight {share}")
    teacher = lowvit.load(run.folder / "float.safetensors")
    x = Normalize(teacher.card.preprocessing)(run.batches[0].images)
    expected = F.cross_entropy(run.start(x) / temperature, (teacher(x) / temperature).softmax(1)) * temperature**2
    with rotated():  # in which no few channels outweigh the rest
        wanted = teacher.forward_features(x)
        expected += share * F.mse_loss(run.start.forward_features(x), wanted) / wanted.var()
    assert run.losses[0] == pytest.approx(expected.item(), rel=1e-4)


def test_the_schedule_sets_each_steps_rate(watch):
    cosine = [0.5 * (1 + math.cos(math.pi * step / 6)) for step in range(6)]
    assert watch("--lr 0.01 --min-lr 0").rates == pytest.approx([0.01 * share for share in cosine])
    assert watch("--lr 0.03 --warmup-epochs 0.5 --warmup-lr 0").rates[:3] == pytest.approx([0, 0.01, 0.02])
    tanh = [0.5 * (1 - math.tanh(-7 + 10 * step / 6)) for step in range(6)]
    assert watch("--lr 0.01 --min-lr 0 --sched tanh").rates == pytest.approx([0.01 * share for share in tanh])


def test_the_regulariser_and_freezing_start_when_they_are_told(watch, spy, monkeypatch):
    real, strengths, updates = constraints.regularise, [], spy(Oscillation, "update")
    monkeypatch.setattr(constraints, "regularise", lambda m, k: strengths.append(k.item()) or real(m, k))
    watch(QUICK, "--reg --reg-weight 2 --epochs 2 --freeze-above 0.005 --freeze-from 0.25")
    assert strengths == pytest.approx([1 - math.cos(math.pi * n / 9) for n in range(1, 10)])
    assert [call[1] for call in updates] == [None] * 3 + [0.005] * 9


def test_a_heavy_excess_of_bitops_lowers_every_width(watch):
    run = watch(QUICK, "--learn-widths layer --bitops-budget 0.002 --bitops-scaler 1e15 --lr 1e-4")
    moves = torch.cat([tensor for key, tensor in run.moved.items() if key.endswith(".width")])
    torch.testing.assert_close(moves, torch.full_like(moves, -0.02))


def test_crops_follow_their_options(watch, spy):
    drawn = spy(Cropper, "draw")
    run = watch("--hflip 0 --min-area 0.3 --num-crops 2 --epochs 3 --img-size 24")
    areas = np.concatenate([crops.boxes[:, 2:].prod(1) for *_, crops in drawn])
    assert 0.299 < areas.min() < 0.35 and not any(crops.flips.any() for *_, crops in drawn)
    assert {len(crops.flips) for *_, crops in drawn} == {1, 2} and run.batches[0].images.shape == (8, 24, 24, 3)


def test_the_seed_alone_decides_the_order(watch):
    orders = [
        torch.cat([batch.labels for batch in watch(words).batches])
        for words in ("--seed 1", "--seed 1 --lr 1e-5", "--seed 2")
    ]
    assert orders[0].equal(orders[1]) and not orders[0].equal(orders[2])
    learned = [order[:44].bincount().tolist() for order in orders]  # each once, less those that are held back
    assert learned[0] == learned[2] == [16, 15, 13]


def test_the_model_gets_its_dropout_and_activation(watch):
    model = watch("--drop 0.2 --drop-path 0.5 --act-layer relu").start
    assert (model.head_drop.p, model.blocks[-1].drop_path1.drop_prob) == (0.2, 0.5)
    assert type(model.blocks[0].mlp.act) is torch.nn.ReLU


def test_quantizers_follow_their_options(train):
    run = train(QUICK, "--epochs 0 --softmax plain --act-unsigned --offsets all --attention-steps tensor")
    attention = plan_of(lowvit.load(run))["blocks.0.attn.sdpa"]
    assert not attention.peak
    assert [(s.signed, s.offset, s.groups) for s in attention.specs.values()] == [(False, True, 1)] * 3 + [
        (False, False, 1)
    ]


def test_calibration_follows_its_options(train, model_file, spy):
    calibrations, tunings = spy(new_run, "calibrate"), spy(pipeline, "tune")
    kept = weights(train(QUICK, "--epochs 0 --no-rotate --calib-images 8", out="ranges"))
    assert same({key: kept[key] for key in weights(model_file)}, weights(model_file)) and len(calibrations[0][1]) == 8
    train(W4, "--epochs 0 --calib thorough --calib-steps 9")
    assert [call[6] for call in tunings] == [2 * 9]


def test_exact_gradients_reach_the_compiler_and_need_it(train, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "lowvit.training.assembling.compile", lambda model, exact_gradients: asked.append(exact_gradients)
    )
    train(QUICK, "--compile")
    train(QUICK, "--compile --exact-gradients", out="exact")
    assert asked == [False, True]
    with pytest.raises(lowvit.LowvitError, match="does nothing with --no-compile"):
        train(QUICK, "--no-compile --exact-gradients", out="eager")


def chosen(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_long_run_that_copies_float_goes_no_further_than_a_short_one(train, monkeypatch):
    monkeypatch.setattr("lowvit.stepping.rates.code_rate", lambda *_: 0)  # which would hide the plain rate
    usual = chosen(train("--wbits 2 --abits 2 --calib ranges", out="usual"))
    monkeypatch.setattr("lowvit.stepping.rates._LONG_RUN", 3)  # of its six steps
    long = chosen(train("--wbits 2 --abits 2 --calib ranges", out="long"))
    assert [long["step_lr"], long["lr"]] == pytest.approx([usual["step_lr"] / 2, usual["lr"] / 2], rel=0.05)


def test_with_a_float_rate_each_tensor_moves_in_its_own_units(watch):
    run = watch(QUICK, "--lr 1e-3 --float-lr 0.01 --step-lr 0.1 --opt-eps 1e-15 --weight-decay 0")
    start, eased = run.start.state_dict(), 0.1
    for key, share in ("norm.weight", 0.01), ("blocks.0.mlp.fc1.bias", 0.01), ("pos_embed", 0.005):
        size = start[key].square().mean().sqrt().item()
        assert run.moved[key].abs().max().item() == pytest.approx(eased * share * size, rel=0.01)
    assert run.moved[STEP].abs().item() == pytest.approx(eased * 0.1)
    steps = {name: q.step().median().item() for name, (_, q) in quantized_weights(run.start).items()}
    for name in "blocks.0.mlp.fc1", "blocks.1.mlp.fc2", "head":
        gain, weight = run.moved[f"{name}.weight_quantizer.log_gain"], start[f"{name}.weight"]
        assert gain.abs().max().item() == pytest.approx(eased * 0.01)
        own = run.moved[f"{name}.weight"] - weight * gain.expm1()[:, None]
        expected = eased * 1e-3 * steps[name] / statistics.median(steps.values())
        assert own.abs().max().item() == pytest.approx(expected, rel=0.02)


def test_the_float_rate_follows_the_error_and_is_only_for_copying_float(train, labels):
    poor, good = (chosen(train(f"--wbits {n} --abits {n} --calib ranges", out=f"w{n}"))["float_lr"] for n in (2, 8))
    assert poor > 20 * good > 0
    for number, words in enumerate([["--lr 1e-4"], ["--labels", labels], ["--task-loss-weight 0.5"], ["--epochs 0"]]):
        assert chosen(train(QUICK, *words, out=str(number)))["float_lr"] is None


def test_a_longer_run_takes_its_weights_no_further():
    model = quantized()
    travels = [steps * rates.code_rate(model, steps, 32) / rates.median_step(model) for steps in (500, 50_000)]
    assert travels == pytest.approx([2.5, 2.5], rel=0.05)


def test_a_model_that_copies_float_sees_no_enlarged_crops(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "photo.png")
    areas = [CropOptions().for_images(scan(tmp_path), (n, n), keeps_detail=True).min_area for n in (112, 240, 384)]
    assert areas == pytest.approx([0.25, 0.48, 1])
    assert CropOptions().for_images(scan(tmp_path), (240, 240)).min_area == 0.08


def test_a_model_that_copies_float_has_no_dropout_unless_asked(watch):
    assert not watch(QUICK).start.training
    assert watch(QUICK, "--drop-path 0.1").start.training and watch().start.training


def test_coded_weights_learn_gains_and_keep_their_size(train, data, tmp_path):
    lowvit.save(tiny(classes=(), embed_dim=64, patch_size=2, depth=1), encoder := tmp_path / "encoder")
    cli("quantize --bits 2.5", encoder, "--data", data, "--out", start := tmp_path / "start")
    sizes = {}
    for name, run in {
        "start": start,
        "default": train("--epochs 8", model=start, out="default"),
        "shaken": train("--epochs 8 --lr 0.03", model=start, out="shaken"),
    }.items():
        sizes[name] = mean_bits(block_weights(lowvit.load(run / "last.safetensors")).values())
    assert list(sizes.values()) == pytest.approx([sizes["start"]] * 3, abs=0.15)
    assert weights(tmp_path / "default/last.safetensors")["blocks.0.mlp.fc1.weight_quantizer.log_gain"].all()
    cli("export", tmp_path / "default/last.safetensors", "--out", packed := tmp_path / "packed.safetensors")
    assert "pos_embed.step" in ModelFile.read(packed).tensors  # it is still coded
    found, expected = (lowvit.load(model)(images()) for model in (packed, tmp_path / "default/last.safetensors"))
    torch.testing.assert_close(found, expected)


def test_the_run_ends_as_the_average_of_its_steps(train, monkeypatch):
    real, seen = Average.update, []

    def update(average, done, is_last):
        seen.append(average.trained.head.weight.detach().clone())
        real(average, done, is_last)

    monkeypatch.setattr(Average, "update", update)
    run = train("--model-ema --model-ema-decay 0.75 --lr 0.01")
    expected = functools.reduce(lambda average, weight: average.lerp(weight, 0.25), seen)
    torch.testing.assert_close(weights(run / "last.safetensors")["head.weight"], expected)


def test_mixup_blends_the_labels_as_it_does_the_crops_until_it_is_turned_off(watch):
    plain, mixed = (watch("--epochs 2", words).batches for words in ("", "--mixup 8 --mixup-off-epoch 1"))
    (before, after), marks = (plain[0], mixed[0]), F.one_hot(plain[0].labels, 3).float()
    share = (after.labels * marks).sum(1).min()
    assert 0.1 < share < 0.9
    torch.testing.assert_close(after.labels, marks.flip(0).lerp(marks, share))
    assert (after.images - before.images.flip(0).float().lerp(before.images.float(), share)).abs().max() < 0.51
    assert [a.images.equal(b.images) for a, b in zip(plain, mixed, strict=True)] == [False] * 6 + [True] * 6


def test_an_averaged_and_mixed_run_resumes_exactly(train, monkeypatch):
    options, real = "--bits 3 --epochs 2 --model-ema --mixup 0.5 --cutmix 1 --resume auto", Stepper.__call__
    whole = train(options, out="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "__call__", lambda self, step, batch: 1 / (step - 8) and real(self, step, batch))
        train(options)
    assert same(weights(train(options) / "last.safetensors"), weights(whole / "last.safetensors"))


def test_validation_comes_at_its_interval_and_at_the_end(train):
    rows = read_metrics(train("--epochs 5 --val-interval 2"))
    assert [row["step"] for row in rows if row["kind"] == "validation"] == [0, 12, 24, 30]


def test_a_wide_model_keeps_its_codes_unless_an_option_needs_them(train, monkeypatch):
    def codes(model):
        return {name: layer.weight_quantizer.codes(layer.weight) for name, layer in block_weights(model).items()}

    start = train(W4, "--epochs 0", out="start")
    assert chosen(train(model=start, out="narrow"))["fixed_codes"] is False
    monkeypatch.setattr(new_run, "_NARROW", 8)
    for number, (words, keeps) in enumerate(
        [("", True), ("--reg", False), ("--no-fixed-codes", False), ("--fixed-codes --lr 0.01", True)]
    ):
        run = train(words, "--epochs 2", model=start, out=str(number))
        before, after = (lowvit.load(each / "last.safetensors") for each in (start, run))
        assert same(codes(before), codes(after)) == keeps
        assert after.blocks[0].mlp.fc1.weight_quantizer.log_gain.all()
    assert chosen(train("--fixed-steps", model=start, out="without-gains"))["fixed_codes"] is False
    with pytest.raises(lowvit.LowvitError, match="Leave --fixed-codes out"):
        train("--fixed-codes --reg", model=start)


def test_a_start_is_not_judged_on_the_views_that_it_was_calibrated_on(train, spy):
    calibrations = spy(new_run, "calibrate")
    start, passes = train(W4, "--epochs 0", out="start"), spy(evaluation, "outputs")
    train(model=start)
    fitted, judged = calibrations[0][1], next(x for _, x, _ in passes if len(x) == 4)  # the held-back images
    matches = [(views[:, None] == fitted).flatten(2).all(2).sum().item() for views in (judged, judged.flip(-1))]
    assert matches == [0, 4]
