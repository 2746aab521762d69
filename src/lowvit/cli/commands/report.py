from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from lowvit.analysis.report import write_report
from lowvit.cli.config import OUTPUT, Config

RUNS = Parameter(group=Group("Runs", sort_key=0))


def command(
    run: Annotated[Path, RUNS],
    /,
    *others: Annotated[Path, RUNS],
    out: Annotated[Path | None, OUTPUT] = None,
    config: Config = None,
) -> None:
    """Write one self-contained HTML page about a run.

    Example: lowvit report run-w4 run-w3 run-w2

    Args:
        run: The --out of lowvit train.
        others: Runs to compare it with.
        out: The page. Default: report.html in the first run.
    """
    out = out or run / "report.html"
    write_report([run, *others], out)
    print(out)
