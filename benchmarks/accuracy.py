"""Rebuild the tables of short trainings. Finished runs in --out are reused, so it can be stopped and started again.

python benchmarks/accuracy.py --out RUNS --small-vit MODEL --fashion DIR --cifar DIR [ROW...]

A ROW is a pattern such as 'small-w2*'. Rows named search-* and ablate-* train on one slice of the training images
and score on another. They never open the validation folder.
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

# Images to train on and to score, cut from each training folder.
SLICES = {"fashion": (12800, 6000), "cifar": (1600, 1000)}
SMALL = "--model {small_vit} --data {fashion} --epochs 1"
SMALL_SLICE = "--model {small_vit} --data {out}/fashion-slice --epochs 1"
DINO = "--model {out}/dinov2-float-0/last.safetensors --data {cifar} --epochs 2"
DINO_SLICE = "--model {out}/dinov2-float-0/last.safetensors --data {out}/cifar-slice --epochs 1"
W2A2, W4A4 = "--wbits 2 --abits 2", "--wbits 4 --abits 4"
# The tasks on which lowvit meets Brevitas: the flags for all the data and for a slice, the width, the number of seeds,
# and the learning rates that each tries.
CONTESTS = {
    "small-w4a4": (SMALL, SMALL_SLICE, 4, 3, {"lowvit": "5e-5 1.5e-4 4.5e-4", "brevitas": "5e-5 1.5e-4 4.5e-4"}),
    "small-w2a2": (
        SMALL,
        SMALL_SLICE,
        2,
        3,
        {"lowvit": "2e-4 6e-4 1.8e-3 5.4e-3", "brevitas": "2e-4 6e-4 1.8e-3 5.4e-3"},
    ),
    "dinov2-w4a4": (DINO, DINO_SLICE, 4, 1, {"lowvit": "1e-6 3e-6 1e-5 3e-5", "brevitas": "3e-6 1e-5 3e-5 1e-4"}),
}
TRAINING_ABLATIONS = {
    "base": "",
    "no-features": "--feature-weight 0",
    "one-rate": "--step-lr 6e-4 --lr 6e-4",
    "step-rate-high": "--step-lr 0.015",
    "reg": "--reg",
    "reg-strong": "--reg --reg-weight 1",
    "freeze": "--freeze-above 0.02",
    "l1-scaling": "--scale-step-grads",
    "stepped-down": "--model {out}/search-small-w4a4-lowvit-1.5e-4-0",
}
CALIBRATION_ABLATIONS = {
    "default": "",
    "ranges": "--calib ranges",
    "thorough": "--calib thorough",
    "no-rotate": "--no-rotate",
    "plain-softmax": "--softmax plain",
    "gelu-offsets": "--offsets gelu",
    "token-steps": "--input-steps token",
    "tensor-steps": "--weight-steps tensor --attention-steps tensor",
}
# Each row's flags, and its number of seeds. A row with --bits runs Brevitas. Of a repeated flag, the last counts.
ROWS = {
    "dinov2-float": ("--model facebook/dinov2-small --img-size 56 --data {cifar} --epochs 2", 1),
    "small-w3a3": (f"{SMALL} --wbits 3 --abits 3", 1),
    "small-learned": (f"{SMALL} --wbits 3 --abits 3 --learn-widths layer", 1),
}
for task, (whole, part, bits, seeds, rates) in CONTESTS.items():
    for tool, widths in ("lowvit", f"--wbits {bits} --abits {bits}"), ("brevitas", f"--bits {bits}"):
        ROWS |= {f"search-{task}-{tool}-{lr}": (f"{part} {widths} --lr {lr}", 1) for lr in rates[tool].split()}
        ROWS[f"{task}-{tool}"] = f"{whole} {widths}", seeds
for name, flags in {"rounded": "--compile", "exact": "--compile --exact-gradients"}.items():
    ROWS[f"gradients-small-{name}"] = f"{SMALL} {W2A2} {flags}", 3
    ROWS[f"gradients-dinov2-{name}"] = f"{DINO} {W4A4} {flags}", 2
ROWS |= {
    f"ablate-train-{name}": (f"{SMALL_SLICE} {W2A2} --lr 5.8e-4 {flags}", 1)
    for name, flags in TRAINING_ABLATIONS.items()
}
ROWS |= {
    f"ablate-calib-{name}": (f"{SMALL_SLICE} {W2A2} --epochs 0 {flags}", 1)
    for name, flags in CALIBRATION_ABLATIONS.items()
}


def cut_slice(source, target, counts):
    paths = sorted((source.resolve() / "train").glob("*/*"))
    for index, path in enumerate(random.Random(0).sample(paths, sum(counts))):
        link = target / ("train" if index < counts[0] else "val") / path.parent.name / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)


def flags_of(name, args):
    flags = {}
    for option in f" {ROWS[name][0]}".split(" --")[1:]:
        flag, *values = option.split()
        flags[flag] = [value.format(**vars(args)) for value in values]
    if "bits" in flags and "lr" not in flags:  # Brevitas has no default, so it takes the best rate of its search
        searched = {row: result(row, 0, args)[2] for row in ROWS if row.startswith(f"search-{name}-")}
        flags["lr"] = flags_of(max(searched, key=searched.get), args)["lr"]
    return flags


def result(name, seed, args):
    out = args.out / f"{name}-{seed}"
    summary, metrics = out / "summary.json", out / "metrics.jsonl"
    if not summary.exists() or (found := json.loads(summary.read_text()))["step"] < found["steps"]:
        flags = flags_of(name, args) | {"seed": [str(seed)], "out": [out]}
        rival, ours = [Path(__file__).with_name("train_brevitas.py")], ["-m", "lowvit", "train", "--resume", "auto"]
        if "fashion-slice" in ROWS[name][0] and "wbits" in flags:
            flags["compile"] = []  # these short runs share their kernels
        words = [word for flag, values in flags.items() for word in (f"--{flag}", *values)]
        threads = {"OMP_NUM_THREADS": str(max(os.cpu_count() // args.jobs, 1))}
        command = [sys.executable, *(rival if "bits" in flags else ours), *words]
        subprocess.run(command, check=True, stdout=sys.stderr, env=threads | dict(os.environ))
    found = json.loads(summary.read_text())
    rows = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    oscillating = [None, *(100 * row["oscillating"] for row in rows if "oscillating" in row)][-1]
    top1 = [found["scores"].get(key, {}).get("top1") for key in ("reference", "start", "last")]
    return *top1, found["scores"]["last"]["loss"], oscillating, found["seconds"]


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
    for name, counts in SLICES.items():
        if vars(args)[name] and not (args.out / f"{name}-slice").exists():
            cut_slice(vars(args)[name], args.out / f"{name}-slice", counts)
    names = [name for name in ROWS if any(fnmatchcase(name, pattern) for pattern in args.rows)]
    print("| Row | Seeds | Float | Calibrated | Last | Loss | Oscillating (%) | Training (s) |\n" + "|---" * 8 + "|")
    # Later stages start from the float model, or use what the searches found.
    stages = [[n for n in names if n == "dinov2-float"], [n for n in names if n.startswith("search-")], names]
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
