"""What the loop needs, made from a job's options: the schedule, the batches and the stepper."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lowvit import devices, distributed
from lowvit.compiling.blocks import compile, compile_teacher, obstacle
from lowvit.console import log
from lowvit.data.augmenting import Augmenter, AugmentOptions
from lowvit.data.batches import Reader, TrainingBatches
from lowvit.data.labels.opening import Labels
from lowvit.data.order import Order
from lowvit.data.sources.images import ImageSet
from lowvit.models.architectures.transformers_models import is_transformers_model
from lowvit.models.build import classifier_names
from lowvit.models.card import Preprocessing
from lowvit.ops.cpu.products import IS_FAST
from lowvit.quant.bitops import learned_widths
from lowvit.stepping.averaging import Average
from lowvit.stepping.constraints import Constraints
from lowvit.stepping.objective import Objective
from lowvit.stepping.optimizer import StepGradientScaler, build_optimizer, parameter_groups
from lowvit.stepping.schedule import Schedule, epoch_steps
from lowvit.stepping.stepper import Stepper
from lowvit.training import defaults
from lowvit.training.job import Job
from lowvit.training.run.state import RunState


def build_schedule(job: Job, images: int) -> Schedule:
    resolved, eases_in = job.resolved(), bool(job.optimizer.float_lr)
    return Schedule(job.schedule, resolved.lr, epoch_steps(images, resolved.batch_size), job.run.seed, eases_in)


def build_batches(
    job: Job,
    images: ImageSet,
    learned: np.ndarray,
    labels: Labels | None,
    schedule: Schedule,
    student: Preprocessing,
    teacher: Preprocessing,
) -> TrainingBatches:
    """``learned`` are the places of the images that are not held back."""
    batch, crops = job.resolved().batch_size, job.resolved().num_crops
    # Several crops of one image make a batch less varied, so the delicate start and end use one.
    multi_crop = range(schedule.warmup_steps, schedule.steps - crops * schedule.epoch_steps)
    return TrainingBatches(
        Reader(images, job.data),
        Order(len(learned), batch, job.run.seed, crops, multi_crop),
        labels or job.crop.for_images(images, student.size),
        student,
        None if (student.size, student.interpolation) == (teacher.size, teacher.interpolation) else teacher,
        distributed.rank(),
        distributed.world_size(),
        None if job.augment == AugmentOptions() else Augmenter(job.augment, student),
        learned,
        job.mixup,
        range((job.mixup.mixup_off_epoch * schedule.epoch_steps or schedule.steps) * job.mixup.active),
    )


def _accumulation_steps(job: Job, objective: Objective, device: torch.device) -> int:
    crops = job.resolved().batch_size // distributed.world_size()
    if job.run.grad_accum_steps or device.type == "cpu":
        return job.run.grad_accum_steps or 1
    teacher = objective.frozen[0] if job.teaching.teacher else None
    if (passes := defaults.accumulation_steps(objective.student, teacher, crops, devices.memory(device))) > 1:
        log.warning("Taking each batch in %d passes, to fit the GPU. --grad-accum-steps sets this.", passes)
    return passes


def build_stepper(job: Job, objective: Objective, schedule: Schedule, state: RunState, device: torch.device) -> Stepper:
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
