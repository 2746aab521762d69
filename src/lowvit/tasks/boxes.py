"""Detectors such as DETR, YOLOS and RT-DETR, whose queries each give a box and its classes."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import ClassVar

import torch
from PIL import ImageDraw
from PIL.Image import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert, box_iou

from lowvit.models.card import Card, class_names_of
from lowvit.models.frame import Frame
from lowvit.quant.running import LOGITS, Outputs
from lowvit.tasks.classes import Classes, IndependentLabels
from lowvit.tasks.features import Features
from lowvit.tasks.saving import save_csv
from lowvit.tasks.task import Answer, Answers, Column, Measures, Pictures, Score, Task, Truth, mean, noise_like

BOXES = "pred_boxes"
# A box is a row: four corners as shares of the view's sides, its class and its probability. A true one has 1 for that,
# or CROWD. Rows of zeros fill up a batch.
CLASS, PROBABILITY, CROWD = 4, 5, -1
_SIDES = "left", "top", "right", "bottom"
_SAME_BOX, _SAME_OBJECT = 0.9, 0.5  # IoUs
_MOST = 100  # boxes in an image that count, as for COCO
_FEWEST = 5  # boxes for an error bar
_BOX_WEIGHT = 10  # so that a move by a tenth of a box costs about as much as a change of its class
_LEAST_SIDE = 0.02  # of the image


def _at_least(boxes: Tensor, probability: float) -> Tensor:
    return boxes[boxes[:, PROBABILITY] >= probability]


def _unmatched(some: Tensor, others: Tensor, least_iou: float) -> int:
    """How many of ``some`` boxes are left, once each has taken one of the ``others`` with its class."""
    fits = (box_iou(some[:, :4], others[:, :4]) >= least_iou) & (some[:, CLASS, None] == others[:, CLASS])
    return int((maximum_bipartite_matching(csr_array(fits.numpy()), "column") < 0).sum())


def _as_coco(boxes: Tensor, classes: list[int]) -> COCO:
    coco, places = COCO(), boxes[..., PROBABILITY].nonzero(as_tuple=True)
    rows = zip(places[0].tolist(), boxes[places].tolist(), strict=True)
    annotations = [
        {"id": number, "image_id": image, "category_id": int(kind), "score": p, "iscrowd": p == CROWD}
        | {"bbox": [left, top, right - left, bottom - top], "area": 1}
        for number, (image, (left, top, right, bottom, kind, p)) in enumerate(rows, 1)
    ]
    images, categories = ([{"id": number} for number in each] for each in (range(len(boxes)), classes))
    coco.dataset = {"images": images, "categories": categories, "annotations": annotations}
    coco.createIndex()
    return coco


def box_ap(actual: Tensor, true: Tensor) -> float:
    """COCO's average precision over IoUs of 0.5 to 0.95, in percent. Both are (images, boxes, 6)."""
    if not (classes := true[true[..., PROBABILITY] > 0][:, CLASS].unique().int().tolist()):
        return math.nan
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(_as_coco(true, classes), _as_coco(actual, classes), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = [[0, math.inf]], [_MOST]
        scorer.evaluate()
        scorer.accumulate()
    precisions = scorer.eval["precision"]
    return 100 * float(precisions[precisions >= 0].mean())


class Boxes(Task):
    """Each query has one class, and its last logit stands for no object."""

    name = "boxes"
    columns: ClassVar = {
        "boxes_found": Column("Boxes found", 2, "%"),
        "box_ap": Column("Box AP", 2, "%"),
        "boxes": Column("Boxes", 0),
        "false_boxes": Column("False boxes", 0),
        "loss": Column("Loss", 4),
    }
    prediction_columns = ("Class", "Probability", "Left, top, right, bottom")
    divergence_title = "Detection error"
    annotations = "coco"
    has_top = True
    pictured = 6
    confident, likely, doubtful = 0.9, 0.5, 0.1  # probabilities
    by_query: Classes = Classes()

    def _probabilities(self, logits: Tensor) -> Tensor:
        """Of the classes, for one image."""
        every = logits.softmax(1)[:, :-1]
        return torch.zeros_like(every).scatter(1, every.argmax(1, keepdim=True), every.amax(1, keepdim=True))

    def _objectness(self, logits: Tensor) -> Tensor:
        return 1 - logits.softmax(2)[..., -1:]

    def boxes(self, logits: Tensor, boxes: Tensor) -> Tensor:
        """Of one image, the likeliest first."""
        probabilities = self._probabilities(logits.float().cpu())
        best, places = probabilities.flatten().topk(min(max(_MOST, len(logits)), probabilities.numel()))
        queries, classes = torch.unravel_index(places, probabilities.shape)
        return torch.column_stack([box_convert(boxes.float().cpu()[queries], "cxcywh", "xyxy"), classes, best])

    def _box_weights(self, outputs: Outputs) -> Tensor:
        """A box's error counts as a share of its size, and only as far as its query sees an object."""
        sides = outputs[BOXES].float()[..., 2:].repeat(1, 1, 2).clamp_min(_LEAST_SIDE)
        return _BOX_WEIGHT * self._objectness(outputs[LOGITS].float()).sqrt() / sides

    def _detection_error(self, actual: Outputs, expected: Outputs) -> Tensor:
        kl = self.by_query.divergence(*({LOGITS: x[LOGITS].flatten(0, 1)} for x in (actual, expected)))
        moves = ((actual[BOXES].float() - expected[BOXES].float()) * self._box_weights(expected)).square().sum(2)
        # The logarithm, because a query that turns to another object moves far, and would drown the others.
        return (kl.float().view_as(moves) + moves.log1p()).sum(1)

    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        return self._detection_error(actual, expected) + Features().divergence(actual, expected)

    def loss(self, actual: Outputs, expected: Outputs, temperature: float) -> Tensor:
        return self.divergence(actual, expected).mean()

    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        by_query = self.by_query.directions({LOGITS: actual[LOGITS].flatten(0, 1)}, generator)[LOGITS]
        moves = noise_like(actual[BOXES], generator) * self._box_weights(actual)
        return {LOGITS: by_query.view_as(actual[LOGITS]), BOXES: moves}

    def measure(self, actual: Outputs, expected: Outputs | None, labels: Truth) -> Measures:
        """Without labels, the confident boxes of ``expected`` stand in, and must be found more exactly."""
        ours = list(map(self.boxes, actual[LOGITS], actual[BOXES]))
        true, allowed, least_iou = labels, labels, _SAME_OBJECT
        if labels is None:
            assert expected is not None
            allowed = [_at_least(boxes, self.doubtful) for boxes in map(self.boxes, expected[LOGITS], expected[BOXES])]
            true, least_iou = [_at_least(boxes, self.confident) for boxes in allowed], _SAME_BOX
        counts = []
        for own, needed, others in zip(ours, true, allowed, strict=True):
            own, needed = _at_least(own, self.likely), _at_least(needed, 0)
            counts.append([len(needed), _unmatched(needed, own, least_iou), _unmatched(own, others, _SAME_OBJECT)])
        measures = {"found": torch.stack(ours)[:, :_MOST], "true": pad_sequence(true, batch_first=True)}
        compared = {} if expected is None else {"loss": self.divergence(actual, expected)}
        return {"counts": torch.tensor(counts), **measures, **compared}

    def headline_of(self, measures: Measures, card: Card) -> float:
        boxes, missed, false = measures["counts"].sum(0).tolist()
        return 100 * (boxes - missed) / (boxes + false) if boxes + false else math.nan

    def score(self, measures: Measures, card: Card) -> Score:
        boxes, _, false = measures["counts"].sum(0).tolist()
        score = {"boxes_found": self.headline_of(measures, card), "box_ap": box_ap(measures["found"], measures["true"])}
        compared = {"loss": mean(measures["loss"])} if "loss" in measures else {}
        return score | {"boxes": boxes, "false_boxes": false} | compared

    def answers(self, measures: Measures) -> int:
        return int(measures["counts"][:, 0].sum())

    def too_few(self, score: Score) -> str | None:
        if score["boxes"] >= _FEWEST:
            return None
        return f"There are {score['boxes'] or 'no'} sure boxes in these images. Score images with more."

    def answer(self, actual: Outputs, card: Card, frame: Frame, top: int | None) -> Answer:
        boxes, names = _at_least(self.boxes(actual[LOGITS], actual[BOXES]), self.likely)[:top], class_names_of(card)
        shares = frame.corners_in_photo(boxes[:, :4])
        pixels = (shares * torch.tensor(frame.size[::-1]).repeat(2)).round(decimals=1)
        rows = zip(boxes[:, CLASS:].tolist(), shares.tolist(), pixels.tolist(), strict=True)
        return {
            "predictions": [{"class": names[int(c)], "probability": p, "box": s, "pixels": x} for (c, p), s, x in rows]
        }

    def prediction_rows(self, answer: Answer) -> list[tuple[str, ...]]:
        return [
            (found["class"], f"{found['probability']:.1%}", " ".join(f"{side:.0f}" for side in found["pixels"]))
            for found in answer["predictions"]
        ] or [("nothing", "", "")]

    def save(self, answers: Answers, names: Sequence[str], card: Card, out: Path) -> None:
        columns = ["path", "class", "probability", *_SIDES]
        cells = ([path, b["class"], b["probability"], *b["pixels"]] for path, a in answers for b in a["predictions"])
        save_csv(out, columns, (dict(zip(columns, row, strict=True)) for row in cells))

    def pictures(self, photos: list[Image], before: list[Answer], after: list[Answer]) -> Pictures:
        def drawn(title: str, photo: Image, answer: Answer) -> tuple[str, Image]:
            draw = ImageDraw.Draw(photo := photo.copy())
            for number, box in enumerate(answer["predictions"], 1):
                draw.rectangle(box["pixels"], outline="yellow", width=2)
                draw.text(
                    (box["pixels"][0] + 4, box["pixels"][1] + 2), str(number), stroke_width=2, stroke_fill="black"
                )
            named = (f"{n} {b['class']} {b['probability']:.0%}" for n, b in enumerate(answer["predictions"][:6], 1))
            return f"{title}: {', '.join(named) or 'nothing'}", photo

        rows = zip(photos, before, after, strict=True)
        return [[drawn("Before", photo, old), drawn("After", photo, new)] for photo, old, new in rows]


class SigmoidBoxes(Boxes):
    """Each class of a query has its own sigmoid. Such models learn by a focal loss, which leaves them less sure."""

    name = "sigmoid_boxes"
    architectures = r"(Detr(V2)?|DFine|Deimv2)ForObjectDetection"
    confident, likely, doubtful = 0.5, 0.3, 0.1
    by_query = IndependentLabels()

    def _probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def _objectness(self, logits: Tensor) -> Tensor:
        return logits.amax(2, keepdim=True).sigmoid()

    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        """Many choose their queries by a ranking, which the least error reorders. So each takes its nearest."""
        ours, theirs = (torch.cat([x[BOXES], x[LOGITS].sigmoid()], 2).detach().float() for x in (actual, expected))
        nearest = torch.cdist(theirs, ours, p=1).argmin(2, keepdim=True)
        return self._detection_error(
            {name: actual[name].take_along_dim(nearest, 1) for name in (LOGITS, BOXES)}, expected
        )
