"""Calibration from start to end."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from lowvit import devices
from lowvit.calibration.bits.fewest import best_of, next_bits
from lowvit.calibration.bits.placing import Placer, StepPlacer, WidthPlacer
from lowvit.calibration.confidence import restore_confidence
from lowvit.calibration.fitting import fit_ranges, fit_to_float, is_refitted
from lowvit.calibration.planning import is_placed, plan_for, unfuse
from lowvit.calibration.ranges import has_outlier_tokens
from lowvit.calibration.store import BlockStore
from lowvit.calibration.transforms.folding import Trials
from lowvit.calibration.transforms.head_rotation import rotate_attentions
from lowvit.calibration.transforms.mixers import (
    MixerParameters,
    choose_mixers,
    edge_layers,
    is_wide,
    layers_to_mix,
    pixel_mixers,
)
from lowvit.calibration.transforms.scaling import even_out_channels
from lowvit.calibration.transforms.statistics import Statistics, gather
from lowvit.calibration.transforms.stream_rotation import rotate_streams
from lowvit.calibration.tuning import tune
from lowvit.calibration.views import hold_out
from lowvit.console import log
from lowvit.errors import LowvitError, check_range, some
from lowvit.models.structure.deriving import Structure, structure_of
from lowvit.quant.attention import QAttention, use_sdpa
from lowvit.quant.basis.float_basis import keep_float_basis, rotated
from lowvit.quant.basis.rotations import rotations_of
from lowvit.quant.convert import Plan, apply_plan, coverage
from lowvit.quant.edits import apply_edits, edits_of
from lowvit.quant.layers import quantized_weights
from lowvit.quant.mixing import Mixer
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import MAX_BITS, Quantizer
from lowvit.quant.running import evaluating, outputs
from lowvit.tasks.table import task_for
from lowvit.tasks.task import Task

Effort = Literal["ranges", "quick", "thorough"]
Judge = Callable[[nn.Module], float]  # the share of the allowed error that a model uses
FEWEST_TO_CHOOSE = 8  # images, among which some judge the bits
_TRIALS = "trials.state"
_LOW = 6  # bits


def scaled(images: int, pixels: int, most: int) -> int:
    """As many images of ``pixels`` as take the time of ``images`` at 224 pixels."""
    return min(max(images * 224**2 // pixels, 16), most)


@dataclass(frozen=True)
class CalibrationOptions:
    calib: Effort | None = None
    """ranges only fits steps; quick also refits each layer to the float model; thorough then trains the weights and
    steps toward its final features. Default: ranges for a classifier at 7 bits or more, otherwise quick."""
    calib_images: int | None = None
    """Training images to calibrate on. Default at 224 pixels: 32 for ranges, 192 with --bits, otherwise 256. Up to
    1024 smaller ones."""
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
        wide = min(quant.wbits or 8, quant.abits or 8) >= 7 and not (quant.override or quant.bits)
        # Small errors seldom change a top class, but they do move a box.
        return self.calib or ("ranges" if wide and task.classifies else "quick")

    def images(self, quant: QuantOptions, task: Task, pixels: int) -> int:
        at_224 = 32 if self.effort(quant, task) == "ranges" else 192 if quant.bits else 256
        return self.calib_images or scaled(at_224, pixels, 1024)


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
    is_low = quant.abits and (quant.bits or min(quant.wbits or 8, quant.abits) <= _LOW)
    pays = options.rotate and is_low and quant.learn_widths == "none"
    return layers if pays and all(is_wide(model.get_submodule(name)) for name in layers) else []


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
    mixers: dict[str, MixerParameters]
    centres_values: bool

    def convert(self, model: nn.Module) -> None:
        """Give the float ``model`` that this was made from these weights, and quantizers that are not yet fitted."""
        mixings = {name: chosen.mixing for name, chosen in self.mixers.items()}
        quant = self.quant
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
        chunks = in_chunks(fitted if self.task.classifies or will_train else images)
        fit_to_float(model, self.reference, self.structure, chunks, self.task, store)
        restore_confidence(model, self.reference, in_chunks(held_out), self.task)

    def placer(self, model: nn.Module, images: Tensor, store: BlockStore | None) -> Placer:
        """Of a converted model in evaluation mode."""
        placed = {name for name in quantized_weights(model) if is_placed(name, self.quant)}
        chunks = in_chunks(images)
        chunks = chunks if len(chunks) >= 4 else [chunk for chunk in images.tensor_split(4) if len(chunk)]
        given = model, placed, self.structure, chunks, self.task, store
        return StepPlacer(*given) if self.quant.is_coded else WidthPlacer(self.quant.whole_widths, *given)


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
    rotates = options.rotate and not keeps_basis
    if quant.input_steps == "auto" and quant.abits and not quant.is_static:
        cannot_rotate = options.rotate and all(stream.obstacle for stream in structure.streams)
        if cannot_rotate and quant.abits == MAX_BITS and not quant.target and options.effort(quant, task) != "ranges":
            quant = replace(quant, input_steps="all")
        elif mixes_low_bits or (quant.bits and not quant.target):
            quant = replace(quant, input_steps="token")
        elif has_outlier_tokens(trials.model, torch.cat(chunks[:2])[:8], plan):
            log.warning("A few tokens are far larger than the rest, so some inputs get a step for each token.")
            quant = replace(quant, input_steps="token")
    is_rotated = rotates and rotate_streams(trials, structure, _first(chunks, 16 if quant.bits else 32), seed)
    mixers = {}
    if quant.bits and options.mix is not False and quant.target != "qonnx":
        edges = plan_for(trials.model, structure_of(trials.model, images), quant)
        mixed, mixers = mixed + edge_layers(trials.model, edges), pixel_mixers(trials.model, edges, images)
    measured = _first(chunks, 32 if quant.bits else 64)  # its rounding makes up for what a transform misses
    found = gather(trials.model, structure, measured, task, mixed) if rotates or mixed else Statistics()
    if rotates:
        rotate_attentions(trials, structure, found, seed)
    trials.report()
    mixers |= choose_mixers(trials.model, found, seed)
    is_rotated |= keeps_basis and any(not stream.obstacle for stream in structure.streams)
    if options.rotate and not is_rotated and options.mix is not False:
        mixers = even_out_channels(trials.model, plan_for(trials.model, structure, quant), _first(chunks, 32)) | mixers
    return Transformed(trials.model, structure_of(trials.model, images), task, quant, mixers, mixes_low_bits)


def rough(model: nn.Module, images: Tensor, quant: QuantOptions) -> nn.Module:
    """A copy with the same operators as the calibrated model will have, made in a moment."""
    quant = replace(quant, input_steps="tensor")
    start = transformed(model, images[:1], quant, CalibrationOptions(rotate=False, mix=False))
    start.convert(model := copy.deepcopy(model).eval())
    return model


def _fewest_bits(placer: Placer, judge: Judge, store: BlockStore | None) -> tuple[float, nn.Module]:
    trials, kept = (store and store.read(_TRIALS)) or {}, {}
    shares: dict[float, float] = {float(bits): share for bits, share in trials.items()}
    while (bits := next_bits(shares, placer.forecast)) is not None:
        kept[bits] = placer.at(bits)
        shares[bits] = judge(kept[bits])
        log.warning("At %g bits, the error is %d%% of what is allowed.", bits, math.ceil(100 * min(shares[bits], 1e6)))
        kept = {bits: model for bits, model in kept.items() if bits == best_of(shares)}
        devices.return_freed_memory()
        if store:
            store.write(_TRIALS, {str(bits): share for bits, share in shares.items()})
    if shares[bits := best_of(shares)] > 1:
        log.warning("No size passes. Taking %g bits, past which more gain little.", bits)
    return bits, kept[bits] if kept else placer.at(bits)


def _adopt(model: nn.Module, placed: nn.Module, but_refitted: bool) -> None:
    """Give ``model`` all that its copy was given. Layers that are about to be refitted take only their steps."""
    state, sources = placed.state_dict(), quantized_weights(placed)
    for name, (layer, own) in quantized_weights(model).items():
        theirs, quantizer = sources[name]
        layer.plan, own.spec, own.is_placed = theirs.plan, quantizer.spec, quantizer.is_placed
        if but_refitted and is_refitted(layer):
            state |= dict(layer.named_parameters(name, recurse=False))
    model.load_state_dict(state)


class Calibration(NamedTuple):
    reference: nn.Module  # a float copy in the same basis
    bits: float | None  # that were placed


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
    judge: Judge | None = None,
) -> Calibration:
    """Convert and calibrate the float ``model`` in place. With a ``judge``, it gets the fewest bits that pass.

    ``keeps_basis`` is for a model that has been through this before, and must stay comparable to that float copy.
    """
    start, bits = transformed(model, images, quant, options, seed, keeps_basis), quant.bits
    start.convert(model)
    # Placed bits are refitted only to make up for narrow activations.
    refits = options.effort(quant, start.task) != "ranges" and not (bits and (quant.abits or 8) > _LOW)
    with evaluating(model):
        if bits:
            placer = start.placer(model, images, store)
            bits, placed = _fewest_bits(placer, judge, store) if judge else (bits, placer.at(bits))
            _adopt(model, placed, but_refitted=refits)
            del placer, placed
        elif not refits:
            fit_ranges(model, in_chunks(images), start.task)
        if refits:
            start.refit(model, images, seed, store, will_train=options.calib == "thorough")
        if options.calib == "thorough":
            train_weights(model, start.reference, images, options.calib_steps, seed, store)
    devices.return_freed_memory()
    log.warning("%s", coverage(model))
    for kind, reason in ("constant", "do not depend on the images"), ("bias", "only give attention its biases"):
        if left := [product.module for product in start.structure.products if product.kind == kind]:
            log.warning("Left in float, because they %s: %s.", reason, some(left, 2))
    keep_float_basis(model)
    return Calibration(keep_float_basis(start.reference), bits)
