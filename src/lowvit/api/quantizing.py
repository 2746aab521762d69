"""The public ``quantize``, for a model in memory."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lowvit import devices
from lowvit.calibration.bits.fewest import FIRST_BITS
from lowvit.calibration.bits.int8 import Int8Judge
from lowvit.calibration.pipeline import FEWEST_TO_CHOOSE, CalibrationOptions, Effort, calibrate, in_chunks
from lowvit.console import log
from lowvit.errors import LowvitError, some, suggestion
from lowvit.models.card import remember_input_size
from lowvit.models.folders.adapters import merged
from lowvit.quant.finite import check_finite
from lowvit.quant.options import QuantOptions
from lowvit.quant.running import evaluating, outputs
from lowvit.quant.targets import Target
from lowvit.tasks.table import task_for
from lowvit.training.idle_options import changed, refused_options

Model = TypeVar("Model", bound=nn.Module)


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
    model: nn.Module, batches: Iterable[Any] | Tensor, quant: QuantOptions, options: CalibrationOptions, chooses: bool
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
            wanted += wanted // 3 * chooses
        if sum(map(len, taken)) >= wanted:
            break
    if not taken:
        raise LowvitError("The calibration data is empty. Pass a few batches of training images.")
    return torch.cat(taken)[:wanted].float()


@devices.true_float32()
@torch.no_grad()
def _judged_by_a_quarter(model: nn.Module, images: Tensor) -> tuple[Tensor, Int8Judge]:
    """The other images, and the judge."""
    if len(images) < FEWEST_TO_CHOOSE:
        raise LowvitError(f"Choosing the bits needs {FEWEST_TO_CHOOSE} images or more. Add some, or give bits=.")
    is_held = torch.arange(len(images)) % 4 == 3
    with evaluating(model):
        task = task_for(model, outputs(model, images[:1].clone()))
        return images[~is_held], Int8Judge(model, task, in_chunks(images[is_held]))


@torch.inference_mode(False)
def quantize(
    model: Model,
    wbits: int | None = None,
    abits: int | None = None,
    *,
    calibration: Iterable[Any] | Tensor,
    bits: float | None = None,
    calib: Effort | None = None,
    calib_images: int | None = None,
    override: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    target: Target | None = None,
    rotate: bool = True,
    mix: bool | None = None,
    **options: Any,
) -> Model:
    """Quantize ``model`` in place, calibrate it, and return it. Do this before building an optimizer or DDP.

    ``calibration`` yields normalised training images: tensors, ``(images, labels)`` pairs, or mappings with
    ``pixel_values``.

    ``bits`` is the mean size of the blocks' weights, which lowvit places. ``wbits`` and ``abits`` are uniform widths.
    With none of them, it takes the fewest bits that are as good as per-channel int8.

    ``calib`` is ranges, quick or thorough, on ``calib_images`` of them. ``override`` gives matching layers other
    widths, as in ``"blocks.0.*=w8a8"``, and ``exclude`` leaves them in float. ``target`` keeps to what the export
    format qdq or qonnx can hold. ``rotate`` spreads outliers, which changes what hooks inside a block see. ``mix``
    adds small transforms at run time. ``options`` are the other quantizer and calibration flags of ``lowvit train``.
    """
    options |= {"calib": calib, "calib_images": calib_images, "target": target, "rotate": rotate, "mix": mix}
    for key, patterns in ("override", override), ("exclude", exclude):
        options[key] = (patterns,) if isinstance(patterns, str) else tuple(patterns)
    known = [{field.name for field in fields(kind)} for kind in (QuantOptions, CalibrationOptions)]
    for key in options.keys() - known[0] - known[1]:
        raise LowvitError(f"quantize has no option {key!r}.{suggestion(key, known[0] | known[1])}")
    chooses = (wbits, abits, bits) == (None, None, None)
    others = {key: options[key] for key in options.keys() & known[0]}
    quant = QuantOptions(wbits, abits, FIRST_BITS if chooses else bits, **others)
    effort = CalibrationOptions(**{key: options[key] for key in options.keys() & known[1]})
    refused = refused_options(given := changed(quant))
    for name in filter(refused.__contains__, given):
        log.warning("%s", refused[name])
    _check_convertible(model := merged(model))
    images, device = _gather(model, calibration, quant, effort, chooses), next(model.parameters()).device
    if device.type == "mps":
        log.warning("Calibrating on the CPU, because Apple's GPUs have no float64.")
        model.cpu()
    try:
        images = images.to(next(model.parameters()).device)
        with torch.autocast(images.device.type, enabled=False):
            images, judge = _judged_by_a_quarter(model, images) if chooses else (images, None)
            calibrate(model, images, quant, effort, judge=judge)
        remember_input_size(model, images)
    finally:
        if device.type == "mps":
            model.to(device)
    return model
