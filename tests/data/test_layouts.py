"""Folders as people lay them out."""

import shutil
from dataclasses import replace

import pytest
from helpers import cli, summary, tiny, write_images

from lowvit import LowvitError
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import _Data, open_splits, open_validation
from lowvit.models.classes import match_classes, name_classes


def _write(root, folders):
    for seed, folder in enumerate(folders.split(), 10):
        write_images(root / folder, 5, classes=None, seed=seed)
    return root


@pytest.mark.parametrize(
    ("folders", "classes", "counts"),
    [
        ("bus car train", "bus car train", (13, 2)),
        ("bullet_train test_tube cat", "bullet_train cat test_tube", (13, 2)),
        ("bullet_train/images cat/images dog/images", "bullet_train cat dog", (13, 2)),
        ("train/bus train/train val/bus", "bus train", (10, 5)),
        ("training_set/a training_set/b test_set/a", "a b", (10, 5)),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_pred/seg_pred", "a b", (10, 5)),
        ("archive/set/train/a archive/set/train/b archive/set/val/a", "a b", (10, 5)),
        ("photos/a photos/b", "a b", (9, 1)),
        ("train/a train/b test", "a b", (9, 1)),
        ("train/a train/b val test/b", "a b", (10, 5)),
        ("train/a/images train/b/images val/images test/images", "a b", (9, 1)),
        ("train2017 val2017", "", (5, 5)),
    ],
)
def test_splits_and_classes_are_told_apart(tmp_path, folders, classes, counts, caplog):
    training, validation = open_splits(options := DataOptions(_write(tmp_path, folders)))
    assert (training.classes, (len(training), len(validation))) == (tuple(classes.split()), counts)
    assert f"Training: {counts[0]} images" in caplog.text and f"Validation: {counts[1]} images" in caplog.text
    assert len(open_validation(options)) in (counts[1], sum(counts))


def test_folder_names_can_be_ignored(tmp_path, train):
    photos = _write(tmp_path / "photos", "2023 2024 .")
    with pytest.raises(LowvitError, match="--ignore-labels"):
        train("--wbits 8", data=photos)
    assert not summary(train("--wbits 8 --ignore-labels --epochs 0", data=photos))["labelled"]


def test_one_class_is_not_trained_to_100_percent(tmp_path, train):
    with pytest.raises(LowvitError, match="only the class images"):
        train(data=_write(tmp_path / "photos", "images"))


def test_what_began_with_a_flat_validation_folder_keeps_it(tmp_path, data, train, model_file, monkeypatch):
    photos = _write(tmp_path / "photos", "test")
    shutil.copytree(data / "train", photos / "train")
    options = "--wbits 8 --resume auto --labels", tmp_path / "store"
    with monkeypatch.context() as version_1:
        version_1.setattr(_Data, "_lacks_labels", lambda *_: False)
        cli("label --teacher", model_file, "--data", photos, "--out", tmp_path / "store")
        before = summary(train(*options, data=photos))
    cli("label --teacher", model_file, "--data", photos, "--out", tmp_path / "store")
    assert summary(train(*options, data=photos)) == before
    assert summary(train(*options, data=photos, out="new"))["scores"] == before["scores"]


@pytest.mark.parametrize(
    ("folders", "expected"),
    [(["bag, leather", "bag, canvas"], [None, None]), (["Bag", "bag"], [None, 1]), (["BAG", "Coat"], [1, 0])],
)
def test_two_folders_never_share_a_class(folders, expected):
    assert match_classes(folders, tiny(classes=("coat", "bag")).card) == expected


def test_an_exact_match_wins():
    classes, ids = name_classes(1000, None)
    assert match_classes(["Cardigan", "cardigan"], replace(tiny().card, classes=classes, wordnet_ids=ids)) == [264, 474]
