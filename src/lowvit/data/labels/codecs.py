"""FKD's six ways to keep a teacher's probabilities (Shen and Xing, ECCV 2022)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lowvit.errors import LowvitError, suggestion

LabelType = Literal[
    "ori",
    "hard",
    "smoothing",
    "marginal_smoothing_k5",
    "marginal_smoothing_k10",
    "marginal_renorm_k5",
    "marginal_renorm",
]
# How many of the likeliest classes each type keeps.
KEPT: dict[str, int | None] = {
    "ori": None,
    "hard": 1,
    "smoothing": 1,
    "marginal_smoothing_k5": 5,
    "marginal_smoothing_k10": 10,
    "marginal_renorm_k5": 5,
    "marginal_renorm": 5,
}


@dataclass(frozen=True)
class Codec:
    kind: str
    classes: int

    def __post_init__(self) -> None:
        if self.kind not in KEPT:
            raise LowvitError(f"There is no label type {self.kind!r}.{suggestion(self.kind, KEPT)}")

    @property
    def dtype(self) -> np.dtype:
        """One crop's record."""
        kept = min(KEPT[self.kind] or self.classes, self.classes)
        fields: list[tuple] = [("box", "<u2", (4,)), ("flip", "?")]
        if self.kind != "ori":
            fields.append(("classes", "<u2" if self.classes <= 2**16 else "<u4", (kept,)))
        if self.kind != "hard":
            fields.append(("probabilities", "<f2", (kept,)))
        return np.dtype(fields)

    def encode(self, probabilities: np.ndarray, records: np.ndarray) -> None:
        """Fill the label fields of ``records`` from ``probabilities`` (crops, classes)."""
        if self.kind != "ori":
            kept = records["classes"].shape[1]
            top = np.argpartition(-probabilities, kept - 1, axis=1)[:, :kept]
            top = np.take_along_axis(top, np.argsort(-np.take_along_axis(probabilities, top, 1), axis=1), 1)
            records["classes"], probabilities = top, np.take_along_axis(probabilities, top, 1)
        if self.kind != "hard":
            records["probabilities"] = probabilities

    def decode(self, records: np.ndarray) -> np.ndarray:
        """float32 probabilities (crops, classes)."""
        kept = np.ones((len(records), 1)) if self.kind == "hard" else records["probabilities"].astype(np.float32)
        if self.kind == "ori":
            dense = kept
        else:
            dense = np.zeros((len(records), self.classes), np.float32)
            if "smoothing" in self.kind:
                dense += (1 - kept.sum(1, keepdims=True)).clip(0) / max(self.classes - kept.shape[1], 1)
            np.put_along_axis(dense, records["classes"].astype(np.int64), kept, 1)
        return dense / dense.sum(1, keepdims=True)
