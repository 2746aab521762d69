"""Run a job. A new run and a resumed one take the same path: both start from the checkpoint in the folder."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lowvit import devices, distributed, files
from lowvit.calibration.bits.int8 import Int8
from lowvit.checkpoint.container import ModelFile
from lowvit.compiling.blocks import compile, compile_teacher, obstacle
from lowvit.console import log
from lowvit.data.annotations.finding import annotated
from lowvit.data.augmenting import Augmenter, AugmentOptions
from lowvit.data.batches import Reader, TrainingBatches
from lowvit.data.labels.opening import Labels, identity
from lowvit.data.labels.store import fingerprint_in
from lowvit.data.order import Order
from lowvit.data.prefetch import prefetch
from lowvit.data.sources import listing
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.matching import relabel
from lowvit.data.splits.opening import open_splits
from lowvit.data.splits.unseen import places_to_learn_and_choose, without_shared
from lowvit.errors import LowvitError
from lowvit.models.build import classifier_names
from lowvit.models.card import card_of, with_card
from lowvit.models.libraries.transformers_models import is_transformers_model
from lowvit.ops.cpu.products import IS_FAST
from lowvit.paths import FLOAT, LAST
from lowvit.quant.bitops import learned_widths
from lowvit.stepping.averaging import Average
from lowvit.stepping.constraints import Constraints
from lowvit.stepping.objective import Objective
from lowvit.stepping.optimizer import StepGradientScaler, build_optimizer, parameter_groups
from lowvit.stepping.schedule import Schedule, epoch_steps
from lowvit.stepping.stepper import Stepper
from lowvit.tasks.table import task_named
from lowvit.tasks.task import Score
from lowvit.training import defaults
from lowvit.training.evaluation import evaluate, evaluate_each, numbers
from lowvit.training.job import Job
from lowvit.training.loop import Chooser, Loop, Scorer
from lowvit.training.new_run import check_batch, create_run
from lowvit.training.run import run_folder
from lowvit.training.run.digest import labels_digest, model_digest
from lowvit.training.run.state import RunState, Summary
from lowvit.training.source_model import open_source_model, with_dropout
from lowvit.training.teachers import open_teachers


def _accumulation_steps(job: Job, objective: Objective, device: torch.device) -> int:
    crops = job.resolved().batch_size // distributed.world_size()
    if job.run.grad_accum_steps or device.type == "cpu":
        return job.run.grad_accum_steps or 1
    teacher = objective.frozen[0] if job.teaching.teacher else None
    if (passes := defaults.accumulation_steps(objective.student, teacher, crops, devices.memory(device))) > 1:
        log.warning("Taking each batch in %d passes, to fit the GPU. --grad-accum-steps sets this.", passes)
    return passes


def _stepper(job: Job, objective: Objective, schedule: Schedule, state: RunState, device: torch.device) -> Stepper:
    model, heads, batch = objective.student, classifier_names(objective.student), job.resolved().batch_size
    model.train(not state.in_eval_mode)
    # A timm classifier uses all of its parameters.
    if schedule.steps and (is_transformers_model(model) or not objective.task.classifies):
        for parameter in defaults.unused_parameters(model, objective.task):
            parameter.requires_grad_(False)  # DDP would wait for its gradient
    if job.model.classifier_only:
        model.eval().requires_grad_(False)  # which also keeps BatchNorm statistics
        for name in heads:
            model.get_submodule(name).requires_grad_(True)
    if job.quant.learn_widths == "none":  # any widths that the model came with stay as they are
        for width in learned_widths(model):
            width.requires_grad_(False)
    samples = schedule.steps * batch // distributed.world_size()
    if device.type == "cpu":
        if torch.backends.mps.is_available():
            log.warning("Training on the CPU: lowvit's commands do not use Apple's GPU.")
        elif job.quant.active and not IS_FAST:
            log.warning("This processor lacks AVX2, so products run in float, which is slower.")
    elif samples and not devices.trains_in_bf16(device):
        log.warning("This GPU has no bf16, so training runs in float32, which is slower.")
    passes = _accumulation_steps(job, objective, device) if samples else 1
    average = Average(model, job.averaging) if job.averaging.model_ema and samples else None
    if compiles := samples and (
        job.run.compile or (job.run.compile is None and defaults.repays_compiling(model, samples))
    ):
        log.warning("Compiling the blocks, so the first step is slow.")
        compile(model, exact_gradients=job.run.exact_gradients)
    elif samples and job.run.compile is None:
        log.warning("Running eagerly: the run is too short to repay compiling.")
    scaler = None
    if job.optimizer.scale_step_grads:
        sizes = defaults.activation_sizes(model)
        scaler = StepGradientScaler(model, {q: size * batch for q, size in sizes.items()})
    optimizer = build_optimizer(
        parameter_groups(model, job.optimizer, heads if state.new_classifier else []), job.optimizer
    )
    watched = replace(job.constraints, track_oscillation=False) if job.optimizer.fixed_codes else job.constraints
    constraints = Constraints(model, watched, schedule.steps, job.run.start_epoch * schedule.epoch_steps)
    settings: dict[str, Any] = {"scale_gradients": scaler, "clip": job.optimizer.clip_grad, "passes": passes}
    settings["learns_gains"] = job.optimizer.learns_gains
    stepper = Stepper(objective, optimizer, schedule, constraints, job.run.seed, average=average, **settings)
    if distributed.world_size() > 1:
        stepper.distribute(distributed.rank())
    if compiles and device.type == "cuda" and not obstacle(device):  # on a CPU, a float model gains nothing
        for teacher in dict.fromkeys(filter(None, objective.frozen)):
            compile_teacher(teacher, model)
        if distributed.world_size() == 1:
            stepper.capture()
    return stepper


def _check_images(job: Job, state: RunState, training: ImageSet, validation: ImageSet) -> None:
    state.validation_fingerprint = state.validation_fingerprint or validation.fingerprint()
    for split, images, fingerprint in (
        ("training", training, state.fingerprint),
        ("validation", validation, state.validation_fingerprint),
    ):
        if images.fingerprint() != fingerprint:
            raise LowvitError(
                f"The {split} images have changed since {job.run.out} began. Restore them, or start a new run."
            )
    if distributed.rank() == 0 and not (job.run.out / listing.FILE).exists():
        apart = {} if validation.source is training.source else {"validation": validation}
        listing.write(job.run.out, {"training": training} | apart)


def _check_teachers(
    job: Job, state: RunState, labels: Labels | None, teacher: nn.Module | None, training: ImageSet
) -> None:
    if state.labels != (labels and identity(labels, training)):
        raise LowvitError(f"--labels differs from what {job.run.out} began with. Resume with its config.yaml.")
    if teacher is not None:
        digest = model_digest(teacher)
        if state.teacher_digest not in (None, digest):
            raise LowvitError(
                f"--teacher {job.teaching.teacher} is not the model that {job.run.out} began with. Give that one, or "
                "start a new run."
            )
        state.teacher_digest = digest


@devices.quick_float32()
def train_from_checkpoint(
    job: Job, training: ImageSet, validation: ImageSet, device: torch.device, scores_int8: bool = False
) -> Summary:
    folder = job.run.out
    file = distributed.on_first(lambda: ModelFile.read(folder / LAST))
    state = RunState.of(file)
    job.check_continues(state)
    _check_images(job, state, training, validation)
    job = job.filled(state.chosen)
    model = with_dropout(file.model(), job.model).to(device)
    del file
    reference: nn.Module | None = None
    if job.quant.active:
        reference = distributed.on_first(lambda: ModelFile.read(folder / FLOAT)).model().to(device)
    if state.held_back is None and job.teaching.given:  # format version 2 took a teacher's classes in their order
        with_card(model, replace(card_of(model), class_order="numbers"))
    card, resolved = card_of(model), job.resolved()
    batch, crops = resolved.batch_size, resolved.num_crops
    check_batch(batch, crops, job.run.grad_accum_steps or 1)
    training, validation = relabel(training, card), relabel(validation, card)
    if state.labelled:
        validation = annotated(validation, card)
    if len({state.true_labels, labels_digest(training, validation)} - {None}) > 1:
        raise LowvitError(f"The images' labels have changed since {folder} began. Restore them, or start a new run.")
    labels, teacher = open_teachers(job.teaching, training, model, device)
    _check_teachers(job, state, labels, teacher, training)
    if not labels and teacher is None:
        teacher = reference
    if state.scores:
        log.warning("Resuming at step %d.", state.step)

    learned, choosing = places_to_learn_and_choose(len(training), state.held_back or 0)
    if state.held_back is not None:
        validation = without_shared(validation, training)
    if state.held_back and not state.scores:
        log.warning("%d of the training images are held back, to choose the best checkpoint.", state.held_back)
    schedule = Schedule(
        job.schedule, resolved.lr, epoch_steps(len(training), batch), job.run.seed, bool(job.optimizer.float_lr)
    )
    # Several crops of one image make a batch less varied, so the delicate start and end use one.
    order = Order(
        len(learned),
        batch,
        job.run.seed,
        crops,
        range(schedule.warmup_steps, schedule.steps - crops * schedule.epoch_steps),
    )
    own, theirs = card.preprocessing, card_of(model if teacher is None else teacher).preprocessing
    batches = TrainingBatches(
        Reader(training, job.data),
        order,
        labels or job.crop.for_images(training, own.size),
        own,
        None if (own.size, own.interpolation) == (theirs.size, theirs.interpolation) else theirs,
        distributed.rank(),
        distributed.world_size(),
        state.crops_in_turn,
        None if job.augment == AugmentOptions() else Augmenter(job.augment, own),
        learned,
        job.mixup,
        range((job.mixup.mixup_off_epoch * schedule.epoch_steps or schedule.steps) * job.mixup.active),
    )
    task = task_named(state.task)
    temperature = labels.temperature if labels else job.teaching.temperature or 1.0
    weights = resolved.feature_weight, job.teaching.task_loss_weight, job.teaching.smoothing
    objective = Objective(model, teacher, reference, task, temperature, *weights).to(device)

    known: dict[nn.Module, Score] = {}
    if scores_int8 and reference is not None and not state.scores:
        int8 = Int8(open_source_model(job.model, training, supervised=False, is_taught=False)[0])
        *ours, rival = evaluate_each([reference, model, int8], validation, job.data, device, reference, task)
        known = dict(zip((reference, model), ours, strict=True))
        state.int8 = numbers(rival) | {"bytes": int8.bytes, "float_bytes": int8.float_bytes}

    def scorer(images: ImageSet, mirrored: bool = False) -> Scorer:
        judge = teacher if reference is None and not images.classes else reference
        return lambda scored: (
            known.pop(scored, None) or evaluate(scored, images, job.data, device, judge, task, mirrored)
        )

    chooser = None
    if state.held_back:
        # The start may come from a run that fitted it to these very views, which would beat any real gain.
        chooser = Chooser(scorer(training.subset(choosing), state.ranks_by_divergence), bool(training.classes))

    stepper = _stepper(job, objective, schedule, state, device)
    loop = Loop(stepper, scorer(validation), chooser, job.run, batch, state)
    with closing(prefetch(batches, range(state.step, schedule.steps), job.data.workers)) as upcoming:
        return loop.run(upcoming, reference)


def train(
    job: Job,
    device: torch.device,
    before_steps: Callable[[], None] = lambda: None,
    datasets: tuple[Any, Any] = (None, None),
) -> Summary:
    """Returns the run's summary. ``datasets`` take the place of ``--data`` and ``--val-data``."""
    folder = job.run.out
    with ExitStack() as stack:
        has_begun = distributed.on_first(lambda: run_folder.has_checkpoint(folder, job.run.resume))
        earlier = distributed.on_first(lambda: listing.read(folder if has_begun else job.teaching.labels))

        def begun_with() -> str | None:
            if not has_begun:
                return fingerprint_in(job.teaching.labels)
            return RunState.of(ModelFile.read(folder / LAST)).fingerprint

        training, validation = open_splits(job.data, earlier, lambda: distributed.on_first(begun_with), datasets)

        def claim() -> bool:
            stack.enter_context(files.exclusive(folder, *run_folder.CHECKPOINTS))
            return run_folder.has_checkpoint(folder, job.run.resume)

        resuming = distributed.on_first(claim)
        stack.enter_context(run_folder.logging_to(folder, device))
        if not resuming:
            distributed.on_first(lambda: create_run(job, training, validation, device))
        before_steps()
        return train_from_checkpoint(job, training, validation, device)
