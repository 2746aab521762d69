"""Rebuild the tables of short trainings. Finished runs in --out are reused, so it can be stopped and started again.

python benchmarks/accuracy.py --out RUNS --small-vit MODEL --fashion DIR --cifar DIR [ROW...]

A ROW is a pattern such as 'gradients-*'. Rows named oscillation-* train on one slice of the training images and score
on another. They never open the validation folder.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

TRAINED, SCORED = 19200, 3000  # images in the slices
SMALL = "--model {small_vit} --data {fashion} --wbits 2 --abits 2 --compile"
DINO = "--model {out}/dinov2-float-0/last.safetensors --data {cifar} --wbits 4 --abits 4 --compile --epochs 2"
# Each row's flags, and its number of seeds. Of a repeated flag, the last counts.
ROWS = {
    "dinov2-float": ("--model facebook/dinov2-small --img-size 56 --data {cifar} --epochs 2", 1),
    "small-w2a2": (f"{SMALL} --epochs 10", 1),
}
for name, flags in {"rounded": "", "exact": "--exact-gradients"}.items():
    ROWS[f"gradients-small-{name}"] = f"{SMALL} --epochs 1 --lr 1.3e-3 {flags}", 3
    ROWS[f"gradients-dinov2-{name}"] = f"{DINO} --lr 3.9e-6 {flags}", 2
for name, flags in {"none": "", "reg": "--reg", "freeze": "--freeze-above 0.02"}.items():
    ROWS[f"oscillation-{name}"] = f"{SMALL} --data {{out}}/slice --epochs 4 {flags}", 1


def cut_slice(source, target):
    paths = sorted((source.resolve() / "train").glob("*/*"))
    random.Random(0).shuffle(paths)
    for index, path in enumerate(paths[: TRAINED + SCORED]):
        link = target / ("train" if index < TRAINED else "val") / path.parent.name / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)


def flags_of(name, args):
    flags = {}
    for option in f" {ROWS[name][0]}".split(" --")[1:]:
        flag, *values = option.split()
        flags[flag] = [value.format(**vars(args)) for value in values]
    return flags


def result(name, seed, args):
    out = args.out / f"{name}-{seed}"
    summary, metrics = out / "summary.json", out / "metrics.jsonl"
    if not summary.exists() or (found := json.loads(summary.read_text()))["step"] < found["steps"]:
        flags = flags_of(name, args) | {"seed": [str(seed)], "out": [out]}
        words = [word for flag, values in flags.items() for word in (f"--{flag}", *values)]
        threads = {"OMP_NUM_THREADS": str(max(os.cpu_count() // args.jobs, 1))}
        command = [sys.executable, "-m", "lowvit", "train", "--resume", "auto", *words]
        subprocess.run(command, check=True, stdout=sys.stderr, env=threads | dict(os.environ))
    found = json.loads(summary.read_text())
    rows = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    oscillating = [None, *(100 * row["oscillating"] for row in rows if "oscillating" in row)][-1]
    top1 = [found["scores"].get(key, {}).get("top1") for key in ("reference", "start", "last")]
    return *top1, found["scores"]["last"].get("kl"), oscillating, found["seconds"]


def cell(values, digits):
    if values[0] is None:
        return ""
    spread = f" ({min(values):.{digits}f}-{max(values):.{digits}f})" if len(set(values)) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"])
    parser.add_argument("--out", type=Path, required=True)
    for name in "--small-vit", "--fashion", "--cifar":
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="at most this many for a row")
    parser.add_argument("--jobs", type=int, default=1, help="runs side by side, sharing the cores")
    args = parser.parse_args()
    if args.fashion and not (args.out / "slice").exists():
        cut_slice(args.fashion, args.out / "slice")
    names = [name for name in ROWS if any(fnmatchcase(name, pattern) for pattern in args.rows)]
    print("| Row | Seeds | Float | Calibrated | Last | KL | Oscillating (%) | Training (s) |\n" + "|---" * 8 + "|")
    stages = [[n for n in names if n == "dinov2-float"], names]  # other rows start from that one
    with ThreadPoolExecutor(args.jobs) as pool:
        for stage in stages:
            runs = {
                n: [pool.submit(result, n, seed, args) for seed in range(min(ROWS[n][1], args.seeds))] for n in stage
            }
            results = {name: [run.result() for run in seeds] for name, seeds in runs.items()}
    for name, found in results.items():
        cells = map(cell, zip(*found, strict=True), (2, 2, 2, 4, 2, 0))
        print(f"| {name} | {len(found)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
