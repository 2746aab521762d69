"""A transformers image processor as ``Preprocessing``, checked against the pixels that the processor itself gives."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from lowvit import files
from lowvit.console import log
from lowvit.errors import LowvitError, first_line
from lowvit.models.card import MAX_SIDE, Normalize, Preprocessing, for_channels
from lowvit.models.pixels import centre
from lowvit.models.settings import OF_TRAINING

_FILES = ("preprocessor_config.json", "processor_config.json")
_FILTERS = {2: "bilinear", 3: "bicubic"}
_TOLERANCE = 3  # grey levels: two libraries round their filters differently


def pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _of_values(processor: Any, size: tuple[int, int], channels: int) -> Preprocessing:
    """The whole image at ``size``. Another rescaling than by 1/255 moves into the mean and the std."""
    levels = 1 / processor.rescale_factor if processor.do_rescale else 1
    share = 1.0 if abs(levels - 255) < 1e-3 else levels / 255
    given = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0.0, 1.0)
    mean, std = (for_channels([v * share for v in np.ravel(x).tolist()], channels) for x in given)
    interpolation = _FILTERS.get(processor.resample, f"PIL filter {processor.resample}")
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False)) and channels == 3
    return Preprocessing(size, mean, std, interpolation, crop_mode="squash", crop_rounding="down", is_bgr=is_bgr)


def _photo(height: int, width: int) -> np.ndarray:
    """Blurred noise, in which a shift by one pixel shows."""
    coarse = np.random.default_rng(0).integers(40, 216, (height // 4 + 2, width // 4 + 2, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def _candidates(processor: Any, whole: Preprocessing, modes: list[str]) -> Iterator[Preprocessing]:
    resized = processor.size.get("shortest_edge") or processor.size.get("height") or whole.size[0]
    shares = [min(whole.size[0] / resized, 1.0), getattr(processor, "crop_pct", None) or 1.0, 0.875]
    for share, mode in product(shares, modes):
        yield replace(whole, crop_pct=share, crop_mode=mode)


def _converted(
    processor: Any, source: Path, size: tuple[int, int] | None, classifies: bool, channels: int
) -> Preprocessing:
    def pixels(photo: np.ndarray) -> torch.Tensor:
        image = Image.fromarray(photo).convert("L" if channels == 1 else "RGB")
        return processor(image, return_tensors="pt")["pixel_values"]

    def matches(candidate: Preprocessing, photo: np.ndarray) -> bool:
        found = Normalize(candidate)(torch.tensor(centre(photo, candidate))[None])
        return bool(
            ((found - pixels(photo)) * 255 * torch.tensor(candidate.std)[:, None, None]).abs().max() <= _TOLERANCE
        )

    if not processor.do_resize:
        if not size:
            raise LowvitError(
                f"The processor in {source} does not resize, and a lowvit model takes one size. Give --img-size, or "
                "set do_resize and size in its preprocessor_config.json."
            )
        return _of_values(processor, size, channels)
    sides = [n for own in (processor.size, processor.crop_size) if own for n in dict(own).values() if n]
    if not all(1 <= n <= MAX_SIDE for n in sides):
        raise LowvitError(f"The processor in {source} asks for {sides} pixels. lowvit takes sides of 1 to {MAX_SIDE}.")
    short = min(sides) + 7
    square, wide = _photo(short, short), _photo(short, short * 3 // 2)
    whole = _of_values(processor, pair(pixels(square).shape[2:]), channels)
    photos, modes = [square, wide, _photo(short + 9, short)], ["squash", "center", "pad"]
    if pixels(wide).shape[2:] != whole.size:
        photos, modes = [square], modes[1:2] if classifies else modes[:1]
        log.warning(
            "The processor of this model keeps each image's shape, but a lowvit model takes one size, so images are "
            "%s to %d x %d. --img-size sets another.",
            "cropped" if classifies else "stretched",
            *(size or whole.size),
        )
    for candidate in _candidates(processor, whole, modes):
        if all(matches(candidate, photo) for photo in photos):
            return replace(candidate, size=size or candidate.size)
    raise LowvitError(
        f"The {type(processor).__name__} in {source} does more than resize, crop or pad, and normalise, so lowvit "
        "cannot give its pixels. Use lowvit.quantize from Python, with that processor's tensors."
    )


def _channels(config: Any) -> int:
    return getattr(config, "num_channels", 3)


def _placeholder(config: Any, size: tuple[int, int] | None) -> Preprocessing:
    size = size or pair(getattr(config, "image_size", None) or 224)
    mean, std = (for_channels(values, _channels(config)) for values in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
    return Preprocessing(size, mean, std, crop_mode="squash", crop_rounding="down")


def has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def reduces_labels(folder: Path | None) -> bool:
    """Whether the processor takes 0 in a mask for no class, as for ADE20K. Older ones have a shorter name for that."""
    configs = [files.read_json(folder / name) for name in _FILES if folder and (folder / name).exists()]
    configs += [inner for config in configs if isinstance(inner := config.get("image_processor"), dict)]
    return any(config.get(key) is True for config in configs for key in ("do_reduce_labels", "reduce_labels"))


def preprocessing_in(
    folder: Path | None, model: Any, size: tuple[int, int] | None, usual_size: tuple[int, int] | None = None
) -> tuple[Preprocessing, tuple[str, ...]]:
    """With its fields that are unknown. ``size`` replaces that of any processor. ``usual_size`` is for without one."""
    from transformers import AutoImageProcessor

    if folder is None or not has_processor(folder):
        return _placeholder(model.config, size or usual_size), (*OF_TRAINING, "crop_mode")
    try:
        with tempfile.TemporaryDirectory() as clean:  # transformers refuses JSON as Notepad saves it
            for name in (name for name in _FILES if (folder / name).exists()):
                files.write_json(Path(clean, name), files.read_json(folder / name))
            processor = AutoImageProcessor.from_pretrained(clean, config=model.config, trust_remote_code=False)
        classifies = "Classification" in type(model).__name__
        return _converted(processor, folder, size, classifies, _channels(model.config)), ()
    except LowvitError:
        raise
    except Exception as error:  # a processor does not check its settings, and may fail on them in any way
        raise LowvitError(
            f"The image processor in {folder} does not work: {first_line(error)}. Restore or download its file."
        ) from error
