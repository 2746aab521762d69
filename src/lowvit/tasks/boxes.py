"""Detectors such as DETR and YOLOS, whose queries each give a class and a box."""

import math
from typing import Any, ClassVar

import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, box_iou

from lowvit.models.card import Card
from lowvit.quant.running import LOGITS, Outputs
from lowvit.tasks.classes import Classes
from lowvit.tasks.features import Features
from lowvit.tasks.task import Column, Measures, Score, mean, noise_like

BOXES = "pred_boxes"
_CONFIDENT, _FOUND, _DOUBTFUL = 0.9, 0.5, 0.1  # probabilities
_SAME_BOX, _SAME_OBJECT = 0.9, 0.5  # IoUs
_FEWEST = 5  # boxes for an error bar
_BOX_WEIGHT = 10  # so that a move by a tenth of a box costs about as much as a change of its class
_LEAST_SIDE = 0.02  # of the image


def detections(outputs: Outputs, image: int, least: float) -> tuple[Tensor, Tensor, Tensor]:
    """Probabilities, classes and corners, as shares of the image's sides. The last logit stands for no object."""
    probabilities, classes = outputs[LOGITS][image].float().softmax(1)[:, :-1].max(1)
    kept = probabilities >= least
    return probabilities[kept], classes[kept], box_convert(outputs[BOXES][image].float()[kept], "cxcywh", "xyxy")


def _unmatched(some: tuple[Tensor, ...], others: tuple[Tensor, ...], least_iou: float) -> int:
    """How many of ``some`` detections are left, once each has taken one of the ``others`` with its class."""
    fits = (box_iou(some[2], others[2]) >= least_iou) & (some[1][:, None] == others[1])
    return int((maximum_bipartite_matching(csr_array(fits.numpy()), "column") < 0).sum())


def _box_weights(outputs: Outputs) -> Tensor:
    """A box's error counts as a share of its size, and only as far as its query sees an object."""
    sees_object = 1 - outputs[LOGITS].float().softmax(2)[..., -1:]
    return _BOX_WEIGHT * sees_object.sqrt() / outputs[BOXES].float()[..., 2:].repeat(1, 1, 2).clamp_min(_LEAST_SIDE)


class Boxes(Features):
    name = "boxes"
    columns: ClassVar = {
        "boxes_found": Column("Boxes found", 2, "%"),
        "boxes": Column("Boxes", 0),
        "false_boxes": Column("False boxes", 0),
        "loss": Column("Loss", 4),
    }
    prediction_columns = ("Class", "Probability", "Left, top, right, bottom")
    divergence_title = "Detection error"

    def divergence(self, found: Outputs, wanted: Outputs) -> Tensor:
        ours, theirs = (x[LOGITS].float().log_softmax(2) for x in (found, wanted))
        kl = F.kl_div(ours, theirs, reduction="none", log_target=True).sum((1, 2)).clamp_min(0)
        moves = ((found[BOXES].float() - wanted[BOXES].float()) * _box_weights(wanted)).square().sum(2)
        # The logarithm, because a query that turns to another object moves far, and would drown the others.
        return kl + moves.log1p().sum(1) + super().divergence(found, wanted)

    def directions(self, found: Outputs, generator: torch.Generator) -> Outputs:
        by_query = Classes().directions({LOGITS: found[LOGITS].flatten(0, 1)}, generator)[LOGITS]
        return {
            LOGITS: by_query.view_as(found[LOGITS]),
            BOXES: noise_like(found[BOXES], generator) * _box_weights(found),
        }

    def measure(self, found: Outputs, wanted: Outputs | None, labels: Tensor | None) -> Measures:
        assert wanted is not None
        counts, on_cpu = [], [{name: x[name].cpu() for name in (LOGITS, BOXES)} for x in (found, wanted)]
        for image in range(len(found[BOXES])):
            ours, theirs = detections(on_cpu[0], image, _FOUND), detections(on_cpu[1], image, _CONFIDENT)
            false = _unmatched(ours, detections(on_cpu[1], image, _DOUBTFUL), _SAME_OBJECT)
            counts.append([len(theirs[0]), _unmatched(theirs, ours, _SAME_BOX), false])
        return {"counts": torch.tensor(counts), "loss": self.divergence(found, wanted)}

    def score(self, measures: Measures, card: Card) -> Score:
        boxes, missed, false = measures["counts"].sum(0).tolist()
        return {
            "boxes_found": 100 * (boxes - missed) / (boxes + false) if boxes + false else math.nan,
            "boxes": boxes,
            "false_boxes": false,
            "loss": mean(measures["loss"]),
        }

    def answers(self, measures: Measures) -> int:
        return int(measures["counts"][:, 0].sum())

    def too_few(self, score: Score) -> str | None:
        if score["boxes"] >= _FEWEST:
            return None
        return f"The float model is sure of {score['boxes'] or 'no'} boxes in these images. Score images with more."

    def predict(self, found: Outputs, card: Card, top: int | None) -> dict[str, Any]:
        rows = sorted(zip(*(part.tolist() for part in detections(found, 0, _FOUND)), strict=True), reverse=True)
        return {"predictions": [{"class": card.classes[c], "probability": p, "box": box} for p, c, box in rows[:top]]}

    def prediction_rows(self, entry: dict[str, Any]) -> list[tuple[str, ...]]:
        return [
            (found["class"], f"{found['probability']:.1%}", " ".join(f"{side:.3f}" for side in found["box"]))
            for found in entry["predictions"]
        ] or [("nothing", "", "")]
