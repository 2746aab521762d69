"""A score is of images that were neither trained on nor used to choose."""

import json
import shutil

import numpy as np
import pytest
from helpers import cli, summary, write_images

import lowvit
from lowvit import LowvitError
from lowvit.data.batches import TrainingBatches
from lowvit.data.sources.images import ImageSet, Pixels
from lowvit.data.splits.unseen import without_shared
from lowvit.errors import FELL_SHORT
from lowvit.training import new_run
from lowvit.training import train as training


def test_an_unsplit_folder_is_scored_on_what_was_held_out(train, tmp_path, capsys):
    photos = write_images(tmp_path / "photos", 60, seed=5)
    run = train("--wbits 4 --abits 4 --calib ranges", data=photos)
    cli("export", run, "--out", packed := tmp_path / "packed.safetensors")
    cli("export --format c", run, "--out", tmp_path / "c")
    for model in run, packed, tmp_path / "c":
        score = lowvit.evaluate(model, shutil.copytree(photos, tmp_path / "moved", dirs_exist_ok=True))
        assert (score["images"], score["top1"]) == (6, summary(run)["scores"]["best"]["top1"])
    assert lowvit.evaluate(run, write_images(tmp_path / "fresh", 30, seed=6))["images"] == 30
    (photos / "red/2.png").rename(photos / "red/renamed.png")
    with pytest.raises(LowvitError, match="trained or calibrated on images"):
        lowvit.evaluate(packed, photos)


def test_the_training_images_of_an_earlier_run_score_no_later_one(train, data, quantized_run, tmp_path):
    with pytest.raises(LowvitError, match="trained or calibrated on images"):
        lowvit.evaluate(quantized_run, data / "train")
    with pytest.raises(LowvitError, match="trained or calibrated on images"):
        train("--val-data", data / "train", data=write_images(tmp_path / "other", 9, seed=7))


def test_copies_in_validation_are_refused_unless_they_are_few(train, data, tmp_path):
    with pytest.raises(LowvitError, match="among the training images too"):
        train("--val-data", data / "train", data=data / "train")
    photos = write_images(tmp_path / "photos/train", 9, seed=8).parent
    write_images(photos / "val", 21, seed=9)
    shutil.copy(photos / "train/red/2.png", photos / "val/red/copy.png")
    with pytest.raises(LowvitError, match=r"among the training images too \(.*copy.png"):
        train(data=photos)
    write_images(photos / "val", 60, seed=9)
    run = train(data=photos)
    assert summary(run)["scores"]["last"]["images"] == lowvit.evaluate(run, photos)["images"] == 60


def test_copies_are_found_among_many_images():
    pixels = np.random.default_rng(0).integers(0, 256, (30_000, 2, 2, 3), np.uint8)

    def images(rows):
        return ImageSet(Pixels(rows), np.arange(len(rows)), np.zeros(len(rows), int), ())

    assert len(without_shared(images(pixels[20_000:]), images(pixels[:20_000]))) == 10_000
    with pytest.raises(LowvitError, match="among the training images too"):
        without_shared(images(pixels[19_000:]), images(pixels[:20_000]))


def test_the_best_checkpoint_is_chosen_by_images_that_are_not_learned_or_reported(train, monkeypatch):
    learned, scored, calls = set(), {}, iter(range(99))
    real_load, real_views = TrainingBatches._load, new_run.centre_views

    def evaluate(model, images, *_):
        """The held-back images like the first epoch best, and validation the last."""
        scored[len(images)] = set(map(images.name, range(len(images))))
        turn = next(calls)
        kl = [0.5, 0.1, 0.3][turn // 2 - 1] if len(images) == 4 else 1 / (turn + 1)
        return {"top1": 90.0, "top5": 100.0, "loss": 1.0, "kl": kl, "images": len(images)}

    def views(images, *rest):
        learned.update(map(images.name, range(len(images))))
        return real_views(images, *rest)

    def load(batches, index, *rest):
        learned.add(batches.reader.images.name(index))
        return real_load(batches, index, *rest)

    monkeypatch.setattr(training, "evaluate", evaluate)
    monkeypatch.setattr(new_run, "centre_views", views)
    monkeypatch.setattr(TrainingBatches, "_load", load)
    scores = summary(train("--wbits 4 --abits 4 --calib ranges --epochs 2 --workers 0"))["scores"]
    assert (scores["best"]["step"], scores["last"]["step"], scores["best"]["images"]) == (6, 12, 21)
    assert len(learned) == 44 and len(learned | scored[4]) == 48


def test_a_run_that_ends_at_chance_has_a_status(data, model_file, tmp_path):
    line = "train --epochs 0 --calib ranges --wbits 8 --model", model_file, "--data", data
    (tmp_path / "wrong.json").write_text(json.dumps(["red", "blue", "green"]))
    assert cli(*line, "--out", tmp_path / "good") is None
    assert cli(*line, "--out", tmp_path / "bad", "--classes", tmp_path / "wrong.json") == FELL_SHORT
