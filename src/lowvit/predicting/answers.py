"""Run a model on photos in batches, and give its task's answer for each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lowvit import devices
from lowvit.console import bar
from lowvit.data.batches import inference_batch
from lowvit.data.crops import stack
from lowvit.data.decode import UnreadableImage, decode_with_size
from lowvit.data.prefetch import prefetch
from lowvit.errors import LowvitError
from lowvit.models.card import Normalize, Preprocessing, card_of
from lowvit.models.frame import Frame
from lowvit.models.pixels import centre
from lowvit.quant.finite import finite_outputs
from lowvit.quant.running import Outputs, evaluating, outputs
from lowvit.tasks.table import task_of
from lowvit.tasks.task import Answer

Photo = Image.Image | str | PathLike


def view_of(photo: Photo, preprocessing: Preprocessing) -> tuple[np.ndarray, tuple[int, int]]:
    """With the upright photo's height and width."""
    if not isinstance(photo, Photo):
        raise LowvitError(f"A photo is a PIL image or a path, not a {type(photo).__name__}. Use PIL.Image.fromarray.")
    pixels, size = decode_with_size(
        photo if isinstance(photo, Image.Image) else Path(photo), preprocessing.sufficient_side
    )
    return centre(pixels, preprocessing), size


@dataclass(frozen=True)
class Transform:
    """From a photo to the tensor that a model takes, without the axis for a batch."""

    preprocessing: Preprocessing

    def __call__(self, photo: Photo) -> Tensor:
        return Normalize(self.preprocessing)(stack([view_of(photo, self.preprocessing)[0]], self.preprocessing))[0]


@dataclass
class _Views:
    photos: Sequence[Photo]
    preprocessing: Preprocessing

    def __call__(self, indices: range) -> tuple[Tensor, dict[int, tuple[int, int]], list[UnreadableImage]]:
        views, sizes, errors = [], {}, []
        for index in indices:
            try:
                view, sizes[index] = view_of(self.photos[index], self.preprocessing)
                views.append(view)
            except UnreadableImage as error:
                errors.append(UnreadableImage(str(error)))  # without the frames that hold its pixels
        return stack(views, self.preprocessing), sizes, errors


@torch.no_grad()
@devices.true_float32()
def _outputs_of_each(model: nn.Module, images: Tensor) -> list[Outputs]:
    with evaluating(model):
        found = {name: tensor.cpu() for name, tensor in finite_outputs(outputs(model, images)).items()}
    return [
        {name: t[i] if t.shape[:1] == images.shape[:1] else t for name, t in found.items()} for i in range(len(images))
    ]


def answers(
    model: nn.Module,
    photos: Sequence[Photo],
    device: torch.device,
    top: int | None = None,
    on_unreadable: Callable[[UnreadableImage], None] | None = None,
) -> Iterator[tuple[int, Answer]]:
    """Each with its photo's place. ``model`` is on the ``device``. By default an unreadable photo is an error."""
    card = card_of(model)
    task, view, size = task_of(card), card.preprocessing, inference_batch(card.preprocessing, device)
    if top is not None and not (top >= 1 and task.has_top):
        raise LowvitError("--top takes 1 or more, and does nothing for a model without classes. Leave it out.")
    normalize, keys = (
        Normalize(view).to(device),
        [range(len(photos))[at : at + size] for at in range(0, len(photos), size)],
    )
    are_paths = len(keys) > 1 and not any(isinstance(photo, Image.Image) for photo in photos)  # forks would share files
    with bar("Predicting", len(photos), "images") as progress:
        for views, sizes, errors in prefetch(_Views(photos, view), keys, None if are_paths else 0):
            for error in errors:
                if on_unreadable is None:
                    raise error
                on_unreadable(error)
            found = _outputs_of_each(model, normalize(views.to(device))) if sizes else []
            for (index, (height, width)), own in zip(sizes.items(), found, strict=True):
                yield index, task.answer(own, card, Frame((height, width), view), top)
            progress.update(len(sizes) + len(errors))
