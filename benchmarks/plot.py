"""The README's plot of quality against size, from the scores that quality.py kept. int8 has its better setting.

python benchmarks/plot.py runs/quality/facebook-dinov2-small runs/quality/microsoft-swin-* --out docs/quality.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from quality import PEERS

MARKS = {"int8": "C1s", "nbits": "C2^", "nncf": "C3D"}


def draw(axes, folder):
    scores = json.loads((folder / "scores.json").read_text())
    points = {name: (own["bytes"] / 1e6, own.get("kl") or 1 - own.get("cosine", 1)) for name, own in scores.items()}
    ours = sorted(point for name, point in points.items() if name not in PEERS.values() and not name.endswith(".onnx"))
    axes.plot(*zip(*ours, strict=True), "C0o-", label="lowvit, in C")
    points[PEERS["int8"]] = min((points[PEERS[name]] for name in ("int8", "int7")), key=lambda point: point[1])
    for peer, mark in MARKS.items():
        axes.plot(*points[PEERS[peer]], mark, label=PEERS[peer])
    error = "KL divergence from float" if "kl" in scores[PEERS["int8"]] else "1 - cosine with float"
    axes.set(title=folder.name.partition("-")[2], xlabel="File (MB)", ylabel=f"{error}: lower is better", yscale="log")
    axes.set_xlim(0, 1.1 * points[PEERS["int8"]][0])
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(alpha=0.3, which="both")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    figure = Figure((4.5 * len(args.folders), 4), layout="constrained")
    for axes, folder in zip(figure.subplots(1, len(args.folders), squeeze=False)[0], args.folders, strict=True):
        draw(axes, folder)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
