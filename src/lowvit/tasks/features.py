"""Encoders, dense models and regressors: any named outputs, matched to the float model's."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit.models.card import Card
from lowvit.quant.running import LOGITS, TOKENS, Outputs
from lowvit.tasks.task import Column, Measures, Score, Task, mean, noise_like

NEIGHBOURS = 10
_QUERIES = 1024  # at a time, so that memory grows with the images and not with their square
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


def _nearest(features: Tensor, start: int, count: int) -> Tensor:
    similar = features[start : start + _QUERIES] @ features.T
    similar.diagonal(start).fill_(-torch.inf)
    return similar.topk(count).indices


def recall(found: Tensor, wanted: Tensor) -> float:
    """The share of each image's ten nearest others, by cosine, that ``found`` keeps from ``wanted``."""
    count, units = min(NEIGHBOURS, len(found) - 1), [F.normalize(x.double()) for x in (found, wanted)]
    kept = 0
    for start in range(0, len(found), _QUERIES):
        ours, theirs = (_nearest(unit, start, count) for unit in units)
        kept += int((ours[:, :, None] == theirs[:, None]).sum())
    return kept / (count * len(found))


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

    def divergence(self, found: Outputs, wanted: Outputs) -> Tensor:
        """Each output counts alike, whatever its size."""
        shares = []
        for name, target in _floats(wanted).items():
            error, size = ((t.float().square().reshape(len(t), -1).mean(1)) for t in (found[name] - target, target))
            shares.append(error / size.clamp_min(_TINY))
        return torch.stack(shares).mean(0)

    def loss(self, found: Outputs, wanted: Outputs, temperature: float) -> Tensor:
        return self.divergence(found, wanted).mean()

    def directions(self, found: Outputs, generator: torch.Generator) -> Outputs:
        sizes = {name: tensor.norm().clamp_min(_TINY) / len(tensor) ** 0.5 for name, tensor in _floats(found).items()}
        return {name: noise_like(found[name], generator) / size for name, size in sizes.items()}

    def measure(self, found: Outputs, wanted: Outputs | None, labels: Tensor | None) -> Measures:
        assert wanted is not None
        pooled = _pooled(wanted)
        pairs = [[x[name].float().reshape(len(x[name]), -1) for x in (found, wanted)] for name in _floats(wanted)]
        if pooled:
            pairs = [[found[pooled].float(), wanted[pooled].float()]]
        measures = {"cosine": torch.stack([F.cosine_similarity(a, b) for a, b in pairs]).mean(0)}
        if TOKENS in wanted and wanted[TOKENS].ndim > 2:
            measures["patch_cosine"] = F.cosine_similarity(_patches(found, pooled), _patches(wanted, pooled), 2).mean(1)
        if pooled:
            measures["pooled"] = torch.stack(pairs[0], 1)
        return measures | {"loss": self.divergence(found, wanted)}

    def errors(self, found: Outputs, wanted: Outputs) -> Tensor:
        cosines = [each for name, each in self.measure(found, wanted, None).items() if name.endswith("cosine")]
        return 1 - torch.stack(cosines, 1) if cosines else super().errors(found, wanted)

    def score(self, measures: Measures, card: Card) -> Score:
        score = {name: mean(values) for name, values in measures.items() if name != "pooled"}
        if len(measures.get("pooled", ())) > 1:
            score["recall10"] = recall(*measures["pooled"].unbind(1))
        return score

    def predict(self, found: Outputs, card: Card, top: int | None) -> dict[str, Any]:
        return {"outputs": {name: (tensor[0] if tensor.ndim else tensor).tolist() for name, tensor in found.items()}}

    def prediction_rows(self, entry: dict[str, Any]) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for name, values in entry["outputs"].items():
            tensor = torch.tensor(values)
            first = " ".join(f"{value:.4g}" for value in tensor.flatten()[:4].tolist())
            rows.append((name, " x ".join(map(str, tensor.shape)), first))
        return rows


class Values(Task):
    """A regressor, whose logits are its answer."""

    name = "values"
    columns: ClassVar = {"explained": Column("Explained", 2, "%"), "loss": Column("Loss", 4)}
    prediction_columns = ("Output", "Value")
    divergence_title = "Squared error"

    def divergence(self, found: Outputs, wanted: Outputs) -> Tensor:
        return (found[LOGITS].float() - wanted[LOGITS].float()).square().mean(1)

    def loss(self, found: Outputs, wanted: Outputs, temperature: float) -> Tensor:
        return self.divergence(found, wanted).mean()

    def directions(self, found: Outputs, generator: torch.Generator) -> Outputs:
        return {LOGITS: noise_like(found[LOGITS], generator)}

    def measure(self, found: Outputs, wanted: Outputs | None, labels: Tensor | None) -> Measures:
        assert wanted is not None
        return {"loss": self.divergence(found, wanted), "wanted": wanted[LOGITS]}

    def score(self, measures: Measures, card: Card) -> Score:
        loss, spread = mean(measures["loss"]), measures["wanted"].double().var(0, correction=0).mean().item()
        return {"explained": 100 * (1 - loss / max(spread, _TINY)), "loss": loss}

    def predict(self, found: Outputs, card: Card, top: int | None) -> dict[str, Any]:
        pairs = zip(card.classes, found[LOGITS][0].tolist(), strict=True)
        return {"predictions": [{"class": name, "value": value} for name, value in pairs]}

    def prediction_rows(self, entry: dict[str, Any]) -> list[tuple[str, ...]]:
        return [(found["class"], f"{found['value']:.6g}") for found in entry["predictions"]]
