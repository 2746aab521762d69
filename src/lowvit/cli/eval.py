import json as json_module
from typing import Annotated

from torch import nn

from lowvit import devices, distributed
from lowvit.cli.config import MODEL, OUTPUT, Config, section
from lowvit.cli.launch import Processes, on_ranks
from lowvit.cli.tables import print_table, print_widths
from lowvit.console import log
from lowvit.data.sources.splits import DataOptions, open_validation, relabel
from lowvit.errors import LowvitError
from lowvit.loading import float_model_of, load
from lowvit.models.card import card_of
from lowvit.tasks.table import task_of
from lowvit.training.evaluation import check_comparable, evaluate, numbers


def _judge(name: str, model: nn.Module, reference: str | None) -> nn.Module | None:
    """The float model to compare with. A classifier needs none."""
    card = card_of(model)
    if reference:
        judge = load(reference)
        side, other = card.preprocessing.size
        if not task_of(card).reads_labels and side == other and card_of(judge).preprocessing.size != (side, side):
            judge = load(reference, img_size=side)  # or it would give other patches
        check_comparable(judge, reference, model)
        return judge
    if task_of(card).reads_labels:
        return None
    if (own := float_model_of(name, model)) is None:
        raise LowvitError(
            f"{name} is not a classifier, so it is scored against its float model. Name that with --reference MODEL."
        )
    return own


def score_and_print(
    model: str,
    data: DataOptions,
    img_size: int | None = None,
    reference: str | None = None,
    json: bool = False,
    show_widths: bool = False,
) -> None:
    loaded, device = load(model, img_size=img_size), devices.current()
    task, judge = task_of(card_of(loaded)), _judge(model, loaded, reference)
    images = relabel(open_validation(data), card_of(loaded))
    if not images.classes and judge is None:
        raise LowvitError(
            f"The images in {data.data} are not in class folders. Compare with a float model by --reference MODEL, or "
            "use `lowvit predict`."
        )
    score = numbers(evaluate(loaded, images, data, device, None if judge is None else judge.to(device)))
    if task.reads_labels and not images.classes:
        score = {name: score[name] for name in ("kl", "agreement", "images")}
    if distributed.rank() != 0:
        return
    log.info("%s on %d images.", task.in_words(score).capitalize(), score["images"])
    if show_widths:
        print_widths(loaded)
    if json:
        print(json_module.dumps(score))
    else:
        columns = task.shown(score)
        row = [*(column.show(score[name]) for name, column in columns.items()), score["images"]]
        print_table([*(column.title for column in columns.values()), "Images"], [row], left=0)


def command(
    model: Annotated[str, MODEL],
    *,
    data: Annotated[DataOptions, section("Data", 1)],
    img_size: Annotated[int | None, MODEL] = None,
    reference: Annotated[str | None, MODEL] = None,
    json: Annotated[bool, OUTPUT] = False,
    show_widths: Annotated[bool, OUTPUT] = False,
    nproc: Processes = 1,
    config: Config = None,
) -> None:
    """Score a model on validation images.

    Example: lowvit eval run --data photos --json

    Args:
        model: A timm name, a hub id, a model's folder, a run, an exported file or a VVTQ checkpoint.
        img_size: Resample a float model to take square images of this side.
        reference: The float MODEL to compare with. An encoder or a detector needs one, unless it is a run. For a
            classifier it adds kl and agreement.
        json: Print the scores as JSON: top1 and top5 in percent, or cosine, patch_cosine and recall10.
        show_widths: Also print each layer's widths and BitOps.
    """
    if json and show_widths:
        raise LowvitError("--show-widths prints a table, which would spoil the JSON. Give one of the two.")

    on_ranks(nproc, lambda: score_and_print(model, data, img_size, reference, json, show_widths))
