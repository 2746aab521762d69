"""``lowvit predict`` as a function, and a model's preprocessing as a transform."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lowvit import devices
from lowvit.api.jobs import Model, with_settings
from lowvit.loading import open_model
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.options import options_from
from lowvit.predicting.answers import Photo, Transform, answers
from lowvit.tasks.task import Answer


@contextmanager
def _opened(function: str, model: Model, trust_code: bool, options: dict[str, Any]) -> Iterator[nn.Module]:
    (settings,) = options_from(function, options, ModelSettings)
    if isinstance(model, nn.Module):
        with with_settings(model, settings, function):
            yield model
    else:
        yield open_model(os.fspath(model), settings, trust_code=trust_code).to(devices.current())


def predict(
    model: Model, images: Photo | Iterable[Photo], *, top: int | None = None, trust_code: bool = False, **options: Any
) -> list[Answer]:
    """The answers of ``lowvit predict``, as a dict for each of the ``images``, which are PIL images or paths.

    It has ``predictions``, or a numpy array as ``embedding``, ``depth`` or ``mask``. ``options`` are the model flags.
    """
    photos = [images] if isinstance(images, Photo) else list(images)
    with _opened("predict", model, trust_code, options) as opened:
        device = next((parameter.device for parameter in opened.parameters()), devices.current())
        return [answer for _, answer in answers(opened, photos, device, top)]


def transform(model: Model, *, trust_code: bool = False, **options: Any) -> Transform:
    """A function from a PIL image or a path to the normalised tensor that ``model`` takes, as for a ``Dataset``."""
    with _opened("transform", model, trust_code, options) as opened:
        return Transform(card_of(opened).preprocessing)
