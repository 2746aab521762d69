"""A classifier's drop in top-1 over several views of each validation photo, beside what its KL divergence foretells.

python benchmarks/drop.py swin FILE... --photos DIR [--views 8]

One view of 500 photos cannot show a point. Each view puts other photos near a tie, so their mean is steadier.
The intervals are over photos. Choose nothing by these figures: use harm.py.
"""

import argparse
from pathlib import Path

import torch
from harm import MODELS, run
from torch.nn import functional as F

import lowvit
from lowvit.analysis.search.goal import POINTS_PER_KL
from lowvit.data.batches import centre_views
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_validation
from lowvit.tasks.classes import Classes

MOST_SHIFT = 16  # pixels


def view(images, number):
    """The first is the usual centre. The others are shifted, and every second is mirrored."""
    if not number:
        return images
    top, left = torch.randint(2 * MOST_SHIFT + 1, (2,), generator=torch.Generator().manual_seed(number)).tolist()
    padded = F.pad(images.flip(3) if number % 2 else images, (MOST_SHIFT,) * 4, "reflect")
    return padded[..., top : top + images.shape[2], left : left + images.shape[3]].contiguous()


def interval(by_photo):
    return f"{by_photo.mean():.2f} ± {1.96 * by_photo.std() / len(by_photo) ** 0.5:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--views", type=int, default=8)
    args = parser.parse_intermixed_args()
    model, data, task = lowvit.load(MODELS.get(args.model, args.model)), DataOptions(args.photos), Classes()
    photos = relabel(open_validation(data), model.card)
    images, labels = centre_views(photos, model.card.preprocessing, data, torch.device("cpu"))
    others, rows = {path: lowvit.load(path) for path in args.files}, {path: [] for path in args.files}
    print("| File | Views | Drop | Foretold | Changed answers (%) |\n" + "|---" * 5 + "|")
    for number in range(args.views):
        wanted = run(model, shown := view(images, number))
        right = task.measure(wanted, None, labels)["top1"]
        for path, other in others.items():
            found = task.measure(run(other, shown), wanted, labels)
            figures = right - found["top1"], POINTS_PER_KL * found["kl"].float(), 100 - found["agreement"]
            rows[path].append(torch.stack(figures))
            cells = map(interval, torch.stack(rows[path]).mean(0))
            print(f"| {path} | {number + 1} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
