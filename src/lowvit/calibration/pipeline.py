"""Calibration from start to end, and the public ``quantize``."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from lowvit import devices
from lowvit.calibration.confidence import restore_confidence
from lowvit.calibration.fitting import fit_ranges, fit_to_float
from lowvit.calibration.head_rotation import rotate_attentions
from lowvit.calibration.mixers import Chosen, choose_mixers, is_wide, layers_to_mix
from lowvit.calibration.planning import plan_for, unfuse
from lowvit.calibration.ranges import has_outlier_tokens
from lowvit.calibration.scaling import even_out_channels
from lowvit.calibration.statistics import Statistics, gather
from lowvit.calibration.store import BlockStore
from lowvit.calibration.stream_rotation import rotate_streams
from lowvit.calibration.transforms import Trials
from lowvit.calibration.tuning import tune
from lowvit.calibration.views import hold_out
from lowvit.console import log
from lowvit.errors import LowvitError, check_range, some, suggestion
from lowvit.models.card import remember_input_size
from lowvit.models.structure.deriving import Structure, structure_of
from lowvit.quant.attention import QAttention, use_sdpa
from lowvit.quant.bases import rotations_of
from lowvit.quant.convert import Plan, apply_plan, coverage
from lowvit.quant.edits import apply_edits, edits_of
from lowvit.quant.finite import check_finite
from lowvit.quant.float_basis import keep_float_basis, rotated
from lowvit.quant.mixing import Mixer
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import Quantizer
from lowvit.quant.running import evaluating, outputs
from lowvit.quant.targets import Target
from lowvit.tasks.table import task_for
from lowvit.tasks.task import Task

Model = TypeVar("Model", bound=nn.Module)
Effort = Literal["ranges", "quick", "thorough"]
_LOW = 6  # bits


@dataclass(frozen=True)
class CalibrationOptions:
    calib: Effort | None = None
    """ranges only fits steps; quick also refits each layer to the float model; thorough then trains the weights and
    steps toward its final features. Default: ranges for a classifier at 7 bits or more, otherwise quick."""
    calib_images: int | None = None
    """Training images to calibrate on. Default at 224 pixels: 32 for ranges, otherwise 256. Up to 1024 smaller ones."""
    calib_steps: int = 100
    """Optimizer steps of thorough calibration, for each block that the model has."""
    rotate: bool = True
    """Spread outliers with rotations that fold into the weights."""
    mix: bool | None = None
    """Transform at run time the inputs that no rotation reaches, which keeps more accuracy and takes a little longer.
    Default: with --rotate, at fixed widths of 6 bits or fewer, if all blocks have 384 channels or more."""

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


def _mixed_layers(
    model: nn.Module, structure: Structure, plan: Plan, quant: QuantOptions, options: CalibrationOptions
) -> list[str]:
    layers = layers_to_mix(model, structure, plan, options.rotate)
    if quant.target == "qonnx":
        if options.mix:
            raise LowvitError("--target qonnx cannot hold --mix. Give only one of them.")
        return []
    if options.mix is not None:
        return layers if options.mix else []
    # Learned widths keep to a budget of BitOps, of which mixers would take a large part.
    pays = (
        options.rotate and quant.abits and min(quant.wbits or 8, quant.abits) <= _LOW and quant.learn_widths == "none"
    )
    return layers if pays and all(is_wide(model.get_submodule(name)) for name in layers) else []


def _transform(
    trials: Trials, structure: Structure, chunks: list[Tensor], task: Task, mixed: list[str], rotate: bool, seed: int
) -> tuple[dict[str, Chosen], bool]:
    """Fold rotations into the model of ``trials``. Returns the mixers, and whether any stream is rotated."""
    is_rotated = rotate and rotate_streams(trials, structure, _first(chunks, 32), seed)
    found = gather(trials.model, structure, _first(chunks, 64), task, mixed) if rotate or mixed else Statistics()
    if rotate:
        rotate_attentions(trials, structure, found, seed)
    trials.report()
    return choose_mixers(trials.model, found, seed), is_rotated


@devices.true_float32()
@devices.when_memory_runs_out("calibrating", "Lower --calib-images.")
@torch.no_grad()
def train_weights(
    model: nn.Module, reference: nn.Module, images: Tensor, steps: int, seed: int = 0, store: BlockStore | None = None
) -> None:
    """What thorough calibration adds to a calibrated ``model``, with ``steps`` for each of its blocks."""
    with evaluating(model), evaluating(reference):
        task, batch = task_for(reference, outputs(reference, images[:1].clone())), len(in_chunks(images)[0])
        blocks = structure_of(reference, images).blocks
        tune(model, reference, blocks, images, batch, task, steps * max(len(blocks), 1), seed, store)


@dataclass(frozen=True)
class Transformed:
    """A float model in the basis that suits quantization. Models of any weight widths can be fitted to it."""

    reference: nn.Module
    structure: Structure
    task: Task
    quant: QuantOptions  # with the input steps chosen
    mixers: dict[str, Chosen]
    centres_values: bool

    def convert(self, model: nn.Module, override: Iterable[str] = ()) -> None:
        """Give the float ``model`` that this was made from these weights, and quantizers that are not yet fitted."""
        quant = replace(self.quant, override=(*self.quant.override, *override))
        mixings = {name: chosen.mixing for name, chosen in self.mixers.items()}
        plan = plan_for(self.reference, self.structure, quant, mixings=mixings, centres_values=self.centres_values)
        use_sdpa(model)
        apply_edits(model, edits_of(self.reference))
        rotations_of(self.reference).mark(model)
        model.load_state_dict(self.reference.state_dict())
        apply_plan(model, plan)
        for name, chosen in self.mixers.items():
            chosen.install(model.get_submodule(name))
        for module in model.modules():  # what was added takes the mode of what holds it
            for child in module.children():
                if isinstance(child, Quantizer | QAttention | Mixer):
                    child.train(module.training)

    @devices.true_float32()
    def refit(
        self, model: nn.Module, images: Tensor, seed: int, store: BlockStore | None, will_train: bool = False
    ) -> None:
        """Quick calibration, of a converted model in evaluation mode."""
        fitted, held_out = hold_out(images, seed)
        chunks = in_chunks(fitted if self.task.reads_labels or will_train else images)
        fit_to_float(model, self.reference, self.structure, chunks, self.task, store)
        restore_confidence(model, self.reference, in_chunks(held_out), self.task)


@devices.true_float32()
@rotated()
def transformed(
    model: nn.Module,
    images: Tensor,
    quant: QuantOptions,
    options: CalibrationOptions,
    seed: int = 0,
    keeps_basis: bool = False,
) -> Transformed:
    """Leaves ``model`` as it is."""
    chunks = in_chunks(images)
    keeps_basis |= bool(rotations_of(model).modules)
    trials = Trials(copy.deepcopy(model).eval(), chunks[0][:4])
    unfuse(trials.model, quant)
    structure, task = structure_of(trials.model, images), task_for(model, trials.expected)
    plan = plan_for(trials.model, structure, quant, may_gain_bases=options.rotate and not keeps_basis, tells_idle=True)
    mixed = _mixed_layers(trials.model, structure, plan, quant, options)
    mixes_low_bits = bool(mixed) and (quant.abits or 8) <= _LOW
    if quant.input_steps == "auto" and quant.abits and not quant.target:
        if mixes_low_bits:
            quant = replace(quant, input_steps="token")
        elif has_outlier_tokens(trials.model, torch.cat(chunks[:2])[:8], plan):
            log.warning("A few tokens are far larger than the rest, so some inputs get a step for each token.")
            quant = replace(quant, input_steps="token")
    mixers, is_rotated = _transform(trials, structure, chunks, task, mixed, options.rotate and not keeps_basis, seed)
    is_rotated |= keeps_basis and any(not stream.obstacle for stream in structure.streams)
    if options.rotate and not is_rotated and options.mix is not False:
        mixers = even_out_channels(trials.model, plan, _first(chunks, 32)) | mixers
    return Transformed(trials.model, structure_of(trials.model, images), task, quant, mixers, mixes_low_bits)


def tell_coverage(model: nn.Module, structure: Structure) -> None:
    log.warning("%s", coverage(model))
    if constants := [product.module for product in structure.products if product.kind == "constant"]:
        log.warning("Left in float, because they do not depend on the images: %s.", some(constants, 2))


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
    keeps_basis: bool = False,
) -> nn.Module:
    """Convert and calibrate the float ``model`` in place. Returns a float copy in the same basis.

    ``keeps_basis`` is for a model that has been through this before, and must stay comparable to that float copy.
    """
    start = transformed(model, images, quant, options, seed, keeps_basis)
    start.convert(model)
    with evaluating(model):
        if options.effort(quant, start.task) == "ranges":
            fit_ranges(model, in_chunks(images), start.task)
        else:
            start.refit(model, images, seed, store, will_train=options.calib == "thorough")
        if options.calib == "thorough":
            train_weights(model, start.reference, images, options.calib_steps, seed, store)
    devices.return_freed_memory()
    tell_coverage(model, start.structure)
    keep_float_basis(model)
    return keep_float_basis(start.reference)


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
