"""An unreadable image costs no work, and the advice to replace or remove it holds."""

import shutil

import pytest
from helpers import cli, same, summary, weights, write_images

from lowvit import LowvitError
from lowvit.checkpoint.container import ModelFile
from lowvit.data.labels.store import Store
from lowvit.data.order import Order
from lowvit.data.sources import listing
from lowvit.data.sources.folders import scan
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.data.splits.unseen import held_back, places_to_learn_and_choose


@pytest.fixture
def photos(data, tmp_path):
    return shutil.copytree(data, tmp_path / "photos")


def _spoil(path):
    """Keeps the size. Returns a function that puts the image back."""
    content = path.read_bytes()
    path.write_bytes(bytes(len(content)))
    return lambda: path.write_bytes(content)


def _first_read_at(step, photos):
    learned = places_to_learn_and_choose(48, held_back(48))[0]
    return photos / "train" / scan(photos / "train").name(learned[Order(len(learned), 8, 0).share(step, 0, 1)[0][0]])


def _last(run):
    return weights(run / "last.safetensors")


@pytest.mark.parametrize("mend", ["replace", "remove"])
def test_a_run_saves_at_a_bad_image_and_goes_on_once_it_is_mended(train, photos, tmp_path, mend, caplog):
    path, options = _first_read_at(4, photos), "--log-every 8 --min-area 1 --resume auto"
    expected = train(options, data=photos, out="whole")
    restore = _spoil(path)
    with pytest.raises(LowvitError, match=rf"{path.name}.*Replace or remove it"):
        train(options, data=photos)
    assert ModelFile.read(tmp_path / "run/last.safetensors").state()["step"] == 4
    if mend == "remove":
        expected = train(options, "--skip-unreadable", data=photos, out="skipping")
    path.unlink() if mend == "remove" else restore()
    assert same(_last(train(options, data=photos)), _last(expected))
    assert f"{mend}d {path.parent.name}/{path.name}" in caplog.text


def test_removing_an_image_keeps_the_others_on_their_side_of_the_split(train, photos):
    write_images(photos / "train", 48, seed=2)  # which the model has not seen
    for name in "blue/3.png", "green/1.png", "red/8.png":
        _spoil(photos / "train" / name)
    with pytest.raises(LowvitError, match="Replace or remove it"):
        train(data=photos / "train")
    expected = train("--skip-unreadable", data=photos / "train", out="skipping")
    for name in "blue/3.png", "green/1.png", "red/8.png":
        (photos / "train" / name).unlink()
    run = train("--resume auto", data=photos / "train")
    assert same(_last(run), _last(expected)) and summary(run)["scores"] == summary(expected)["scores"]


def test_a_bad_validation_image_does_not_cost_the_calibration(train, photos, monkeypatch):
    _spoil(photos / "val/red/2.png")
    with pytest.raises(LowvitError, match="Replace or remove it"):
        train("--wbits 4 --abits 4", data=photos)
    (photos / "val/red/2.png").unlink()
    monkeypatch.setattr("lowvit.training.new_run.calibrate", None)
    assert summary(train("--wbits 4 --abits 4 --resume auto", data=photos))["scores"]["last"]["images"] == 20


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_dangling_link_is_found_before_any_work(train, photos, tmp_path, split):
    (photos / split / "blue/gone.png").symlink_to("nowhere")
    with pytest.raises(LowvitError, match=r"dangling links: blue/gone\.png"):
        train("--wbits 4", data=photos)
    assert not (tmp_path / "run").exists()
    assert summary(train("--wbits 4 --skip-unreadable", data=photos))["scores"]["last"]["images"] == 21


@pytest.mark.parametrize("mend", ["replace", "remove"])
def test_labelling_goes_on_once_a_bad_image_is_mended(train, photos, model_file, labels, data, tmp_path, mend):
    command = "label --crops 4 --min-area 0.3 --teacher", model_file, "--data", photos, "--out", tmp_path / "labels"
    restore = _spoil(path := photos / "train/red/8.png")
    with pytest.raises(LowvitError, match="Replace or remove it"):
        cli(*command)
    written = (tmp_path / "labels/shard-000.npy").stat().st_mtime_ns
    path.unlink() if mend == "remove" else restore()
    cli(*command)
    assert (tmp_path / "labels/shard-000.npy").stat().st_mtime_ns == written
    run = train("--labels", tmp_path / "labels", data=photos)
    assert summary(run)["step"] == 6
    assert mend == "remove" or same(_last(run), _last(train("--labels", labels, out="clean")))


def test_labelling_again_brings_a_replaced_image_up_to_date(train, photos, model_file, labels, data, tmp_path):
    store = shutil.copytree(labels, tmp_path / "labels")
    shutil.copy(photos / "train/red/2.png", photos / "train/blue/0.png")
    with pytest.raises(LowvitError, match=r"in place of blue/0\.png"):
        train("--labels", store, data=photos)
    cli("label --crops 4 --min-area 0.3 --teacher", model_file, "--data", photos, "--out", store)
    images = open_splits(DataOptions(photos), listing.read(store))[0]
    assert [Store(store, images).records(image)["classes"][0, 0] for image in (0, 1)] == [2, 0]
    write_images(photos / "train", 48, seed=5)
    with pytest.raises(LowvitError, match="Up to 20 may be replaced or removed"):
        train("--labels", store, data=photos)
