import math

import pytest
import torch
from helpers import quantized, tiny

from lowvit import LowvitError
from lowvit.stepping.optimizer import OptimizerOptions, parameter_groups
from lowvit.stepping.schedule import Schedule, ScheduleOptions


def cosine(share):
    return 0.5 * (1 + math.cos(math.pi * share))


@pytest.mark.parametrize(
    ("options", "steps", "formula"),
    [
        ({}, 40, lambda t: cosine(t / 40)),
        ({"sched_on_updates": False}, 40, lambda t: cosine(t // 10 / 4)),
        ({"warmup_epochs": 1}, 40, lambda t: t / 10 if t < 10 else cosine(t / 40)),
        ({"warmup_epochs": 0.5, "warmup_prefix": True}, 45, lambda t: t / 5 if t < 5 else cosine((t - 5) / 40)),
        ({"min_lr": 0.1, "cooldown_epochs": 2}, 60, lambda t: 0.1 + 0.9 * cosine(min(t, 40) / 40)),
        ({"lr_k_decay": 2}, 40, lambda t: cosine((t / 40) ** 2)),
        (
            {"lr_cycle_limit": 2, "lr_cycle_mul": 2},
            120,
            lambda t: cosine(t / 40) if t < 40 else cosine((t - 40) / 80) / 2,
        ),
        ({"sched": "step", "decay_epochs": 2, "cooldown_epochs": 1}, 50, lambda t: 0.1 ** (t // 20) * (t < 40)),
        ({"sched": "poly", "decay_rate": 2}, 40, lambda t: (1 - t / 40) ** 2),
        ({"sched": "linear", "decay_epochs": 1}, 40, lambda t: min(1, (40 - t) / 10)),
        (
            {"epochs": 25, "sched": "piecewise", "decay_milestones": (10, 15, 20), "decay_factors": (1, 0.2, 0.04)},
            250,
            lambda t: 1 if t < 100 else 0.2 if t < 150 else 0.04,
        ),
    ],
)
def test_the_rate_equals_its_formula_at_each_step(options, steps, formula):
    schedule = Schedule(ScheduleOptions(**{"epochs": 4} | options), 1.0, epoch_steps=10, seed=0)
    assert schedule.steps == steps
    assert [schedule.rate(t) for t in range(steps)] == pytest.approx([formula(t) for t in range(steps)])


def test_noise_is_bounded_repeatable_and_starts_on_time():
    schedule = Schedule(ScheduleOptions(4, "constant", lr_noise=(0.5,), lr_noise_pct=0.2), 1.0, 10, seed=0)
    rates = [schedule.rate(t) for t in range(40)]
    assert rates[:20] == [1] * 20 and all(0 < abs(rate - 1) < 0.2 for rate in rates[20:])
    assert schedule.rate(25) == rates[25]


def test_plateau_follows_the_scores_through_a_resume():
    first, second = (Schedule(ScheduleOptions(9, "plateau", patience_epochs=1), 1.0, 10, 0) for _ in range(2))
    first.observe(50)
    first.observe(49)
    second.load_state_dict(first.state_dict())
    assert second.rate(20) == 1
    second.observe(49)
    assert second.rate(30) == pytest.approx(0.1)


def test_an_option_of_another_schedule_is_an_error(train):
    with pytest.raises(LowvitError, match="--patience-epochs is for --sched plateau"):
        train("--patience-epochs 2")


@pytest.mark.parametrize("architecture", ["deit_tiny_distilled_patch16_224", "swin_tiny_patch4_window7_224"])
def test_only_weight_matrices_decay(architecture):
    model = quantized(model=tiny(architecture), offsets="all")
    groups = parameter_groups(model, OptimizerOptions(lr=1.0), [])
    decayed = {parameter for group in groups if group["weight_decay"] for parameter in group["params"]}
    assert decayed == {m.weight for m in model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)}


def test_a_models_own_groups_hold_and_frozen_parameters_are_left_out():
    model = tiny()
    model.pos_embed.requires_grad_(False)
    model.param_groups = lambda: [{"params": model.head.parameters(), "lr": 0.5, "weight_decay": 0.3}]
    groups = {p: group for group in parameter_groups(model, OptimizerOptions(lr=0.1), []) for p in group["params"]}
    assert model.pos_embed not in groups
    assert (groups[model.head.bias]["lr_scale"], groups[model.head.bias]["weight_decay"]) == (5, 0.3)
