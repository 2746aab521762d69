"""Train the weights and steps of a calibrated model toward the float model's outputs, straight through its quantizers.

As in GLF-Q (arXiv 2609.34564), the loss is the error of the final features plus that of each block. GLF-Q trains one
block at a time through the float remainder. Here all blocks learn from each pass, which costs about the same as one.
"""

import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from lowvit.calibration.confidence import restore_confidence
from lowvit.calibration.store import BlockStore
from lowvit.calibration.views import hold_out, mirrored_held_out, random_views
from lowvit.console import bar, log
from lowvit.quant.layers import quantized_weights
from lowvit.quant.running import Outputs, hooked, output_tensor, outputs
from lowvit.stepping.constraints import ConstraintOptions, Constraints
from lowvit.stepping.optimizer import OptimizerOptions, build_optimizer, median_step, parameter_groups
from lowvit.stepping.schedule import Schedule, ScheduleOptions
from lowvit.stepping.stepper import Stepper
from lowvit.tasks.task import Task
from lowvit.torch_private import HAS_BF16

_STORED_AS = "tuning.stepper"
_SAVES = 10
# Each rate is this over the root of the number of steps. A weight then stays within half a step of its start, unless
# its gradient is steady.
_WEIGHT_DRIFT, _STEP_DRIFT, _FLOAT_DRIFT = 0.19, 0.03, 0.02


def _run(model: nn.Module, blocks: list[str], images: Tensor) -> tuple[Outputs, list[Tensor]]:
    """The outputs, and each block's tokens at one size, so that outliers among them count like the others."""
    seen: list[Tensor] = []

    def keep(block: nn.Module, args: Any, output: Any) -> None:
        tokens = output_tensor(output).float()
        seen.append(F.layer_norm(tokens, tokens.shape[-1:]))

    with hooked(map(model.get_submodule, blocks), after=keep):
        return outputs(model, images.clone()), seen


class _Objective(nn.Module):
    def __init__(self, student: nn.Module, reference: nn.Module, blocks: list[str], task: Task) -> None:
        super().__init__()
        self.student, self.frozen, self.blocks, self.task = student, (reference,), blocks, task
        self.units = torch.ones(())

    def errors(self, images: Tensor) -> Tensor:
        """For each image: the outputs' error, the last block's, and the mean of all blocks'."""
        with torch.no_grad():
            expected, theirs = _run(self.frozen[0], self.blocks, images)
        actual, ours = _run(self.student, self.blocks, images)
        each = [(a - b).square().reshape(len(images), -1).mean(1) for a, b in zip(ours, theirs, strict=True)]
        mean = [torch.stack(each).mean(0)] if each else []
        return torch.stack([self.task.steady_error(actual, expected), *each[-1:], *mean], 1)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        with torch.autocast("cpu", enabled=images.is_cpu and HAS_BF16):
            errors = self.errors(images)
        # The logarithm keeps a few hard images from deciding each step.
        return ((errors / self.units).log1p().mean(),)


def _centre_weights(model: nn.Module) -> None:
    """A weight that was a close call would tip at the first noise, and undo what its neighbours made up for."""
    for layer, quantizer in quantized_weights(model).values():
        if layer.weight.requires_grad and not quantizer.spec.binary:
            layer.weight.copy_(quantizer(layer.weight))


def _stepper(objective: _Objective, steps: int, seed: int) -> Stepper:
    model, root = objective.student, steps**0.5
    lr = _WEIGHT_DRIFT * median_step(model) / root
    options = OptimizerOptions(
        "adam", lr, _FLOAT_DRIFT / root, _STEP_DRIFT / root, weight_decay=0, opt_eps=1e-12, opt_betas=(0.9, 0.99)
    )
    optimizer = build_optimizer(parameter_groups(model, options, []), options)
    schedule = Schedule(ScheduleOptions(epochs=1), lr, steps, seed, eases_in=True)
    constraints = Constraints(model, ConstraintOptions(track_oscillation=False), steps, learns_widths=False)
    return Stepper(objective, optimizer, schedule, constraints, seed, learns_gains=True)


@torch.no_grad()
def tune(
    model: nn.Module,
    reference: nn.Module,
    blocks: list[str],
    images: Tensor,
    batch: int,
    task: Task,
    steps: int,
    seed: int = 0,
    store: BlockStore | None = None,
) -> None:
    """Train on random views of most of ``images``. Unless the rest come closer to float, it is undone."""
    fitted, held_out = hold_out(images, seed)
    checked = mirrored_held_out(images).split(batch)
    objective = _Objective(model, reference, blocks, task)
    start, done = {name: tensor.clone() for name, tensor in model.state_dict().items()}, 0
    objective.units = torch.cat([objective.errors(chunk) for chunk in checked]).mean(0).clamp_min(1e-20)
    stepper = _stepper(objective, steps, seed)
    _centre_weights(model)
    if store and (state := store.read(_STORED_AS)):
        model.load_state_dict(state["model"])
        stepper.load_state_dict(state["stepper"])
        log.warning("Continuing the training of its weights at step %d of %d.", done := state["done"], steps)
    # Each step sets the seed, which is not for the caller to inherit.
    seeds = torch.random.fork_rng([images.device] if images.is_cuda else [])
    with bar("Training weights", steps, "steps", done) as progress, seeds, torch.enable_grad():
        for step in range(done, steps):
            began = time.perf_counter()
            stepper(step, [random_views(fitted, batch, [seed, step + 1])])
            progress.update()
            if step == done + 1:  # the first is slower
                left = tqdm.format_interval((time.perf_counter() - began) * (steps - step))
                log.warning("Training the weights for %d steps will take about %s.", steps, left)
            if store and (step + 1) * _SAVES // steps > step * _SAVES // steps:
                store.write(
                    _STORED_AS, {"done": step + 1, "model": model.state_dict(), "stepper": stepper.state_dict()}
                )
    shares = torch.cat([objective.errors(chunk) for chunk in checked]).mean(0) / objective.units
    if shares[0] < 1:
        log.warning("Training the weights took %.0f%% off the outputs' error.", 100 * (1 - shares[0].item()))
        restore_confidence(model, reference, held_out.split(batch), task)
    else:
        log.warning("Training the weights brought the outputs no closer to float, so it was undone.")
        model.load_state_dict(start)
