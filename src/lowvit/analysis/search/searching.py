"""A whole search: from a job to an ordinary run, with its exported file and the record of what was tried."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lowvit import __version__, devices, files, signals
from lowvit.analysis.ladder import narrowest, widenings
from lowvit.analysis.search.climbing import climb
from lowvit.analysis.search.goal import Goal, Judge
from lowvit.analysis.search.record import FILE, Candidate, Exported, Record, read_record
from lowvit.calibration.drafts import Drafts, converted, overrides
from lowvit.calibration.mixers import untied
from lowvit.calibration.pipeline import CalibrationOptions, tell_coverage, transformed
from lowvit.checkpoint.container import ModelFile
from lowvit.console import log
from lowvit.data.batches import centre_batches, centre_views
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.splits import open_splits
from lowvit.errors import LowvitError, check_range
from lowvit.export.c import building
from lowvit.export.c.tracing import trace_steps
from lowvit.export.exporters import EXPORTERS
from lowvit.export.sizes import SizedFormat, Sizes, widths_in
from lowvit.loading import load_torch_model
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.paths import LAST, PACKED
from lowvit.quant.convert import plan_of
from lowvit.quant.quantizer import MAX_BITS
from lowvit.tasks.table import task_of
from lowvit.training import calibrated_blocks, run_folder
from lowvit.training.digest import labels_digest, model_digest
from lowvit.training.job import Job
from lowvit.training.new_run import Calibrated, create_run
from lowvit.training.state import RunState, Summary
from lowvit.training.train import train_from_checkpoint

_FEWEST = 8  # training images
_HELD_OUT, _HELD_AT_224, _MOST_HELD = 4, 256, 10_000  # one image in so many, and two counts
_EXPORTS = {"onnx": "model.onnx", "packed": PACKED, "c": "c"}


@dataclass(frozen=True)
class SearchOptions:
    out: Path
    """The run's folder. A search that was stopped there continues."""
    format: SizedFormat = "onnx"
    """The export whose size counts."""
    held_out: int | None = None
    """Training images to judge candidates on. Default: a quarter, up to 256 at 224 pixels and 10,000 tiny ones."""
    calib_images: int | None = None
    """Training images to calibrate on. Default: 256 at 224 pixels, and up to 1024 smaller ones."""
    exclude: tuple[str, ...] = ()
    """Leave matching layers in float, such as 'head' or 'blocks.11.*'."""
    seed: int = 0
    """Seed for the choice of images, and for calibration."""

    def __post_init__(self) -> None:
        check_range(self, 2, fields="held_out calib_images")


def _split(job: Job, held_out: int | None, model: nn.Module, images: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Images to calibrate on, and others to judge by."""
    if len(images) < _FEWEST:
        raise LowvitError(f"A search needs {_FEWEST} training images or more, and there are {len(images)}. Add some.")
    pixels = math.prod(card_of(model).preprocessing.size)
    count = held_out or min(len(images) // _HELD_OUT, max(_HELD_AT_224 * 224**2 // pixels, 16), _MOST_HELD)
    if count > len(images) - 2:
        raise LowvitError(f"--held-out {count} leaves too few of the {len(images)} training images. Lower it.")
    wanted = job.calibration.images(job.quant, task_of(card_of(model)), pixels)
    order = np.random.default_rng(job.run.seed).permutation(len(images))
    return images.subset(order[count:][:wanted]), images.subset(order[:count])


def _check_runs_in_c(job: Job, model: nn.Module, images: Tensor) -> None:
    """On a rough model, so that a refusal does not wait for the real transforms."""
    start = transformed(model, images[:1], replace(job.quant, input_steps="tensor"), CalibrationOptions(rotate=False))
    trace_steps(converted(model, start, {}).cpu(), card_of(model).preprocessing.shape)


def _judge(job: Job, record: Record, model: nn.Module, held_out: ImageSet, device: torch.device) -> Judge:
    views = centre_batches(held_out, card_of(model).preprocessing, job.data, device)
    batches = [(x, labels if held_out.classes else None) for x, labels in views]
    record.held_out = sum(len(x) for x, _ in batches)
    if record.held_out < 2:
        raise LowvitError("Fewer than two of the held-out images can be read. Check --data.")
    judge = Judge(model, task_of(card_of(model)), batches)
    if (short := record.goal.share_used(judge.least_drop)) > 1:
        log.warning(
            "On %d images, not even the float model could be shown to meet %s, so the search will end near 8 bits. "
            "For a smaller model, loosen the limit, or raise --held-out to well over %d.",
            record.held_out,
            record.goal.as_flag,
            short * record.held_out,
        )
    return judge


class _Candidates:
    """Makes and measures the model on any rung, unless the record already has its result."""

    def __init__(self, job: Job, record: Record, model: nn.Module, images: Tensor, judge: Judge) -> None:
        self.job, self.record, self.model, self.images, self.judge = job, record, model, images, judge
        self.start = transformed(model, images, job.quant, job.calibration, job.run.seed)
        self.drafts = Drafts(model, self.start, images)
        self.counts, self.refitted = self.drafts.counts, dict[int, nn.Module]()
        widest = self.drafts.at(dict.fromkeys(self.counts, MAX_BITS))
        self.sizes = Sizes(widest, record.format)
        if not record.harms:
            free, harms = untied(widest, plan_of(widest)), self.drafts.harms(widths_in(record.format))
            record.harms = {n: own if n in free else {MAX_BITS: own[MAX_BITS]} for n, own in harms.items()}
        self.rungs = [narrowest(record.harms)]
        for name, bits in widenings(record.harms, self.sizes.of_layer):
            self.rungs.append(self.rungs[-1] | {name: bits})

    def made(self, rung: int, refits: bool) -> nn.Module:
        if not refits:
            return self.drafts.at(self.rungs[rung])
        if rung not in self.refitted:
            folder = self.job.run.out / calibrated_blocks.FOLDER / f"rung-{rung}"
            store = calibrated_blocks.CalibratedBlocks(folder, self.record.asked)
            self.refitted[rung] = converted(self.model, self.start, self.rungs[rung])
            self.start.refit(self.refitted[rung], self.images, self.job.run.seed, store)
        return self.refitted[rung]

    def measure(self, rung: int, refits: bool) -> Candidate:
        for known in self.record.candidates:
            if (known.rung, known.is_refitted) == (rung, refits):
                return known
        widths = self.rungs[rung]
        bits = sum(count * widths[name] for name, count in self.counts.items()) / sum(self.counts.values())
        found = Candidate(rung, refits, self.sizes.of_file(widths), bits, *self.judge(self.made(rung, refits)))
        self.record.candidates.append(found)
        self.record.write(self.job.run.out)
        verdict = "within" if self.record.passes(found) else "over"
        log.warning("%s of %.3g MB is %s the limit.", "A refit" if refits else "A draft", found.bytes / 1e6, verdict)
        devices.return_freed_memory()
        return found

    def best(self) -> Calibrated:
        sizes = [self.sizes.of_file(widths) for widths in self.rungs]
        harms = [sum(self.record.harms[name][bits] for name, bits in widths.items()) for widths in self.rungs]
        chosen = self.record.chosen = climb(sizes, harms, self.record.goal, self.measure)
        self.record.write(self.job.run.out)
        model = self.made(chosen.rung, chosen.is_refitted)
        tell_coverage(model, self.start.structure)
        return Calibrated(model, self.start.reference, overrides(self.rungs[chosen.rung]))


def _digest(job: Job, goal: Goal, options: SearchOptions, training: ImageSet, validation: ImageSet) -> str:
    asked = __version__, job.flat()["model"], replace(job.model, model=""), goal, replace(options, out=Path())
    images = training.fingerprint(), validation.fingerprint(), labels_digest(training, validation)
    return hashlib.sha256(repr((asked, images)).encode()).hexdigest()


def _export(run: Path, format: SizedFormat) -> Exported:
    model, exporter = load_torch_model(run), EXPORTERS[format]
    found = exporter.write(model, card_of(model), run / _EXPORTS[format])
    return Exported(
        _EXPORTS[format], found.bytes, found.float_bytes, found.seconds, found.float_seconds, exporter.runtime
    )


def search(
    model: str, settings: ModelSettings, data: DataOptions, goal: Goal, options: SearchOptions, device: torch.device
) -> tuple[Record, Summary]:
    # The width of 4 stands for any below 7, at which inputs are mixed. Each layer gets its own.
    own = {"wbits": 4, "abits": MAX_BITS, "calib": "quick", "epochs": 0, "model": model}
    shared = {name: getattr(options, name) for name in ("out", "calib_images", "exclude", "seed")}
    job, run = Job.of(own | shared | vars(settings) | vars(data)), options.out
    if options.format == "c":
        building.runtime()  # without a compiler, the result could not be checked
    if not (run / FILE).exists():
        if (run / LAST).exists():
            raise LowvitError(f"{run} already holds a run that is not from a search. Choose another --out.")
        run_folder.has_checkpoint(run, resume=None)
    training, validation = open_splits(data)
    asked = _digest(job, goal, options, training, validation)
    with files.exclusive(run, FILE, *run_folder.CHECKPOINTS), run_folder.logging_to(run, device):
        record = read_record(run) or Record(asked, goal, options.format)
        if record.asked != asked:
            raise LowvitError(
                f"{run} holds a search with another model, other images or other options. Run that search's command to "
                "continue it, or choose another --out."
            )

        @devices.when_memory_runs_out("searching", "Lower --calib-images or --held-out.")
        @torch.no_grad()
        def find(job: Job, model: nn.Module, training: ImageSet, device: torch.device) -> Calibrated:
            if plan_of(model):
                raise LowvitError(f"{job.model.model} is quantized. Search from its float model.")
            goal.check_suits(task_of(card_of(model)), job.model.model)
            if record.weights not in (None, digest := model_digest(model)):
                raise LowvitError(
                    f"{job.model.model} has changed since the search in {run} began. Choose another --out."
                )
            record.weights = digest
            for_calibration, held_out = _split(job, options.held_out, model, training)
            log.warning(
                "Calibrating on %d training images, and judging on %d others.", len(for_calibration), len(held_out)
            )
            images = centre_views(for_calibration, card_of(model).preprocessing, data, device)[0]
            model.to(device).eval()
            if options.format == "c":
                _check_runs_in_c(job, model, images)
            return _Candidates(job, record, model, images, _judge(job, record, model, held_out, device)).best()

        try:
            if not (run / LAST).exists():
                create_run(job, training, validation, device, find)
            if record.exported is None:
                found = tuple(RunState.of(ModelFile.read(run / LAST)).options["override"])
                train_from_checkpoint(
                    replace(job, quant=replace(job.quant, override=found)), training, validation, device
                )
                record.exported = _export(run, options.format)
                record.write(run)
        except signals.Stopped as stop:
            raise signals.Stopped(stop.number, "Stopped while searching. Run the same command to continue.") from None
    return record, run_folder.read_summary(run)
