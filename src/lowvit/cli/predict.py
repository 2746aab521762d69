import json as json_module
from pathlib import Path
from typing import Annotated

import torch

from lowvit import devices
from lowvit.cli.config import MODEL, OUTPUT, Config
from lowvit.cli.tables import print_table
from lowvit.data.crops import centre, stack
from lowvit.data.decode import decode
from lowvit.errors import LowvitError
from lowvit.loading import load
from lowvit.models.card import Normalize, card_of
from lowvit.quant.finite import finite_output


@torch.no_grad()
@devices.true_float32()
def command(
    model: Annotated[str, MODEL],
    /,
    *images: Annotated[Path, MODEL],
    top: Annotated[int, OUTPUT] = 5,
    json: Annotated[bool, OUTPUT] = False,
    config: Config = None,
) -> None:
    """Classify images.

    Example: lowvit predict model.onnx cat.jpg dog.png

    Args:
        model: A timm name, a hub id, a model's folder, a run, an exported file or a VVTQ checkpoint.
        images: Image files.
        top: How many classes to show for each image.
        json: Print a JSON list, with an entry for each image.
    """
    if not images or top < 1:
        raise LowvitError("Give at least one image after the model, and a --top of 1 or more.")
    loaded, device = load(model), devices.current()
    card = card_of(loaded)
    if not card.classes:
        raise LowvitError(f"{model} has no classifier. Give it one first, with `lowvit train` in float.")
    network = torch.nn.Sequential(Normalize(card.preprocessing), loaded).to(device)
    found = []
    for path in images:
        view = centre(decode(path, card.preprocessing.sufficient_side), card.preprocessing)
        logits = finite_output(network(stack([view], card.preprocessing).to(device)))
        best = logits[0].softmax(0).topk(min(top, len(card.classes)))
        found.append([(card.classes[i], p) for i, p in zip(best.indices.tolist(), best.values.tolist(), strict=True)])
    if json:
        entries = [
            {"image": str(path), "predictions": [{"class": name, "probability": p} for name, p in classes]}
            for path, classes in zip(images, found, strict=True)
        ]
        print(json_module.dumps(entries))
    else:
        rows = [
            ("" if place else path, name, f"{p:.1%}")
            for path, classes in zip(images, found, strict=True)
            for place, (name, p) in enumerate(classes)
        ]
        print_table(["Image", "Class", "Probability"], rows, left=2)
