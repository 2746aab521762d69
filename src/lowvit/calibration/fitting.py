"""The loop of calibration. For each part of a model: take its inputs, run the passes, move on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.importance import Importance
from lowvit.calibration.ranges import RangeFit, fit_weight
from lowvit.calibration.refitting import WeightFit
from lowvit.calibration.replay import Replay, StopForward
from lowvit.calibration.rounding.curvature import has_plain_windows, is_patch_embedding
from lowvit.calibration.store import BlockStore
from lowvit.console import log, track
from lowvit.devices import return_freed_memory
from lowvit.models.structure.deriving import Structure
from lowvit.quant.blocks import within
from lowvit.quant.layers import QConv2d, Weighted, activation_readers, quantized_weights
from lowvit.quant.quantizer import Quantizer, set_enabled
from lowvit.quant.running import hooked, outputs
from lowvit.tasks.task import Task

CALIBRATING = "Calibrating"
_RANGE_CHUNKS = 16  # that fit the steps while weights are refitted: one or two numbers need no more
_LEAST_GAIN = 1e-3  # a weaker branch would need huge weights to correct the stream


def is_refitted(layer: nn.Module) -> bool:
    if isinstance(layer, QConv2d) and (is_patch_embedding(layer) or not has_plain_windows(layer)):
        return False  # a patch embedding has no errors before it to undo
    return isinstance(layer, Weighted) and layer.weight_quantizer is not None and not layer.weight_quantizer.spec.binary


def _fit_weight_ranges(model: nn.Module, skipped: Callable[[nn.Module], bool] = lambda layer: False) -> None:
    for layer, quantizer in quantized_weights(model).values():
        if not skipped(layer):
            fit_weight(quantizer, layer.weight)
            quantizer.enabled = True


def _fit_activations(
    part: nn.Module, run: Callable[[int], Any], chunks: int, importance: Importance, until: nn.Module | None = None
) -> None:
    """Fit the quantizers that are still off, up to the input of ``until``.

    Each is first fitted to one chunk and switched on, so that those after it see its errors.
    """
    watched = {module: quantizer for module, quantizer in activation_readers(part).items() if not quantizer.enabled}
    fits: dict[Quantizer, RangeFit] = {}
    seen: set[Quantizer] = set()  # in this chunk

    def reach(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if (quantizer := watched.get(module)) and quantizer not in seen:
            seen.add(quantizer)
            x = module.mixed(args[0]) if isinstance(module, Weighted) else args[0]
            weights = importance.tokens(quantizer, index, x) * importance.channels(quantizer, x)
            fits.setdefault(quantizer, RangeFit(quantizer, chunks)).add(x, weights)
            if not quantizer.enabled:
                fits[quantizer].fit()
                quantizer.enabled = True
        if module is until or len(seen) == len(watched):
            raise StopForward

    with hooked({*watched, *([until] if until else [])}, before=reach):
        for index in range(chunks if watched else 0):
            seen.clear()
            run(index)
            if not fits:
                break
    for fit in fits.values() if chunks > 1 else ():
        fit.fit()


@torch.no_grad()
def fit_ranges(model: nn.Module, chunks: list[Tensor], task: Task) -> None:
    """Fit the steps of a converted model in one pass, leaving its weights alone."""
    set_enabled(model, False)
    importance = Importance(model, chunks, task, dict.fromkeys(activation_readers(model).values(), len(chunks)))
    _fit_weight_ranges(model)
    progress = track(chunks, CALIBRATING, len(chunks), "batches")

    def run(index: int) -> None:
        try:
            outputs(model, next(progress).clone())
        except StopForward:
            return

    _fit_activations(model, run, len(chunks), importance)


class _Refitter:
    """Steps a converted model and its float ``reference`` through their parts, side by side."""

    def __init__(
        self, model: nn.Module, reference: nn.Module, structure: Structure, chunks: list[Tensor], task: Task
    ) -> None:
        self.model, self.reference, self.structure, self.chunks = model, reference, structure, chunks
        self.range_chunks = min(len(chunks), _RANGE_CHUNKS)
        watched: dict[nn.Module, int] = dict.fromkeys(activation_readers(model).values(), self.range_chunks)
        whole = [m for m in model.modules() if isinstance(m, nn.Linear) and is_refitted(m)]
        self.importance = Importance(model, chunks, task, watched, whole)
        self.ours, self.theirs = (Replay(each, structure.parts, chunks) for each in (model, reference))

    def _stream_before(self, layer: str, part: str) -> tuple[str, float] | None:
        """The norm that reads the stream to which ``layer`` then adds, and the gain with which it does."""
        branch = self.structure.branches.get(layer)
        if not branch or not within(branch.norm, part):
            return None
        gains = self.reference.state_dict()[branch.scale].unique() if branch.scale else torch.ones(1)
        return (branch.norm, gains.item()) if len(gains) == 1 and gains.abs() > _LEAST_GAIN else None

    @staticmethod
    def _inputs(replay: Replay, index: int, names: list[str]) -> list[Tensor]:
        """Of the modules with these ``names``, which run in that order."""
        seen: dict[nn.Module, Tensor] = {}

        def keep(module: nn.Module, args: tuple) -> None:
            seen.setdefault(module, args[0].clone())
            if len(seen) == len(names):
                raise StopForward

        with hooked(map(replay.model.get_submodule, names), before=keep):
            replay.run(index)
        return list(seen.values())

    def _targets(self, index: int, norms: list[str], layer: str, finish: bool) -> list[Tensor]:
        """In the float model, the inputs of ``norms`` and then the output of ``layer``."""
        seen: dict[nn.Module, Tensor] = {}

        def keep_input(norm: nn.Module, args: tuple) -> None:
            seen.setdefault(norm, args[0].clone())

        def keep_output(module: nn.Module, args: tuple, output: Tensor) -> None:
            seen.setdefault(module, output.clone())
            if not finish:
                raise StopForward

        module = self.reference.get_submodule
        with hooked(map(module, norms), before=keep_input), hooked([module(layer)], after=keep_output):
            self.theirs.finish(index) if finish else self.theirs.run(index)
        return list(seen.values())

    def _refit(self, name: str, is_last: bool) -> None:
        part = self.structure.parts[self.ours.place]
        layer: Any = self.model.get_submodule(name)
        norm, gain = (not part.is_shared and self._stream_before(name, part.name)) or (None, 1.0)
        fit, norms = WeightFit(layer, sum(map(len, self.chunks))), [norm] if norm else []
        for index, chunk in enumerate(self.chunks):
            *our_stream, x = self._inputs(self.ours, index, [*norms, name])
            wanted = None
            if not part.is_shared:  # undoing the errors before one use would harm the others
                *their_stream, wanted = self._targets(index, norms, name, finish=is_last)
                if norm:  # a branch should also undo the error that the stream already has
                    wanted += (their_stream[0] - our_stream[0]).reshape(wanted.shape) / gain
            importance = None if isinstance(layer, QConv2d) else self.importance.tempered(layer, index, x)
            fit.add(x, wanted, importance, len(chunk))
        return_freed_memory()
        fit.fit(self.importance.take_feedback(layer))

    def next_part(self) -> None:
        return_freed_memory()
        self.ours.next_part()
        self.theirs.next_part()

    def fit_part(self) -> None:
        part, module = self.structure.parts[self.ours.place], self.ours.module
        inside = [p.module for p in self.structure.products if p.kind == "layer" and within(p.module, part.name)]
        off = {name for name, (_, quantizer) in quantized_weights(self.model).items() if not quantizer.enabled}
        layers = [name for name in inside if name in off and is_refitted(self.model.get_submodule(name))]
        for name in layers:
            _fit_activations(module, self.ours.run, self.range_chunks, self.importance, self.model.get_submodule(name))
            self._refit(name, is_last=name == layers[-1])
        _fit_activations(module, self.ours.run, self.range_chunks, self.importance)


@torch.no_grad()
def fit_to_float(
    model: nn.Module,
    reference: nn.Module,
    structure: Structure,
    chunks: list[Tensor],
    task: Task,
    store: BlockStore | None = None,
) -> None:
    """Fit steps and weights so that each layer gives what it does in ``reference``."""
    set_enabled(model, False)
    names = dict.fromkeys(part.name for part in structure.parts)
    finished = {name: state for name in names if store and (state := store.read(name)) is not None}
    refitter = None if len(finished) == len(names) else _Refitter(model, reference, structure, chunks, task)
    _fit_weight_ranges(model, skipped=is_refitted)
    for name, state in finished.items():
        model.get_submodule(name).load_state_dict(state)
        set_enabled(model.get_submodule(name), True)
    if finished:
        done = len(finished.keys() & structure.blocks)
        log.warning("Continuing a calibration that had finished %d of %d blocks.", done, len(structure.blocks))
    if refitter is None:
        return
    for part in track(structure.parts, CALIBRATING, len(structure.parts), "parts"):
        refitter.next_part()
        if part.name not in finished:
            refitter.fit_part()
            finished[part.name] = model.get_submodule(part.name).state_dict()
            if store:
                store.write(part.name, finished[part.name])
