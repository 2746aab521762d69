"""What travels with a model's weights: its architecture, preprocessing and class names."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lowvit import files
from lowvit.errors import LowvitError

MAX_SIDE = 8192  # of a model's input
TRANSFORMERS = "transformers:"
_LUMA = (0.299, 0.587, 0.114)  # as Pillow and torchvision make an image grey


@dataclass(frozen=True)
class Preprocessing:
    """Resize to ``size / crop_pct``, take the centre, scale to 0..1, subtract ``mean`` and divide by ``std``.

    With one value in each of those, the model takes grey images.
    """

    size: tuple[int, int]  # height, width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"  # or bicubic
    crop_pct: float = 1.0
    crop_mode: str = "center"  # keep the aspect ratio; "squash" does not; "pad" fits it all in at the top left
    crop_rounding: Literal["even", "down"] = "even"  # of half an odd margin
    is_bgr: bool = False  # whether blue comes first, also in the mean and the std

    def __post_init__(self) -> None:
        if not self.mean or len(self.std) != len(self.mean) or (self.is_bgr and len(self.mean) != 3):
            raise LowvitError(
                f"The model has a mean of {self.mean} and a std of {self.std}. Give one of each a channel."
            )
        if not (all(1 <= side <= MAX_SIDE for side in self.size) and self.crop_pct >= 0.1):
            raise LowvitError(
                f"The model asks for images of {self.size} pixels and a crop_pct of {self.crop_pct}. lowvit takes "
                f"sides of 1 to {MAX_SIDE}, and a crop_pct of 0.1 or more. Check its configuration."
            )
        if not (all(map(math.isfinite, (*self.mean, *self.std))) and all(self.std)):
            raise LowvitError(f"No image can be normalised by mean {self.mean} and std {self.std}. Check the model.")
        if self.interpolation not in ("bilinear", "bicubic") or self.crop_mode not in ("center", "squash", "pad"):
            raise LowvitError(
                f"The model asks for {self.interpolation} resizing and {self.crop_mode} crops. Change its "
                "configuration to bilinear or bicubic, and to center, squash or pad."
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one normalised image."""
        return len(self.mean), *self.size

    @property
    def resized(self) -> tuple[int, ...]:
        """The sides before the centre is taken. One grows if the aspect ratio is kept."""
        return tuple(max(math.floor(side / self.crop_pct + 1e-6), 1) for side in self.size)

    @property
    def border(self) -> tuple[int, ...]:
        """The RGB colour around a photo that does not fill the view. With ``pad`` it is normalised to about 0."""
        levels = [
            min(max(round(255 * mean), 0), 255) * (self.crop_mode == "pad") for mean in for_channels(self.mean, 3)
        ]
        return tuple(levels[::-1] if self.is_bgr else levels)

    def check_takes_photos(self) -> None:
        if len(self.mean) not in (1, 3):
            raise LowvitError(
                f"lowvit feeds models RGB or grey images, but this one takes {len(self.mean)} channels. Use it from "
                "Python, with tensors of your own."
            )

    @property
    def sufficient_side(self) -> int:
        """An image side beyond which more pixels no longer change the evaluation view visibly."""
        return 3 * max(self.size)


class Normalize(nn.Module):
    """Turns uint8 images (batch, height, width, 3) into a model's input, on the device that they are on."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        preprocessing.check_takes_photos()
        self.is_bgr = preprocessing.is_bgr
        mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
        shares = torch.tensor(_LUMA)[:, None, None] if len(std) == 1 else 1
        self.register_buffer("scale", shares / (255 * std), persistent=False)
        self.register_buffer("shift", -mean / std, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        scaled = (images.flip(3) if self.is_bgr else images).permute(0, 3, 1, 2).contiguous().float().mul_(self.scale)
        return (scaled.sum(1, keepdim=True) if len(self.shift) == 1 else scaled).add_(self.shift)


def for_channels(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """A mean or a std with a value for each channel."""
    return tuple(values) if len(values) == channels else (round(statistics.fmean(values), 6),) * channels


ClassOrder = Literal["sorted", "natural", "numbers", "imagenet"]


@dataclass(frozen=True)
class Seen:
    """Enough to know a model's training images again."""

    sets: tuple[str, ...] = ()  # the fingerprint of each, the latest last
    samples: tuple[str, ...] = ()  # digests of a few of their images


@dataclass(frozen=True)
class Card:
    architecture: str  # a name registered with timm, or TRANSFORMERS and the name of a class
    preprocessing: Preprocessing
    classes: tuple[str, ...]  # empty for an encoder without a classifier
    wordnet_ids: tuple[str, ...] = ()
    args: dict[str, Any] = field(default_factory=dict)  # for timm.create_model, or a transformers config
    task: str | None = None  # by default, it follows from the number of classes
    activations: dict[str, str] = field(default_factory=dict)  # swapped in from torch.nn, by module
    unknown: tuple[str, ...] = ()  # fields of the preprocessing that only hold a place
    class_order: ClassOrder | None = None  # how images' labels give its classes
    seen: Seen = Seen()
    reduces_labels: bool = False  # whether its masks hold 0 for no class, and 1 for the first

    def to_json(self) -> dict[str, Any]:
        """Without the later fields that say nothing."""
        later = "unknown", "class_order", "seen", "reduces_labels"
        stored = {k: v for k, v in asdict(self).items() if k not in later or getattr(self, k) != getattr(Card, k)}
        if not self.preprocessing.is_bgr:
            del stored["preprocessing"]["is_bgr"]
        return stored

    @classmethod
    def from_json(cls, stored: Any, path: Path) -> "Card":
        card = files.typed(path, stored, cls)
        if card.architecture.startswith(TRANSFORMERS):
            return card
        return replace(card, args={key: tuple(v) if isinstance(v, list) else v for key, v in card.args.items()})


def class_names_of(card: Card) -> tuple[str, ...]:
    """A card without any may still have them in its transformers configuration."""
    names = card.args.get("config", {}).get("id2label", {})
    return card.classes or tuple(str(names.get(str(number), number)) for number in range(len(names)))


def card_of(model: nn.Module) -> Card:
    if "card" not in vars(model):
        raise LowvitError("The model was saved without preprocessing and classes, so it can only be used from Python.")
    return vars(model)["card"]


def with_card(model: nn.Module, card: Card) -> nn.Module:
    vars(model)["card"] = card
    return model


def remember_input_size(model: nn.Module, images: Tensor) -> None:
    """For a model that may get its card later, and whose configuration need not say."""
    vars(model)["input_size_for_lowvit"] = tuple(images.shape[-2:])


def remembered_input_size(model: nn.Module) -> tuple[int, int] | None:
    return vars(model).get("input_size_for_lowvit")
