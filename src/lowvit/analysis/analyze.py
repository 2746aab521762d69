"""Run the whole analysis of a quantized model."""

import copy
import math
import time
from pathlib import Path
from typing import Annotated, Any, TypedDict

import torch
from msgspec import Meta
from torch import nn

from lowvit import devices, files
from lowvit.analysis.distributions import describe_all
from lowvit.analysis.sensitivity import Probe, list_parts
from lowvit.calibration.fitting import fit_ranges
from lowvit.calibration.pipeline import in_chunks
from lowvit.console import log, track
from lowvit.data.batches import centre_views, inference_batch
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.models.card import card_of
from lowvit.quant.bitops import learned_widths
from lowvit.quant.convert import convert_like, plan_of
from lowvit.quant.running import evaluating
from lowvit.tasks.table import task_of

FILE, VERSION = "analysis.json", 1
_MACS = 3e13  # that the default sample may cost: some minutes on two cores


class _Sensitivity(TypedDict):
    view: str
    name: str
    head: Annotated[int, Meta(ge=0, le=4096)] | None
    kl: float


class Analysis(TypedDict):
    """The part of the file that the report reads."""

    images: int
    sensitivity: list[_Sensitivity]


def read_analysis(run: Path) -> Analysis | None:
    if not (path := run / FILE).exists():
        return None
    stored = files.read_json(path)
    files.check_version(path, stored.get("version"), VERSION)
    return files.typed(path, stored, Analysis)


@devices.true_float32()
@devices.when_memory_runs_out("analysing", "Lower --images.")
def analyze(
    model: nn.Module,
    float_model: nn.Module,
    images: ImageSet,
    count: int | None,
    data: DataOptions,
    device: torch.device,
) -> dict[str, Any]:
    """Sensitivity is that of ``float_model`` under the same plan, since trained weights no longer work unrounded."""
    preprocessing, plan = card_of(model).preprocessing, plan_of(model)
    task = task_of(card_of(model))
    converted = copy.deepcopy(float_model).to(device)
    convert_like(converted, model)
    with evaluating(converted), evaluating(model.to(device)):
        parts = list_parts(converted, torch.zeros(1, *preprocessing.shape, device=device))
        affordable = _MACS / len(parts) / sum(layer.macs for layer in plan.values())
        sample = images.sample(count or min(max(int(affordable), 8), 512), seed=0)
        views, labels = centre_views(sample, preprocessing, data, device)
        few = views[: max(32 * 224**2 // math.prod(preprocessing.size), 1)]
        started = time.perf_counter()
        probe = Probe(converted, task, list(views.split(inference_batch(preprocessing, device))), labels)
        minutes = math.ceil((time.perf_counter() - started) * (len(parts) + 6) / 60)
        log.warning(
            "Trying %d parts on %d training images, which takes about %d min.", len(parts), len(sample), minutes
        )
        fit_ranges(converted, in_chunks(few), task)
        for width, learned in zip(learned_widths(converted), learned_widths(model), strict=True):
            width.data.copy_(learned)  # the steps follow
        sensitivity = [probe.measure(part) for part in track(parts, "Analysing", len(parts), "parts")]
        fits = describe_all(model, few)
    return {
        "version": VERSION,
        "images": len(labels),
        f"float_{task.headline}": probe.float_score,
        "sensitivity": sensitivity,
        **fits,
    }
