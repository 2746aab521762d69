"""The learning rate at each optimizer step."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import torch
from timm.scheduler import create_scheduler_v2

from lowvit.errors import LowvitError, check_range, first_line

_EASED_STEPS = 10


@dataclass(frozen=True)
class ScheduleOptions:
    epochs: int = 5
    """Length of training, or of its first cycle. An epoch has as many crops as there are images. 0 only calibrates."""
    sched: Literal[
        "cosine", "tanh", "poly", "step", "multistep", "constant", "wsd", "rsqrt", "plateau", "piecewise", "linear"
    ] = "cosine"
    """One of timm's schedules, piecewise factors, or constant followed by linear decay."""
    sched_on_updates: bool = True
    """Change the rate at each step, not at each epoch."""
    warmup_epochs: float = 0
    """Raise the rate linearly for this long."""
    warmup_lr: float = 0
    """The rate at the start of warm-up."""
    warmup_prefix: bool = False
    """Put warm-up before the cycle, not inside it."""
    min_lr: float = 0
    """The lowest rate after warm-up."""
    cooldown_epochs: int = 0
    """Extra epochs at --min-lr."""
    decay_epochs: float | None = None
    """For step, the time between decays. For linear, wsd and rsqrt, the final decay's length, or a share below 1."""
    decay_milestones: tuple[float, ...] = ()
    """Epochs at which multistep decays, or the boundaries of piecewise, such as 10,15,20."""
    decay_factors: tuple[float, ...] = ()
    """For piecewise, the multiple of --lr that holds until each boundary, such as 1,0.2,0.04. The last holds on."""
    decay_rate: float = 0.1
    """The factor of each decay, or the power of poly."""
    patience_epochs: int = 10
    """Epochs without a better top-1 that plateau allows before it decays."""
    lr_cycle_limit: int = 1
    """Number of cycles."""
    lr_cycle_mul: float = 1
    """Each cycle's length, as a multiple of the one before."""
    lr_cycle_decay: float = 0.5
    """Each cycle's peak, as a multiple of the one before."""
    lr_k_decay: float = 1
    """The k of k-decay."""
    lr_noise: tuple[float, ...] = ()
    """Add noise to the rate from this share of training on, or between two shares."""
    lr_noise_pct: float = 0.67
    """The most that noise changes the rate by."""
    lr_noise_std: float = 1
    """The noise's standard deviation."""

    def __post_init__(self) -> None:
        check_range(self, 0, fields="epochs warmup_epochs warmup_lr min_lr cooldown_epochs patience_epochs")
        check_range(self, 1e-3, fields="decay_epochs decay_rate lr_cycle_mul lr_k_decay lr_noise_pct lr_noise_std")
        check_range(self, 1, fields="lr_cycle_limit")
        if self.sched in ("multistep", "piecewise") and not self.decay_milestones:
            raise LowvitError(f"--sched {self.sched} needs --decay-milestones, such as 10,15,20.")
        if any(a >= b for a, b in pairwise(self.decay_milestones)):
            raise LowvitError("--decay-milestones must increase.")
        if self.sched == "piecewise" and len(self.decay_factors) != len(self.decay_milestones):
            raise LowvitError("--sched piecewise needs one of --decay-factors for each of --decay-milestones.")
        if len(self.lr_noise) > 2:
            raise LowvitError("--lr-noise takes one share of training, or two.")
        if self.warmup_epochs > self.epochs > 0 and not self.warmup_prefix:
            raise LowvitError("--warmup-epochs is longer than --epochs. Shorten it, or add --warmup-prefix.")


def epoch_steps(images: int, batch: int) -> int:
    return math.ceil(images / batch)


class Schedule:
    """The rate depends only on the step and, for plateau, on the scores so far."""

    def __init__(
        self, options: ScheduleOptions, lr: float, epoch_steps: int, seed: int, eases_in: bool = False
    ) -> None:
        """``eases_in`` stands in for a missing warm-up: Adam's first steps move all entries at the full rate."""
        o = self.options = options
        self._eased_steps = _EASED_STEPS if eases_in and not o.warmup_epochs else 1
        self.lr, self.epoch_steps, self.scores = lr, epoch_steps, list[float]()
        ticks = epoch_steps if o.sched_on_updates else 1  # in an epoch
        is_share = o.sched != "step" and (o.decay_epochs or 0) < 1
        decay = o.decay_epochs if is_share else (o.decay_epochs or 30) * ticks
        self._optimizer = torch.optim.SGD([torch.zeros(())], lr)  # a stand-in, for timm's schedules to report to
        try:
            self._timm, length = create_scheduler_v2(
                self._optimizer,
                {"plateau": "constant", "piecewise": "constant", "linear": "wsd"}.get(o.sched, o.sched),
                num_epochs=max(o.epochs, 1) * ticks,
                decay_epochs=decay,
                decay_milestones=[round(epoch * ticks) for epoch in o.decay_milestones],
                decay_rate=o.decay_rate,
                decay_fn="linear" if o.sched == "linear" else None,
                min_lr=o.min_lr,
                warmup_lr=o.warmup_lr,
                warmup_epochs=round(o.warmup_epochs * ticks),
                warmup_prefix=o.warmup_prefix,
                noise=list(o.lr_noise) or None,  # type: ignore[arg-type]
                noise_pct=o.lr_noise_pct,
                noise_std=o.lr_noise_std,
                noise_seed=seed,
                cycle_mul=o.lr_cycle_mul,
                cycle_decay=o.lr_cycle_decay,
                cycle_limit=o.lr_cycle_limit,
                k_decay=o.lr_k_decay,
            )
        except ValueError as error:
            raise LowvitError(f"The schedule does not fit the run: {first_line(error)}.") from error
        self.warmup_steps = round(o.warmup_epochs * ticks) * (epoch_steps // ticks)
        self._cooldown_start = math.ceil(length * epoch_steps / ticks)
        self.steps = self._cooldown_start + o.cooldown_epochs * epoch_steps if o.epochs else 0
        self._plateau = 1.0

    def rate(self, step: int) -> float:
        o = self.options
        if step >= self._cooldown_start:
            return o.min_lr
        self._timm.step(step if o.sched_on_updates else step // self.epoch_steps)
        rate = self._optimizer.param_groups[0]["lr"] * self._plateau * min((step + 1) / self._eased_steps, 1)
        if o.sched == "piecewise":
            epoch = step / self.epoch_steps if o.sched_on_updates else step // self.epoch_steps
            rate *= o.decay_factors[min(sum(epoch >= end for end in o.decay_milestones), len(o.decay_factors) - 1)]
        return rate if step < self.warmup_steps else max(rate, o.min_lr)

    def observe(self, top1: float) -> None:
        """Report the score at the end of an epoch."""
        self.load_state_dict({"scores": [*self.scores, top1]})

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores = state["scores"]
        if self.options.sched == "plateau":
            optimizer = torch.optim.SGD([torch.zeros(())], 1.0)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, "max", self.options.decay_rate, self.options.patience_epochs
            )
            for score in self.scores[self.warmup_steps // self.epoch_steps :]:
                plateau.step(score)
            self._plateau = optimizer.param_groups[0]["lr"]
