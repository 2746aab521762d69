"""The quality that a search must keep, and how a candidate's loss is estimated."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lowvit import devices
from lowvit.calibration.bits.fewest import SPARED_ERRORS
from lowvit.calibration.bits.int8 import judged_outputs
from lowvit.errors import LowvitError, check_range
from lowvit.models.card import card_of
from lowvit.quant.running import Outputs
from lowvit.tasks.drop import Drop, least_error, paired_drop
from lowvit.tasks.task import Measures, Task, Truth, joined

POINTS_PER_KL = 50  # derived in docs/method.md
_DOUBT = 0.5  # how far that rule may be off, as a share


@dataclass(frozen=True)
class Goal:
    max_drop: float | None = None
    """The points of top-1, or of the model's own first score, that may be lost."""
    min_cosine: float | None = None
    """For an encoder, the least mean cosine between its features and the float model's."""

    def __post_init__(self) -> None:
        if (self.max_drop is None) == (self.min_cosine is None):
            raise LowvitError("Give either --max-drop POINTS, or for an encoder --min-cosine C.")
        check_range(self, 1e-3, 100, fields="max_drop")
        check_range(self, 0, 0.999999, fields="min_cosine")

    @property
    def limit(self) -> float:
        """The largest drop, in the unit of the task's headline."""
        return self.max_drop or 1 - (self.min_cosine or 0)

    @property
    def as_flag(self) -> str:
        return f"--max-drop {self.max_drop:g}" if self.max_drop else f"--min-cosine {self.min_cosine:g}"

    def check_suits(self, task: Task, model: str) -> None:
        if (task.headline == "cosine") != (self.min_cosine is not None):
            right, wrong = ("--min-cosine C", "--max-drop") if self.max_drop else ("--max-drop POINTS", "--min-cosine")
            score = task.columns[task.headline].in_sentence
            raise LowvitError(f"{model} is scored by {score}. Give {right} in place of {wrong}.")

    def share_used(self, drop: Drop) -> float:
        """Of the limit, with room for chance. A candidate passes with 1 or less."""
        return (drop.size + SPARED_ERRORS * drop.error) / self.limit


def steadied(counted: Drop | None, divergences: Tensor) -> Drop:
    """A classifier's drop, from its KL divergence and from any count of lost answers, each as far as it is certain.

    One point is one answer in a hundred, which a few dozen images cannot show. The divergence is seen in every image.
    """
    count = len(divergences)
    spread = divergences.std().item() / math.sqrt(count) if count > 1 else math.inf
    foreseen = Drop(POINTS_PER_KL * divergences.mean().item(), POINTS_PER_KL * spread)
    if counted is None or math.isinf(counted.error):
        return foreseen
    doubt = (_DOUBT * foreseen.size) ** 2
    trust = doubt / (doubt + counted.error**2)
    return Drop(
        trust * counted.size + (1 - trust) * foreseen.size,
        math.hypot(trust * counted.error, (1 - trust) * foreseen.error),
    )


class Judge:
    """Compares candidates with the float model, on images that none of them was fitted to."""

    @devices.true_float32()
    @torch.no_grad()
    def __init__(self, reference: nn.Module, task: Task, batches: list[tuple[Tensor, Truth]]) -> None:
        """``batches`` are images, and their labels if they have any."""
        self.task, self.card, self.batches = task, card_of(reference), batches
        self.wanted = self._outputs(reference)
        self.float_measures = self._measures(self.wanted)
        if task.answers(self.float_measures) == 0:
            raise LowvitError(
                f"No search can judge by these images. {task.too_few(task.score(self.float_measures, self.card))}"
            )

    @property
    def least_drop(self) -> Drop:
        """What a model with the float model's own outputs would get. Top-1 has the divergence to go by."""
        return Drop(0, 0 if self.task.single_label else least_error(self.task, self.float_measures))

    def _outputs(self, model: nn.Module) -> list[Outputs]:
        return judged_outputs(model, [images for images, _ in self.batches])

    def _measures(self, actual: list[Outputs]) -> Measures:
        return joined(list(map(self.task.measure, actual, self.wanted, (labels for _, labels in self.batches))))

    @devices.true_float32()
    @torch.no_grad()
    def __call__(self, model: nn.Module) -> tuple[Drop, float]:
        """The drop to expect on new images, and the mean divergence."""
        found = self._outputs(model)
        drop = paired_drop(self.task, self.card, self._measures(found), self.float_measures)
        divergences = torch.cat(list(map(self.task.divergence, found, self.wanted)))
        if self.task.single_label:
            # Without labels every changed answer counts as lost, though about half are gains.
            drop = steadied(None if self.batches[0][1] is None else drop, divergences)
        return drop, divergences.mean().item()
