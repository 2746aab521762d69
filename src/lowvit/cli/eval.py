import json as json_module
from typing import Annotated

from lowvit import devices, distributed
from lowvit.cli.config import MODEL, OUTPUT, Config, section
from lowvit.cli.launch import Processes, on_ranks
from lowvit.cli.tables import print_table, print_widths
from lowvit.console import log
from lowvit.data.sources.splits import DataOptions, open_validation, relabel
from lowvit.errors import LowvitError
from lowvit.loading import load
from lowvit.models.card import card_of
from lowvit.training.evaluation import evaluate


def score_and_print(
    model: str, data: DataOptions, img_size: int | None = None, json: bool = False, show_widths: bool = False
) -> None:
    loaded, images = load(model, img_size=img_size), open_validation(data)
    if not images.classes:
        raise LowvitError(f"The images in {data.data} are not in class folders. Use `lowvit predict` on them.")
    score = evaluate(loaded, relabel(images, card_of(loaded)), data, devices.current())
    if distributed.rank() != 0:
        return
    log.info("Top-1 %.2f and top-5 %.2f on %d images.", score.top1, score.top5, score.images)
    if show_widths:
        print_widths(loaded)
    if json:
        print(json_module.dumps(score.brief()))
    else:
        row = f"{score.top1:.2f}", f"{score.top5:.2f}", f"{score.loss:.4f}", score.images
        print_table(["Top-1", "Top-5", "Loss", "Images"], [row], left=0)


def command(
    model: Annotated[str, MODEL],
    *,
    data: Annotated[DataOptions, section("Data", 1)],
    img_size: Annotated[int | None, MODEL] = None,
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
        json: Print top1 and top5 in percent, loss and images, as JSON.
        show_widths: Also print each layer's widths and BitOps.
    """
    if json and show_widths:
        raise LowvitError("--show-widths prints a table, which would spoil the JSON. Give one of the two.")

    on_ranks(nproc, lambda: score_and_print(model, data, img_size, json, show_widths))
