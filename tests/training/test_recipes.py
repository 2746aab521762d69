"""Augmentation, the true labels' share of the loss, and several labels an image."""

import random
import re

import numpy as np
import pytest
import torch
import yaml
from helpers import cli, same, summary, tiny, weights
from layouts import samples, write_csv
from timm.loss import BinaryCrossEntropy, LabelSmoothingCrossEntropy

import lowvit
from lowvit import LowvitError
from lowvit.data.augmenting import Augmenter, AugmentOptions
from lowvit.data.batches import Reader, TrainingBatches
from lowvit.data.crops import Cropper
from lowvit.data.order import Order
from lowvit.data.sources.folders import scan
from lowvit.data.sources.options import DataOptions
from lowvit.models.card import Preprocessing
from lowvit.tasks.classes import Classes, IndependentLabels, average_precision
from lowvit.training.objective import Objective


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
        ("--aa rand-x9", "does not take --aa"),
        ("--aa original --color-jitter 0.4", "Give one"),
    ],
)
def test_options_that_cannot_apply_are_refused(train, options, message):
    with pytest.raises(LowvitError, match=message):
        train(options)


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
    with pytest.raises(LowvitError, match=r"data_dir to data.*Remove amp, mixup, opt_kwargs, ratio\.") as error:
        train("--wbits 8 --config", path)
    path.write_text(yaml.safe_dump({k: v for k, v in args.items() if k not in re.findall(r"\w+", str(error.value))}))
    assert yaml.safe_load((train("--wbits 8 --config", path) / "config.yaml").read_text())["aa"] == "rand-m9"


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
    assert lowvit.evaluate(tmp_path / "architecture", table, checkpoint=tmp_path / "own.pth") == lowvit.evaluate(
        tuned, table
    )
