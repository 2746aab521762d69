"""A few of a run's validation photos, with its answers beside the float model's."""

import base64
import io
from dataclasses import fields
from pathlib import Path

import torch
from PIL import Image
from torch import nn

from lowvit.data.batches import Reader
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.errors import LowvitError
from lowvit.loading import float_model_of
from lowvit.models.card import card_of
from lowvit.options import options_from
from lowvit.predicting.answers import answers
from lowvit.tasks.table import task_of
from lowvit.training.run.state import read_state

_ROW = 1280  # pixels, which the pictures of a row share
_SIDE = 480


def _shrunk(image: Image.Image, side: int) -> Image.Image:
    (image := image.copy()).thumbnail((side, side))
    return image


def _as_uri(image: Image.Image) -> str:
    image.save(content := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _photos(folder: Path, count: int, side: int) -> list[Image.Image]:
    """Only from the data that the run was made with, whatever else lies there now."""
    state = read_state(folder)
    given = {field.name: state.options[field.name] for field in fields(DataOptions) if field.name in state.options}
    (data,) = options_from("report", given | {"download": False}, DataOptions)
    training, validation = open_splits(data)
    if training.fingerprint() != state.fingerprint:
        raise LowvitError(f"The images in {data.data} have changed.")
    reader = Reader(validation.sample(count, seed=0), data, passes_over_bad=True)
    read = (reader.read(index, side) for index in range(len(reader.images)))
    return [_shrunk(Image.fromarray(pixels), side) for pixels in read if pixels is not None]


def examples(folder: Path, model: nn.Module) -> list[list[tuple[str, str]]]:
    """Rows of captions and pictures."""
    card, task = card_of(model), task_of(card_of(model))
    if not task.pictured or (reference := float_model_of(folder, model)) is None:
        return []
    photos = _photos(folder, task.pictured, max(_SIDE, *card.preprocessing.size))
    before, after = ([found for _, found in answers(each, photos, torch.device("cpu"))] for each in (reference, model))
    return [
        [(caption, _as_uri(_shrunk(image, _ROW // len(row)))) for caption, image in row]
        for row in task.pictures(photos, before, after)
    ]
