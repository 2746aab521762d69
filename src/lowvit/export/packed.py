"""The packed file: weight codes at their true width. docs/formats.md describes it byte by byte."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lowvit import seals
from lowvit.checkpoint.container import ModelFile, model_header, write_file
from lowvit.errors import LowvitError
from lowvit.models.build import load_weights
from lowvit.models.card import Card
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import Quantizer, WeightQuantizer, quantizers

FORMAT = "packed"
KIND = seals.Kind("a packed file", rb'(?s)\A.{0,100}\\"format\\":\\"packed\\"')


def _used(widths: np.ndarray, columns: int) -> np.ndarray:
    return np.broadcast_to(np.arange(8) < widths[:, None, None], (len(widths), columns, 8))


def pack(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The low ``widths[row]`` bits of each uint8 in ``values`` (rows, columns), as one little-endian bit stream."""
    bits = np.unpackbits(values[..., None], axis=-1, bitorder="little")
    return np.packbits(bits[_used(widths, values.shape[1])], bitorder="little")


def unpack(stream: np.ndarray, widths: np.ndarray, columns: int) -> np.ndarray:
    count = int(widths.sum()) * columns
    if len(stream) != (count + 7) // 8:
        raise ValueError(f"{len(stream)} bytes cannot hold {count} bits")
    bits = np.zeros((len(widths), columns, 8), np.uint8)
    bits[_used(widths, columns)] = np.unpackbits(stream, count=count, bitorder="little")
    return np.packbits(bits, axis=-1, bitorder="little")[..., 0]


def _row_widths(quantizer: Quantizer, weight: Tensor) -> np.ndarray:
    return quantizer.align(quantizer.bits(), weight).flatten().long().cpu().numpy()


def _float_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each tensor that is neither a quantized weight nor part of a quantizer, under the first of its names."""
    seen = {id(layer.weight) for layer, _ in quantized_weights(model).values()}
    seen |= {id(t) for q in quantizers(model).values() for t in q.state_dict(keep_vars=True).values()}
    tensors = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            tensors[key] = tensor
    return tensors


@torch.no_grad()
def write_packed(path: Path, model: nn.Module, card: Card | None) -> None:
    tensors = _float_tensors(model)
    for name, quantizer in quantizers(model).items():
        stem = name.removesuffix("_quantizer")
        tensors[f"{stem}.step"] = quantizer.step()
        if (offset := quantizer.offset()) is not None:
            tensors[f"{stem}.offset"] = offset
        if quantizer.width is not None:
            tensors[f"{stem}.bits"] = quantizer.bits().reshape(len(quantizer.width), -1)[:, 0].to(torch.uint8)
    for name, (layer, quantizer) in quantized_weights(model).items():
        codes, grid = quantizer.codes(layer.weight), quantizer.grid(layer.weight)
        values = ((codes + 1) / 2 if quantizer.spec.binary else codes - grid.lo).flatten(1).to(torch.uint8)
        tensors[f"{name}.weight.codes"] = torch.from_numpy(pack(values.cpu().numpy(), _row_widths(quantizer, codes)))
        tensors[f"{name}.weight.step"] = grid.step.reshape(quantizer.spec.groups, -1)[:, 0]
    write_file(path, model_header(model, card, FORMAT), tensors)


def _restore_weight(weight: Tensor, quantizer: WeightQuantizer, stream: Tensor, step: Tensor) -> None:
    values = unpack(stream.numpy(), _row_widths(quantizer, weight), weight[0].numel())
    stored = torch.from_numpy(values).to(weight).reshape(weight.shape)
    codes = 2 * stored - 1 if quantizer.spec.binary else stored + quantizer.grid(weight).lo
    weight.copy_(codes * quantizer.align(step.to(weight), weight))


@torch.no_grad()
def read_packed(file: ModelFile, into: nn.Module | None = None) -> nn.Module:
    """A model whose weights lie exactly on their codes. Unless it is ``into``, it holds no floats for them yet."""
    model, rest = file.skeleton(into), dict(file.tensors)
    try:
        for name, quantizer in quantizers(model).items():
            stem = name.removesuffix("_quantizer")
            if quantizer.width is not None:
                quantizer.width.copy_(rest.pop(f"{stem}.bits"))
            quantizer.assign(rest.pop(f"{stem}.step"), rest.pop(f"{stem}.offset") if quantizer.spec.offset else None)
        for name, (layer, quantizer) in quantized_weights(model).items():
            stream = rest.pop(f"{name}.weight.codes")
            _restore_weight(layer.weight, quantizer, stream, file.tensors[f"{name}.weight.step"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise LowvitError(f"{file.path} is damaged ({type(error).__name__}: {error}). Export it again.") from error
    floats = _float_tensors(model)
    first = {id(tensor): key for key, tensor in floats.items()}
    weights = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in first:
            weights[key] = tensor
        elif first[id(tensor)] in rest:
            weights[key] = rest[first[id(tensor)]]
    load_weights(model, rest | weights, file.path)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer, _ in quantized_weights(model).values():
        if into is None and uses[id(layer.weight)] == 1:
            layer.keep_only_codes()
    return model
