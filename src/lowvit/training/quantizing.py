"""The job of ``lowvit quantize`` and ``lowvit search``: from a float model to a calibrated run that is not trained."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowvit import devices, files, signals
from lowvit.calibration.bits.int8 import JUDGING, Int8Judge
from lowvit.calibration.bits.placing import ROUNDING
from lowvit.calibration.fitting import CALIBRATING
from lowvit.calibration.importance import WEIGHING_ACTIVATIONS
from lowvit.calibration.pipeline import FEWEST_TO_CHOOSE, Judge, rough, scaled
from lowvit.calibration.rounding.curvature import FACTORING, WEIGHING
from lowvit.calibration.transforms.statistics import MEASURING
from lowvit.console import Stages, log, one_bar
from lowvit.data.annotations.finding import annotated
from lowvit.data.batches import batches_with_truth, centre_views
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError
from lowvit.export.sizes import check_fits
from lowvit.models.card import card_of
from lowvit.paths import LAST
from lowvit.quant.convert import plan_of
from lowvit.tasks.table import task_of
from lowvit.tasks.task import Truth
from lowvit.training.evaluation import EVALUATING
from lowvit.training.job import Job
from lowvit.training.new_run import Calibrated, create_run, quantize_model
from lowvit.training.run import run_folder
from lowvit.training.run.state import Summary, read_state
from lowvit.training.train import train_from_checkpoint

Batches = list[tuple[Tensor, Truth]]
_HELD_SHARE = 4  # one training image in so many
_USUAL_TRIALS = 3


class Choice(NamedTuple):
    """How the bits are chosen."""

    goal: str  # in words
    judge: Callable[[nn.Module, Batches], Judge]  # from the float model and the held-out images
    most_held: Callable[[int], int]  # from an image's pixels
    held_out: int | None = None


AS_GOOD_AS_INT8 = Choice(
    "int8",
    lambda model, batches: Int8Judge(model, task_of(card_of(model)), [images for images, _ in batches]),
    lambda pixels: scaled(64, pixels, 512),
)


def _split(job: Job, choice: Choice, pixels: int, images: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Images to calibrate on, and others to judge by."""
    if len(images) < FEWEST_TO_CHOOSE:
        raise LowvitError(
            f"Choosing the bits needs {FEWEST_TO_CHOOSE} training images, and there are {len(images)}. Add some."
        )
    count = choice.held_out or min(len(images) // _HELD_SHARE, choice.most_held(pixels))
    if count > len(images) - 2:
        raise LowvitError(f"--held-out {count} leaves too few of the {len(images)} training images. Lower it.")
    order = np.random.default_rng(job.run.seed).permutation(len(images))
    return images.subset(order[count:]), images.subset(order[:count])


def _stages(job: Job, pixels: int, calibrating: int, held_out: int, validation: int) -> Stages:
    """Costs are in forward passes of one image. Work on the weights alone does not shrink with the images."""
    on_weights, few = 224**2 / pixels, min(calibrating, 32)
    if job.quant.bits:
        trial: Stages = [(ROUNDING, 130 * on_weights), (JUDGING, 1.5 * held_out)]
        middle = [(WEIGHING, 4.5 * calibrating), (FACTORING, 100 * on_weights), (WEIGHING_ACTIVATIONS, 2 * few)]
        middle += [(CALIBRATING, 1.5 * few), *trial * (_USUAL_TRIALS if held_out else 1)]
    else:
        middle = [(WEIGHING_ACTIVATIONS, 4 * calibrating), (CALIBRATING, 12 * calibrating)]
    return [*[(JUDGING, held_out)] * 2, (MEASURING, 4 * few), *middle, (EVALUATING, 4 * validation)]


@dataclass
class _Quantizer:
    format: str | None
    choice: Choice | None
    validation: int  # images
    progress: ExitStack

    @devices.when_memory_runs_out("calibrating", "Lower --calib-images.")
    @devices.true_float32()
    @torch.no_grad()
    def __call__(self, job: Job, model: nn.Module, images: ImageSet, device: torch.device) -> Calibrated:
        if plan_of(model):
            raise LowvitError(f"{job.model.model} is quantized. Give its float model.")
        view, held_out, judge = card_of(model).preprocessing, None, None
        pixels = math.prod(view.size)
        if self.choice:
            images, held_out = _split(job, self.choice, pixels, images)
        model.to(device).eval()
        if self.format not in (None, "packed"):
            example = centre_views(images.sample(4, job.run.seed), view, job.data, device)[0]
            check_fits(rough(model, example, job.quant), self.format or "")
        count = min(len(images), job.calibration.images(job.quant, task_of(card_of(model)), pixels))
        stages = _stages(job, pixels, count, len(held_out or ()), self.validation)
        self.progress.enter_context(one_bar(stages))
        if self.choice and held_out:
            log.warning("Calibrating on %d training images, and choosing the bits on %d others.", count, len(held_out))
            batches = list(batches_with_truth(annotated(held_out, card_of(model)), view, job.data, device))
            if sum(len(x) for x, _ in batches) < 2:
                raise LowvitError("Fewer than two of the held-out images can be read. Check --data.")
            judge = self.choice.judge(model, batches), f"{self.choice.goal} on {held_out.fingerprint()}"
        return quantize_model(job, model, images, device, judge)


def _with_found_bits(job: Job) -> Job:
    chosen = read_state(job.run.out).chosen
    if "bits" not in chosen:
        raise LowvitError(f"{job.run.out} already holds a run whose widths were given. Choose another --out.")
    return Job.of(job.flat() | {name: value for name, value in chosen.items() if name in vars(job.quant)})


def quantize_run(
    job: Job,
    splits: tuple[ImageSet, ImageSet],
    device: torch.device,
    format: str | None,
    choice: Choice | None,
    scores_int8: bool = False,
) -> Summary:
    """Continues whatever the same job began in its folder, which the caller holds. ``format`` must hold the model."""
    with ExitStack() as progress:
        try:
            if not (job.run.out / LAST).exists():
                create_run(job, *splits, device, _Quantizer(format, choice, len(splits[1]), progress))
            return train_from_checkpoint(_with_found_bits(job) if choice else job, *splits, device, scores_int8)
        except signals.Stopped as stop:
            raise signals.Stopped(stop.number, "Stopped while quantizing. Run the same command to continue.") from None


def quantize(
    job: Job, splits: tuple[ImageSet, ImageSet], device: torch.device, format: str | None, chooses: bool
) -> Summary:
    run_folder.has_checkpoint(job.run.out, "auto")
    with files.exclusive(job.run.out, *run_folder.CHECKPOINTS), run_folder.logging_to(job.run.out, device):
        summary = quantize_run(job, splits, device, format, AS_GOOD_AS_INT8 if chooses else None, scores_int8=True)
    if not summary["int8"]:
        raise LowvitError(f"{job.run.out} already holds a run of another command. Choose another --out.")
    return summary
