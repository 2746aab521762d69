"""Run a job. A new run and a resumed one take the same path: both start from the checkpoint in the folder."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import nn

from lowvit import devices, distributed, files
from lowvit.calibration.bits.int8 import Int8
from lowvit.checkpoint.container import ModelFile
from lowvit.console import log
from lowvit.data.annotations.finding import annotated
from lowvit.data.labels.manifest import fingerprint_in
from lowvit.data.prefetch import prefetch
from lowvit.data.sources import listing
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.matching import relabel
from lowvit.data.splits.opening import open_splits
from lowvit.data.splits.unseen import places_to_learn_and_choose, without_shared
from lowvit.models.card import card_of
from lowvit.paths import FLOAT
from lowvit.stepping.objective import Objective
from lowvit.tasks.table import task_named
from lowvit.tasks.task import Score
from lowvit.training import resuming
from lowvit.training.assembling import build_batches, build_schedule, build_stepper
from lowvit.training.evaluation import evaluate, evaluate_each, numbers
from lowvit.training.job import Job
from lowvit.training.loop import Loop, Scorer, Selector
from lowvit.training.new_run import check_batch, create_run
from lowvit.training.run import run_folder
from lowvit.training.run.state import Summary, read_last, read_state
from lowvit.training.source_model import open_source_model, with_dropout
from lowvit.training.teachers import open_teachers


@devices.quick_float32()
def train_from_checkpoint(
    job: Job, training: ImageSet, validation: ImageSet, device: torch.device, scores_int8: bool = False
) -> Summary:
    folder = job.run.out
    file, state = distributed.on_first(lambda: read_last(folder))
    job = resuming.continued(job, state)
    resuming.check_images(job, state, training, validation)
    model = with_dropout(file.model(), job.model).to(device)
    del file
    reference: nn.Module | None = None
    if job.quant.active:
        reference = distributed.on_first(lambda: ModelFile.read(folder / FLOAT)).model().to(device)
    card, resolved = card_of(model), job.resolved()
    check_batch(resolved.batch_size, resolved.num_crops, job.run.grad_accum_steps or 1)
    training, validation = relabel(training, card), relabel(validation, card)
    if state.labelled:
        validation = annotated(validation, card)
    resuming.check_true_labels(job, state, training, validation)
    labels, teacher = open_teachers(job.teaching, training, model, device)
    resuming.check_teachers(job, state, labels, teacher, training)
    if not labels and teacher is None:
        teacher = reference
    if state.scores:
        log.warning("Resuming at step %d.", state.step)

    learned, choosing = places_to_learn_and_choose(len(training), state.held_back)
    if not state.selects_on_validation:
        validation = without_shared(validation, training)
    if state.held_back and not state.scores:
        log.warning("%d of the training images are held back, to choose the best checkpoint.", state.held_back)
    schedule, taught = build_schedule(job, len(training)), card_of(model if teacher is None else teacher)
    batches = build_batches(job, training, learned, labels, schedule, card.preprocessing, taught.preprocessing)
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

    selector = None
    if state.held_back:
        # The start may come from a run that fitted it to these very views, which would beat any real gain.
        selector = Selector(scorer(training.subset(choosing), state.ranks_by_divergence), bool(training.classes))

    stepper = build_stepper(job, objective, schedule, state, device)
    loop = Loop(stepper, scorer(validation), selector, job.run, resolved.batch_size, state)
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
        if not has_begun:
            distributed.on_first(job.check_new)
        earlier = distributed.on_first(lambda: listing.read(folder if has_begun else job.teaching.labels))

        def begun_with() -> str | None:
            return read_state(folder).fingerprint if has_begun else fingerprint_in(job.teaching.labels)

        training, validation = open_splits(job.data, earlier, lambda: distributed.on_first(begun_with), datasets)

        def claim() -> bool:
            stack.enter_context(files.exclusive(folder, *run_folder.CHECKPOINTS))
            return run_folder.has_checkpoint(folder, job.run.resume)

        resumes = distributed.on_first(claim)
        stack.enter_context(run_folder.logging_to(folder, device))
        if not resumes:
            distributed.on_first(lambda: create_run(job, training, validation, device))
        before_steps()
        return train_from_checkpoint(job, training, validation, device)
