from pathlib import Path
from typing import Annotated

from torch import nn

from lowvit import devices, distributed, files
from lowvit.analysis.size import size_in_words
from lowvit.analysis.verdict import chance_in_words, drop_in_words
from lowvit.cli.config import MODEL, OUTPUT, SETTINGS, Config, TrustCode, section
from lowvit.cli.launch import Processes, on_ranks
from lowvit.cli.next_command import data_flags, flags_for, print_next
from lowvit.cli.tables import print_table, print_widths
from lowvit.console import log
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, printable
from lowvit.export.exported import ExportedModel
from lowvit.loading import open_model
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.paths import FLOAT, PACKED
from lowvit.quant.convert import plan_of
from lowvit.tasks.table import task_of
from lowvit.tasks.task import Score
from lowvit.training import scoring


def _print_summary(model: nn.Module, score: Score, judge: str) -> None:
    card = card_of(model)
    task = task_of(card)
    columns = task.shown(score)
    row = [*(column.show(score[name]) for name, column in columns.items()), score["images"]]
    print_table([*(column.title for column in columns.values()), "Images"], [row], left=0)
    drop = drop_in_words(task, score, score.get("labelled", task.classifies and task.headline in score), judge)
    chance = chance_in_words(task, score, len(card.classes))
    for sentence in filter(None, (size_in_words(model.cpu()), drop, task.remark(score, card), chance)):
        print(printable(sentence))


def _print_next(name: str, model: nn.Module, settings: ModelSettings, data: DataOptions, is_compared: bool) -> None:
    flags, images = list(flags_for(vars(settings), ModelSettings)), data_flags(vars(data))
    if isinstance(model, ExportedModel):
        print_next("predict", name, "IMAGE", *flags)
    elif not plan_of(model):
        print_next("quantize", name, *flags, *images, "--out", "RUN")
    elif not (Path(name) / FLOAT).exists():
        print_next("export", name, *flags, "--out", "model.onnx")
    elif is_compared:
        print_next("export", name, *flags, "--out", Path(name) / PACKED)
    else:
        print_next("eval", name, *flags, *images, "--reference", Path(name) / FLOAT)


def score_and_print(
    model: str,
    data: DataOptions,
    settings: ModelSettings = ModelSettings(),
    reference: str | None = None,
    json: bool = False,
    show_widths: bool = False,
    trust_code: bool = False,
) -> None:
    loaded = open_model(model, settings, trust_code=trust_code)
    judge = scoring.judge_of(model, loaded, reference, trust_code)
    score = scoring.score(loaded, judge, data, devices.current())
    task = task_of(card_of(loaded))
    if distributed.rank() != 0:
        return
    log.info("%s on %d images.", task.in_words(score).capitalize(), score["images"])
    if show_widths:
        print_widths(loaded)
    if json:
        print(files.as_json(score))
    else:
        is_float = judge is not None and not (plan_of(judge) or isinstance(judge, ExportedModel))
        _print_summary(loaded, score, "float" if is_float else "the reference")
        _print_next(model, loaded, settings, data, is_compared=judge is not None)


def command(
    model: Annotated[str, MODEL],
    *,
    data: Annotated[DataOptions, section("Data", 1)],
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
    reference: Annotated[str | None, MODEL] = None,
    trust_code: TrustCode = False,
    json: Annotated[bool, OUTPUT] = False,
    show_widths: Annotated[bool, OUTPUT] = False,
    nproc: Processes = 1,
    config: Config = None,
) -> None:
    """Score a model on validation images.

    Example: lowvit eval run --data photos --json

    Args:
        model: A timm name, a hub id, a model's folder, a run, an exported file or a VVTQ checkpoint.
        reference: The float MODEL to compare with. Without labels it is needed, unless MODEL is a run that is not a
            classifier. For a classifier it adds kl, agreement and the loss against it.
        json: Print the scores as JSON: top1, map, miou, box_ap, abs_rel and delta1 in percent, or cosine.
            With a float model, drop is how far the first lies below that model's, and drop_error its standard error.
        show_widths: Also print each layer's widths and BitOps.
    """
    if json and show_widths:
        raise LowvitError("--show-widths prints a table, which would spoil the JSON. Give one of the two.")

    on_ranks(nproc, lambda: score_and_print(model, data, settings, reference, json, show_widths, trust_code))
