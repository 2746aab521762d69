"""Folders beside CSV, Parquet and tar: the start on a million rows, and the loader's rate on real images.

python benchmarks/sources.py start SCRATCH [--rows 1000000]
python benchmarks/sources.py rate SCRATCH --data DIR [--size 224]

DIR has train and val folders of classes.
"""

import argparse
import io
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from PIL import Image

from lowvit.data.batches import Reader, TrainingBatches
from lowvit.data.crops import CropOptions
from lowvit.data.order import Order
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.models.card import Preprocessing

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from layouts import as_kind, write_csv, write_parquet, write_tar

CLASSES, PER_FILE, ROWS_IN_GROUP, BATCH = 1000, 10_000, 100, 256  # Hugging Face writes images in groups of 100
KINDS = "folders", "csv", "parquet", "tar"


def generate(root, rows):
    Image.effect_noise((16, 16), 50).save(content := io.BytesIO(), "PNG")
    png, names = content.getvalue(), [f"n{number:08}" for number in range(CLASSES)]
    paths = [(f"folders/{name}/{name}_{copy}.png", name) for name in names for copy in range(rows // CLASSES)]
    for path, name in paths:
        if path.endswith("_0.png"):
            (root / path).parent.mkdir(parents=True)
            (root / path).write_bytes(png)
        else:
            os.link(root / f"folders/{name}/{name}_0.png", root / path)
    write_csv(root / "csv.csv", [("path", "label"), *paths])
    labels = [number % CLASSES for number in range(PER_FILE)]
    images = [png + b"%d" % number for number in range(PER_FILE)]  # or Parquet would store one
    members = [m for n, c in enumerate(labels) for m in ((f"{n:08}.png", png), (f"{n:08}.cls", b"%d" % c))]
    for first in (
        write_parquet(root / "parquet/0.parquet", images, names, ROWS_IN_GROUP, label=labels),
        write_tar(root / "tar/0.tar", members),
    ):
        for number in range(1, rows // PER_FILE):
            shutil.copyfile(first, first.with_stem(str(number)))


def loader(data, side, batch):
    options = DataOptions(data)
    images, view = open_splits(options)[0], Preprocessing((side, side), (0.5,) * 3, (0.5,) * 3)
    cropper = CropOptions().for_images(images, view.size)
    return TrainingBatches(Reader(images, options), Order(len(images), batch, 0), cropper, view)


def first_batch(data):
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    (batches := loader(data, 16, BATCH))(0)
    seconds = time.perf_counter() - start
    for step in range(1, 100):
        batches(step)
    peak, kept = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, psutil.Process().memory_info().rss
    sizes = " | ".join(str(size >> 20) for size in (kept - before, peak - before, peak))
    print(f"| {data.stem} | {seconds:.1f} | {sizes} |")


def starts(scratch, rows):
    if not (root := scratch / str(rows)).exists():
        subprocess.run([sys.executable, __file__, "generate", root, "--rows", str(rows)], check=True)
    print("| Kind | Seconds to the first batch | MiB added after 100 | At the peak | The process's peak |", flush=True)
    for kind in KINDS:
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        data = root / ("csv.csv" if kind == "csv" else kind)
        subprocess.run([sys.executable, __file__, "first-batch", data], check=True, stderr=subprocess.DEVNULL)


def rates(scratch, data, side, rounds=5):
    classes = sorted({folder.name for folder in data.glob("*/*") if folder.is_dir()})
    made = {k: as_kind(k, data.resolve(), scratch / data.name / k, classes, PER_FILE, ROWS_IN_GROUP) for k in KINDS[1:]}
    loaders = {kind: loader(path, side, 32) for kind, path in ({"folders": data} | made).items()}
    loaders["parquet, first epoch"], steps = loaders["parquet"], loaders["folders"].order.images // 32
    found = {kind: [] for kind in loaders}
    for _ in range(rounds):
        for kind, batches in reversed(loaders.items()):
            if "first" in kind:
                shutil.rmtree(scratch / "cache", ignore_errors=True)
            start = time.perf_counter()
            for step in range(steps):
                batches(step)
            found[kind].append(32 * steps / (time.perf_counter() - start))
    for kind, own in found.items():
        shares = [a / b for a, b in zip(own, found["folders"], strict=True)]
        spread = f"{min(shares):.2f}-{max(shares):.2f}"
        print(f"{kind}: {statistics.median(own):.0f} crops/s, {statistics.median(shares):.2f} of folders ({spread})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("start", "rate", "generate", "first-batch"), help="start runs the last two")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--size", type=int, default=224)
    args = parser.parse_args()
    if args.what in ("start", "rate"):
        os.environ["XDG_CACHE_HOME"] = str(args.scratch / "cache")
    {
        "start": lambda: starts(args.scratch, args.rows),
        "rate": lambda: rates(args.scratch, args.data, args.size),
        "generate": lambda: generate(args.scratch, args.rows),
        "first-batch": lambda: first_batch(args.scratch),
    }[args.what]()


if __name__ == "__main__":
    main()
