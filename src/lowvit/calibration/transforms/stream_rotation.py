"""Rotate each residual stream, which spreads its outliers over all channels.

Where a stream meets something that cannot absorb the rotation, a linear layer is added to undo it.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.transforms.folding import Trials, add_to_bias, input_channels, multiply
from lowvit.models.structure.deriving import Structure
from lowvit.models.structure.streams import Norm, Stream
from lowvit.quant.basis.rotations import Basis, Boundary, boundary_of, expect_readers, mark, mean_keeping_rotation
from lowvit.quant.blocks import within
from lowvit.quant.edits import BASIS, edit
from lowvit.quant.running import hooked, outputs

_LEAST_SCALE = 1e-4  # of a norm's largest


def _fold_affine(norm: Any, readers: list[Any], padded: bool = False) -> None:
    for reader in readers:
        if norm.bias is not None and not padded:
            add_to_bias(reader, norm.bias)
        input_channels(reader, len(norm.weight)).mul_(norm.weight)
    if norm.bias is not None:  # in a reader's bias, it would reach the padding too
        norm.bias.copy_(norm.bias / norm.weight if padded else torch.zeros_like(norm.bias))
    norm.weight.fill_(1)


def _fold_layer_scale(gamma: Tensor, writer: Any) -> None:
    size = gamma.square().mean().sqrt().clamp_min(1e-12)  # stays outside, so the weights keep their magnitude
    writer.weight.movedim(0, -1).mul_(gamma / size)
    if writer.bias is not None:
        writer.bias.mul_(gamma / size)
    gamma.fill_(size)


def _basis_after(module: nn.Module) -> nn.Module:
    edit(module, "basis")
    return module.get_submodule(BASIS)


def _after_norm(basis: Basis, norm: Any, padded: bool) -> Basis:
    """The basis of its output, once its readers have taken over its affine."""
    least = _LEAST_SCALE * norm.weight.abs().max().clamp_min(1e-12)  # since the way back divides by it
    scale = norm.weight.abs().clamp_min(least).copysign(norm.weight)
    shift = torch.zeros_like(scale) if padded or norm.bias is None else norm.bias
    scales, shifts = (tuple(float(f"{value:.6g}") for value in part.tolist()) for part in (scale, shift))
    return replace(basis, scale=scales, shift=shifts)


def _mark_boundaries(model: nn.Module, stream: Stream, basis: Basis) -> None:
    """Where the stream passes from one module to the next."""

    def outside(names: Iterable[str]) -> list[str]:
        return [name for name in names if not any(within(name, block) for block in stream.blocks)]

    readers = [*stream.blocks, *outside([*stream.readers, *(norm.name for norm in stream.norms)])]
    writers = [*stream.blocks[: -1 if stream.leaves_bare else None], *outside(stream.writers), *stream.entries]
    for side, names in ("reads", readers), ("writes", writers):
        for name in names:
            mark(model.get_submodule(name), **{side: basis})
    for path, _, key in (key.rpartition(".") for key in outside(stream.embeddings)):
        owner = model.get_submodule(path)
        mark(owner, tensors=(boundary_of(owner) or Boundary()).tensors | {key: basis})
    for described in stream.norms:
        norm: Any = model.get_submodule(described.name)
        if not described.in_block and described.readers and len(norm.weight) == stream.width:
            mark(norm, writes=(after := _after_norm(basis, norm, described.padded)))
            for name in described.readers:
                mark(model.get_submodule(name), reads=after)
            expect_readers(model, described.readers)


def rotate_stream(model: nn.Module, stream: Stream, seed: int, widths: tuple[int, ...]) -> None:
    """``widths`` are those of the streams that were tried before it, and its own."""
    rotation, stored = mean_keeping_rotation(seed, widths), model.state_dict()
    _mark_boundaries(
        model, stream, Basis(seed, widths, (round(rotation[0, 0].item(), 6), round(rotation[0, 1].item(), 6)))
    )
    readers: list[Any] = [model.get_submodule(name) for name in stream.readers]
    writers: list[Any] = [model.get_submodule(name) for name in stream.writers]
    for described in stream.norms:
        norm: Any = model.get_submodule(described.name)
        own = [model.get_submodule(name) for name in described.readers] or [_basis_after(norm)]
        _fold_affine(norm, own, described.padded)
        multiply(None if norm.bias is None else norm.bias.view(-1, stream.width), rotation, 1)
        readers += own
    if stream.leaves_bare:
        readers.append(_basis_after(model.get_submodule(stream.blocks[-1])))
    for name in stream.entries:
        writers.append(_basis_after(model.get_submodule(name)))
        _fold_affine(model.get_submodule(name), writers[-1:])
    for name, scale in stream.writers.items():
        if scale:
            _fold_layer_scale(stored[scale], model.get_submodule(name))
    for reader in readers:
        multiply(input_channels(reader, stream.width), rotation, -1)
    for writer in writers:
        multiply(writer.weight, rotation, 0)
        multiply(writer.bias, rotation, 0)
    for key in stream.embeddings:
        multiply(stored[key], rotation, max(i for i, size in enumerate(stored[key].shape) if size == stream.width))


def _can_centre(model: nn.Module, norm: Norm) -> bool:
    is_read_by_linears = all(isinstance(model.get_submodule(name), nn.Linear) for name in norm.readers)
    return is_read_by_linears and not norm.padded and model.get_submodule(norm.name).bias is not None


def centre_norms(model: nn.Module, norms: list[Norm], chunks: list[Tensor]) -> None:
    """What all tokens share need not pass through a quantizer."""
    suited = {model.get_submodule(norm.name): norm for norm in norms if _can_centre(model, norm)}
    sums: dict[nn.Module, Any] = dict.fromkeys(suited, 0)
    counts = dict.fromkeys(suited, 0)

    def add(module: nn.Module, args: Any, output: Tensor) -> None:
        sums[module] += output.flatten(0, -2).sum(0).double()
        counts[module] += output[..., 0].numel()

    with hooked(suited, after=add):
        for chunk in chunks:
            outputs(model, chunk)
    for module, norm in suited.items():
        mean = sums[module] / counts[module]
        module.get_parameter("bias").sub_(mean.float())
        for name in norm.readers:
            add_to_bias(model.get_submodule(name), mean)


def rotate_streams(trials: Trials, structure: Structure, chunks: list[Tensor], seed: int) -> bool:
    """Whether any could be rotated."""
    norms, is_rotated, widths = [], False, list[int]()
    if not structure.streams:
        trials.skip("residual stream", "this model", "it has no list of attention blocks")
    for stream in structure.streams:
        if stream.obstacle:
            trials.skip("residual stream", stream.blocks[0], stream.obstacle)
            continue
        widths.append(stream.width)
        rotate = partial(rotate_stream, stream=stream, seed=seed, widths=tuple(widths))
        if trials.attempt("residual stream", stream.blocks[0], rotate, with_twin=True):
            is_rotated = True
            norms += [norm for norm in stream.norms if norm.in_block]
    if norms:
        trials.attempt("means of the norms", "this model", partial(centre_norms, norms=norms, chunks=chunks))
    return is_rotated
