import json as json_module
from pathlib import Path
from typing import Annotated

import torch

from lowvit import devices
from lowvit.cli.config import MODEL, OUTPUT, SETTINGS, Config, TrustCode
from lowvit.cli.tables import print_table
from lowvit.data.crops import stack
from lowvit.data.decode import decode
from lowvit.errors import LowvitError
from lowvit.loading import open_model
from lowvit.models.card import Normalize, card_of
from lowvit.models.pixels import centre
from lowvit.models.settings import ModelSettings
from lowvit.quant.finite import finite_outputs
from lowvit.quant.running import outputs
from lowvit.tasks.table import task_of


@torch.no_grad()
@devices.true_float32()
def command(
    model: Annotated[str, MODEL],
    /,
    *images: Annotated[Path, MODEL],
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
    trust_code: TrustCode = False,
    top: Annotated[int | None, OUTPUT] = None,
    json: Annotated[bool, OUTPUT] = False,
    config: Config = None,
) -> None:
    """Classify images, find their objects, or give their features.

    Example: lowvit predict model.onnx cat.jpg dog.png

    Args:
        model: A timm name, a hub id, a model's folder, a run, an exported file or a VVTQ checkpoint.
        images: Image files.
        top: How many classes or boxes to show for each image. Default: 5 classes, or all boxes.
        json: Print a JSON list, with an entry for each image.
    """
    if not images or (top is not None and top < 1):
        raise LowvitError("Give at least one image after the model, and a --top of 1 or more.")
    loaded, device = open_model(model, settings, trust_code=trust_code), devices.current()
    card = card_of(loaded)
    task, normalize = task_of(card), Normalize(card.preprocessing).to(device)
    if top and task.name in ("features", "values"):
        raise LowvitError(f"--top does nothing for {model}, which gives neither classes nor boxes. Leave it out.")
    loaded.to(device)
    entries = []
    for path in images:
        view = centre(decode(path, card.preprocessing.sufficient_side), card.preprocessing)
        found = finite_outputs(outputs(loaded, normalize(stack([view], card.preprocessing).to(device))))
        entries.append({"image": str(path), **task.predict({name: t.cpu() for name, t in found.items()}, card, top)})
    if json:
        print(json_module.dumps(entries))
    else:
        rows = [
            ("" if place else entry["image"], *row)
            for entry in entries
            for place, row in enumerate(task.prediction_rows(entry))
        ]
        print_table(["Image", *task.prediction_columns], rows, left=2)
