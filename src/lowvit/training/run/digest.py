"""Tell teachers and labels apart, wherever they have moved. Runs and stores keep these, so they must not change."""

import hashlib
import json

import torch
from torch import Tensor, nn

from lowvit.data.sources.images import ImageSet
from lowvit.export.exported import ExportedModel
from lowvit.models.card import card_of
from lowvit.quant.convert import plan_of


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data


def model_digest(model: nn.Module) -> str:
    card = card_of(model)
    view = card.preprocessing
    widths = [[spec.bits for spec in layer.specs.values()] for layer in plan_of(model).values()]
    described = [view.size, view.mean, view.std, view.interpolation, card.classes, card.args.get("act_layer"), widths]
    digest = hashlib.sha256(json.dumps(described).encode())
    if isinstance(model, ExportedModel):
        digest.update(model.path.read_bytes())
    for key, tensor in model.state_dict().items():
        if key != "pos_embed":  # loading may resample it, with last digits that depend on the processor
            digest.update(_bytes(tensor))
    return digest.hexdigest()


def labels_digest(*splits: ImageSet) -> str | None:
    """None once an image is removed, since its label went with it."""
    if any(images.source.removed for images in splits):
        return None
    return hashlib.sha256(b"".join(images.labels.astype("<i4").tobytes() for images in splits)).hexdigest()
