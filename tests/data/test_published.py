"""Data sets as they are published: each is read rightly, or refused with what to type."""

import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import tiny
from layouts import labels_of, named_labels, write_parquet, write_tar
from PIL import Image

from lowvit import LowvitError
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.torch_datasets import from_dataset
from lowvit.data.splits.layout import find_layout


def png(level=0):
    Image.new("L", (2, 2), level).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write(root, images="", texts=None):
    for name, content in (dict.fromkeys(images.split(), png()) | (texts or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def splits_of(path, **options):
    return {role: part.open() for role, part in find_layout(path, DataOptions(path, **options)).parts.items()}


def labels_by_split(path, **options):
    return {role: named_labels(images) for role, images in splits_of(path, **options).items()}


def table(root, text):
    return write(root, "0.png 1.png 2.png", {"t.txt": text}) / "t.txt"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('path\tlabel\n0.png\t5" nail\n1.png\t6" nail\n', {}, ['5" nail', '6" nail']),
        ('path,label,note\n0.png,a,"two,\nlines"\n1.png,b,\n', {}, ["a", "b"]),
        ("0.png 3\n1.png  1\n", {}, ["3", "1"]),
        ("path label\n0.png tench, Tinca tinca\n1.png big cat\n", {}, ["tench, Tinca tinca", "big cat"]),
        ("0.png 0 1 1\n1.png 1 0 0\n", {"label_separator": " "}, ["1 + 2", "0"]),
        ("path,fold\n0.png,0\n1.png,1\n", {"label_column": ("fold",)}, ["0", "1"]),
        ("path,label\n0.png,red; dark\n1.png,red\n", {"label_separator": "|"}, ["red; dark", "red"]),
        ("path,label\n0.png,red; dark\n1.png,red\n", {"label_separator": ";"}, ["dark + red", "red"]),
        ("path,label\n0.png,a\n1.png,b\n./0.png,a\n", {}, ["a", "b"]),
        ('path,label\n0.png,"1,0"\n1.png,2\n', {"label_separator": ","}, ["0 + 1", "2"]),
        ('path,labels\n0.png,"[0.0, 1.0, 1.0]"\n1.png,[1. 0. 0.]\n', {}, ["1 + 2", "0"]),
        ("image,label\n0.png,1.png\n", {}, [""]),
    ],
)
def test_a_table_is_read(tmp_path, text, options, expected):
    assert labels_of(table(tmp_path, text), **options) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('path\tlabel\n0.png\ta\n1.png\t"b\n2.png\tc\n', "Line 3 .* opens a quote"),
        ('path,label,note\n0.png,a,"x\n1.png,b,y"\n2.png,c,z\n', "Line 2 .* opens a quote"),
        ('id,label\n0,"a\n1,b\n', "Line 2 .* opens a quote"),
        ("path,fold\n0.png,0\n1.png,1\n", "--label-column fold, or pass --ignore-labels"),
        ("path,fold_0,fold_1\n0.png,0,1\n1.png,1,0\n", "plainly its labels"),
        ("0.png,train\n1.png,val\n", "plainly its labels"),
        ("path,label\n0.png,red; dark\n1.png,red\n", "--label-separator ';' for several"),
        ("path,label\n0.png,red;dark\n1.png,red;light\n", "--label-separator ';' for several"),
        ('path,label\n0.png,"cat,dog"\n1.png,"cat,hen"\n', "--label-separator ',' for several"),
        ("0.png 0 1 1\n1.png 1 0 0\n", "--label-separator ' ' for several"),
        ("path,label\n0.png,a\n1.png,b\n0.png,b\n", "different labels for '0.png'.*--merge-rows"),
        ('path,label\n0.png,"[0.2, 0.8]"\n', "neither class numbers nor"),
        ("path,label\n0.png,a\n1.heic,b\n", "1.heic. Convert"),
        pytest.param(f"path,label\n0.png,{'x' * 100_000}\n", "over 500 characters", id="label"),
        pytest.param(f"path,label\n0.png,{'x' * 200_000}\n", "Line 2 .* over 131,072", id="cell"),
        pytest.param(f"path,label\n0.png,a\n{'x' * 100_000},b\n", "over 1,024 characters", id="path"),
        pytest.param(f"path,{'x' * 100_000}\n0.png,a\n", "plainly its labels", id="header"),
        pytest.param("x," * 2_000_001, "over 4,000,000 characters", id="line"),
    ],
)
def test_a_table_is_refused_in_a_short_line(tmp_path, text, message):
    with pytest.raises(LowvitError, match=message) as refusal:
        labels_of(table(tmp_path, text))
    assert len(str(refusal.value)) < 400 and "\n" not in str(refusal.value)


def test_the_separator_is_the_one_that_sets_a_photo_apart(tmp_path):
    assert labels_of(table(tmp_path, "0.png;1,5\n1.png;2,5\n"), label_separator="|") == ["1,5", "2,5"]


def test_a_table_of_50000_columns_is_read(tmp_path):
    header, zeros = ",".join(f"c{number}" for number in range(50_000)), ",0" * 49_999
    assert labels_of(table(tmp_path, f"path,{header}\n0.png,1{zeros}\n1.png{zeros},1\n")) == ["c0", "c49999"]


def test_a_split_column_counts_wherever_its_splits_begin(tmp_path):
    text = "path,label,split\n" + "0.png,x,extra\n" * 300 + "0.png,x,train_val\n0.png,x,test_hard\n"
    assert labels_by_split(table(tmp_path, text + "1.png,a,train\n2.png,b,test\n")) == {"train": ["a"], "test": ["b"]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]], ["1 + 2", "0"]),
        ([[False, True, True], [True, False, False]], ["1 + 2", "0"]),
        ([[0, 1], [1, 0]], ["1", "0"]),
        ([[0, 1], [1]], ["0 + 1", "1"]),
    ],
)
def test_lists_of_0_and_1_are_marks_in_each_kind(tmp_path, cells, expected):
    members = [m for n, c in enumerate(cells) for m in ((f"{n}.png", png()), (f"{n}.cls", json.dumps(c).encode()))]
    assert labels_of(write_tar(tmp_path / "a.tar", members)) == expected
    assert labels_of(write_parquet(tmp_path / "a.parquet", [png()] * 2, labels=cells)) == expected
    items = [(np.zeros((2, 2), np.uint8), torch.tensor(cell)) for cell in cells]
    assert named_labels(from_dataset(items, ignores_labels=False)) == expected


def test_parquet_labels_take_their_names_and_nan_is_none(tmp_path):
    path = write_parquet(tmp_path / "train-0.parquet", [png()], list("cba"), label=[[1.0, 0.0, 1.0]])
    assert labels_of(path) == ["c + a"]
    write_parquet(tmp_path / "train-1.parquet", [png()], list("abc"), label=[[1.0, 0.0, 1.0]])
    with pytest.raises(LowvitError, match="other classes"):
        splits_of(tmp_path)
    with pytest.raises(LowvitError, match="no label"):
        labels_of(write_parquet(path, [png()] * 2, label=[1.0, float("nan")]))


@pytest.mark.parametrize("other", ["train_val-0", "trainval-0", "validation_blurred-0", "train_small-0"])
def test_another_split_is_not_merged_in(tmp_path, other):
    for name in "train-00000-of-00002-0a1b2c3d4e5f6a7b", "train-00001-of-00002-part1", "validation-0", other:
        write_parquet(tmp_path / f"{name}.parquet", [png()], label=[name[0] if name != other else "x"])
    assert labels_by_split(tmp_path) == {"train": ["t", "t"], "val": ["v"]}
    assert find_layout(tmp_path, DataOptions(tmp_path)).ignored == [f"{other}.parquet"]


@pytest.mark.parametrize(
    ("names", "message"), [("a/test-0 b/test-0", "several data sets"), ("train/test_tube", "lies in train")]
)
def test_files_of_an_unclear_split_are_refused(tmp_path, names, message):
    for name in names.split():
        write_parquet(tmp_path / f"{name}.parquet", [png()])
    with pytest.raises(LowvitError, match=message):
        splits_of(tmp_path)


@pytest.mark.parametrize("as_cell", [str, lambda path: {"bytes": None, "path": path}])
def test_parquet_of_paths_is_read(tmp_path, as_cell):
    write(tmp_path, "images/0.png images/1.png", {"images/2.png": png(9), "data/README": ""})
    kind = pa.string() if as_cell is str else pa.struct({"bytes": pa.binary(), "path": pa.string()})
    cells = pa.array([as_cell("images/2.png"), as_cell("images/0.png")], kind)
    pq.write_table(pa.table({"image": cells, "label": ["b", "a"]}), tmp_path / "data/train-0.parquet")
    images = splits_of(tmp_path)["train"]
    assert named_labels(images) == ["b", "a"] and images.read(0).max() == 9
    pq.write_table(pa.table({"image": cells}), tmp_path / "data/train-0.parquet")
    assert labels_by_split(tmp_path) == {"train": ["", ""]}


def test_figures_beside_shards_are_not_the_data(tmp_path):
    readme = {"README.md": "![](plots/a.png) <img src='plots/b.png'> ![](plots/c.png)"}
    write(tmp_path, "assets/0.png assets/1.png assets/2.png plots/a.png plots/b.png plots/c.png", readme)
    write_parquet(tmp_path / "data/train-0.parquet", [png()], label=["a"])
    assert labels_by_split(tmp_path) == {"train": ["a"]}
    with pytest.raises(LowvitError, match=r"also images in data/train-0\.parquet"):
        splits_of(write(tmp_path, "cat/0.png cat/1.png dog/0.png"))


AB = "file_name,label\n0.png,a\n1.png,b\n"


@pytest.mark.parametrize(
    ("images", "texts", "expected"),
    [
        ("0.png 1.png", {"metadata.csv": AB}, {None: "a b"}),
        ("images/0.png images/1.png", {"images/metadata.csv": AB}, {None: "a b"}),
        ("0.png", {"metadata.jsonl": '{"file_name": "0.png", "label": "a"}\n'}, {None: "a"}),
        (
            "train/0.png train/1.png test/0.png",
            {"train/metadata.csv": AB, "test/metadata.csv": "file_name,label\n0.png,b\n"},
            {"train": "a b", "test": "b"},
        ),
        (
            "train/0.png test/0.png",
            {"metadata.csv": "file_name,label\ntrain/0.png,a\ntest/0.png,b\n"},
            {"train": "a", "test": "b"},
        ),
        ("x/0.png x/1.png y/2.png", {"metadata.csv": "file_name,label\nx/0.png,a\nx/1.png,b\n"}, {None: "a b"}),
        ("x/0.png y/1.png", {"metadata.csv": "file_name,text\nx/0.png,a cat\n"}, {None: "x y"}),
        ("x/0.png y/1.png y/2.png", {"labels.csv": AB, "log.csv": "step,loss\n1,2\n", "all.tar": ""}, {None: "x y y"}),
        ("images/0.png images/1.png", {"train.txt": "0.png 4\n", "val.txt": "1.png 7\n"}, {"train": "4", "val": "7"}),
        ("images/0.png images/1.png assets/a.png", {"labels.csv": AB, "README.md": ""}, {None: "a b"}),
        ("images/0.png images/1.png masks/0.png masks/1.png", {"labels.csv": AB}, {None: "a b"}),
        ("frames/0.png masks/0.png shoes/0.png", {}, {None: "frames masks shoes"}),
        ("mask/0.png no_mask/0.png", {}, {None: "mask no_mask"}),
        ("a/0.jpg b/0.jpg", {"a/0.CR2": "raw", "b/0.heic": "converted"}, {None: "a b"}),
    ],
)
def test_labels_come_from_the_table_or_the_folders(tmp_path, images, texts, expected):
    assert labels_by_split(write(tmp_path, images, texts)) == {role: own.split() for role, own in expected.items()}


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("images/0.png masks/0.png", {None: ["images/0.png"]}),
        ("JPEGImages/0.png SegmentationClass/0.png SegmentationObject/0.png", {None: ["JPEGImages/0.png"]}),
        ("train/images/0.png train/masks/0.png", {"train": ["train/images/0.png"]}),
        ("train_images/0.png train_masks/0.png", {"train": ["train_images/0.png"]}),
        ("train/0.png train_masks/0.png", {"train": ["train/0.png"]}),
        (
            "leftImg8bit/val/bonn/0.png leftImg8bit/val/ulm/0.png gtFine/val/ulm/0.png",
            {"val": ["leftImg8bit/val/bonn/0.png", "leftImg8bit/val/ulm/0.png"]},
        ),
        ("0.jpg 0_mask.png 1_mask.png", {None: ["0.jpg", "1_mask.png"]}),
    ],
)
def test_masks_are_neither_images_nor_classes(tmp_path, images, expected):
    found = splits_of(write(tmp_path, images))
    paths = {role: [own.source.root / name for name in own.source] for role, own in found.items()}
    assert paths == {role: [tmp_path / name for name in names] for role, names in expected.items()}
    assert not any(own.classes for own in found.values())


def test_masks_inside_a_class_are_left_out(tmp_path):
    write(tmp_path, "ill/images/0.png ill/masks/0.png well/images/0.png well/masks/0.png")
    assert labels_by_split(tmp_path) == {None: ["ill", "well"]}


@pytest.mark.parametrize(
    ("images", "texts", "message"),
    [
        ("part1/0.png part1/1.png part2/2.png", {"labels.csv": AB}, "other labels than the folders. Give --data"),
        ("train/0.png train/1.png test/2.png", {"labels.csv": AB}, "which split's folder.*--data"),
        ("0.png 1.png", {"metadata.csv": "file_name,text\n0.png,a cat\n"}, "--label-column text"),
        ("0.png", {"metadata.jsonl": '{"file_name": "0.png"}\n[]\n'}, "line 2"),
        ("images/0.png masks/0.png overlays/0.png", {}, "hardly a class. Give --data"),
        ("images/0.png alpha/0.png", {}, "hardly a class. Give --data"),
        ("a/0.png b/0.png c/0.png d/train/0.png d/test/0.png", {}, "splits of its own. Give --data"),
    ],
)
def test_unclear_folders_are_refused_unless_labels_are_ignored(tmp_path, images, texts, message):
    with pytest.raises(LowvitError, match=message):
        splits_of(write(tmp_path, images, texts))
    assert sum(map(len, splits_of(tmp_path, ignore_labels=True).values())) == len(images.split())


@pytest.mark.parametrize("name", ["train/a/1.HEIC", "train/c/0.jxl", "train/b/1.NEF", "val/a/0.heic", "train/a/photo"])
def test_a_photo_that_cannot_be_read_is_refused_by_name(tmp_path, name):
    write(tmp_path, "train/a/0.png train/b/0.png", {name: png() if "." not in name else "not for Pillow"})
    with pytest.raises(LowvitError, match=f"{name.partition('/')[2]}. Convert .* --skip-unreadable"):
        splits_of(tmp_path)
    assert labels_by_split(tmp_path / "train", skip_unreadable=True) == {None: ["a", "b"]}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0.png 0.png", "'0.png' twice"),
        ("0.png 1.png ./0.png", "'0.png' twice"),
        ("0.png 0.cls 0.cls", "'0.cls' twice"),
        ("0.json 1.json 0.png 1.png", "apart.*--sort=name"),
        ("0.png 1.heic", "1.heic. Convert"),
    ],
)
def test_a_tar_file_loses_nothing(tmp_path, names, message):
    with pytest.raises(LowvitError, match=message):
        labels_of(write_tar(tmp_path / "a.tar", [(name, b"1") for name in names.split()]))


def test_the_cache_keeps_only_what_is_current_or_being_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def read(name, level):
        os.utime(write_parquet(tmp_path / name, [png(level)] * 2, rows_in_group=1), (level, level))
        images = splits_of(tmp_path / name)[None]
        assert images.read(0).max() == level
        return images

    def copies():
        return len(list(tmp_path.glob("lowvit/parquet/*/0")))

    running = read("a.parquet", 1)
    for level in 2, 3, 4:
        read("a.parquet", level)
    assert copies() == 2 and running.read(0).max() == 1
    with pytest.raises(LowvitError, match="changed while"):
        running.read(1)
    del running
    read("b.parquet", 5)
    assert copies() == 2
    (tmp_path / "a.parquet").unlink()
    read("b.parquet", 6)
    assert copies() == 1 and len(list(tmp_path.glob("lowvit/parquet/*.reader"))) == 1


def test_a_dataset_that_is_not_normalised_or_has_masks_is_refused():
    source = from_dataset([torch.rand(3, 16, 16)], ignores_labels=False).source
    with pytest.raises(LowvitError, match="not normalised"):
        source.for_model(tiny().card.preprocessing)
    with pytest.raises(LowvitError, match="not a label"):
        from_dataset([(Image.new("L", (2, 2)),) * 2], ignores_labels=False)
