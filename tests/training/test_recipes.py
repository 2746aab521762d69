"""VVTQ's recipes, augmentation, the true labels' share of the loss, and several labels an image."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import yaml
from helpers import cli, same, summary, tiny, weights
from layouts import samples, write_csv
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy

import lowvit
from lowvit import LowvitError
from lowvit.compat.flags import MODELS
from lowvit.data.augmenting import Augmenter, AugmentOptions
from lowvit.data.batches import Reader, TrainingBatches
from lowvit.data.crops import Cropper
from lowvit.data.order import Order
from lowvit.data.sources.folders import scan
from lowvit.data.sources.options import DataOptions
from lowvit.models.card import Preprocessing
from lowvit.quant.convert import plan_of
from lowvit.stepping.objective import Objective
from lowvit.tasks.classes import Classes, IndependentLabels, average_precision
from lowvit.training.run.state import read_state

RECIPES = Path(__file__).parents[2] / "recipes"
PAPERS_MODELS = {
    "deit-t": "deit_tiny_patch16_224_quant",
    "sret-t": "SReT_T_quant",
    "swin-t": "swin_tiny_patch4_window7_224_quant",
}
PAPERS_FLAGS = "--batch-size 512 --lr 5e-4 --warmup-epochs 0 --min-lr 0 --reg"
# What the authors' code does with those flags, whether a recipe pins it or relies on lowvit's default.
PAPERS_SETTINGS = {
    **{"crop_pct": 0.875, "interpolation": "bilinear", "drop": None, "drop_path": 0.1, "act_layer": None},
    **{"weight_steps": "tensor", "attention_steps": "tensor", "input_steps": "tensor", "offsets": "gelu"},
    **{"softmax": "plain", "act_unsigned": False, "learn_widths": "none", "override": [], "exclude": []},
    **{"calib": "ranges", "rotate": False, "mix": False, "fixed_steps": False, "scale_step_grads": True},
    **{"num_crops": 4, "feature_weight": 0, "task_loss_weight": 0, "smoothing": 0},
    **{"aa": None, "vflip": 0, "color_jitter": 0, "reprob": 0},
    **{"opt": "adamw", "lr": 5e-4, "weight_decay": 1e-4, "opt_betas": None, "clip_grad": None, "batch_size": 512},
    **{"epochs": 150, "sched": "cosine", "sched_on_updates": False, "lr_cycle_limit": 1, "lr_k_decay": 1},
    **{"warmup_epochs": 0, "min_lr": 0, "cooldown_epochs": 0, "lr_noise": []},
    **{"reg": True, "reg_weight": 0.01, "freeze_above": None},
}


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("name", PAPERS_MODELS)
def test_a_recipe_has_the_papers_settings(name, bits, data, monkeypatch):
    jobs = []
    for command in "vvtq", "train":  # or the first import of vvtq would keep the stand-in
        monkeypatch.setattr(f"lowvit.cli.commands.{command}.train_and_print", lambda job, _: jobs.append(job.flat()))
    usual = "--mean 0.485 0.456 0.406 --std 0.229 0.224 0.225 --class-order imagenet"
    cli(
        "train --labels L --finetune F --out O --data", data, usual, "--config", RECIPES / f"{name}-w{bits}a{bits}.yaml"
    )
    model = f"--model {PAPERS_MODELS[name]} --wbits {bits} --abits {bits} --finetune F"
    cli("vvtq --softlabel_path L --save_checkpoint_path O --data", data, model, PAPERS_FLAGS)
    recipe, translated = jobs
    assert {key: recipe[key] for key in PAPERS_SETTINGS} == PAPERS_SETTINGS
    assert (recipe["crop_pct"], translated["crop_pct"]) == (0.875, timm.get_pretrained_cfg(recipe["model"]).crop_pct)
    spelled_out = {"crop_pct", "num_classes", "label_type", "opt_eps", "log_every", "workers"}  # by `lowvit vvtq`
    differing = {key for key in recipe if recipe[key] != translated[key]}
    assert differing - spelled_out == {"interpolation", "cooldown_epochs", "mix", "feature_weight"}
    pixels = timm.get_pretrained_cfg(MODELS[PAPERS_MODELS[name]])
    assert (pixels.input_size, pixels.mean, pixels.std) == ((3, 224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def test_a_recipe_leaves_lowvit_nothing_to_choose(train, labels, monkeypatch):
    monkeypatch.setattr("lowvit.calibration.pipeline.has_outlier_tokens", lambda *_: True)
    monkeypatch.setattr("lowvit.calibration.pipeline.is_wide", lambda *_: True)
    run = train("--config", RECIPES / "deit-t-w4a4.yaml", "--labels", labels)
    assert read_state(run).chosen == {"val_interval": 1}
    model = lowvit.load(run)
    assert (model.card.preprocessing.crop_pct, model.card.preprocessing.interpolation) == (0.875, "bilinear")
    for name, layer in plan_of(model).items():
        assert not (layer.mixing or layer.peak or layer.centred)
        for operand, spec in layer.specs.items():
            follows_gelu = name.endswith("fc2") and operand == "input"
            assert (spec.by_token, spec.offset) == (False, follows_gelu)
            assert spec.signed == (operand != "softmax" and not follows_gelu)
            assert spec.groups == (layer.parts if operand == "weight" else 1)


def batches(data, teacher=None, **options):
    view, reader = tiny().card.preprocessing, Reader(scan(data / "train"), DataOptions(data))
    augmenter = Augmenter(AugmentOptions(**options), view)
    return TrainingBatches(reader, Order(48, 8, 0), Cropper(1, 0), view, teacher, augmenter=augmenter)


@pytest.mark.parametrize(
    "options",
    [{"aa": "rand-m9-mstd0.5-inc1"}, {"aa": "original"}, {"aa": "augmix-m5"}, {"color_jitter": 0.4}, {"reprob": 1}],
)
def test_augmentation_depends_on_the_step_alone_and_leaves_the_generators_be(data, options):
    make = batches(data, **options)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    changed = make(2).images
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    random.random(), np.random.rand(), torch.rand(1)
    assert torch.equal(make(2).images, changed)
    assert not torch.equal(batches(data)(2).images, changed)


def test_a_teacher_of_another_size_sees_the_same_changes(data):
    assert torch.equal(batches(data, vflip=1)(0).images, batches(data)(0).images.flip(1))
    batch = batches(data, Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3), reprob=1, color_jitter=0.9)(0)
    theirs = torch.nn.functional.interpolate(batch.teacher_images.movedim(3, 1), 16, mode="bilinear", antialias=True)
    assert torch.equal(theirs.movedim(1, 3), batch.images)


def test_an_augmented_run_resumes_exactly(train, monkeypatch):
    options = "--wbits 4 --calib ranges --aa rand-m9 --reprob 0.5 --vflip 0.5 --task-loss-weight 0.5 --resume auto"
    expected, real = train(options, out="whole"), TrainingBatches._batch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainingBatches, "_batch", lambda self, step: 1 / (step - 3) and real(self, step))
        train(options)
    assert same(weights(train(options, "--workers 1") / "last.safetensors"), weights(expected / "last.safetensors"))
    plain = train(options.replace("--aa rand-m9", ""), out="plain")
    assert not same(weights(plain / "last.safetensors"), weights(expected / "last.safetensors"))


def test_the_true_labels_take_their_share_of_the_loss_as_in_timm(data):
    student, teacher, batch = tiny(), tiny(seed=1), batches(data)(0)
    objective = Objective(student, teacher, None, Classes(), 1.0, 0.0, 0.25, 0.1)
    ours, theirs = (model(objective.normalize(batch.images)) for model in (student, teacher))
    taught = torch.nn.functional.cross_entropy(ours, theirs.softmax(1))
    expected = 0.75 * taught + 0.25 * LabelSmoothingCrossEntropy(0.1)(ours, batch.labels)
    torch.testing.assert_close(objective(*batch)[0], expected)
    binary = IndependentLabels().loss_on_labels({"logits": ours}, batch.labels, 0.1)
    torch.testing.assert_close(binary, BinaryCrossEntropy(0.1, sum_classes=True)(ours, batch.labels))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--labels L --reprob 0.2 --vflip 1", "without --vflip and --reprob"),
        ("--wbits 4 --smoothing 0.1", "Add --task-loss-weight"),
        ("--task-loss-weight 0.5", "does nothing without"),
        ("--wbits 4 --task-loss-weight 0.5 --ignore-labels", "labelled images"),
        ("--opt adahessian --lr 0.01", "needs second derivatives"),
        ("--aa rand-x9", "does not take --aa"),
        ("--aa original --color-jitter 0.4", "Give one"),
    ],
)
def test_options_that_cannot_apply_are_refused(train, options, message):
    with pytest.raises(LowvitError, match=message):
        train(options)


@pytest.mark.parametrize(
    ("options", "idle"),
    [
        ("--epochs 0", "--batch-size 8 --drop-path 0.1 --lr 0.1 --reg --aa original --hflip 0"),
        ("--fixed-steps", "--step-lr 0.1 --scale-step-grads"),
        ("--classifier-only", "--drop 0.5 --drop-path 0.5"),
    ],
)
def test_options_that_another_leaves_nothing_to_do_are_named(options, idle, tmp_path, model_file, data, caplog):
    def train(out, *words):
        common = "train --wbits 4 --abits 4 --calib ranges --model", model_file, "--data", data
        cli(*common, "--out", tmp_path / out, "" if "--epochs" in options else "--epochs 1", *words)
        return weights(tmp_path / out / "last.safetensors")

    plain = train("plain", options)
    assert "no effect" not in caplog.text
    assert same(train("idle", options, idle), plain)
    named = re.search(f"With {options}, these have no effect: (.*)\\.", caplog.text)[1]
    assert set(named.split(", ")) == set(re.findall(r"--\S+", idle))


def test_a_run_with_exact_gradients_resumes_without_compiling(train, caplog):
    run = train("--wbits 8 --exact-gradients")
    cli("train --resume auto --no-compile --config", run / "config.yaml")
    assert "Resuming" in caplog.text


def test_a_file_of_timms_needs_one_round_of_changes(train, tmp_path, data):
    args = {"aa": "rand-m9", "amp": True, "class_map": "", "color_jitter": 0.4, "data_dir": str(data), "mean": None}
    args |= {
        "decay_epochs": 90,
        "decay_milestones": [90, 180],
        "mixup": 0.2,
        "model_kwargs": {},
        "opt_kwargs": {"a": 1},
    }
    args |= {
        "ratio": [0.75, 1.33],
        "resume": "",
        "sched": "cosine",
        "smoothing": 0.1,
        "warmup_lr": 1e-5,
        "img_size": 16,
    }
    (path := tmp_path / "args.yaml").write_text(yaml.safe_dump(args))
    with pytest.raises(LowvitError, match=r"data_dir to data.*Remove amp, opt_kwargs, ratio\.") as error:
        train("--wbits 8 --config", path)
    path.write_text(yaml.safe_dump({k: v for k, v in args.items() if k not in re.findall(r"\w+", str(error.value))}))
    options = yaml.safe_load((train("--wbits 8 --config", path) / "config.yaml").read_text())
    assert (options["aa"], options["mixup"]) == ("rand-m9", 0.2)


def test_average_precision_counts_ties_together():
    scores, marks = torch.tensor([0.9, 0.8, 0.8, 0.1]), torch.tensor([False, True, False, True])
    assert average_precision(scores, marks) == pytest.approx((1 / 3 + 2 / 4) / 2)


def test_several_labels_an_image_from_float_training_to_a_report(train, data, tmp_path, capsys):
    rows = [(path, label + "|warm" * (label != "blue")) for path, label in samples(data / "train")]
    table = write_csv(tmp_path / "tags.csv", [("path", "tags"), *rows])
    tuned = train("--epochs 3 --lr 5e-3 --smoothing 0.05", data=table, out="tuned")
    run = train("--wbits 4 --abits 4 --task-loss-weight 0.5", model=tuned, data=table)
    assert "mAP" in capsys.readouterr().out and summary(run)["scores"]["last"]["map"] > 95
    cli("predict --top 2", run, data / "val/red/2.png")
    assert {"red", "warm"} < set(capsys.readouterr().out.split())
    cli("analyze --images 4", run, "--data", table)
    cli("report", run)
    assert "mAP" in (run / "report.html").read_text()
    torch.save(weights(tuned), tmp_path / "own.pth")
    lowvit.save(tiny(), tmp_path / "architecture")
    rows = [(path, label + "|warm" * (label != "blue")) for path, label in samples(data / "val")]
    unseen = write_csv(tmp_path / "unseen.csv", [("path", "tags"), *rows])
    own = {"checkpoint": tmp_path / "own.pth", "class_order": "sorted"}
    with pytest.raises(LowvitError, match="add --multi-label"):
        lowvit.evaluate(tmp_path / "architecture", unseen, **own)
    assert lowvit.evaluate(tmp_path / "architecture", unseen, multi_label=True, **own) == lowvit.evaluate(tuned, unseen)
