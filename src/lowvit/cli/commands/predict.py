from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np

from lowvit import devices, files
from lowvit.cli.config import MODEL, OUTPUT, SETTINGS, Config, TrustCode
from lowvit.cli.tables import print_table
from lowvit.console import log
from lowvit.errors import FellShort, LowvitError, printable
from lowvit.loading import open_model
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.predicting.answers import answers
from lowvit.predicting.photos import list_photos
from lowvit.tasks.table import TASKS, task_of
from lowvit.tasks.task import Answer, Answers, Task


def _check_out(out: Path, task: Task, model: str) -> None:
    file_suffixes = {each.suffix for each in TASKS.values()} | {".png", ".jpg", ".json", ".npy", ".txt"}
    if (out.suffix.lower() if out.suffix.lower() in file_suffixes else "") != task.suffix:
        kind = f"a {task.suffix} file" if task.suffix else "a folder, with a PNG for each photo"
        raise LowvitError(f"The answers of {model} go into {kind}. Give a name such as --out answers{task.suffix}.")


def _print_json(found: Answers) -> None:
    """One at a time, so that memory does not grow. Maps are too large for it."""
    opening = "["
    for name, answer in found:
        small = {key: value for key, value in answer.items() if getattr(value, "ndim", 0) < 2}
        listed = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in small.items()}
        print(opening, files.as_json({"image": name, **listed}), sep="", end="")
        opening = ", "
    print("]")


def command(
    model: Annotated[str, MODEL],
    /,
    *images: Annotated[Path, MODEL],
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
    trust_code: TrustCode = False,
    out: Annotated[Path | None, OUTPUT] = None,
    top: Annotated[int | None, OUTPUT] = None,
    json: Annotated[bool, OUTPUT] = False,
    skip_unreadable: Annotated[bool, OUTPUT] = False,
    config: Config = None,
) -> None:
    """Give each photo's classes, embedding, depth, mask or boxes.

    Example: lowvit predict model photos --out answers.csv

    Args:
        model: A timm name, a hub id, a model's folder, a run, an exported file or a VVTQ checkpoint.
        images: Photos, or folders of them.
        out: Write the answers here: FILE.csv for classes or boxes, FILE.npz for embeddings, and a folder for depth
            maps or masks. Default: print them.
        top: How many classes or boxes to give for each image. Default: 5 classes, or all boxes.
        json: Print a JSON list, with an entry for each image.
        skip_unreadable: End with status 0 even if some photos cannot be read. They are named either way.
    """
    if not images or (top is not None and top < 1):
        raise LowvitError("Give at least one image or folder after the model, and a --top of 1 or more.")
    if out and json:
        raise LowvitError("--out and --json are two places for the answers. Give one of them.")
    loaded, device = open_model(model, settings, trust_code=trust_code), devices.current()
    task = task_of(card := card_of(loaded))
    if out:
        _check_out(out, task, model)
    if top and (not task.has_top or (out and not task.suffix)):
        raise LowvitError(f"--top does nothing for {model}, whose answer here is not a list of classes. Leave it out.")
    names, paths = zip(*list_photos(images, out, is_mirrored=bool(out) and not task.suffix), strict=True)
    unreadable: list[str] = []

    def pass_over(error: LowvitError) -> None:
        unreadable.append(str(error))
        if len(unreadable) == len(paths):
            raise error
        log.warning("Skipping an image. %s", error)

    def found() -> Iterator[tuple[str, Answer]]:
        return ((names[place], answer) for place, answer in answers(loaded.to(device), paths, device, top, pass_over))

    if out:
        task.save(found(), names, card, out)
        print(printable(f"Wrote the answers for {len(names) - len(unreadable):,} image(s) to {out}."))
    elif json:
        _print_json(found())
    else:
        rows = [
            ("" if n else name, *row) for name, answer in found() for n, row in enumerate(task.prediction_rows(answer))
        ]
        print_table(["Image", *task.prediction_columns], rows, left=2)
    if unreadable and not skip_unreadable:
        raise FellShort(
            f"{len(unreadable):,} of {len(names):,} images could not be read, and have no answer. Replace or remove "
            "those named above, or pass --skip-unreadable."
        )
