"""Train the weights and steps of a calibrated model toward the float model's outputs, straight through its quantizers.

As in GLF-Q (arXiv 2609.34564), the loss is the error of the final features plus that of each block. GLF-Q trains one
block at a time through the float remainder. Here all blocks learn from each pass, which costs about the same as one.
"""

import math
import time
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from lowvit import devices
from lowvit.calibration.confidence import restore_confidence
from lowvit.calibration.store import BlockStore
from lowvit.calibration.views import hold_out, mirrored_held_out, random_views
from lowvit.console import bar, log
from lowvit.quant.bitops import learned_widths
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import quantizers
from lowvit.quant.running import Outputs, hooked, output_tensor, outputs
from lowvit.tasks.task import Task
from lowvit.torch_private import HAS_BF16

_STORED_AS = "tuning.state"
_SAVES = 10
_WARM_UP = 10  # steps
# Each rate is this over the root of the number of steps, so a parameter whose gradient is noise ends as near its start
# in a long run as in a short one. A weight then stays within half a step, and only a steady gradient changes its code.
_WEIGHT_DRIFT = 0.19  # in steps
_STEP_DRIFT, _GAIN_DRIFT = 0.03, 0.02  # in their logarithms
_VECTOR_DRIFT, _MATRIX_DRIFT = 0.02, 0.01  # as shares of a float tensor's size


def _run(model: nn.Module, blocks: list[str], images: Tensor) -> tuple[Outputs, list[Tensor]]:
    """The outputs, and each block's tokens at one size, so that outliers among them count like the others."""
    seen: list[Tensor] = []

    def keep(block: nn.Module, args: Any, output: Any) -> None:
        tokens = output_tensor(output).float()
        seen.append(F.layer_norm(tokens, tokens.shape[-1:]))

    with hooked(map(model.get_submodule, blocks), after=keep):
        return outputs(model, images.clone()), seen


def _drifts(model: nn.Module) -> dict[Tensor, float]:
    drifts: dict[Tensor, float] = {
        p: p.square().mean().sqrt().item() * (_VECTOR_DRIFT if p.ndim == 1 else _MATRIX_DRIFT)
        for p in model.parameters()
    }
    for quantizer in quantizers(model).values():
        drifts |= dict.fromkeys(quantizer.parameters(), _STEP_DRIFT)
    for layer, quantizer in quantized_weights(model).values():
        if quantizer.log_gain is not None:
            drifts[layer.weight] = _WEIGHT_DRIFT * quantizer.step().median().item()
            drifts[quantizer.log_gain] = _GAIN_DRIFT * layer.weight.requires_grad
    fixed = set(learned_widths(model))
    return {p: drift for p, drift in drifts.items() if p.requires_grad and p not in fixed}


class _Tuner:
    def __init__(self, model: nn.Module, reference: nn.Module, blocks: list[str], task: Task) -> None:
        self.model, self.reference, self.blocks, self.task = model, reference, blocks, task
        self.drifts = _drifts(model)
        self.weights = {
            layer.weight: quantizer
            for layer, quantizer in quantized_weights(model).values()
            if layer.weight in self.drifts and quantizer.log_gain in self.drifts
        }
        groups = [{"params": [parameter]} for parameter in self.drifts]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)

    def errors(self, images: Tensor) -> Tensor:
        """For each image: the outputs' error, the last block's, and the mean of all blocks'."""
        with torch.no_grad():
            wanted, theirs = _run(self.reference, self.blocks, images)
        found, ours = _run(self.model, self.blocks, images)
        each = [(a - b).square().reshape(len(images), -1).mean(1) for a, b in zip(ours, theirs, strict=True)]
        mean = [torch.stack(each).mean(0)] if each else []
        return torch.stack([self.task.steady_error(found, wanted), *each[-1:], *mean], 1)

    def centre_weights(self) -> None:
        """A weight that was a close call would tip at the first noise, and undo what its neighbours made up for."""
        for weight, quantizer in self.weights.items():
            weight.copy_(quantizer(weight))

    def step(self, images: Tensor, units: Tensor, share: float) -> None:
        with torch.enable_grad():
            with torch.autocast("cpu") if images.is_cpu and HAS_BF16 else devices.mixed_precision(images.device):
                errors = self.errors(images)
            # The logarithm keeps a few hard images from deciding each step.
            (errors / units).log1p().mean().backward(inputs=list(self.drifts))
        # A row's weights move with its step, which then is a gain for the row and leaves its codes alone.
        gains: dict[Tensor, Any] = {w: q.log_gain for w, q in self.weights.items() if w.grad is not None}
        before = {weight: gain.clone() for weight, gain in gains.items()}
        for weight, gain in gains.items():
            gain.grad += (weight * cast(Tensor, weight.grad)).reshape(len(gain), -1).sum(1)
        for group, drift in zip(self.optimizer.param_groups, self.drifts.values(), strict=True):
            group["lr"] = drift * share
        self.optimizer.step()
        self.model.zero_grad()
        for weight, gain in gains.items():
            weight.mul_(self.weights[weight].align((gain - before[weight]).exp(), weight))

    def state_dict(self, done: int) -> dict[str, Any]:
        return {"done": done, "model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> int:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["done"]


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
    tuner, start = _Tuner(model, reference, blocks, task), {k: v.clone() for k, v in model.state_dict().items()}
    units = torch.cat([tuner.errors(chunk) for chunk in checked]).mean(0).clamp_min(1e-20)
    tuner.centre_weights()
    if done := tuner.load_state_dict(state) if store and (state := store.read(_STORED_AS)) else 0:
        log.warning("Continuing the training of its weights at step %d of %d.", done, steps)
    with bar("Training weights", steps, "steps", done) as progress:
        for step in range(done, steps):
            share = min((step + 1) / _WARM_UP, 1) * (1 + math.cos(math.pi * step / steps)) / 2 / steps**0.5
            began = time.perf_counter()
            tuner.step(random_views(fitted, batch, [seed, step + 1]), units, share)
            progress.update()
            if step == done + 1:  # the first is slower
                left = tqdm.format_interval((time.perf_counter() - began) * (steps - step))
                log.warning("Training the weights for %d steps will take about %s.", steps, left)
            if store and (step + 1) * _SAVES // steps > step * _SAVES // steps:
                store.write(_STORED_AS, tuner.state_dict(step + 1))
    shares = torch.cat([tuner.errors(chunk) for chunk in checked]).mean(0) / units
    if shares[0] < 1:
        log.warning("Training the weights took %.0f%% off the outputs' error.", 100 * (1 - shares[0].item()))
        restore_confidence(model, reference, held_out.split(batch), task)
    else:
        log.warning("Training the weights brought the outputs no closer to float, so it was undone.")
        model.load_state_dict(start)
