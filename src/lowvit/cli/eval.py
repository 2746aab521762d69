import json as json_module
from typing import Annotated

from lowvit import devices, distributed
from lowvit.cli.config import MODEL, OUTPUT, SETTINGS, Config, section
from lowvit.cli.launch import Processes, on_ranks
from lowvit.cli.tables import print_table, print_widths
from lowvit.console import log
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError
from lowvit.loading import open_model
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.tasks.table import task_of
from lowvit.training import scoring


def score_and_print(
    model: str,
    data: DataOptions,
    settings: ModelSettings = ModelSettings(),
    reference: str | None = None,
    json: bool = False,
    show_widths: bool = False,
) -> None:
    loaded = open_model(model, settings)
    score = scoring.score(
        loaded, scoring.judge_of(model, loaded, reference), data, devices.current(), bool(settings.classes)
    )
    task = task_of(card_of(loaded))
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
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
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
        reference: The float MODEL to compare with. An encoder or a detector needs one, unless it is a run. For a
            classifier it adds kl and agreement.
        json: Print the scores as JSON: top1 and top5 or map, in percent, or cosine, patch_cosine and recall10.
        show_widths: Also print each layer's widths and BitOps.
    """
    if json and show_widths:
        raise LowvitError("--show-widths prints a table, which would spoil the JSON. Give one of the two.")

    on_ranks(nproc, lambda: score_and_print(model, data, settings, reference, json, show_widths))
