"""What a user says about a model that its files do not."""

import ast
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lowvit import files
from lowvit.errors import LowvitError, check_range, flag, some
from lowvit.models.card import MAX_SIDE, Card, ClassOrder, for_channels
from lowvit.models.classes import in_class_order, is_unnamed, name_classes

VIEW = ("mean", "std", "crop_pct", "crop_mode", "interpolation")  # the settings that go into a card's preprocessing
OF_TRAINING = VIEW[:3]  # those that weights can be far off without, and that an architecture does not settle
_MAX_CLASS_BYTES = 2**24


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    checkpoint: str | None = None
    """Take all weights, with their classifier, from this file or https URL. The model gives only the architecture."""
    use_ema: bool | None = None
    """Take a checkpoint's averaged weights. Of a self-supervised pair, that is the teacher."""
    checkpoint_key: str | None = None
    """Take the model under this key or prefix, if a checkpoint holds several."""
    model_kwargs: tuple[str, ...] = ()
    """Arguments of the architecture, such as depth=6 num_heads=3."""
    classes: Path | None = None
    """A file of class names in the model's order: one on each line, or a JSON list or mapping."""
    class_order: ClassOrder | None = None
    """Without --classes, the model's classes are: the images' own, sorted as ImageFolder does or in timm's natural
    order; the numbers that label them; or ImageNet's."""
    multi_label: bool = False
    """The classifier says yes or no to each class, by a sigmoid."""
    img_size: tuple[int, int] | int | None = None
    """The side of square images, or a height and a width. Position embeddings are resampled."""
    mean: tuple[float, ...] = ()
    """What is subtracted from pixels of 0 to 1: one value, or one for each channel."""
    std: tuple[float, ...] = ()
    """What they are then divided by."""
    crop_pct: float | None = None
    """The share of the resized image's side that evaluation keeps."""
    crop_mode: Literal["center", "squash", "pad"] | None = None
    """Keep an image's shape and take its centre, stretch it, or fit it all in at the top left."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    """The filter for resizing."""

    def __post_init__(self) -> None:
        check_range(self, 1, MAX_SIDE, fields="img_size")
        check_range(self, 0.1, 10, fields="crop_pct")
        check_range(self, -10, 10, fields="mean")  # 123.7 would be for pixels of 0 to 255
        check_range(self, 1e-6, 10, fields="std")
        if self.classes and self.class_order:
            raise LowvitError("--classes and --class-order are two sources of the same thing. Give one.")
        self.kwargs()

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.img_size, self.img_size) if isinstance(self.img_size, int) else self.img_size

    def kwargs(self) -> dict[str, Any]:
        """As timm reads them: a value is a Python literal, or else text."""
        parsed: dict[str, Any] = {}
        for pair in self.model_kwargs:
            key, equals, text = pair.partition("=")
            if not (equals and key.isidentifier()):
                raise LowvitError(f"--model-kwargs {pair!r} is not KEY=VALUE. Write it like depth=6.")
            parsed[key] = text
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                json.dumps(value := ast.literal_eval(text))  # a card has to hold it
                parsed[key] = tuple(value) if isinstance(value, list) else value
        return parsed


def read_classes(path: Path) -> list[str]:
    with files.reading(path), path.open("rb") as file:
        content = file.read(_MAX_CLASS_BYTES + 1)
    if len(content) > _MAX_CLASS_BYTES:
        raise LowvitError(f"--classes {path} is larger than {_MAX_CLASS_BYTES >> 20} MiB. Give a list of names.")
    try:
        if path.suffix.lower() == ".json":
            names = in_class_order(files.typed(path, json.loads(content), list[str | int] | dict[str, str | int]))  # type: ignore[arg-type]
        else:
            names = [line.strip() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
    except (ValueError, RecursionError) as error:
        raise LowvitError(f"Could not read --classes {path}: {error}. Save it as UTF-8 text or JSON.") from error
    if not names:
        raise LowvitError(f"--classes {path} names no classes. Give a name for each number from 0 on.")
    return names


def named(card: Card, names: list[str], source: object) -> Card:
    if len(names) != len(card.classes):
        raise LowvitError(
            f"{source} has {len(names)} names ({some(names, 3)}), and the model has {len(card.classes)} classes. Give "
            "one name for each, with no heading."
        )
    classes, ids = name_classes(len(names), names)
    if not ids and (twice := [name for name, count in Counter(classes).items() if count > 1]):
        raise LowvitError(f"{source} has {some(twice)} more than once. Give each class a name of its own.")
    return replace(card, classes=classes, wordnet_ids=ids, class_order="numbers" if is_unnamed(classes) else None)


def settled(card: Card, settings: ModelSettings) -> Card:
    """``card``, with the preprocessing, class names and task that ``settings`` give."""
    given, channels = {name: value for name in VIEW if (value := getattr(settings, name))}, card.preprocessing.shape[0]
    for name in given.keys() & {"mean", "std"}:
        if len(given[name]) not in (1, channels):
            raise LowvitError(f"{flag(name)} has {len(given[name])} values for {channels} channel(s). Give 1 for each.")
        given[name] = for_channels(given[name], channels)
    unknown = tuple(name for name in card.unknown if name not in given)
    card = replace(card, preprocessing=replace(card.preprocessing, **given), unknown=unknown)
    if settings.class_order == "imagenet" and card.classes:
        classes, ids = name_classes(len(card.classes), None)
        if not ids:
            raise LowvitError(f"ImageNet has no set of {len(classes)} classes. Give another --class-order.")
        card = replace(card, classes=classes, wordnet_ids=ids)
    elif settings.class_order:
        card = replace(card, class_order=settings.class_order)
    if settings.multi_label:
        if not card.classes or card.task in ("boxes", "features"):
            raise LowvitError("--multi-label does nothing for a model that is not a classifier. Leave it out.")
        card = replace(card, task="labels")
    return named(card, read_classes(settings.classes), f"--classes {settings.classes}") if settings.classes else card


def check_known(card: Card, source: object) -> None:
    """Fail if lowvit would have to guess how to prepare this model's images."""
    if card.unknown:
        values = {name: getattr(card.preprocessing, name) for name in card.unknown}
        words = [f"{flag(name)} {' '.join(map(str, v)) if isinstance(v, tuple) else v}" for name, v in values.items()]
        raise LowvitError(
            f"{source} does not say how its images were prepared. Give what your training used, as flags or keywords. "
            f"If that was the usual, add: {' '.join(words)}"
        )


def check_fit_for_memory(settings: ModelSettings, function: str) -> None:
    """A model in memory can be described, but not built otherwise."""
    changed = [name for name, value in vars(settings).items() if value != getattr(ModelSettings, name)]
    if unfit := [name for name in changed if name not in (*VIEW, "classes", "class_order", "multi_label")]:
        raise LowvitError(f"{function} cannot apply {some(unfit)} to a model in memory. Give that to lowvit.load.")
