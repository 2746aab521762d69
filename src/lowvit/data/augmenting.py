"""timm's augmentations, on crops that are already cut out."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from timm.data.random_erasing import RandomErasing
from timm.data.transforms_factory import transforms_imagenet_train
from torchvision.transforms import RandomVerticalFlip

from lowvit.errors import LowvitError, check_range, first_line
from lowvit.models.card import Preprocessing


@dataclass(frozen=True)
class AugmentOptions:
    vflip: float = 0.0
    """Chance of turning a crop upside down."""
    aa: str | None = None
    """One of timm's policies, such as rand-m9-mstd0.5-inc1, original or augmix-m5."""
    color_jitter: float = 0.0
    """How far brightness, contrast and saturation vary, such as 0.4."""
    reprob: float = 0.0
    """Chance of filling a rectangle with noise."""

    def __post_init__(self) -> None:
        check_range(self, 0, 1, fields="vflip reprob")
        check_range(self, 0, fields="color_jitter")
        if self.aa:
            try:
                with seeded([0]):
                    Augmenter(self, Preprocessing((8, 8), (0.5,), (0.5,)))(np.zeros((8, 8, 3), np.uint8))
            except Exception as error:  # timm checks a policy by assertions, and by failing on it
                raise LowvitError(
                    f"timm does not take --aa {self.aa}: {first_line(error)}. Write it like rand-m9-mstd0.5-inc1."
                ) from error


@contextmanager
def seeded(key: Sequence[int]) -> Iterator[None]:
    """timm, torchvision and users' data sets draw from the global generators, which are put back afterwards."""
    seed, states = int(np.random.SeedSequence(key).generate_state(1)[0]), (random.getstate(), np.random.get_state())
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


class Augmenter:
    def __init__(self, options: AugmentOptions, preprocessing: Preprocessing) -> None:
        self.mean, self.std = np.array(preprocessing.mean), np.array(preprocessing.std)
        _, self.colours, _ = transforms_imagenet_train(
            preprocessing.size,
            color_jitter=options.color_jitter or None,  # type: ignore[arg-type]
            auto_augment=options.aa,
            interpolation=preprocessing.interpolation,
            mean=tuple(np.broadcast_to(self.mean, 3).tolist()),
            separate=True,
        )
        self.flip = RandomVerticalFlip(options.vflip)
        self.erase = RandomErasing(options.reprob, mode="pixel", device="cpu") if options.reprob else None

    def __call__(self, view: np.ndarray) -> np.ndarray:
        view = np.asarray(self.colours(self.flip(Image.fromarray(view))))
        if self.erase is None:
            return view
        # timm erases normalised floats, and these are still bytes.
        noise = self.erase(torch.full((len(self.mean), *view.shape[:2]), torch.nan)).permute(1, 2, 0).numpy()
        if (is_kept := np.isnan(noise)).all():
            return view
        return np.where(is_kept, view, (255 * (noise * self.std + self.mean)).clip(0, 255).round()).astype(np.uint8)
