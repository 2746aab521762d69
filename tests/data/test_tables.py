"""CSV, Parquet and tar data."""

import gzip
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import CLASSES, cli, same, summary, weights, write_images
from layouts import as_kind, labels_of, samples, write_csv, write_parquet, write_tar

import lowvit
from lowvit import LowvitError
from lowvit.data.batches import TrainingBatches
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits, open_validation


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "images", 3, classes=None)


@pytest.fixture
def png(data):
    return (data / "val/red/2.png").read_bytes()


@pytest.mark.parametrize("kind", ["csv", "parquet", "tar"])
def test_each_kind_labels_trains_resumes_and_scores_as_folders_do(
    kind, tmp_path, data, train, model_file, labels, monkeypatch, caplog
):
    given, options = as_kind(kind, data, tmp_path / kind, CLASSES), "--wbits 4 --calib ranges --resume auto --labels"
    cli("label --crops 4 --min-area 0.3 --teacher", model_file, "--data", given, "--out", tmp_path / "store")
    assert "48 images from" in caplog.text and ": 16, " in caplog.text
    expected, real = train(options, labels, out="folders"), TrainingBatches._batch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainingBatches, "_batch", lambda self, step: 1 / (step - 3) and real(self, step))
        train(options, tmp_path / "store", data=given)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty cache"))
    run = train(options, tmp_path / "store", "--workers 2", data=given)
    assert "Resuming at step 3" in caplog.text
    assert same(weights(run / "last.safetensors"), weights(expected / "last.safetensors"))
    assert summary(run)["scores"] == summary(expected)["scores"]
    assert lowvit.evaluate(run, given) == lowvit.evaluate(run, data)
    cli("analyze --images 2", run, "--data", given)
    assert json.loads((run / "analysis.json").read_text())["float_top1"] == 100


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimages/0.png,a\nimages/1.png,é\n",
        "\ufeffFile Name;Class\r\nimages\\0.png;a\r\n\r\n;\r\nimages\\1.png;e\u0301\r\n",
        'sep=;\nMy photos\n\n"image";"label";\n"0.png";" a ";\n"1.png";"é";',
        "path\tlabel\n0.png\ta\npath\tlabel\n1.png\té".encode("utf-16"),
        "images/0.png, a\nimages/1.png, é\n",
        ",id,label\n0,0,a\n1,1,é\n",
        "x,width,category\n0.png,3,a\n1.png,3,é\n0.png,3,a\n",
        "image,é,a\n0,0.0,1.0\n1,1.0,0.0\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, photos, text):
    (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    assert labels_of(tmp_path / "labels.csv") == labels_of(tmp_path) == ["a", "é"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("path,tags\n0.png,a|b\n1.png,b\n2.png,\n", {}),
        ("path,tags\n0.png,\"['b', 'a']\"\n1.png,['b']\n2.png,[]\n", {}),
        ("path,tags\n0.png,a b\n1.png,b\n2.png,\n", {"label_separator": " "}),
        ("path,a,b\n0.png,1,1\n1.png,0,TRUE\n2.png,0,\n", {}),
        ("path,a,b,age\n0.png,1,1,9\n1.png,0,1,9\n2.png,0,0,9\n", {"label_column": ("a", "b")}),
        ("path,label\n0.png,b\n1.png,b\n0.png,a\n2.png,\n", {"merge_rows": True}),
        ("path,tags\n0.png,a;b\n1.png,b\n2.png,\n", {}),
        ("path,tags\n0.png,['a' 'b']\n1.png,['b']\n2.png,[]\n", {}),
    ],
)
def test_several_labels_an_image(tmp_path, photos, text, options):
    (tmp_path / "t.csv").write_text(text)
    assert labels_of(tmp_path / "t.csv", **options) == ["a + b", "b", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "is empty"),
        (b"path,label\n", "no rows"),
        (b"path,label,class\n0.png,a,b\n", "'label' or 'class'. Its columns are 'path', 'label', 'class'.*--label-col"),
        (b"left,right\n0.png,1.png\n", "'left' or 'right'.*--image-column"),
        (b"path,colour,size\n0.png,a,b\n", "plainly its labels.*'colour', 'size'"),
        (b"path,label,label\n0.png,a,b\n", "several columns called 'label'"),
        (b"path,label\n0.png,a\n1.png,\n", r"1 image\(s\) have no label, such as 1.png"),
        (b"path,label\n0.png,a\n9.png,b\n", "missing files.*9.png"),
        (b"path,label\n8.png,a\n", "'8.png', which are not in.*--image-root"),
        (b"path,label\n0.png,a\n1.png,a,b\n", "Line 3 .* has 3 cells"),
        (b"path,label\n0.png,a\n1.png,b\n2.png,a b\n", "'a b'.*--label-separator ' '"),
        (b"path,label\n0.png,caf\xe9\n", "UTF-8"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, photos, text, message):
    (tmp_path / "t.csv").write_bytes(text)
    with pytest.raises(LowvitError, match=message):
        labels_of(tmp_path / "t.csv")


def test_flags_name_columns_and_folders(tmp_path, data):
    rows = [("p", "label", "fine", "part"), ("blue/0.png", "x", "a", "Train"), ("red/2.png", "y", "b", "\uff56alid")]
    options = {"image_column": "P", "label_column": ("fine",), "split_column": "part", "image_root": data / "val"}
    assert labels_of(write_csv(tmp_path / "t.csv", rows), **options) == ["b"]
    with pytest.raises(LowvitError, match="--image-column is for tables"):
        labels_of(data, image_column="p")


def test_tables_for_each_split_find_their_own_folders(tmp_path):
    for split, count in ("train", 3), ("val", 2):
        write_images(tmp_path / split, count, classes=None, seed=count)
        write_csv(tmp_path / f"{split}.csv", [("file", "label"), *((f"{n}.png", "ab"[n % 2]) for n in range(count))])
    training, validation = open_splits(DataOptions(tmp_path / "train.csv", val_data=tmp_path / "val.csv"))
    assert (len(training), training.source.root, validation.source.root) == (3, tmp_path / "train", tmp_path / "val")
    assert [split.labels.tolist() for split in open_splits(DataOptions(tmp_path))] == [[0, 1, 0], [0, 1]]


def test_a_run_notices_changed_labels_and_survives_a_removed_row(tmp_path, data, train):
    rows = [("path", "label"), *samples(data / "train")]
    options = "--resume auto --val-data", data / "val"
    run = train(*options, data=write_csv(tmp_path / "t.csv", rows))
    with pytest.raises(LowvitError, match="labels have changed"):
        train(*options, data=write_csv(tmp_path / "t.csv", [*rows[:-1], (rows[-1][0], "blue")]))
    assert summary(train(*options, data=write_csv(tmp_path / "t.csv", rows[:-1]))) == summary(run)


def test_parquet_in_its_other_forms(tmp_path, photos, png):
    assert labels_of(write_parquet(tmp_path / "a.parquet", [png] * 2, labels=[[2, 10], [2]])) == ["10 + 2", "2"]
    pq.write_table(pa.table({"jpg": [png] * 2, "cls": ["b", "a"], "split": ["train", "val"]}), tmp_path / "b.parquet")
    assert labels_of(tmp_path / "b.parquet") == ["a"]
    pq.write_table(pa.table({"file_name": ["images/1.png"], "target": [7]}), tmp_path / "c.parquet")
    assert labels_of(tmp_path / "c.parquet") == ["7"]
    with pytest.raises(LowvitError, match="'fine_label', 'coarse_label'"):
        labels_of(write_parquet(tmp_path / "d.parquet", [png], fine_label=[5], coarse_label=[2]))


def test_an_unlabelled_test_split_and_a_bad_row_of_parquet(tmp_path, png, model_file):
    write_parquet(tmp_path / "train-0.parquet", [png] * 19 + [b"junk"], list(CLASSES), label=[2, 1] * 10)
    write_parquet(tmp_path / "test-0.parquet", [png], list(CLASSES), label=[-1])
    assert list(map(len, open_splits(DataOptions(tmp_path)))) == [18, 2]
    with pytest.raises(LowvitError, match=r"row 19 of .*train-0\.parquet.*--skip-unreadable"):
        lowvit.evaluate(model_file, tmp_path / "train-0.parquet")
    (tmp_path / "test-0.parquet").write_bytes(b"PAR1 cut short")
    with pytest.raises(LowvitError, match=r"Could not read .*test-0\.parquet"):
        open_splits(DataOptions(tmp_path))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_files_of_each_dialect(tmp_path, png, format):
    first, second = (f"{'long/' * 21}{name}" for name in ("é1", "é2"))
    members = [(f"{first}.json", b'{"label": "b", "width": 3}'), (f"{first}.PNG", png), ("x/._1.png", b"junk")]
    members += [(f"{second}.png", png), (f"{second}.cls", b"3\n"), ("README", b"")]
    path = write_tar(tmp_path / "0.tar", members, format)
    assert labels_of(path) == ["b", "3"]
    assert open_validation(DataOptions(path)).read(1).shape == (20, 24, 3)


def test_unclear_and_damaged_tar_files_are_refused(tmp_path, png):
    path = write_tar(tmp_path / "0.tar", [("a.png", png), ("a.seg.png", png), ("a.txt", b"cat")])
    assert labels_of(path, image_column="png", label_column=("txt",)) == ["cat"]
    whole = path.read_bytes()
    flipped = whole.replace(b"a.txt", b"b.txt")  # its header's checksum no longer fits
    spoiled = (whole[:900], "end of data"), (flipped, "or damaged"), (gzip.compress(whole), "gunzip")
    for content, message in (whole, "png, seg.png"), *spoiled:
        path.write_bytes(content)
        with pytest.raises(LowvitError, match=message):
            labels_of(path)
