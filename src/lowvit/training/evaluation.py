"""Score a model as its task says, with the same result for any number of ranks."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from lowvit import devices, distributed
from lowvit.console import bar
from lowvit.data.batches import batches_with_truth, inference_batch
from lowvit.data.labels.opening import check_same_classes
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, some
from lowvit.models.card import Card, card_of
from lowvit.quant.finite import finite_outputs
from lowvit.quant.running import evaluating, outputs
from lowvit.tasks.drop import paired_drop
from lowvit.tasks.table import task_of
from lowvit.tasks.task import Measures, Score, Task, Truth, joined

EVALUATING = "Evaluating"


def _shapes(model: nn.Module) -> list[str]:
    device = next((parameter.device for parameter in model.parameters()), None)
    with torch.no_grad(), evaluating(model):
        found = outputs(model, torch.zeros(1, *card_of(model).preprocessing.shape, device=device))
    return sorted(f"{name} {tuple(tensor.shape[1:])}" for name, tensor in found.items())


def check_comparable(other: nn.Module, name: object, model: nn.Module) -> None:
    """Fail unless ``other`` can teach or judge ``model``."""
    card, classes = card_of(model), card_of(other).classes
    if task_of(card).classifies:
        check_same_classes(classes, len(classes), card, name)
    elif task_of(card_of(other)).classifies and not card.classes:
        raise LowvitError(
            f"The model lacks the classes of {name}. Tune it in float first, with `lowvit train --model MODEL --data "
            "DIR --out FLOAT` and no widths or teacher, then give --model FLOAT."
        )
    elif (theirs := _shapes(other)) != (ours := _shapes(model)):
        raise LowvitError(
            f"{name} gives {some(theirs)}, and the model gives {some(ours)}. Give the model that it was made from."
        )


def _joined(batches: list[Measures]) -> Measures:
    """The batches of all ranks, back in the order of one rank, which decides ties."""
    shares = distributed.gathered(batches)
    batches = [own[i] for i in range(max(map(len, shares))) for own in shares if i < len(own)]
    if not batches:
        raise LowvitError("None of the validation images can be read. Check the folder.")
    return joined(batches)


def _score(task: Task, card: Card, ours: list[Measures], theirs: list[Measures]) -> Score:
    measures = _joined(ours)
    score = task.score(measures, card) | {"images": len(next(iter(measures.values())))}
    if theirs is not ours:
        judged = _joined(theirs)
        if math.isfinite((drop := paired_drop(task, card, measures, judged)).error):
            score |= {"drop": drop.size, "drop_error": drop.error} | task.changes(measures, judged, card)
    return score


@torch.no_grad()
@devices.true_float32()
def evaluate_each(
    models: list[nn.Module],
    images: ImageSet,
    options: DataOptions,
    device: torch.device,
    judge: nn.Module | None = None,
    task: Task | None = None,
    mirrored: bool = False,
) -> list[Score]:
    """As ``evaluate``, for models that take the same views. The images are read once, and the judge runs once."""
    card = card_of(models[0])
    task, ranks, size = task or task_of(card), distributed.world_size(), inference_batch(card.preprocessing, device)

    def views(of: Card) -> Iterator[tuple[Tensor, Truth]]:
        shown = replace(images, annotations={}) if mirrored else images
        for x, labels in batches_with_truth(shown, of.preprocessing, options, device, distributed.rank(), ranks, size):
            yield x.flip(-1) if mirrored else x, labels

    is_apart = judge is not None and card_of(judge).preprocessing != card.preprocessing
    judge_views = views(card_of(judge)) if judge is not None and is_apart else None
    batches: dict[nn.Module, list[Measures]] = {model: [] for model in [*models, judge] if model is not None}
    with ExitStack() as stack, bar(EVALUATING, len(images), "images") as progress:
        for model in models:
            stack.enter_context(evaluating(model.to(device)))
        for x, labels in views(card):
            seen = {model: next(judge_views)[0] if judge_views and model is judge else x for model in batches}
            actual = {model: finite_outputs(outputs(model, seen[model])) for model in batches}
            for model, own in batches.items():
                expected = None if judge is None else actual[judge]
                measures = task.measure(actual[model], expected, labels)
                own.append({name: values.to("cpu", copy=True) for name, values in measures.items()})
            progress.update(len(x) * ranks)
    return [_score(task, card, batches[model], batches[model if judge is None else judge]) for model in models]


def evaluate(
    model: nn.Module,
    images: ImageSet,
    options: DataOptions,
    device: torch.device,
    judge: nn.Module | None = None,
    task: Task | None = None,
    mirrored: bool = False,
) -> Score:
    """Score ``model`` on the images' labels, against the outputs of ``judge``, or both.

    With a judge, the score also has the headline's ``drop`` from the judge's, and its paired ``drop_error``.
    """
    return evaluate_each([model], images, options, device, judge, task, mirrored)[0]


def numbers(score: Score) -> dict[str, float]:
    return {name: value for name, value in score.items() if not isinstance(value, list)}
