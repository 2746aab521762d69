"""Rebuild the accuracy tables. Finished runs in --out are reused, so it can be stopped and started again.

python benchmarks/accuracy.py --out RUNS --small-vit MODEL --fashion DIR --cifar DIR --photos DIR [ROW...]

A ROW is a pattern such as 'small-w2*'. Rows named tune-* and ablate-* score on a held-out tenth of the training
images, and never open the validation folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

VIT_B = "--model google/vit-base-patch16-224 --data {photos} --epochs 0"
SMALL = "--model {small_vit} --data {fashion} --epochs 1"
TUNE = "--model {small_vit} --data {out}/fashion-train --epochs 1 --wbits 2 --abits 2"
ABLATE = "--model {small_vit} --data {out}/fashion-train --epochs 0 --wbits 2 --abits 2"
# Each row's flags, and its number of seeds.
ROWS = {
    "vit-b-w4a4": (f"{VIT_B} --wbits 4 --abits 4", 1),
    "vit-b-w4a8": (f"{VIT_B} --wbits 4 --abits 8", 1),
    "vit-b-w8a8": (f"{VIT_B} --wbits 8 --abits 8", 1),
    "small-w4a4": (f"{SMALL} --wbits 4 --abits 4", 3),
    "small-w3a3": (f"{SMALL} --wbits 3 --abits 3", 1),
    "small-w2a2": (f"{SMALL} --wbits 2 --abits 2", 3),
    "small-w2a2-reg": (f"{SMALL} --wbits 2 --abits 2 --reg", 1),
    "small-w2a2-freeze": (f"{SMALL} --wbits 2 --abits 2 --freeze-above 0.02", 1),
    "small-w2a2-reg-freeze": (f"{SMALL} --wbits 2 --abits 2 --reg --freeze-above 0.02", 1),
    "small-learned": (f"{SMALL} --wbits 3 --abits 3 --learn-widths layer", 1),
    "dinov2-float": ("--model facebook/dinov2-small --img-size 56 --data {cifar} --epochs 2", 1),
    "dinov2-w4a4": ("--model {out}/dinov2-float-0/last.safetensors --data {cifar} --epochs 2 --wbits 4 --abits 4", 1),
    "tune-default": (TUNE, 1),
    "tune-lr": (f"{TUNE} --lr 1.5e-3", 1),
    "ablate-default": (ABLATE, 1),
    "ablate-ranges": (f"{ABLATE} --calib ranges", 1),
    "ablate-thorough": (f"{ABLATE} --calib thorough", 1),
    "ablate-no-rotate": (f"{ABLATE} --no-rotate", 1),
    "ablate-plain-softmax": (f"{ABLATE} --softmax plain", 1),
    "ablate-gelu-offsets": (f"{ABLATE} --offsets gelu", 1),
    "ablate-tensor-steps": (f"{ABLATE} --weight-steps tensor --attention-steps tensor", 1),
}


def result(out, flags, seed):
    path = out / "summary.json"
    if not path.exists() or (found := json.loads(path.read_text()))["step"] < found["steps"]:
        command = [
            sys.executable,
            "-m",
            "lowvit",
            "train",
            *flags,
            "--seed",
            str(seed),
            "--resume",
            "auto",
            "--out",
            out,
        ]
        subprocess.run(command, check=True, stdout=sys.stderr)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    oscillating = [100 * row["oscillating"] for row in rows if "oscillating" in row]
    scores = json.loads(path.read_text())["scores"]
    return [scores.get(key, {}).get("top1") for key in ("reference", "start", "last")] + (oscillating[-1:] or [None])


def cell(values):
    if values[0] is None:
        return ""
    return f"{statistics.mean(values):.2f}" + (
        f" ({min(values):.2f}-{max(values):.2f})" if len(set(values)) > 1 else ""
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"])
    parser.add_argument("--out", type=Path, required=True)
    for name in "--small-vit", "--fashion", "--cifar", "--photos":
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="at most this many for a row")
    args = parser.parse_args()
    if args.fashion and not (args.out / "fashion-train").exists():
        (args.out / "fashion-train").mkdir(parents=True)
        (args.out / "fashion-train/train").symlink_to(args.fashion.resolve() / "train")
    print("| Row | Seeds | Float | Calibrated | Last | Oscillating (%) |\n" + "|---" * 6 + "|")
    for name, (line, seeds) in ROWS.items():
        if any(fnmatchcase(name, pattern) for pattern in args.rows):
            flags = [word.format(**vars(args)) for word in line.split()]
            results = [result(args.out / f"{name}-{seed}", flags, seed) for seed in range(min(seeds, args.seeds))]
            print(f"| {name} | {len(results)} | {' | '.join(map(cell, zip(*results, strict=True)))} |", flush=True)


if __name__ == "__main__":
    main()
