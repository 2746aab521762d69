import shutil
import zipfile
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from helpers import cli, same, tiny, weights, write_images
from hypothesis import given
from hypothesis import strategies as st

import lowvit
from lowvit import LowvitError
from lowvit.data.batches import Reader, TrainingBatches
from lowvit.data.labels.codecs import KEPT, Codec
from lowvit.data.labels.fkd import FkdFolder
from lowvit.data.labels.store import Store
from lowvit.data.order import Order
from lowvit.data.sources.folders import scan
from lowvit.data.sources.options import DataOptions
from lowvit.models.card import Normalize


def _expected(probabilities, kind):
    if kind == "ori":
        return probabilities
    top = probabilities.topk(min(KEPT[kind], probabilities.shape[1]))
    rest = (1 - top.values.sum(1, keepdim=True)) / max(probabilities.shape[1] - top.values.shape[1], 1)
    dense = (rest * ("smoothing" in kind)).expand_as(probabilities).scatter(1, top.indices, top.values)
    return dense / dense.sum(1, keepdim=True)


@pytest.mark.parametrize("classes", [3, 21_000, 70_000])
@pytest.mark.parametrize("kind", KEPT)
def test_each_type_round_trips(kind, classes):
    probabilities, codec = (
        (torch.randn(4, classes, generator=torch.Generator().manual_seed(0)) * 4).softmax(1),
        Codec(kind, classes),
    )
    records = np.zeros(4, codec.dtype)
    codec.encode(probabilities.numpy(), records)
    np.testing.assert_allclose(codec.decode(records), _expected(probabilities, kind), atol=1e-3)


def test_top_five_takes_29_bytes_and_a_typo_is_an_error():
    assert Codec("marginal_smoothing_k5", 21_000).dtype.itemsize == 29
    with pytest.raises(LowvitError, match="Did you mean smoothing"):
        Codec("smothing", 3)


def test_replayed_crops_give_back_the_teachers_probabilities(data, model_file, tmp_path):
    cli("label --crops 3 --min-area 0.2 --temperature 2 --teacher", model_file, "--data", data, "--out", tmp_path)
    images, teacher = scan(data / "train"), lowvit.load(model_file)
    order, preprocessing = Order(48, 12, 0, 3, range(9)), teacher.card.preprocessing
    batch = TrainingBatches(Reader(images, DataOptions(data)), order, Store(tmp_path, images), preprocessing)(1)
    torch.testing.assert_close(
        batch.targets, (teacher(Normalize(preprocessing)(batch.images)) / 2).softmax(1), atol=1e-3, rtol=0
    )
    assert len(batch.images.unique(dim=0)) == 12


@given(st.integers(1, 30), st.sampled_from([1, 2, 4]), st.integers(0, 9), st.integers(0, 9))
def test_each_visit_knows_how_many_crops_came_before(images, crops, first, last):
    order, taken = Order(images, 8, 3, crops, range(first, last)), Counter()
    for step in range(15):
        for image, visit in order.share(step, 0, 1):
            assert order.crops_before(image, visit) == taken[image]
            taken[image] += order.crops_at(step)


@pytest.mark.parametrize(
    "options", ["--epochs 4", "--epochs 4 --num-crops 2", "--epochs 4 --num-crops 2 --warmup-epochs 1"]
)
def test_every_stored_crop_is_used_before_any_repeats(train, labels, monkeypatch, options):
    real, used = TrainingBatches._stored_crops, defaultdict(list)

    def watched(self, stored, index, *rest):
        used[index] += (picked := real(self, stored, index, *rest)).tolist()
        return picked

    monkeypatch.setattr(TrainingBatches, "_stored_crops", watched)
    train(options, "--labels", labels)
    assert sum(map(len, used.values())) == 4 * 48
    assert all(len(set(crops)) == min(len(crops), 4) for crops in used.values())


def test_an_interrupted_job_continues_to_the_same_store(data, model_file, labels, tmp_path, train):
    shutil.copytree(labels, tmp_path / "labels")
    (tmp_path / "labels" / "shard-001.npy").rename(tmp_path / "labels" / ".shard-001.npy.partial")
    with pytest.raises(LowvitError, match="unfinished"):
        train("--labels", tmp_path / "labels")
    with pytest.raises(LowvitError, match="differ in their crops"):
        cli("label --crops 2 --min-area 0.3 --teacher", model_file, "--data", data, "--out", tmp_path / "labels")
    cli("label --crops 4 --min-area 0.3 --teacher", model_file, "--data", data, "--out", tmp_path / "labels")
    assert all(path.read_bytes() == (tmp_path / "labels" / path.name).read_bytes() for path in labels.glob("s*"))


def test_mismatches_are_caught_at_the_start(data, labels, tmp_path, train):
    with pytest.raises(LowvitError, match="more than the 4"):
        train("--num-crops 8 --labels", labels)
    other = shutil.copytree(data, tmp_path / "other")
    write_images(other / "train", 1, seed=7)
    with pytest.raises(LowvitError, match="made from other images"):
        train("--labels", labels, data=other)
    lowvit.save(tiny(classes=("red", "green", "blue")), tmp_path / "swapped")
    with pytest.raises(LowvitError, match="are not the model's"):
        train("--labels", labels, model=tmp_path / "swapped")


def _write_fkd(root, images, kind, dtype=np.float32, classes=12, numpy1=False):
    """Returns each image's probabilities."""
    everything = (torch.randn(len(images), 4, classes, generator=torch.Generator().manual_seed(0)) * 2).softmax(2)
    for index, probabilities in enumerate(everything):
        top = probabilities.topk(KEPT[kind] or 1)
        pairs = torch.stack([top.indices.float(), top.values], 1).numpy().astype(dtype)
        stored = {
            "ori": probabilities.numpy().astype(dtype),
            "hard": top.indices[:, 0].numpy(),
            "smoothing": pairs[..., 0],
        }
        path = root / "imagenet" / "train" / f"{images.name(index).partition('.')[0]}.tar"
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save([np.array([[0.1, 0.2, 0.8, 0.7]] * 4, dtype), np.arange(4) % 2 == 0, stored.get(kind, pairs)], path)
        if numpy1:
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            with zipfile.ZipFile(path, "w") as archive:
                for name, content in members.items():
                    archive.writestr(name, content.replace(b"numpy._core.", b"numpy.core."))
    return everything


@pytest.mark.parametrize(("dtype", "numpy1"), [(np.float32, False), (np.float16, True)])
@pytest.mark.parametrize("kind", [kind for kind in KEPT if "renorm" not in kind])
def test_fkd_folders_decode(tmp_path, kind, dtype, numpy1):
    images = scan(write_images(tmp_path / "images", 3))
    probabilities = _write_fkd(tmp_path / "fkd", images, kind, dtype, numpy1=numpy1)
    for root in tmp_path / "fkd", tmp_path / "fkd" / "imagenet":
        folder = FkdFolder(root, images, 12)
        np.testing.assert_allclose(folder.codec.decode(folder.records(2)), _expected(probabilities[2], kind), atol=2e-3)


def test_a_converted_fkd_folder_trains_to_the_same_weights(data, tmp_path, train):
    _write_fkd(tmp_path / "fkd", scan(data / "train"), "marginal_renorm_k5")
    lowvit.save(tiny(classes=("blue", "green", "red", *"abcdefghi")), tmp_path / "model")
    cli("label --num-classes 12 --from-fkd", tmp_path / "fkd", "--data", data, "--out", tmp_path / "store")
    runs = [
        weights(
            train(extra, "--labels", tmp_path / source, model=tmp_path / "model", out=f"run{index}")
            / "last.safetensors"
        )
        for index, (source, extra) in enumerate([("fkd", ""), ("store", ""), ("store", "--label-type marginal_renorm")])
    ]
    assert same(runs[0], runs[1]) and not same(runs[1], runs[2])


def test_fkd_names_that_collide_and_arbitrary_objects_are_refused(tmp_path):
    images = scan(write_images(tmp_path / "images", 1))
    _write_fkd(tmp_path / "fkd", images, "hard")
    torch.save([zipfile.ZipInfo(), 0, 0], tmp_path / "fkd/imagenet/train/blue/0.tar")
    with pytest.raises(LowvitError, match="will not unpickle"):
        FkdFolder(tmp_path / "fkd", images, 12)
    shutil.copy(tmp_path / "images/blue/0.png", tmp_path / "images/blue/0.1.png")
    with pytest.raises(LowvitError, match=r"both blue/0\.1\.png and blue/0\.png"):
        FkdFolder(tmp_path / "fkd", scan(tmp_path / "images"), 12)


def test_an_unreadable_image_is_named_or_skipped_without_shifting_labels(data, model_file, tmp_path, train, caplog):
    broken = shutil.copytree(data, tmp_path / "broken")
    (broken / "train/blue/45.png").write_text("not an image")
    with pytest.raises(LowvitError, match=r"45\.png.*--skip-unreadable"):
        train("--workers 1", data=broken, out="fails")
    cli("label --skip-unreadable --teacher", model_file, "--data", broken, "--out", tmp_path / "labels")
    images = scan(broken / "train")
    reader = Reader(images, DataOptions(broken, skip_unreadable=True))
    batch = TrainingBatches(reader, Order(48, 48, 0), Store(tmp_path / "labels", images), tiny().card.preprocessing)(0)
    assert torch.equal(batch.labels, 2 - batch.images.float().mean((1, 2)).argmax(1))
    assert torch.equal(batch.labels, batch.targets.argmax(1))
    assert "45.png" in caplog.text
