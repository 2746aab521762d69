"""Rebuild the demo's images from Debian's package dataset-fashion-mnist."""

import gzip
import subprocess
from pathlib import Path

import numpy as np

CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot"]
SPLITS = {"train": ("train", 8000), "val": ("t10k", 2000)}


def read(name, header):
    listing = subprocess.check_output(["dpkg", "-L", "dataset-fashion-mnist"], text=True).split()
    path = next(Path(line) for line in listing if name in line)
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


arrays = {"classes": np.array(CLASSES)}
for split, (prefix, count) in SPLITS.items():
    arrays[split] = read(f"{prefix}-images", 16).reshape(-1, 28, 28)[:count]
    arrays[f"{split}_labels"] = read(f"{prefix}-labels", 8)[:count]
np.savez_compressed(Path(__file__).parent.parent / "src/lowvit/cli/fashion/subset.npz", **arrays)
