"""Semantic segmenters, such as SegFormer, whose logits give each pixel a class."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from lowvit.errors import LowvitError
from lowvit.models.card import Card, class_names_of
from lowvit.models.frame import Frame
from lowvit.quant.running import LOGITS, Outputs
from lowvit.tasks.classes import Classes
from lowvit.tasks.saving import save_maps
from lowvit.tasks.task import Answer, Answers, Column, Measures, Pictures, Score, Task, Truth, mean

NO_CLASS = -1  # which a PNG holds as 255
_WORST = 5
_COLOURS = [colorsys.hsv_to_rgb(n * 0.618 % 1, 1 - n % 3 / 4, 1 - n % 5 / 10) for n in range(254)]
_PALETTE = bytes([0, 0, 0, *(round(255 * level) for colour in _COLOURS for level in colour), 255, 255, 255])


def mask_classes(card: Card) -> tuple[str, ...]:
    names = class_names_of(card)
    return ("background", *names) if len(names) == 1 else names


def _logits(outputs: Outputs) -> Tensor:
    """A lone one is that of a sigmoid, against the background."""
    logits = outputs[LOGITS].float()
    return F.pad(logits, (0, 0, 0, 0, 1, 0)) if logits.shape[-3] == 1 else logits


def _mask(logits: Tensor, frame: Frame) -> Tensor:
    """The best class once the logits have the photo's size. They get it one by one, since all could take gigabytes."""
    # Between four logits, a class can only win if its highest beats the lowest of each other class.
    highest, lowest = (sign * F.max_pool2d(sign * logits, 2, 1, 1) for sign in (1, -1))
    best, mask = logits.new_full(frame.size, -math.inf), logits.new_zeros(frame.size, dtype=torch.int16)
    for number in (highest >= lowest.amax(0)).flatten(1).any(1).nonzero()[:, 0].tolist():
        own = frame.over_photo(logits[number])
        mask.masked_fill_(own > best, number)
        torch.maximum(best, own, out=best)
    return mask.masked_fill_(~frame.seen.to(mask.device), NO_CLASS)


def _overlap(actual: Tensor, true: Tensor, classes: int) -> Tensor:
    """(classes, 3): the pixels that both give it, that ``actual`` does, and that ``true`` does."""
    scored = (actual != NO_CLASS) & (true != NO_CLASS)
    actual, true = actual[scored], true[scored]
    return torch.stack([each.bincount(minlength=classes) for each in (true[actual == true], actual, true)], 1).int()


def _as_image(mask: np.ndarray) -> Image.Image:
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(_PALETTE)
    return image


class Masks(Task):
    name = "masks"
    columns: ClassVar = {
        "miou": Column("mIoU", 2, "%"),
        "pixel_accuracy": Column("Pixel accuracy", 2, "%"),
        "loss": Column("Loss", 4),
    }
    prediction_columns = ("Class", "Pixels")
    divergence_title = "KL divergence"
    architectures = "ForSemanticSegmentation"
    annotations = "masks"
    has_top = True
    suffix = ""
    pictured = 4

    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        ours, theirs = (_logits(each).log_softmax(1) for each in (actual, expected))
        return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1).mean((1, 2)).clamp_min(0)

    def loss(self, actual: Outputs, expected: Outputs, temperature: float) -> Tensor:
        return self.divergence(actual, expected).mean()

    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        logits = _logits(actual)
        along = Classes().directions({LOGITS: logits}, generator)[LOGITS] / logits[0, 0].numel() ** 0.5
        return {LOGITS: along[:, -actual[LOGITS].shape[1] :]}

    def measure(self, actual: Outputs, expected: Outputs | None, labels: Truth) -> Measures:
        """A label is a mask with its frame. Without any, the classes of ``expected`` stand in, at the logits' size."""
        logits = _logits(actual)
        if labels is None:
            assert expected is not None
            pairs = list(zip(logits.max(1).indices, _logits(expected).max(1).indices, strict=True))
        else:
            pairs = [(_mask(own, frame).cpu(), true) for own, (true, frame) in zip(logits, labels, strict=True)]
        compared = {} if expected is None else {"loss": self.divergence(actual, expected)}
        return {"overlap": torch.stack([_overlap(*pair, logits.shape[1]) for pair in pairs]), **compared}

    def score(self, measures: Measures, card: Card) -> Score:
        both, found, true = measures["overlap"].sum(0).double().unbind(1)
        ious = 100 * both / (found + true - both)
        score = {"miou": ious.nanmean().item(), "pixel_accuracy": (100 * both.sum() / true.sum()).item()}
        compared = {"loss": mean(measures["loss"])} if "loss" in measures else {}
        return score | compared | {"class_iou": [None if math.isnan(iou) else round(iou, 2) for iou in ious.tolist()]}

    def details(self, score: Score, card: Card) -> Score:
        seen = [pair for pair in zip(score["class_iou"], mask_classes(card), strict=False) if pair[0] is not None]
        return {"worst_classes": [{"class": name, "iou": iou} for iou, name in sorted(seen)[:_WORST]]}

    def remark(self, score: Score, card: Card) -> str | None:
        worst = (score if "worst_classes" in score else self.details(score, card))["worst_classes"]
        listed = ", ".join(f"{each['class']} {each['iou']:.1f}%" for each in worst if each["iou"] < 100)
        return f"The classes with the lowest IoU: {listed}." if listed else None

    def answer(self, actual: Outputs, card: Card, frame: Frame, top: int | None) -> Answer:
        mask, names = _mask(_logits(actual), frame), mask_classes(card)
        counts = (mask.flatten() - NO_CLASS).bincount(minlength=2)[1:].sort(descending=True, stable=True)
        pairs = zip(counts.values.tolist()[: top or 5], counts.indices.tolist(), strict=False)
        shares = [{"class": names[number], "share": count / mask.numel()} for count, number in pairs if count]
        return {"mask": mask.numpy(), "predictions": shares}

    def prediction_rows(self, answer: Answer) -> list[tuple[str, ...]]:
        return [(found["class"], f"{found['share']:.1%}") for found in answer["predictions"]]

    def save(self, answers: Answers, names: Sequence[str], card: Card, out: Path) -> None:
        if (count := len(mask_classes(card))) > 255:
            raise LowvitError(
                f"A palette PNG holds 255 classes, and the model has {count}. Use lowvit.predict in Python."
            )
        save_maps(out, names, ((name, _as_image(answer["mask"])) for name, answer in answers))

    def pictures(self, photos: list[Image.Image], before: list[Answer], after: list[Answer]) -> Pictures:
        def over(title: str, photo: Image.Image, answer: Answer) -> tuple[str, Image.Image]:
            named = ", ".join(f"{found['class']} {found['share']:.0%}" for found in answer["predictions"][:3])
            return f"{title}: {named}", Image.blend(photo, _as_image(answer["mask"]).convert("RGB"), 0.55)

        rows = zip(photos, before, after, strict=True)
        return [[("Photo", photo), over("Before", photo, old), over("After", photo, new)] for photo, old, new in rows]
