"""Run the whole analysis of a quantized model."""

import copy
import math
import time
from typing import Any

import torch
from torch import nn

from lowvit import distributed
from lowvit.analysis.distributions import describe_all
from lowvit.analysis.sensitivity import Probe, list_parts
from lowvit.calibration.pipeline import fit_ranges
from lowvit.console import log, track
from lowvit.data.batches import centre_batches
from lowvit.data.images import ImageSet
from lowvit.data.sources import DataOptions
from lowvit.models.card import card_of
from lowvit.quant.convert import apply_plan, plan_of
from lowvit.quant.trace import evaluating

FILE, VERSION = "analysis.json", 1
_MACS = 3e13  # that the default sample may cost: some minutes on two cores


def analyze(
    model: nn.Module, twin: nn.Module, images: ImageSet, count: int | None, data: DataOptions
) -> dict[str, Any]:
    """Sensitivity is the float ``twin``'s under the same plan, since trained weights no longer work unrounded."""
    device, preprocessing, plan = distributed.device(), card_of(model).preprocessing, plan_of(model)
    converted = copy.deepcopy(twin).to(device)
    apply_plan(converted, plan)
    with evaluating(converted), evaluating(model.to(device)):
        parts = list_parts(converted, torch.zeros(1, 3, *preprocessing.size, device=device))
        affordable = _MACS / len(parts) / sum(layer.macs for layer in plan.values())
        sample = images.sample(count or min(max(int(affordable), 8), 512), seed=0)
        batches, labels = zip(*centre_batches(sample, preprocessing, data), strict=True)
        few = torch.cat(batches)[: max(32 * 224**2 // math.prod(preprocessing.size), 1)]
        started = time.perf_counter()
        probe = Probe(converted, list(batches), torch.cat(labels))
        minutes = math.ceil((time.perf_counter() - started) * (len(parts) + 6) / 60)
        log.warning(
            "Trying %d parts on %d training images, which takes about %d min.", len(parts), len(sample), minutes
        )
        fit_ranges(converted, few)
        sensitivity = [probe.measure(part) for part in track(parts, "Analysing", len(parts), "parts")]
        fits = describe_all(model, few)
    return {
        "version": VERSION,
        "images": len(probe.labels),
        "float_top1": probe.float_top1,
        "sensitivity": sensitivity,
        **fits,
    }
