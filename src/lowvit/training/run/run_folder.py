"""The files that make a run understandable later."""

import csv
import io
import json
import logging
import math
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn
from torchvision.utils import save_image

from lowvit import __version__, devices, distributed, files, seals, signals
from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.paths import BEST, CONFIG, FLOAT, LAST, is_run
from lowvit.quant.quantizer import quantizers
from lowvit.training.run import calibrated_blocks, metrics
from lowvit.training.run.state import Summary, check_scores

SUMMARY = "summary.json"
CHECKPOINTS = (LAST, BEST, FLOAT, "epoch-")
VERSION = 1
_CONFIG = seals.Kind("a run's config")
_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow")


def has_checkpoint(folder: Path, resume: str | None) -> bool:
    """Whether there is a run to continue. Fails if going on would overwrite something."""
    found = (folder / LAST).exists()
    if found and not resume:
        raise LowvitError(f"{folder} already holds a run. Continue it with --resume auto, or choose another --out.")
    if not found and resume == "must" and not (folder / calibrated_blocks.FOLDER).exists():
        raise LowvitError(f"{folder} has no {LAST} to resume. Check --out, or use --resume auto.")
    never_saved = is_run(folder) and not (folder / metrics.FILE).exists()
    if not (found or never_saved or files.is_vacant(folder)):
        raise LowvitError(f"{folder} already holds other files. Choose a new or empty folder for --out.")
    if not found:
        seals.check_replaceable(folder / CONFIG, _CONFIG)
    return found


@contextmanager
def logging_to(folder: Path, device: torch.device) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(
        folder / f"log-rank{distributed.rank()}.txt", encoding="utf-8", errors="backslashreplace"
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        log.info("Rank %d of %d, on %s.", distributed.rank(), distributed.world_size(), device)
        yield
    except (LowvitError, signals.Stopped) as error:
        log.info("Ended: %s", error)
        raise
    finally:
        log.setLevel(level)
        log.removeHandler(handler)
        handler.close()


def _git_state(folder: Path) -> dict[str, Any] | None:
    def git(*args: str) -> str:
        environment = os.environ | {"LOWVIT_NOTHING": ""}
        done = subprocess.run(["git", "-C", folder, *args], env=environment, capture_output=True, errors="replace")
        return done.stdout

    if not (commit := shutil.which("git") and git("rev-parse", "--verify", "-q", "HEAD").strip()):
        return None
    # The folder may be a stranger's, and git would run the programs that its settings name.
    programs = ["core.fsmonitor", *git("config", "--name-only", "--get-regexp", r"^filter\.").splitlines()]
    without = [f"--config-env={name}=LOWVIT_NOTHING" for name in programs]
    changed = git(*without, "--no-optional-locks", "status", "--porcelain", "-uno", "--ignore-submodules")
    return {"commit": commit, "changed": changed.splitlines()}


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def write_options(folder: Path, options: dict[str, Any]) -> None:
    options = dict(sorted((name, value) for name, value in options.items() if name not in ("resume", "trust_code")))
    text = f"# {seals.BLANK}\n{yaml.safe_dump(options, allow_unicode=True)}"
    seals.write(folder / CONFIG, text.encode(), _CONFIG)
    files.write_text(folder / "options.txt", "".join(f"{name:20} {value}\n" for name, value in options.items()))
    table = io.StringIO()
    csv.writer(table).writerows([options, map(_cell, options.values())])
    files.write_text(folder / "options.csv", table.getvalue())


def write_provenance(folder: Path, device: torch.device) -> None:
    environment = {
        "command": sys.argv,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "device": devices.name(device),
        "ranks": distributed.world_size(),
        "threads": torch.get_num_threads(),
        "versions": {"lowvit": __version__} | {name: metadata.version(name) for name in _LIBRARIES},
        "git": {"lowvit": _git_state(_PACKAGE), "working folder": _git_state(Path.cwd())},
    }
    files.write_json(folder / "environment.json", environment)
    with (
        files.atomic(folder / "source.zip") as scratch,
        zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for path in sorted(_PACKAGE.rglob("*.py")):
            archive.write(path, path.relative_to(_PACKAGE.parent))


@torch.no_grad()
def write_steps(folder: Path, model: nn.Module) -> None:
    steps = {
        name: {
            "bits": q.spec.bits,
            "step": q.step().tolist(),
            "offset": None if (o := q.offset()) is None else o.tolist(),
        }
        for name, q in quantizers(model).items()
        if not q.spec.binary
    }
    files.write_text(folder / "calibrated-steps.json", json.dumps(steps))


def write_preview(folder: Path, samples: int, images: Tensor) -> None:
    with files.atomic(folder / "previews" / f"{samples:010}.png") as scratch:
        save_image(images[:64].permute(0, 3, 1, 2) / 255, scratch, format="png")


def read_summary(folder: Path) -> Summary:
    path = folder / SUMMARY
    if not path.exists():
        raise LowvitError(f"{folder} is not a run with scores. Give the --out of `lowvit train`.")
    stored = files.read_json(path)
    files.check_version(path, stored.get("version"), VERSION)
    summary = files.typed(path, stored, Summary)
    if not {"start", "last"} <= summary["scores"].keys():
        raise LowvitError(f"Could not read {path}: it lacks the scores. Restore the file.")
    for score in summary["scores"].values():
        score |= {name: math.nan for name, value in score.items() if value is None}
    check_scores(summary["scores"], summary.setdefault("task", "classes"), path)
    return summary
