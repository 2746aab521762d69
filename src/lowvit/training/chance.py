"""Notice a model that does no better than a guess, such as a classifier that is fed or read wrongly."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from lowvit import devices
from lowvit.console import log
from lowvit.data.batches import centre_batches, inference_batch
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.models.card import card_of
from lowvit.quant.running import LOGITS, evaluating, outputs
from lowvit.tasks.classes import is_true

_FEWEST, _MOST = 16, 512  # images
_BATCHES = 16  # at most, so that a large model is not kept long
_CLEARLY_BETTER = 0.3


def _limit(chance: float) -> float:
    """Classes in the wrong order still leave one or two in place."""
    return min(chance + 0.15 * (1 - chance), 3 * chance + 0.01)


def is_near_chance(found: float, guessed: float) -> bool:
    return found < _limit(guessed)


@torch.no_grad()
@devices.true_float32()
def warn_if_near_chance(model: nn.Module, images: ImageSet, options: DataOptions, device: torch.device) -> None:
    """``images`` are labelled with the model's classes. A sound model is let go after its first few."""
    if not images.classes:
        return
    view, chance = card_of(model).preprocessing, images.counts().sum() / len(images) / len(images.classes)
    sample = images.sample(min(max(_BATCHES * inference_batch(view, device), _FEWEST), _MOST), seed=0)
    batches = centre_batches(sample, view, replace(options, workers=0), device, size=_FEWEST // 2, passes_over_bad=True)
    hits: list[bool] = []
    with evaluating(model.to(device)):
        for x, labels in batches:
            chosen = outputs(model, x)[LOGITS].argmax(1)
            hits += is_true(chosen[:, None], labels).flatten().tolist()
            if len(hits) >= _FEWEST and np.mean(hits) > max(_limit(chance) + _CLEARLY_BETTER, 2 * _CLEARLY_BETTER):
                return
    if hits and is_near_chance(float(np.mean(hits)), chance):
        log.warning(
            "The model is near chance: its top class is right for %.1f%% of %d images, and a blind guess for %.1f%%. "
            "Likely causes are classes in another order (--classes), other preprocessing (--mean, --std, --img-size), "
            "a num_heads or pooling that the weights do not show (--model-kwargs), or an untrained classifier.",
            100 * np.mean(hits),
            len(hits),
            100 * chance,
        )
