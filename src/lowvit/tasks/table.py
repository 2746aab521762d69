"""The tasks by name, and which one a model has."""

from torch import nn

from lowvit.errors import LowvitError
from lowvit.models.card import Card
from lowvit.models.transformers_models import is_transformers_model, task_name
from lowvit.quant.running import LOGITS, Outputs
from lowvit.tasks.boxes import Boxes
from lowvit.tasks.classes import Classes, IndependentLabels
from lowvit.tasks.features import Features, Values
from lowvit.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Classes(), IndependentLabels(), Values(), Features(), Boxes())}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise LowvitError(f"This lowvit does not know the task {name!r}. Upgrade lowvit.")
    return TASKS[name]


def task_of(card: Card) -> Task:
    return task_named(card.task or {0: "features", 1: "values"}.get(len(card.classes), "classes"))


def task_for(model: nn.Module, found: Outputs) -> Task:
    """For any module, given what it returns. One that has no card is a classifier if it gives only logits."""
    is_logits = list(found) == [LOGITS] and found[LOGITS].ndim == 2 and found[LOGITS].shape[1] > 1
    task = task_named("classes" if is_logits else "features")
    if card := vars(model).get("card"):
        task = task_of(card)
    elif is_transformers_model(model):
        task = task_named(task_name(model))
    return task_named("features") if task.reads_labels and not is_logits else task  # such as after a change of its head
