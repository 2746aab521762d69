"""One self-contained HTML page about a run, and any runs to compare it with."""

from pathlib import Path

import jinja2
import matplotlib as mpl

from lowvit import seals
from lowvit.analysis import figures
from lowvit.analysis.examples import examples
from lowvit.analysis.run import Run
from lowvit.analysis.search import frontier
from lowvit.console import command_line, log
from lowvit.errors import LowvitError
from lowvit.paths import PACKED

_KIND = seals.Kind("a lowvit report", rb"(?s)\A.{0,2000} \xc2\xb7 lowvit</title>")


def write_report(folders: list[Path], out: Path) -> None:
    seals.check_replaceable(out, _KIND)
    runs = [Run(folder) for folder in folders]
    if len({run.name for run in runs}) < len(runs):
        for run, folder in zip(runs, folders, strict=True):
            run.name = str(folder)
    first = runs[0]
    if len({run.task.headline for run in runs}) > 1:
        raise LowvitError(
            "These runs are scored in different ways, so they cannot be compared. Report each on its own."
        )
    shown, no_examples = [], None
    try:
        shown = examples(folders[0], first.model)
    except LowvitError as error:
        log.warning("%s", no_examples := f"The run's photos cannot be shown. {error}")
    export = "export", folders[0], "--out", folders[0] / PACKED
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    with mpl.rc_context(figures.STYLE):
        page = templates.get_template("report.html").render(
            seal=seals.BLANK,
            run=first,
            runs=runs,
            next_command=command_line(*export) if first.layers and not (first.near_chance or first.search) else None,
            examples=shown,
            no_examples=no_examples,
            frontier=frontier,
            frontier_chart=first.search and figures.search_frontier(first.search),
            trade_off=figures.trade_off(runs) if len(runs) > 1 else None,
            curves=[*figures.curves(runs), *figures.oscillation(first)],
            sensitivity=list(figures.sensitivity(first.analysis, first.task.divergence_title))
            if first.analysis
            else [],
            bins=list(figures.bins(first)),
        )
    seals.write(out, page.encode(errors="backslashreplace"), _KIND)
