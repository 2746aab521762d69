"""Crops a second from the loader on one core, and from `lowvit label`, each beside its yardstick.

python benchmarks/loading.py PHOTOS [--teacher MODEL]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from torchvision.transforms import functional as TF

import lowvit
from lowvit.data.batches import Reader, TrainingBatches, inference_batch
from lowvit.data.crops import BOX_UNIT, CropOptions
from lowvit.data.labels.store import Store
from lowvit.data.order import Order
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.models.card import Preprocessing
from lowvit.training.labelling import LabelOptions, label

CPU = torch.device("cpu")

STUDENT = Preprocessing((224, 224), (0.5,) * 3, (0.5,) * 3)


def compare(title, crops, ours, theirs, rounds):
    def rate(work):
        start = time.perf_counter()
        work()
        return crops / (time.perf_counter() - start)

    rates = [(rate(ours), rate(theirs)) for _ in range(rounds)]
    ratios = [a / b for a, b in rates]
    own, other = (statistics.median(column) for column in zip(*rates, strict=True))
    print(
        f"{title}: {own:.1f} against {other:.1f} crops/s, "
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    )


def pil_batch(images, store, picked):
    """The same work as PIL loaders do it, ending in normalised floats."""
    views = []
    for index, _ in picked:
        image, records = Image.open(images.source.root / images.name(index)).convert("RGB"), store.records(index)
        for box, flip in zip(records["box"] / BOX_UNIT * (image.size[::-1] * 2), records["flip"], strict=True):
            view = TF.resized_crop(image, *box.round().astype(int), STUDENT.size)
            views.append(TF.normalize(TF.to_tensor(TF.hflip(view) if flip else view), STUDENT.mean, STUDENT.std))
        store.codec.decode(records)
    return torch.stack(views)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--teacher", default="deit_tiny_patch16_224", help="a timm name; its weights are random")
    parser.add_argument("--images", type=int, default=96)
    args = parser.parse_args()
    data, teacher = DataOptions(args.data), lowvit.load(args.teacher, pretrained=False)
    images, size = open_splits(data)[0].sample(args.images, 0), inference_batch(teacher.card.preprocessing, CPU)
    crops, batch = 4 * len(images), torch.randn(size, 3, *teacher.card.preprocessing.size)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(3)]
        fresh = iter(folders)
        compare(
            "label, against the teacher's bare forward pass",
            crops,
            lambda: label(teacher, "", images, next(fresh), LabelOptions(), CropOptions(), data, CPU),
            lambda: [teacher(batch) for _ in range(crops // size)],
            len(folders),
        )
        torch.set_num_threads(1)
        store, steps = Store(folders[0], images), range(crops // 32)
        order = Order(len(images), 32, 0, 4, steps)
        batches = TrainingBatches(Reader(images, data), order, store, STUDENT)
        compare(
            "loader, against PIL",
            crops,
            lambda: [len(batches(step)) for step in steps],
            lambda: [len(pil_batch(images, store, order.share(step, 0, 1))) for step in steps],
            5,
        )


if __name__ == "__main__":
    main()
