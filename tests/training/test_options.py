"""What each option of ``lowvit train`` does to a run, by the value that it should give."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import same, weights
from torch.nn import functional as F

import lowvit
from lowvit.calibration import pipeline
from lowvit.data.crops import Cropper
from lowvit.models.card import Normalize
from lowvit.quant.convert import plan_of
from lowvit.quant.float_basis import rotated
from lowvit.quant.oscillation import Oscillation
from lowvit.stepping import constraints
from lowvit.stepping.stepper import Stepper
from lowvit.training import new_run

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
    run = watch(QUICK, "--learn-widths layer --bitops-budget 0.002 --bitops-scaler 1e15")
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
    monkeypatch.setattr("lowvit.training.train.compile", lambda model, exact_gradients: asked.append(exact_gradients))
    train(QUICK, "--compile")
    train(QUICK, "--compile --exact-gradients", out="exact")
    assert asked == [False, True]
    with pytest.raises(lowvit.LowvitError, match="does nothing with --no-compile"):
        train(QUICK, "--no-compile --exact-gradients", out="eager")
