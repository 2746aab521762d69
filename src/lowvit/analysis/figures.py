"""The report's charts, as PNG data URLs."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lowvit.analysis.analyze import Analysis
from lowvit.analysis.run import Run
from lowvit.analysis.search import frontier
from lowvit.analysis.search.record import Record
from lowvit.ops import functional as fn
from lowvit.quant.layers import EDGE_ROLES, quantized_weights

STYLE: Any = {
    "text.parse_math": False,  # a run's name is text, whatever it holds
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=["#1f66b3", "#d9730d", "#2e8b57", "#a23b8f", "#6b6b6b", "#b8a000"]),
    "legend.frameon": False,
}
Chart = tuple[str, str]  # a caption and an image


def _axes(x: str, y: str, height: float = 2.9) -> Axes:
    return Figure(figsize=(4.6, height), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def _chart(caption: str, axes: Axes, legend: bool = False) -> Chart:
    if legend:  # labels are passed, because matplotlib hides those that start with an underscore
        axes.legend(axes.get_lines(), [str(line.get_gid()) for line in axes.get_lines()], fontsize=8)
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=170)  # type: ignore[union-attr]
    return caption, "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def _series(run: Run, kind: str, key: str) -> tuple[list[float], list[float]]:
    rows = [row for row in run.metrics if row["kind"] == kind and key in row]
    return [row["epoch"] for row in rows], [row[key] for row in rows]


def _curve(runs: list[Run], kind: str, key: str, label: str) -> Axes:
    axes = _axes("Epoch", label)
    for index, run in enumerate(runs):  # a run keeps its colour in a chart that another is missing from
        if (series := _series(run, kind, key))[0]:
            axes.plot(*series, color=f"C{index}", marker="o" if kind == "validation" else "", ms=4, gid=run.name)
    return axes


def curves(runs: list[Run]) -> Iterator[Chart]:
    if not any(run.summary["step"] for run in runs):
        return
    task, column = runs[0].task, runs[0].column
    divergence = task.divergence_score, task.divergence_title
    # A run that learns from true labels, or an old one, has only its loss.
    has_divergence = any(_series(run, "train", task.divergence_score)[0] for run in runs)
    for kind, (key, label), where in (
        ("train", divergence if has_divergence else ("loss", "Loss"), "training"),
        ("validation", divergence, "validation"),
    ):
        if (axes := _curve(runs, kind, key, label)).get_lines():
            axes.set_ylim(0, 1.05 * axes.dataLim.ymax or None)
            yield _chart(f"{label} in {where}", axes, legend=len(runs) > 1)
    axes = _curve(runs, "validation", task.headline, column.label)
    if len(runs) == 1 and (reference := runs[0].scores.get("reference")):
        name = "float" if runs[0].summary["reference_is_float"] else "given model"
        axes.axhline(reference[task.headline], color="#6b6b6b", ls="--", lw=1, gid=name)
    yield _chart(f"{column.title} in validation", axes, legend=len(axes.get_lines()) > 1)


def trade_off(runs: list[Run]) -> Chart:
    axes = _axes("Size (MB)", runs[0].column.label)
    for index, run in enumerate(runs):
        axes.plot(run.megabytes, run.headline, "o", gid=run.name)
        if run.drop:
            axes.vlines(run.megabytes, run.headline - run.drop.margin, run.headline + run.drop.margin, f"C{index}")
    axes.set_xlim(0, 1.1 * max(run.megabytes for run in runs))
    return _chart("Accuracy against size", axes, legend=True)


def search_frontier(record: Record) -> Chart:
    points, limit = frontier.points(record), record.goal.limit
    axes = _axes("Size (MB)", frontier.quality_title(record), height=3.3)
    for index, kind in enumerate(("trial", "int8", "float", "draft", "refit")):
        if own := [point for point in points if point.kind == kind]:
            sizes, values = [p.bytes / 1e6 for p in own], np.array([frontier.quality(record, p.drop.size) for p in own])
            margins = np.array([point.drop.margin for point in own])
            axes.plot(
                sizes, values, "o-" if kind in ("trial", "draft") else "o", color=f"C{index}", ms=4, lw=1, gid=kind
            )
            axes.vlines(sizes, values - margins, values + margins, f"C{index}", lw=1)
    chosen = next(point for point in points if point.note == "chosen")
    axes.plot(chosen.bytes / 1e6, frontier.quality(record, chosen.drop.size), "ko", ms=11, mfc="none", gid="chosen")
    axes.axhline(frontier.quality(record, limit), color="#6b6b6b", ls="--", lw=1, gid="limit")
    # The narrowest trials lose so much that they would flatten the rest.
    worst = max(4 * limit, 2 * chosen.drop.size)
    axes.set_ylim(frontier.quality(record, worst), frontier.quality(record, -worst / 20))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    return _chart("Size against quality", axes, legend=True)


def sensitivity(analysis: Analysis, divergence: str) -> Iterator[Chart]:
    def rows(view: str) -> list[Any]:
        return [row for row in analysis["sensitivity"] if row["view"] == view]

    for view in "kind", "block":
        axes = _axes(f"{divergence} from float", "", max(2.9, 0.18 * len(rows(view))))
        axes.barh([row["name"] for row in rows(view)], [row["kl"] for row in rows(view)])
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.invert_yaxis()
        yield _chart(f"Each {view} quantized alone", axes)
    if heads := rows("head"):
        names = list(dict.fromkeys(row["name"] for row in heads))
        grid = np.full((len(names), max(row["head"] for row in heads) + 1), np.nan)
        for row in heads:
            grid[names.index(row["name"]), row["head"]] = row["kl"]
        axes = _axes("Head", "", max(2.9, 0.18 * len(names)))
        axes.figure.colorbar(axes.imshow(grid, cmap="Blues", aspect="auto", vmin=0), label=divergence)
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        yield _chart("Each head's q, k, v and softmax quantized alone", axes)


@torch.no_grad()
def bins(run: Run) -> Iterator[Chart]:
    inner = [(n, *pair) for n, pair in quantized_weights(run.model).items() if pair[0].plan.role not in EDGE_ROLES]
    for index in sorted({0, len(inner) // 2, len(inner) - 1}) if inner else ():
        name, layer, quantizer = inner[index]
        grid = quantizer.grid(layer.weight)
        lo, hi = float(torch.as_tensor(grid.lo).min()), float(torch.as_tensor(grid.hi).max())
        axes = _axes("Weight, in steps", "Weights")
        axes.hist(fn.in_steps(layer.weight, grid).flatten().numpy(), bins=160, range=(lo - 1.5, hi + 1.5))
        if hi - lo < 32:
            edges = [0] if quantizer.spec.binary else np.arange(lo + 0.5, hi)
            axes.vlines(edges, 0, 1, transform=axes.get_xaxis_transform(), color="#999999", lw=0.6, zorder=0)
        yield _chart(name, axes)


def oscillation(run: Run) -> Iterator[Chart]:
    if not _series(run, "train", "oscillating")[0]:
        return
    last = next(row for row in reversed(run.metrics) if "oscillating" in row)
    worst = max((key for key in last if key.startswith("oscillating/")), key=last.__getitem__, default="oscillating")
    axes = _axes("Epoch", "Share of weights")
    names = {"oscillating": "all layers", worst: worst.partition("/")[2]} | (
        {"frozen": "frozen"} if last.get("frozen") else {}
    )
    for key, name in names.items():
        axes.plot(*_series(run, "train", key), gid=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    yield _chart("Oscillating weights", axes, legend=True)
