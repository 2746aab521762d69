"""The images of a folder of splits and classes, written again as tables and shards."""

import csv
import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from lowvit.data.sources.folders import scan
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_validation


def named_labels(images):
    return [" + ".join(images.classes[n] for n in row if n >= 0) for row in images.labels.reshape(len(images), -1)]


def labels_of(path, **options):
    return named_labels(open_validation(DataOptions(path, **options)))


def samples(folder):
    """Each image's path and class, in the order that lowvit reads them."""
    images = scan(folder)
    return [(folder / images.name(i), images.classes[images.labels[i]]) for i in range(len(images))]


def write_csv(path, rows, **format):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=format.pop("encoding", "utf-8")) as file:
        csv.writer(file, **format).writerows(rows)
    return path


def write_parquet(path, images, names=None, rows_in_group=10, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"image": [{"bytes": content, "path": None} for content in images], **columns})
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)} if names else None)
    pq.write_table(table, path, row_group_size=rows_in_group)
    return path


def write_tar(path, members, format=tarfile.USTAR_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5 if format == tarfile.PAX_FORMAT else 1
            tar.addfile(info, io.BytesIO(content))
    return path


def as_kind(kind, data, out, classes, per_file=20, rows_in_group=10):
    """Returns what to give as --data."""
    splits = {split: samples(data / split) for split in ("train", "val")}
    if kind == "csv":
        rows = [(path, label, split) for split in splits for path, label in splits[split]]
        return write_csv(out / "images.csv", [("path", "label", "split"), *rows])
    for split, listed in splits.items():
        for start in range(0, len(listed), per_file):
            some = [(path.read_bytes(), classes.index(label), path.suffix) for path, label in listed[start:][:per_file]]
            if kind == "parquet":
                contents, labels, _ = zip(*some, strict=True)
                write_parquet(out / f"data/{split}-{start:08}.parquet", contents, classes, rows_in_group, label=labels)
            else:
                pairs = (((f"{n}{end}", image), (f"{n}.cls", b"%d" % c)) for n, (image, c, end) in enumerate(some))
                write_tar(out / f"set-{split}-{start:08}.tar", [member for pair in pairs for member in pair])
    return out
