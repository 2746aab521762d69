"""Plot each run's error on its validation images against the images that it has seen.

python benchmarks/curves.py "DINOv2-S, W4A4=RUN" ... --out docs/training.png
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from lowvit.training.run.metrics import read_metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="TITLE=RUN")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for title, _, folder in (run.rpartition("=") for run in args.runs):
        rows = [row for row in read_metrics(Path(folder)) if row["kind"] == "validation"]
        errors = [row["kl"] if "kl" in row else 1 - row["cosine"] for row in rows]
        label = f"{title}: {'KL' if 'kl' in rows[0] else '1 - cosine'} from {errors[0]:.3f} to {errors[-1]:.3f}"
        axes.plot([row["samples"] for row in rows], [100 * error / errors[0] for error in errors], "o-", label=label)
    axes.set(xlabel="Images seen", ylabel="Error (% of the calibrated model's)", xlim=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", frameon=False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
