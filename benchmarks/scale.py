"""Start-up time and memory of the data path, on a generated folder and label store.

python benchmarks/scale.py SCRATCH_FOLDER [COUNT...]
"""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from lowvit.data.batches import Reader, TrainingBatches
from lowvit.data.labels import store
from lowvit.data.labels.manifest import VERSION, Manifest
from lowvit.data.order import Order
from lowvit.data.prefetch import prefetch
from lowvit.data.sources.folders import scan
from lowvit.data.sources.options import DataOptions
from lowvit.models.card import Preprocessing

CLASSES, CROPS, BATCH = 1000, 4, 256


def generate(root, count):
    for number in range(CLASSES):
        folder = root / "train" / f"n{number:08}"
        folder.mkdir(parents=True)
        Image.new("RGB", (16, 16)).save(folder / "0.bmp")
        for copy in range(1, count // CLASSES):
            os.link(folder / "0.bmp", f"{folder}/n{number:08}_{copy}.bmp")
    images = scan(root / "train")
    fields = dict.fromkeys(field.name for field in dataclasses.fields(Manifest))
    fields |= {"num_classes": CLASSES, "label_type": "marginal_smoothing_k5", "crops": CROPS, "upright": True}
    fields |= {"teacher": "", "teacher_digest": "", "classes": [], "temperature": 1.0, "version": VERSION}
    manifest = Manifest(**fields | {"images": len(images), "fingerprint": images.fingerprint()})
    for shard in store.start(root / "labels", manifest, images):
        records = np.zeros((len(shard.members), CROPS), manifest.codec.dtype)
        records["box"][..., 2:] = 65535
        shard.write(records)


def private_mib(process):
    """Memory of its own, which leaves out pages shared with a parent and mapped files that the system can drop."""
    return sum(region.private_dirty for region in process.memory_maps()) / 2**20


def measure(root, workers):
    me, start = psutil.Process(), time.perf_counter()
    before = me.memory_info().rss
    images = scan(root / "train")
    labels = store.Store(root / "labels", images)
    preprocessing = Preprocessing((16, 16), (0.5,) * 3, (0.5,) * 3)
    batches = TrainingBatches(Reader(images, DataOptions(root)), Order(len(images), BATCH, 0), labels, preprocessing)
    index_mib, epoch, sizes = (me.memory_info().rss - before) / 2**20, len(images) // BATCH, []
    # Twenty steps from each of ten epochs, which touch the index and the store all over.
    steps = [number * epoch + step for number in range(10) for step in range(21)]
    for done, _ in enumerate(prefetch(batches, steps, workers), 1):
        if done == 1:
            seconds = time.perf_counter() - start
        if done in (60, 200):
            sizes.append(max(map(private_mib, me.children())))
    print(f"| {len(images):,} | {workers} | {seconds:.1f} | {index_mib:.0f} | {sizes[0]:.0f} | {sizes[1]:.0f} |")


if __name__ == "__main__":
    if sys.argv[1] == "--measure":
        measure(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        print("| Images | Workers | Seconds to first batch | Index (MiB) | A worker in epoch 3 (MiB) | In epoch 10 |")
        print("|---" * 6 + "|", flush=True)
        for count in map(int, sys.argv[2:] or (130_000, 1_300_000)):
            root = Path(sys.argv[1], str(count))
            if not root.exists():
                generate(root, count)
            for workers in "1", "4":
                subprocess.run([sys.executable, "-W", "ignore", __file__, "--measure", root, workers], check=True)
