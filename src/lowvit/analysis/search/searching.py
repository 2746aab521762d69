"""A whole search: from a job to an ordinary run, with its exported file and the record of what was tried."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from lowvit import __version__, files
from lowvit.analysis.search.goal import Goal, Judge
from lowvit.analysis.search.record import FILE, Candidate, Exported, Record, read_record
from lowvit.calibration.bits.fewest import FIRST_BITS
from lowvit.calibration.bits.int8 import Int8
from lowvit.calibration.pipeline import scaled
from lowvit.console import log
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.errors import LowvitError, check_range
from lowvit.export.exporters import EXPORTERS
from lowvit.export.sizes import SizedFormat, Sizes, file_bytes, stored_widths
from lowvit.loading import load_torch_model
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.paths import EXPORT_NAMES, LAST
from lowvit.quant.entropy import block_weights, mean_bits
from lowvit.quant.quantizer import MAX_BITS
from lowvit.runtime import building
from lowvit.tasks.table import task_of
from lowvit.training.job import Job
from lowvit.training.quantizing import Batches, Choice, quantize_run
from lowvit.training.run import run_folder
from lowvit.training.run.digest import labels_digest, model_digest
from lowvit.training.run.state import Summary


@dataclass(frozen=True)
class SearchOptions:
    out: Path
    """The run's folder. A search that was stopped there continues."""
    format: SizedFormat = "onnx"
    """The export whose size counts."""
    held_out: int | None = None
    """Training images to judge candidates on. Default: a quarter, up to 256 at 224 pixels and 10,000 tiny ones."""
    calib_images: int | None = None
    """Training images to calibrate on. Default: 192 at 224 pixels, and up to 1024 smaller ones."""
    exclude: tuple[str, ...] = ()
    """Leave matching layers in float, such as 'head' or 'blocks.11.*'."""
    seed: int = 0
    """Seed for the choice of images, and for calibration."""

    def __post_init__(self) -> None:
        check_range(self, 2, fields="held_out calib_images")


class _RecordingJudge:
    def __init__(self, job: Job, record: Record, model: nn.Module, batches: Batches) -> None:
        self.record, self.run, goal = record, job.run.out, record.goal
        self.sizes: Sizes | None = None
        goal.check_suits(task := task_of(card_of(model)), job.model.model)
        if record.weights not in (None, digest := model_digest(model)):
            raise LowvitError(
                f"{job.model.model} has changed since the search in {self.run} began. Choose another --out."
            )
        record.weights, record.held_out = digest, sum(len(images) for images, _ in batches)
        self.judge = Judge(model, task, batches)
        if (short := goal.share_used(self.judge.least_drop)) > 1:
            log.warning(
                "On %d images, not even the float model could be shown to meet %s, so the search will end near 8 bits. "
                "For a smaller model, loosen the limit, or raise --held-out to well over %d.",
                record.held_out,
                goal.as_flag,
                short * record.held_out,
            )
        if not record.candidates:
            int8 = Int8(model)
            self._add(Candidate("int8", int8.bytes, MAX_BITS, *self.judge(int8)))

    def _add(self, candidate: Candidate) -> None:
        self.record.candidates += [candidate] * (candidate not in self.record.candidates)
        self.record.write(self.run)

    def _bytes(self, model: nn.Module) -> int:
        if self.record.format != "onnx":
            return file_bytes(model, self.record.format)
        self.sizes = self.sizes or Sizes(model, "onnx")  # tracing it is slow, and only its codes change
        return self.sizes.of_file(stored_widths(model, "onnx"))

    def __call__(self, model: nn.Module) -> float:
        size, (drop, divergence) = self._bytes(model), self.judge(model)
        self._add(Candidate("trial", size, mean_bits(block_weights(model).values()), drop, divergence))
        return self.record.goal.share_used(drop)


def _digest(job: Job, goal: Goal, options: SearchOptions, training: ImageSet, validation: ImageSet) -> str:
    asked = __version__, job.flat()["model"], replace(job.model, model=""), goal, replace(options, out=Path())
    images = training.fingerprint(), validation.fingerprint(), labels_digest(training, validation)
    return hashlib.sha256(repr((asked, images)).encode()).hexdigest()


def _finish(run: Path, record: Record) -> None:
    model, exporter, name = load_torch_model(run), EXPORTERS[record.format], EXPORT_NAMES[record.format]
    bits = mean_bits(block_weights(model).values())
    record.chosen = record.chosen or min(record.candidates[1:], key=lambda trial: abs(trial.mean_bits - bits))
    found = exporter.write(model, card_of(model), run / name)
    record.exported = Exported(
        name, found.bytes, found.float_bytes, found.seconds, found.float_seconds, exporter.runtime
    )
    record.write(run)


def search(
    model: str, settings: ModelSettings, data: DataOptions, goal: Goal, options: SearchOptions, device: torch.device
) -> tuple[Record, Summary]:
    own = {"bits": FIRST_BITS, "target": "onnx" if options.format == "onnx" else None, "epochs": 0, "model": model}
    shared = {name: getattr(options, name) for name in ("out", "calib_images", "exclude", "seed")}
    job, run = Job.of(own | shared | vars(settings) | vars(data)), options.out
    if options.format == "c":
        building.runtime()  # without a compiler, the result could not be checked
    if not (run / FILE).exists():
        if (run / LAST).exists():
            raise LowvitError(f"{run} already holds a run that is not from a search. Choose another --out.")
        run_folder.has_checkpoint(run, resume=None)
    splits = open_splits(data)
    asked = _digest(job, goal, options, *splits)
    with files.exclusive(run, FILE, *run_folder.CHECKPOINTS), run_folder.logging_to(run, device):
        record = read_record(run) or Record(asked, goal, options.format)
        if record.asked not in (None, asked) or (record.goal, record.format) != (goal, options.format):
            raise LowvitError(
                f"{run} holds a search with another model, other images or other options. Run that search's command to "
                "continue it, or choose another --out."
            )
        if not (run / LAST).exists() and record.asked is None:
            record = Record(asked, goal, options.format, record.weights)
        judge, most_held = partial(_RecordingJudge, job, record), partial(scaled, 256, most=10_000)
        quantize_run(job, splits, device, options.format, Choice(goal.as_flag, judge, most_held, options.held_out))
        if record.exported is None:
            _finish(run, record)
    return record, run_folder.read_summary(run)
