"""Rotate each residual stream, which spreads its outliers over all channels.

Where a stream meets something that cannot absorb the rotation, a linear layer is added to undo it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.transforms import Trials, add_to_bias, input_channels, multiply, orthogonal
from lowvit.models.structure.deriving import Structure
from lowvit.models.structure.streams import Norm, Stream
from lowvit.quant.edits import BASIS, edit
from lowvit.quant.running import hooked, outputs


def _mean_keeping_rotation(size: int, generator: torch.Generator) -> Tensor:
    """A random rotation that fixes the all-ones vector, and so commutes with a LayerNorm without its affine."""
    ones = torch.ones(size, 1, dtype=torch.float64)
    rest = torch.linalg.qr(ones, mode="complete").Q[:, 1:]
    return ones @ ones.T / size + rest @ orthogonal(size - 1, generator) @ rest.T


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


def rotate_stream(model: nn.Module, stream: Stream, generator: torch.Generator) -> None:
    rotation, stored = _mean_keeping_rotation(stream.width, generator), model.state_dict()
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
    norms, is_rotated, generator = [], False, torch.Generator().manual_seed(seed)
    if not structure.streams:
        trials.skip("residual stream", "this model", "it has no list of attention blocks")
    for stream in structure.streams:
        if stream.obstacle:
            trials.skip("residual stream", stream.blocks[0], stream.obstacle)
        elif trials.attempt(
            "residual stream", stream.blocks[0], partial(rotate_stream, stream=stream, generator=generator)
        ):
            is_rotated = True
            norms += [norm for norm in stream.norms if norm.in_block]
    if norms:
        trials.attempt("means of the norms", "this model", partial(centre_norms, norms=norms, chunks=chunks))
    return is_rotated
