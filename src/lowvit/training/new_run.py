"""From a job to its first checkpoint: check the inputs, choose the defaults, and calibrate."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from lowvit import __version__, distributed, signals
from lowvit.calibration.pipeline import CalibrationOptions, Judge, calibrate, in_chunks, train_weights
from lowvit.calibration.planning import make_plan
from lowvit.checkpoint.container import write_checkpoint
from lowvit.console import log
from lowvit.data.annotations.finding import annotated
from lowvit.data.batches import centre_views
from lowvit.data.labels.opening import Labels, identity
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.matching import relabel
from lowvit.data.splits.unseen import (
    check_unseen,
    having_seen,
    held_back,
    one_seen,
    places_to_learn_and_choose,
    without_shared,
)
from lowvit.errors import LowvitError, flag
from lowvit.loading import float_model_of
from lowvit.models.build import classifier_names
from lowvit.models.card import card_of, with_card
from lowvit.paths import FLOAT, LAST
from lowvit.quant.bitops import least_bitops
from lowvit.quant.convert import plan_of
from lowvit.quant.options import QuantOptions
from lowvit.quant.targets import unsupported
from lowvit.stepping import rates
from lowvit.stepping.averaging import default_decay
from lowvit.stepping.constraints import default_budget
from lowvit.stepping.optimizer import build_optimizer
from lowvit.stepping.schedule import Schedule, epoch_steps
from lowvit.tasks.table import task_of
from lowvit.tasks.task import Task
from lowvit.training import defaults
from lowvit.training.chance import warn_if_near_chance
from lowvit.training.job import Job
from lowvit.training.run import calibrated_blocks, run_folder
from lowvit.training.run.digest import labels_digest, model_digest
from lowvit.training.run.state import RunState
from lowvit.training.source_model import (
    check_widths_given,
    open_source_model,
    own_widths,
    with_dropout,
    without_quantizers,
)
from lowvit.training.teachers import open_teachers

_SAME_BITS = 0.05  # a calibration ends this near to what it was asked
_NARROW = 192  # channels
_MEASURED = 16  # images, whose error sets --float-lr


def _check_fits_task(job: Job, task: Task, model: nn.Module) -> None:
    name = job.model.model
    if job.teaching.labels and not task.single_label:
        raise LowvitError(f"Stored labels hold one class an image, which is not what {name} gives. Leave --labels out.")
    given = {"temperature": job.teaching.temperature, "classifier_only": job.model.classifier_only or None}
    for option, value in (given | {"feature_weight": job.teaching.feature_weight}).items():
        if value is not None and not task.classifies:
            raise LowvitError(f"{flag(option)} does nothing for {name}, which is not a classifier. Leave it out.")
    if job.model.classifier_only and not classifier_names(model):
        raise LowvitError(f"lowvit finds no classifier layer in {name}. Leave --classifier-only out.")


def _check_validation(job: Job, validation: ImageSet, model: nn.Module, untrained: bool) -> None:
    """Against the images of the runs that ``model`` came from."""
    if untrained or not validation.classes:
        return
    if job.is_supervised or plan_of(model):
        check_unseen(validation, card_of(model).seen)
    elif name := one_seen(validation, card_of(model).seen):  # as a published model may have, unknown to anyone
        log.warning("The float model has learned from %s. Go by the difference from it, or give --val-data.", name)


def check_batch(batch: int, crops: int, passes: int) -> None:
    ranks = distributed.world_size()
    if batch % (multiple := math.lcm(crops, passes) * ranks):
        raise LowvitError(
            f"--batch-size {batch} does not divide among {ranks} rank(s), {crops} crop(s) an image and {passes} "
            f"accumulation step(s). Try {max(round(batch / multiple), 1) * multiple}."
        )


def _choose(
    job: Job, model: nn.Module, images: ImageSet, scored: int, labels: Labels | None, device: torch.device
) -> dict[str, Any]:
    """Values for the options that depend on the model and the data. A validation takes ``scored`` images."""
    crops = job.teaching.num_crops or (next(k for k in (4, 2, 1) if k <= labels.crops) if labels else 1)
    passes = job.run.grad_accum_steps or 1
    batch = job.run.batch_size or defaults.batch_size(model, math.lcm(crops, passes) * distributed.world_size(), device)
    check_batch(batch, crops, passes)
    schedule = Schedule(job.schedule, 1.0, epoch_steps(len(images), batch), job.run.seed)
    if job.run.start_epoch and job.run.start_epoch * schedule.epoch_steps >= schedule.steps:
        raise LowvitError(f"--start-epoch {job.run.start_epoch} leaves nothing to train. Raise --epochs.")
    widths = [round(bits) for bits in (job.quant.bits, job.quant.wbits, job.quant.abits) if bits]
    random_weights = not (job.model.pretrained or job.model.finetune)
    lr = rates.learning_rate(model, min(widths, default=None), random_weights or job.model.classifier_only)
    chosen: dict[str, Any] = {"num_crops": crops, "batch_size": batch, "lr": lr}
    if schedule.steps and not (job.run.keep_every or job.schedule.sched == "plateau"):
        chosen["val_interval"] = defaults.val_interval(job.schedule.epochs, len(images), scored, device)
    if job.averaging.model_ema:
        chosen["model_ema_decay"] = default_decay(schedule.steps)
    if not labels:
        size = card_of(model).preprocessing.size
        chosen["min_area"] = job.crop.for_images(images, size, keeps_detail=job.copies_float).min_area
    if widths:
        chosen["calib"] = job.calibration.effort(job.quant, task_of(card_of(model)))
        chosen["step_lr"] = rates.step_rate(schedule.steps)
    if widths and task_of(card_of(model)).classifies:
        chosen["feature_weight"] = 0.0 if job.teaching.given else 1.0
    return chosen


def _for_copying(
    job: Job, model: nn.Module, reference: nn.Module, images: ImageSet, steps: int, device: torch.device
) -> dict[str, Any]:
    """Defaults for a calibrated model that has only to come closer to its float self."""
    views = centre_views(images.sample(_MEASURED, job.run.seed), card_of(model).preprocessing, job.data, device)[0]
    chunks, quant, resolved = in_chunks(views.flip(-1)), job.quant, job.resolved()
    chosen: dict[str, Any] = {"float_lr": rates.float_rate(model.to(device), reference.to(device), chunks, steps)}
    chosen["step_lr"] = rates.within_reach(rates.step_rate(steps), steps)
    if quant.bits or quant.wbits:
        # Calibration's codes make up for each other. Only a narrow model, or a poor start, gains from new ones.
        is_rounded = (quant.wbits or 0) > 2 and job.calibration.calib != "ranges"
        is_delicate = bool(quant.bits) or (is_rounded and rates.width(model) > _NARROW)
        chosen["fixed_codes"] = is_delicate and not (job.steers_codes or job.optimizer.fixed_steps)
        least = 0 if is_delicate else rates.within_reach(resolved.lr, steps)
        chosen["lr"] = max(rates.code_rate(model, steps, resolved.batch_size), least)
    return chosen


def _check_budget(job: Job, model: nn.Module) -> None:
    if budget := job.constraints.bitops_budget:
        image = torch.zeros(1, *card_of(model).preprocessing.shape)
        least = least_bitops(plan_of(model) or make_plan(copy.deepcopy(model), image, job.quant)) / 1e9
        if budget < least:
            raise LowvitError(
                f"Even with each learned width at 2 bits, the model takes {least:.4g} G BitOps. Raise --bitops-budget."
            )


def _is_quantized_as(model: nn.Module, quant: QuantOptions) -> bool:
    """Whether ``quant`` asks for the model's own widths, and for nothing that it lacks."""
    fits = not (quant.target and unsupported(plan_of(model), quant.target))
    own = own_widths(model)
    if quant.bits and own.bits and abs(quant.bits - own.bits) <= _SAME_BITS:
        quant = replace(quant, bits=own.bits)
    return fits and quant.target != "onnx" and replace(quant, target=None) == own


class Calibrated(NamedTuple):
    student: nn.Module
    reference: nn.Module  # which it is compared with, and by default learns from
    chosen_bits: float | None = None


def quantize_model(
    job: Job, start: nn.Module, images: ImageSet, device: torch.device, judge: tuple[Judge, str] | None = None
) -> Calibrated:
    """A ``judge`` chooses the bits. It comes with words for all that it goes by."""
    reference = (float_model_of(job.model.model, start) or copy.deepcopy(start)) if plan_of(start) else None
    if reference is not None and plan_of(reference):
        log.warning("%s comes without its float model, so it is itself the reference.", job.model.model)
    if keeps_steps := reference is not None and _is_quantized_as(start, job.quant):
        log.warning("The model already has these widths, so it keeps its steps.")
        idle = ["rotate", "mix", *["calib_images"] * (job.calibration.calib != "thorough")]
        if idle := [name for name in idle if getattr(job.calibration, name) != getattr(CalibrationOptions, name)]:
            log.warning("It is not calibrated again, so these have no effect: %s.", ", ".join(map(flag, idle)))
        if reference is not None and job.calibration.calib != "thorough":
            return Calibrated(start, reference)
    student = without_quantizers(start) if plan_of(start) and not keeps_steps else start
    _check_budget(job, student)
    preprocessing = card_of(start).preprocessing
    count = job.calibration.images(job.quant, task_of(card_of(start)), math.prod(preprocessing.size))
    sample = images.sample(count, job.run.seed)
    calibration = centre_views(sample, preprocessing, job.data, device)[0]
    options, seed, bits = job.calibration, job.run.seed, None
    made_from = __version__, model_digest(student), sample.fingerprint(), len(calibration), job.quant, options, seed
    store = calibrated_blocks.CalibratedBlocks(job.run.out, repr((made_from, judge[1]) if judge else made_from))
    try:
        if reference is None:
            given = student.to(device), calibration, job.quant, options, seed, store
            reference, bits = calibrate(*given, judge=judge and judge[0])
        elif keeps_steps:
            train_weights(student.to(device), reference.to(device), calibration, options.calib_steps, seed, store)
        else:
            calibrate(student.to(device), calibration, job.quant, options, seed, store, keeps_basis=True)
    except signals.Stopped as stop:
        raise signals.Stopped(stop.number, "Stopped while calibrating. Run the same command to continue.") from None
    _check_budget(job, student)  # again, now that any mixers are known
    return Calibrated(student, reference, bits if judge else None)


def create_run(
    job: Job,
    training: ImageSet,
    validation: ImageSet,
    device: torch.device,
    quantize: Callable[[Job, nn.Module, ImageSet, torch.device], Calibrated] = quantize_model,
) -> None:
    """Write the run's folder as it is before the first step."""
    torch.manual_seed(job.run.seed)
    model, untrained = open_source_model(job.model, training, job.is_supervised, job.teaching.given)
    check_widths_given(model, job.quant)
    task = task_of(card_of(model))
    _check_fits_task(job, task, model)
    training, validation = (relabel(images, card_of(model)) for images in (training, validation))
    validation = annotated(validation, card_of(model))
    if job.teaching.task_loss_weight and not training.classes:
        raise LowvitError("--task-loss-weight needs a classifier and labelled images. Leave it out.")
    if validation.is_multi_label and not task.multi_label:
        raise LowvitError("Only the validation images have several labels each. If that is right, pass --multi-label.")
    if not (validation.classes or job.quant.active or job.teaching.teacher):
        raise LowvitError("Unlabelled validation images need a model to agree with. Give --teacher, or class folders.")
    _check_validation(job, without_shared(validation, training, tells=False), model, untrained)
    with_card(model, replace(card_of(model), seen=having_seen(card_of(model).seen, training)))
    labels, teacher = open_teachers(job.teaching, training, model, device)
    can_choose = job.schedule.epochs and (training.classes or job.quant.active or job.teaching.teacher)
    held = held_back(len(training)) if can_choose else 0
    given = job.flat()
    chosen = _choose(job, model, training, len(validation) + held, labels, device)
    job = job.filled(chosen)
    # Fail before the slow part.
    build_optimizer([{"params": [nn.Parameter(torch.zeros(2, 2))]}], job.optimizer)
    with_dropout(model, job.model)
    teacher_digest = None if teacher is None else model_digest(teacher)
    del teacher
    if not untrained:
        warn_if_near_chance(model, training, job.data, device)
        model.cpu()

    folder, reference = job.run.out, None
    if job.quant.active:
        learned = training.subset(places_to_learn_and_choose(len(training), held)[0])
        model, reference, bits = quantize(job, model, learned, device)
        if bits:
            given["bits"], chosen["bits"] = None, bits
        steps = Schedule(job.schedule, 1.0, epoch_steps(len(training), chosen["batch_size"]), job.run.seed).steps
        if steps and job.copies_float and given["lr"] is None and not job.model.classifier_only:
            chosen |= _for_copying(job, model, reference, learned, steps, device)
        write_checkpoint(folder / FLOAT, reference, card_of(reference))
        run_folder.write_steps(folder, model)
    if job.quant.learn_widths != "none":
        chosen |= default_budget(model, job.constraints.bitops_budget)
    chosen = {name: value for name, value in chosen.items() if given[name] is None}
    options = given | chosen
    run_folder.write_options(folder, options)
    run_folder.write_provenance(folder, device)
    reference_is_float = reference is not None and not plan_of(reference)
    state = RunState(
        options=options,
        chosen=chosen,
        fingerprint=training.fingerprint(),
        validation_fingerprint=validation.fingerprint(),
        labels=None if labels is None else identity(labels, training),
        teacher_digest=teacher_digest,
        new_classifier=untrained and job.model.pretrained,
        labelled=validation.is_labelled,
        reference_is_float=reference_is_float,
        step=job.run.start_epoch * epoch_steps(len(training), options["batch_size"]),
        scores={},
        task=task.name,
        ranks_by_divergence=reference_is_float and job.copies_float,
        true_labels=labels_digest(training, validation),
        held_back=held,
        in_eval_mode=job.copies_float and job.model.drop is None and job.model.drop_path is None,
    )
    write_checkpoint(folder / LAST, model, card_of(model), vars(state))
    calibrated_blocks.discard(folder)
