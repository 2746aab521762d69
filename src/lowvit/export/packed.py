"""The packed file: weight codes at their true width, or entropy-coded. docs/formats.md describes it byte by byte."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lowvit import seals
from lowvit.checkpoint.container import ModelFile, model_header, write_file
from lowvit.errors import LowvitError
from lowvit.export import coding
from lowvit.models.build import load_weights
from lowvit.models.card import Card
from lowvit.ops.cpu.weight import drop_floats
from lowvit.quant.entropy import as_codes, is_coded, tables_for
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import Quantizer, WeightQuantizer, quantizers

FORMAT = "packed"
KIND = seals.Kind("a packed file", rb'(?s)\A.{0,100}\\"format\\":\\"packed\\"')
_FREQUENCIES, _STREAM, _TABLES = "coded.frequencies", "coded.stream", ".tables"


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


def _encoded(matrices: dict[str, Tensor]) -> dict[str, Tensor]:
    """The int8 ``matrices`` in one stream, in the order of their names."""
    matrices = dict(sorted(matrices.items()))
    tables = {name: tables_for(codes).to(torch.uint8) for name, codes in matrices.items()}
    each = torch.cat([tables[name].repeat_interleave(codes.shape[1]) for name, codes in matrices.items()])
    found = coding.encode(torch.cat([codes.flatten() for codes in matrices.values()]).numpy(), each.numpy())
    parts = {_FREQUENCIES: found.tables, _STREAM: found.stream}
    stored = {name: torch.from_numpy(words.view(np.uint8)) for name, words in parts.items()}
    return stored | {name + _TABLES: own for name, own in tables.items()}


def _decoded(stored: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Takes what ``_encoded`` gave out of ``stored``. The matrices have their shapes in the ``model``."""
    names = sorted(key.removesuffix(_TABLES) for key in stored if key.endswith(_TABLES))
    if not names:
        return {}
    shapes = [model.get_parameter(name).shape for name in names]
    tables = [stored.pop(name + _TABLES) for name in names]
    each = torch.cat(
        [own.repeat_interleave(shape.numel() // len(own)) for own, shape in zip(tables, shapes, strict=True)]
    )
    frequencies, stream = (stored.pop(name).numpy().view("<u2") for name in (_FREQUENCIES, _STREAM))
    parts = torch.from_numpy(coding.decode(frequencies, stream, each.numpy())).split(
        [shape.numel() for shape in shapes]
    )
    return {name: part.view(shape) for name, part, shape in zip(names, parts, shapes, strict=True)}


@torch.no_grad()
def write_packed(path: Path, model: nn.Module, card: Card | None) -> None:
    tensors, coded = _float_tensors(model), {}
    for key, tensor in list(tensors.items()) if is_coded(model) else ():
        if isinstance(tensor, nn.Parameter) and (found := as_codes(tensor.detach().cpu().numpy())):
            coded[key], tensors[f"{key}.step"] = map(torch.from_numpy, found)
            del tensors[key]
    for name, quantizer in quantizers(model).items():
        stem = name.removesuffix("_quantizer")
        tensors[f"{stem}.step"] = quantizer.step()
        if (offset := quantizer.offset()) is not None:
            tensors[f"{stem}.offset"] = offset
        if quantizer.width is not None:
            tensors[f"{stem}.bits"] = quantizer.bits().reshape(len(quantizer.width), -1)[:, 0].to(torch.uint8)
    for name, (layer, quantizer) in quantized_weights(model).items():
        codes, grid = quantizer.codes(layer.weight), quantizer.grid(layer.weight)
        tensors[f"{name}.weight.step"] = grid.step.reshape(quantizer.spec.groups, -1)[:, 0]
        if quantizer.spec.coded:
            coded[f"{name}.weight"] = codes.flatten(1).to("cpu", torch.int8)
            continue
        values = ((codes + 1) / 2 if quantizer.spec.binary else codes - grid.lo).flatten(1).to(torch.uint8)
        tensors[f"{name}.weight.codes"] = torch.from_numpy(pack(values.cpu().numpy(), _row_widths(quantizer, codes)))
    write_file(path, model_header(model, card, FORMAT), tensors | (_encoded(coded) if coded else {}))


def _unpacked(weight: Tensor, quantizer: WeightQuantizer, stream: Tensor) -> Tensor:
    values = unpack(stream.numpy(), _row_widths(quantizer, weight), weight[0].numel())
    stored = torch.from_numpy(values).to(weight).reshape(weight.shape)
    return 2 * stored - 1 if quantizer.spec.binary else stored + quantizer.grid(weight).lo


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
        coded = _decoded(rest, model)
        for name, (layer, quantizer) in quantized_weights(model).items():
            key, weight = f"{name}.weight", layer.weight
            codes = coded.pop(key) if quantizer.spec.coded else _unpacked(weight, quantizer, rest.pop(f"{key}.codes"))
            weight.copy_(codes.to(weight) * quantizer.align(file.tensors[f"{key}.step"].to(weight), weight))
        for key, codes in coded.items():
            rest[key] = codes * rest.pop(f"{key}.step").view(*codes.shape[:-1], 1)
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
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
            drop_floats(layer)
    return model
