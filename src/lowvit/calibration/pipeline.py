"""Calibration from start to end, and the public ``quantize``."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from lowvit import devices
from lowvit.calibration.fitting import BlockStore, fit_ranges, fit_to_float
from lowvit.calibration.planning import plan_for, unfuse
from lowvit.calibration.ranges import has_outlier_tokens
from lowvit.calibration.scaling import even_out_channels
from lowvit.calibration.transforms import remove_outliers
from lowvit.console import log
from lowvit.errors import LowvitError, check_range, some, suggestion
from lowvit.models.card import remember_input_size
from lowvit.models.structure.deriving import structure_of
from lowvit.quant.attention import QAttention, use_sdpa
from lowvit.quant.convert import apply_plan, coverage
from lowvit.quant.edits import apply_edits, edits_of
from lowvit.quant.finite import check_finite
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import Quantizer
from lowvit.quant.running import evaluating, outputs
from lowvit.tasks.table import task_for
from lowvit.tasks.task import Task

Model = TypeVar("Model", bound=nn.Module)
Effort = Literal["ranges", "quick", "thorough"]


@dataclass(frozen=True)
class CalibrationOptions:
    calib: Effort | None = None
    """ranges only fits steps; quick also refits each layer to the float model; thorough then trains each block's
    steps, norms and biases. Default: ranges for a classifier at 7 bits or more, otherwise quick."""
    calib_images: int | None = None
    """Training images to calibrate on. Default at 224 pixels: 32 for ranges, otherwise 256. Up to 1024 smaller ones."""
    calib_steps: int = 100
    """Optimizer steps for each block in thorough calibration."""
    rotate: bool = True
    """Spread outliers with rotations that fold into the weights."""

    def __post_init__(self) -> None:
        check_range(self, 1, fields="calib_images calib_steps")
        if self.calib not in (None, "ranges", "quick", "thorough"):
            raise LowvitError(f"--calib must be ranges, quick or thorough, not {self.calib!r}.")
        if self.calib != "thorough" and self.calib_steps != CalibrationOptions.calib_steps:
            raise LowvitError("--calib-steps does nothing without --calib thorough.")

    def effort(self, quant: QuantOptions, task: Task) -> Effort:
        wide = min(quant.wbits or 8, quant.abits or 8) >= 7 and not quant.override
        # Small errors seldom change a top class, but they do move a box.
        return self.calib or ("ranges" if wide and task.reads_labels else "quick")

    def images(self, quant: QuantOptions, task: Task, pixels: int) -> int:
        at_224 = 32 if self.effort(quant, task) == "ranges" else 256
        return self.calib_images or min(max(at_224 * 224**2 // pixels, 16), 1024)


def in_chunks(images: Tensor) -> list[Tensor]:
    """As many images in each as one pass takes, which is what bounds memory."""
    at_224 = 4 if images.is_cpu else 16
    return list(images.split(min(max(at_224 * 224**2 // images[0, 0].numel(), 1), 8 * at_224)))


def _first(chunks: list[Tensor], images: int) -> list[Tensor]:
    return chunks[: math.ceil(images / len(chunks[0]))]


@devices.true_float32()
@devices.when_memory_runs_out("calibrating", "Lower --calib-images.")
@torch.no_grad()
def calibrate(
    model: nn.Module,
    images: Tensor,
    quant: QuantOptions,
    options: CalibrationOptions,
    seed: int = 0,
    store: BlockStore | None = None,
) -> nn.Module:
    """Convert and calibrate the float ``model`` in place. Returns a float copy in the same basis."""
    chunks, reference = in_chunks(images), copy.deepcopy(model).eval()  # all that may be refused is tried on the copy
    unfuse(reference, quant)
    structure = structure_of(reference, images)
    plan = plan_for(reference, structure, quant, may_gain_bases=options.rotate)
    if quant.input_steps == "auto" and quant.abits and has_outlier_tokens(reference, torch.cat(chunks[:2])[:8], plan):
        log.warning("A few tokens are far larger than the rest, so some inputs get a step for each token.")
        quant = replace(quant, input_steps="token")
    if options.rotate:
        reference, is_rotated = remove_outliers(reference, structure, _first(chunks, 32), seed)
        if not is_rotated:
            even_out_channels(reference, plan, structure.blocks, _first(chunks, 32))
        structure = structure_of(reference, images)
    plan, task = plan_for(reference, structure, quant), task_for(model, outputs(reference, images[:1]))

    use_sdpa(model)
    apply_edits(model, edits_of(reference))
    model.load_state_dict(reference.state_dict())
    with evaluating(model):
        apply_plan(model, plan)
        if options.effort(quant, task) == "ranges":
            fit_ranges(model, chunks, task)
        else:
            steps = options.calib_steps if options.calib == "thorough" else 0
            fit_to_float(model, reference, structure, chunks, task, steps, seed, store)
    for module in model.modules():  # what was added takes the mode of what holds it
        for child in module.children():
            if isinstance(child, Quantizer | QAttention):
                child.train(module.training)
    log.warning("%s", coverage(model))
    if constants := [product.module for product in structure.products if product.kind == "constant"]:
        log.warning("Left in float, because they do not depend on the images: %s.", some(constants, 2))
    return reference


def _check_convertible(model: nn.Module) -> None:
    parameters = dict(model.named_parameters())
    if not parameters:
        raise LowvitError("The model has no parameters, so there is nothing to quantize.")
    if other := {name: p.dtype for name, p in parameters.items() if p.is_floating_point() and p.dtype != torch.float32}:
        raise LowvitError(f"The model holds {some(set(other.values()))} in {some(other, 2)}. Call model.float() first.")
    if any(parameter.is_inference() for parameter in parameters.values()):
        raise LowvitError("The model was built in inference mode, and calibration needs gradients. Build it outside.")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    computed = [
        f"{name}.{kind}".lstrip(".")
        for name, layer in layers.items()
        for kind in ("weight", "bias")
        if not isinstance(getattr(layer, kind), nn.Parameter | None)
    ]
    if computed:
        raise LowvitError(
            f"{some(computed, 2)} is computed from other tensors, as by pruning or weight_norm. Make it a parameter "
            "first, with torch.nn.utils.prune.remove, remove_weight_norm or parametrize.remove_parametrizations."
        )
    check_finite(model, "the model")


def _gather(
    model: nn.Module, batches: Iterable[Any] | Tensor, quant: QuantOptions, options: CalibrationOptions
) -> Tensor:
    taken: list[Tensor] = []
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        if isinstance(batch, Mapping):
            batch = batch.get("pixel_values")
        elif isinstance(batch, tuple | list):
            batch = batch[0]
        if not (isinstance(batch, Tensor) and batch.is_floating_point() and batch.ndim > 2):
            raise LowvitError("Calibration batches must be float tensors as the model takes them, or (images, labels).")
        taken.append(batch.detach())
        if len(taken) == 1:
            with torch.no_grad(), evaluating(model):
                task = task_for(model, outputs(model, batch[:1].to(next(model.parameters()), copy=True)))
            wanted = options.images(quant, task, batch[0, 0].numel())
        if sum(map(len, taken)) >= wanted:
            break
    if not taken:
        raise LowvitError("The calibration data is empty. Pass a few batches of training images.")
    return torch.cat(taken)[:wanted].float()


@torch.inference_mode(False)
def quantize(
    model: Model,
    wbits: int | None = None,
    abits: int | None = None,
    *,
    calibration: Iterable[Any] | Tensor,
    **options: Any,
) -> Model:
    """Quantize ``model`` in place, calibrate it, and return it. Do this before building an optimizer or DDP.

    ``calibration`` yields normalised training images: tensors, ``(images, labels)`` pairs, or mappings with
    ``pixel_values``. ``options`` are the quantizer and calibration flags of ``lowvit train``, with underscores.
    """
    options = {
        key: (value,) if key in ("override", "exclude") and isinstance(value, str) else value
        for key, value in options.items()
    }
    known = [{field.name for field in fields(kind)} for kind in (QuantOptions, CalibrationOptions)]
    for key in options.keys() - known[0] - known[1]:
        raise LowvitError(f"quantize has no option {key!r}.{suggestion(key, known[0] | known[1])}")
    quant = QuantOptions(wbits, abits, **{key: options[key] for key in options.keys() & known[0]})
    effort = CalibrationOptions(**{key: options[key] for key in options.keys() & known[1]})
    if not quant.active:
        raise LowvitError("quantize needs wbits, abits or both.")
    for message in quant.without_effect().values():
        log.warning("%s", message)
    _check_convertible(model)
    images, device = _gather(model, calibration, quant, effort), next(model.parameters()).device
    if device.type == "mps":
        log.warning("Calibrating on the CPU, because Apple's GPUs have no float64.")
        model.cpu()
    try:
        images = images.to(next(model.parameters()).device)
        with torch.autocast(images.device.type, enabled=False):
            calibrate(model, images, quant, effort)
        remember_input_size(model, images)
    finally:
        if device.type == "mps":
            model.to(device)
    return model
