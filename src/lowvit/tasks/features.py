"""Encoders, whose answer is an embedding. Any model of no other task is matched to its float outputs likewise."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from lowvit.errors import LowvitError
from lowvit.models.card import Card
from lowvit.models.frame import Frame
from lowvit.quant.running import TOKENS, Outputs
from lowvit.tasks.saving import saving_arrays
from lowvit.tasks.task import Answer, Answers, BlindScore, Column, Measures, Pictures, Score, Task, mean, noise_like

NEIGHBOURS = 10
_QUERIES = 128  # at a time, so that memory grows with the images and not with their square
_MOST_QUERIES = 4096  # and likewise time. Their recall has a standard error below 0.003.
_SHOWN_QUERIES, _SHOWN_NEIGHBOURS = 3, 5
_TINY = 1e-20


def _floats(outputs: Outputs) -> Outputs:
    return {name: tensor for name, tensor in outputs.items() if tensor.is_floating_point() and tensor.ndim}


def _pooled(outputs: Outputs) -> str | None:
    """The first output that is one vector for each image."""
    return next((name for name, tensor in _floats(outputs).items() if tensor.ndim == 2), None)


def _patches(outputs: Outputs, pooled: str | None) -> Tensor:
    """(images, patches, channels), without the first token of a sequence, which is the class token if there is one."""
    tokens = outputs[TOKENS].float()
    if tokens.ndim == 3:
        return tokens[:, 1:] if tokens.shape[1] > 1 else tokens
    is_channels_last = pooled is not None and tokens.shape[-1] == outputs[pooled].shape[1]
    return (tokens if is_channels_last else tokens.movedim(1, -1)).flatten(1, -2)


def _nearest(units: Tensor, queries: Tensor, count: int) -> Tensor:
    return (units[queries] @ units.T).scatter_(1, queries[:, None], -torch.inf).topk(count).indices


def recall(actual: Tensor, expected: Tensor) -> float:
    """The share of each image's ten nearest others, by cosine, that ``actual`` keeps from ``expected``."""
    count, units = min(NEIGHBOURS, len(actual) - 1), [F.normalize(x.double()) for x in (actual, expected)]
    queries, kept = torch.randperm(len(actual), generator=torch.Generator().manual_seed(0))[:_MOST_QUERIES], 0
    for some in queries.split(_QUERIES):
        ours, theirs = (_nearest(unit, some, count) for unit in units)
        kept += int((ours[:, :, None] == theirs[:, None]).sum())
    return kept / (count * len(queries))


class Features(Task):
    name = "features"
    columns: ClassVar = {
        "cosine": Column("Cosine", 4),
        "patch_cosine": Column("Patch cosine", 4),
        "recall10": Column("Recall@10", 3),
        "loss": Column("Loss", 4),
    }
    prediction_columns: ClassVar[tuple[str, ...]] = ("Output", "Shape", "First values")
    divergence_title = "Relative squared error"
    suffix = ".npz"
    pictured = 48

    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        """Each output counts alike, whatever its size."""
        shares = []
        for name, target in _floats(expected).items():
            error, size = ((t.float().square().reshape(len(t), -1).mean(1)) for t in (actual[name] - target, target))
            shares.append(error / size.clamp_min(_TINY))
        return torch.stack(shares).mean(0)

    def loss(self, actual: Outputs, expected: Outputs, temperature: float) -> Tensor:
        return self.divergence(actual, expected).mean()

    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        sizes = {name: tensor.norm().clamp_min(_TINY) / len(tensor) ** 0.5 for name, tensor in _floats(actual).items()}
        return {name: noise_like(actual[name], generator) / size for name, size in sizes.items()}

    def measure(self, actual: Outputs, expected: Outputs | None, labels: Tensor | None) -> Measures:
        assert expected is not None
        pooled = _pooled(expected)
        pairs = [[x[name].float().reshape(len(x[name]), -1) for x in (actual, expected)] for name in _floats(expected)]
        if pooled:
            pairs = [[actual[pooled].float(), expected[pooled].float()]]
        measures = {"cosine": torch.stack([F.cosine_similarity(a, b) for a, b in pairs]).mean(0)}
        if TOKENS in expected and expected[TOKENS].ndim > 2:
            measures["patch_cosine"] = F.cosine_similarity(
                _patches(actual, pooled), _patches(expected, pooled), 2
            ).mean(1)
        if pooled:
            measures["pooled"] = torch.stack(pairs[0], 1)
        return measures | {"loss": self.divergence(actual, expected)}

    def errors(self, actual: Outputs, expected: Outputs) -> Tensor:
        cosines = [each for name, each in self.measure(actual, expected, None).items() if name.endswith("cosine")]
        return 1 - torch.stack(cosines, 1) if cosines else super().errors(actual, expected)

    def score(self, measures: Measures, card: Card) -> Score:
        score = {name: mean(values) for name, values in measures.items() if name != "pooled"}
        if len(measures.get("pooled", ())) > 1:
            score["recall10"] = recall(*measures["pooled"].unbind(1))
        return score

    def blind(self, score: Score, classes: int) -> BlindScore | None:
        if "recall10" not in score or score["images"] <= 2 * NEIGHBOURS:  # among so few, most images are neighbours
            return None
        return BlindScore("recall10", score["recall10"], NEIGHBOURS / (score["images"] - 1))

    def answer(self, actual: Outputs, card: Card, frame: Frame, top: int | None) -> Answer:
        if pooled := _pooled({name: tensor[None] for name, tensor in actual.items()}):
            return {"embedding": actual[pooled].numpy().copy()}
        return {"outputs": {name: tensor.tolist() for name, tensor in actual.items()}}

    def prediction_rows(self, answer: Answer) -> list[tuple[str, ...]]:
        arrays = {name: np.asarray(values) for name, values in answer.get("outputs", answer).items()}
        return [
            (name, " x ".join(map(str, array.shape)), " ".join(f"{value:.4g}" for value in array.flat[:4]))
            for name, array in arrays.items()
        ]

    def save(self, answers: Answers, names: Sequence[str], card: Card, out: Path) -> None:
        with saving_arrays(out) as arrays:
            paths, embeddings = list[str](), np.empty((len(names), 0), np.float32)
            for path, answer in answers:
                if "embedding" not in answer:
                    raise LowvitError(
                        "No output of the model is one vector for an image. Use --json in place of --out."
                    )
                if not paths:
                    embeddings = np.empty((len(names), len(answer["embedding"])), np.float32)
                embeddings[len(paths)] = answer["embedding"]
                paths.append(path)
            arrays.update(paths=np.array(paths), embeddings=embeddings[: len(paths)])

    def pictures(self, photos: list[Image], before: list[Answer], after: list[Answer]) -> Pictures:
        if len(photos) < 2 or "embedding" not in before[0]:
            return []
        queries, count = torch.arange(len(photos))[:_SHOWN_QUERIES], min(_SHOWN_NEIGHBOURS, len(photos) - 1)
        units = (F.normalize(torch.tensor(np.stack([a["embedding"] for a in each]))) for each in (before, after))
        old, new = (_nearest(unit, queries, count).tolist() for unit in units)
        return [
            [(f"Query, {title}", photos[query])]
            + [(f"{rank}" + ", new" * (n not in old[query]), photos[n]) for rank, n in enumerate(nearest[query], 1)]
            for query in range(len(queries))
            for title, nearest in (("before", old), ("after", new))
        ]
