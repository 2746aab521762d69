"""Which images each optimizer step sees. It is a pure function of the step, so resuming needs no state."""

import functools
from dataclasses import dataclass

import numpy as np


@functools.lru_cache(maxsize=2)
def _permutation(count: int, seed: int, visit: int) -> np.ndarray:
    return np.random.default_rng([seed, visit]).permutation(count)


@functools.lru_cache(maxsize=2)
def _places(count: int, seed: int, visit: int) -> np.ndarray:
    """Where each image comes in that pass."""
    return _permutation(count, seed, visit).argsort().astype(np.int32)


@dataclass(frozen=True)
class Order:
    """Steps take consecutive runs from an endless series of shuffled passes, so every batch is full."""

    images: int
    batch_size: int  # crops in a step, over all ranks
    seed: int
    crops: int = 1  # from each decoded image, during ``multi_crop``
    multi_crop: range = range(0)  # steps; the others take one crop from each image

    def crops_at(self, step: int) -> int:
        return self.crops if step in self.multi_crop else 1

    def _images_before(self, step: int) -> int:
        multi = min(max(step - self.multi_crop.start, 0), len(self.multi_crop))
        return (step - multi) * self.batch_size + multi * (self.batch_size // self.crops)

    def crops_before(self, image: int, visit: int) -> int:
        """How many crops the passes before ``visit`` took from ``image``."""

        def visits_before(step: int) -> int:
            passes, rest = divmod(self._images_before(step), self.images)
            return visit if visit <= passes else passes + int(_places(self.images, self.seed, passes)[image] < rest)

        if self.crops == 1 or not self.multi_crop:
            return visit
        return visit + (self.crops - 1) * (visits_before(self.multi_crop.stop) - visits_before(self.multi_crop.start))

    def share(self, step: int, rank: int, ranks: int) -> list[tuple[int, int]]:
        """One rank's images for ``step``, each with the number of the pass it belongs to."""
        start, count = self._images_before(step), self.batch_size // self.crops_at(step) // ranks
        places = (divmod(start + rank * count + i, self.images) for i in range(count))
        return [(int(_permutation(self.images, self.seed, visit)[place]), visit) for visit, place in places]
