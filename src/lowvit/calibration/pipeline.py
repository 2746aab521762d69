"""Calibration from start to end, and the public ``quantize``."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from lowvit import devices
from lowvit.calibration.importance import Importance, measure
from lowvit.calibration.ranges import fit_activation, fit_weight, has_outlier_tokens
from lowvit.calibration.reconstruction import reconstruct
from lowvit.calibration.rounding import round_weights
from lowvit.calibration.stream import FloatStream
from lowvit.calibration.transforms import remove_outliers
from lowvit.console import bar, log
from lowvit.errors import LowvitError, check_range, suggestion
from lowvit.quant.attention import QAttention
from lowvit.quant.convert import apply_plan, blocks_of, coverage, make_plan
from lowvit.quant.finite import check_finite
from lowvit.quant.layers import QLinear, Weighted, quantized_layers
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import Quantizer, WeightQuantizer, quantizers, set_enabled
from lowvit.quant.trace import evaluating, hooked

Model = TypeVar("Model", bound=nn.Module)
Effort = Literal["ranges", "quick", "thorough"]


class BlockStore(Protocol):
    """Keeps the state dict of each finished block, so that a stopped calibration can continue."""

    def read(self, name: str) -> dict[str, Tensor] | None: ...
    def write(self, name: str, block: dict[str, Tensor]) -> None: ...


@dataclass(frozen=True)
class CalibrationOptions:
    calib: Effort | None = None
    """ranges only fits steps; quick also refits each layer to the float model; thorough then trains each block's
    steps, norms and biases. Default: ranges at 7 bits or more, otherwise quick."""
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

    def effort(self, quant: QuantOptions) -> Effort:
        wide = min(quant.wbits or 8, quant.abits or 8) >= 7 and not quant.override
        return self.calib or ("ranges" if wide else "quick")

    def images(self, quant: QuantOptions, pixels: int) -> int:
        at_224 = 32 if self.effort(quant) == "ranges" else 256
        return self.calib_images or min(max(at_224 * 224**2 // pixels, 16), 1024)


@torch.no_grad()
def _fit(
    model: nn.Module,
    images: Tensor,
    importance: dict[nn.Module, Importance],
    stream: FloatStream | None,
    finished: Iterable[nn.Module] = (),
) -> None:
    """Fit each quantizer as one forward pass reaches it, so that it sees the errors of those before it.

    With a ``stream``, weights are adjusted too. ``finished`` blocks are only run.
    """
    layers = [layer for layer in quantized_layers(model).values() if isinstance(layer, Weighted)]
    activations = [q for q in quantizers(model).values() if not isinstance(q, WeightQuantizer)]
    pending: set[nn.Module] = {*layers, *activations} - {part for block in finished for part in block.modules()}

    def reach(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if module not in pending:
            return
        pending.remove(module)
        weights = importance.get(module)
        if isinstance(module, Quantizer):
            fit_activation(module, args[0], weights.elements() if weights else None)
            module.enabled = True
        elif isinstance(module, Weighted):
            if module.input_quantizer:
                reach(module.input_quantizer, args)
            if quantizer := module.weight_quantizer:
                quantizer.enabled = True
                if stream and weights and isinstance(module, QLinear) and not quantizer.spec.binary:
                    round_weights(module, args[0], stream.outputs.pop(module, None), weights.tempered())
                else:
                    fit_weight(quantizer, module.weight)
        progress.update()

    with bar("Calibrating", len(pending), "tensors") as progress, hooked(pending, before=reach):
        model(images)


def _weigh(model: nn.Module, images: Tensor) -> dict[nn.Module, Importance]:
    set_enabled(model, False)
    watched = [m for m in model.modules() if isinstance(m, Quantizer | QLinear) and type(m) is not WeightQuantizer]
    return measure(model, images, [*watched, *blocks_of(model).values()])


@devices.true_float32()
def fit_ranges(model: nn.Module, images: Tensor) -> None:
    """Fit the steps of a converted model, leaving its weights alone."""
    _fit(model, images, _weigh(model, images), stream=None)


def _fit_to_float(
    model: nn.Module, original: nn.Module, images: Tensor, steps: int, seed: int, store: BlockStore | None = None
) -> None:
    importance, stream = _weigh(model, images), FloatStream(model, original, images)
    names, finished = {block: name for name, block in blocks_of(model).items() if block in stream.twins}, set()
    for block, name in names.items():
        if store and (state := store.read(name)):
            block.load_state_dict(state)
            set_enabled(block, True)
            finished.add(block)
    if finished:
        log.warning("Continuing a calibration that had finished %d of %d blocks.", len(finished), len(names))

    def finish(block: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        if block in finished:
            return output
        if steps:
            output = reconstruct(block, (args, kwargs, output), stream.outputs[block], importance[block], steps, seed)
        if store:
            store.write(names[block], block.state_dict())
        return output

    with stream.following(finish):
        _fit(model, images, importance, stream, finished)


@devices.true_float32()
@devices.when_memory_runs_out("calibrating", "Lower --calib-images.")
def calibrate(
    model: nn.Module,
    images: Tensor,
    quant: QuantOptions,
    options: CalibrationOptions,
    seed: int = 0,
    store: BlockStore | None = None,
) -> nn.Module:
    """Convert and calibrate the float ``model`` in place. Returns a float copy in the same basis."""
    plan = make_plan(model, images[:2], quant)
    if quant.input_steps == "auto" and quant.abits and has_outlier_tokens(model, images, plan):
        log.warning("A few tokens are far larger than the rest, so some inputs get a step for each token.")
        plan = make_plan(model, images[:2], replace(quant, input_steps="token"))
    with evaluating(model):
        if options.rotate:
            remove_outliers(model, images, seed)
        original = copy.deepcopy(model)
        apply_plan(model, plan)
        if options.effort(quant) == "ranges":
            fit_ranges(model, images)
        else:
            steps = options.calib_steps if options.calib == "thorough" else 0
            _fit_to_float(model, original, images, steps, seed, store)
    for module in model.modules():  # what was added takes the mode of what holds it
        for child in module.children():
            if isinstance(child, Quantizer | QAttention):
                child.train(module.training)
    log.warning("%s", coverage(model))
    return original


def _gather(batches: Iterable[Any] | Tensor, quant: QuantOptions, options: CalibrationOptions) -> Tensor:
    taken: list[Tensor] = []
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        if isinstance(batch, Mapping):
            batch = batch.get("pixel_values")
        elif isinstance(batch, tuple | list):
            batch = batch[0]
        if not (isinstance(batch, Tensor) and batch.is_floating_point() and batch.ndim > 2):
            raise LowvitError("Calibration batches must be float tensors as the model takes them, or (images, labels).")
        taken.append(batch.detach())
        wanted = options.images(quant, batch[0, 0].numel())
        if sum(map(len, taken)) >= wanted:
            break
    if not taken:
        raise LowvitError("The calibration data is empty. Pass a few batches of training images.")
    return torch.cat(taken)[:wanted]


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
    check_finite(model, "the model")
    images, device = _gather(calibration, quant, effort), next(model.parameters()).device
    if device.type == "mps":
        log.warning("Calibrating on the CPU, because Apple's GPUs have no float64.")
        model.cpu()
    try:
        calibrate(model, images.to(next(model.parameters()).device), quant, effort)
    finally:
        if device.type == "mps":
            model.to(device)
    return model
