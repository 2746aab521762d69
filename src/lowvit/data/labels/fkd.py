"""Read the label folders that FKD's generator writes: one ``torch.save`` file for each image."""

import os
from pathlib import Path

import numpy as np

from lowvit import files
from lowvit.data.crops import BOX_UNIT
from lowvit.data.labels.codecs import KEPT, Codec
from lowvit.data.sources.folders import visible
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError


def _label_name(image: str) -> str:
    folder, name = os.path.split(image)
    return f"{folder}/{name.partition('.')[0]}.tar".lstrip("/")


def _type_of(labels: np.ndarray, classes: int) -> str | None:
    shapes = {(): "hard", (classes,): "ori", (2, 5): "marginal_smoothing_k5", (2, 10): "marginal_smoothing_k10"}
    # With two classes, a pair is either two probabilities or a class and its probability.
    if labels.shape[1:] == (2,) and (classes != 2 or not np.allclose(labels.sum(1), 1, atol=0.01)):
        return "smoothing"
    return shapes.get(labels.shape[1:])


class FkdFolder:
    temperature = 1.0
    upright = False

    def __init__(self, folder: Path, images: ImageSet, classes: int) -> None:
        self.images, first = images, _label_name(images.name(0))
        roots = [folder, folder / "train", *(Path(entry.path, "train") for entry in visible(folder) if entry.is_dir())]
        root = next((root for root in roots if (root / first).is_file()), None)
        if root is None:
            raise LowvitError(
                f"{folder} is neither a lowvit label store nor an FKD folder with train/{first}. "
                "Give labels made from these images."
            )
        self.root = root
        self._check_names()
        labels = self._read(0)[2]
        if not (kind := _type_of(labels, classes)):
            raise LowvitError(
                f"{root / first} has labels of shape {labels.shape}, which fit no type for {classes} classes."
            )
        self.codec, self.crops = Codec(kind, classes), len(labels)

    def _check_names(self) -> None:
        seen: dict[str, str] = {}
        for image in map(self.images.name, range(len(self.images))):
            name = _label_name(image)
            if seen.setdefault(name, image) != image:
                raise LowvitError(
                    f"FKD keeps labels for both {seen[name]} and {image} in {name}. Label them with `lowvit label`."
                )
            if not (self.root / name).is_file():
                raise LowvitError(
                    f"{self.root} has no {name} for the image {image}. Give labels made from these images."
                )

    def _read(self, image: int) -> list[np.ndarray]:
        path = self.root / _label_name(self.images.name(image))
        content = files.load_torch(path)
        if not isinstance(content, list | tuple) or len(content) != 3:
            raise LowvitError(
                f"{path} is not an FKD label file, which holds boxes, flips and labels. Generate it again."
            )
        return [np.asarray(part) for part in content]

    def records(self, image: int) -> np.ndarray:
        boxes, flips, labels = self._read(image)
        path, kind = self.root / _label_name(self.images.name(image)), self.codec.kind
        if len(labels) != self.crops or KEPT.get(str(_type_of(labels, self.codec.classes)), 0) != KEPT[kind]:
            raise LowvitError(f"{path} has labels of shape {labels.shape}, unlike the other files. Generate it again.")
        records = np.zeros(len(labels), self.codec.dtype)
        records["box"], records["flip"] = (boxes.astype(np.float64).clip(0, 1) * BOX_UNIT).round(), flips.reshape(-1)
        if kind == "ori":
            records["probabilities"] = labels
            return records
        classes = (labels if kind == "hard" else labels[:, 0]).reshape(len(labels), -1)
        if labels.dtype == np.float16 and classes.max() > 2048:
            raise LowvitError(
                f"{path} holds class numbers above 2048 as float16, which corrupts them. Use `lowvit label`."
            )
        if classes.max() >= self.codec.classes:
            raise LowvitError(f"{path} names class {classes.max():.0f}, but there are {self.codec.classes} classes.")
        records["classes"] = classes
        if kind != "hard":
            records["probabilities"] = labels[:, 1].reshape(len(labels), -1)
        return records
