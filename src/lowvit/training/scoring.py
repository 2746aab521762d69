"""Score a model on the images that the user names."""

from typing import Any

import torch
from torch import nn

from lowvit.data.annotations.finding import annotated
from lowvit.data.sources.matching import completed, relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_validation
from lowvit.errors import LowvitError
from lowvit.loading import float_model_of, load, open_model
from lowvit.models.card import card_of, with_card
from lowvit.tasks.table import task_of
from lowvit.tasks.task import Score
from lowvit.training.chance import warn_if_near_chance
from lowvit.training.evaluation import check_comparable, evaluate, numbers


def judge_of(name: str, model: nn.Module, reference: str | nn.Module | None, trust_code: bool) -> nn.Module | None:
    """The float model to compare with. A classifier, or a model with labelled images, needs none."""
    card = card_of(model)
    if isinstance(reference, nn.Module):
        check_comparable(reference, "the reference", model)
        return reference
    if reference:
        judge = open_model(reference, trust_code=trust_code)
        if not task_of(card).classifies and card_of(judge).preprocessing.size != card.preprocessing.size:
            judge = load(reference, img_size=card.preprocessing.size)  # or it would give other patches
        check_comparable(judge, reference, model)
        return judge
    if task_of(card).classifies:
        return None
    return float_model_of(name, model)


def score(
    model: nn.Module,
    judge: nn.Module | None,
    data: DataOptions,
    device: torch.device,
    dataset: Any = None,
) -> Score:
    """The model's card gains what the images say of it."""
    images = open_validation(data, card_of(model).seen, dataset)
    card = card_of(with_card(model, completed(card_of(model), images)))
    task, images = task_of(card), annotated(relabel(images, card), card)
    if not (images.is_labelled or task.classifies) and judge is None:
        raise LowvitError(
            f"The model is not a classifier{', and the images have no labels for it' * bool(task.annotations)}, so it "
            "is scored against its float model. Name that with --reference MODEL."
        )
    if not images.is_labelled and judge is None:
        raise LowvitError(
            f"The images in {data.data} are not in class folders, and have no labels. Compare with a float model by "
            "--reference MODEL, or use `lowvit predict`."
        )
    warn_if_near_chance(model, images, data, device)
    found = evaluate(model, images, data, device, None if judge is None else judge.to(device))
    if task.classifies and not images.classes:
        return {key: found[key] for key in ("kl", "agreement", "images", "drop", "drop_error") if key in found}
    return numbers(found) | task.details(found, card) | ({"labelled": images.is_labelled} if task.annotations else {})
