"""Depth models, such as Depth Anything and DPT. Their maps may hold distances, or the inverses of those."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import matplotlib as mpl
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lowvit.models.card import Card
from lowvit.models.frame import Frame
from lowvit.quant.running import Outputs
from lowvit.tasks.saving import save_maps
from lowvit.tasks.task import Answer, Answers, Column, Measures, Pictures, Task, Truth, noise_like

DEPTH = "predicted_depth"
_RANGE = 100  # from a map's largest value down to the least that is scored. The sky is often 0.
_CLOSE = 1.25  # the ratio of delta1
_WHITE = 2**16 - 1


def _pixels(outputs: Outputs) -> Tensor:
    return outputs[DEPTH].float().flatten(1)


def _floor(depth: Tensor) -> Tensor:
    return (depth.abs().amax(-1, keepdim=True) / _RANGE).clamp_min(1e-20)


def _coloured(shares: np.ndarray, colours: str) -> Image.Image:
    return Image.fromarray(mpl.colormaps[colours](shares, bytes=True)[..., :3])


class Depth(Task):
    name = "depth"
    columns: ClassVar = {
        "delta1": Column("Delta1", 2, "%"),
        "abs_rel": Column("Relative error", 2, "%"),
        "loss": Column("Loss", 4),
    }
    prediction_columns = ("Map", "Least, median, most")
    divergence_title = "Relative error"
    architectures = "ForDepthEstimation"
    suffix = ""
    pictured = 4

    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        """As ``abs_rel``, with the pixels that are too small for it held to the least that are not."""
        theirs = _pixels(expected)
        return ((_pixels(actual) - theirs).abs() / theirs.abs().maximum(_floor(theirs))).mean(1)

    def loss(self, actual: Outputs, expected: Outputs, temperature: float) -> Tensor:
        return self.divergence(actual, expected).mean()

    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        """Errors of like size cost an absolute loss as their squares over the depth would."""
        sizes = (depth := _pixels(actual)).abs().maximum(_floor(depth))
        scale = (sizes * sizes.sum(1, keepdim=True)).sqrt().clamp_min(1e-20)
        return {DEPTH: (noise_like(depth, generator) / scale).view_as(actual[DEPTH])}

    def measure(self, actual: Outputs, expected: Outputs | None, labels: Truth) -> Measures:
        assert expected is not None
        ours, theirs = _pixels(actual), _pixels(expected)
        scored = theirs >= _floor(theirs)
        ratios, count = (ours / theirs).where(scored, 1), scored.sum(1).clamp_min(1)
        return {
            "delta1": 100 - 100 * ((ratios >= _CLOSE) | (ratios <= 1 / _CLOSE)).sum(1) / count,
            "abs_rel": 100 * (ratios - 1).abs().sum(1) / count,
            "loss": self.divergence(actual, expected),
        }

    def answer(self, actual: Outputs, card: Card, frame: Frame, top: int | None) -> Answer:
        depth = actual[DEPTH].float().reshape(actual[DEPTH].shape[-2:])
        summary = {"least": depth.min().item(), "median": depth.median().item(), "most": depth.max().item()}
        return {"depth": frame.over_photo(depth).mul_(frame.seen).numpy(), **summary}

    def prediction_rows(self, answer: Answer) -> list[tuple[str, ...]]:
        return [("depth", " ".join(f"{answer[name]:.4g}" for name in ("least", "median", "most")))]

    def save(self, answers: Answers, names: Sequence[str], card: Card, out: Path) -> None:
        def as_image(depth: np.ndarray) -> Image.Image:
            step = max(float(depth.max()), 1e-20) / _WHITE
            image = Image.fromarray(np.rint(depth / step).clip(0, _WHITE).astype(np.uint16))
            image.info["step"] = repr(step)
            return image

        save_maps(out, names, ((name, as_image(answer["depth"])) for name, answer in answers))

    def pictures(self, photos: list[Image.Image], before: list[Answer], after: list[Answer]) -> Pictures:
        def row(photo: Image.Image, old: Answer, new: Answer) -> list[tuple[str, Image.Image]]:
            most = max(old["most"], 1e-20)
            error = abs(new["depth"] - old["depth"]) / old["depth"].clip(most / _RANGE)
            return [
                ("Photo", photo),
                ("Before", _coloured(old["depth"] / most, "magma")),
                ("After", _coloured(new["depth"] / most, "magma")),
                ("Difference: white is 25% or more", _coloured(error / (_CLOSE - 1), "gray")),
            ]

        return list(map(row, photos, before, after))
