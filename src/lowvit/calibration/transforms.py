"""Changes of basis that spread outliers over all channels, and leave the model's outputs as they were.

They fold into the weights. Where a stream meets something that cannot absorb one, a linear layer is added to undo it.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.console import log
from lowvit.errors import some
from lowvit.models.structure.deriving import Structure
from lowvit.models.structure.products import Attention
from lowvit.models.structure.streams import Norm, Stream
from lowvit.models.structure.trace import Rows
from lowvit.quant.edits import BASIS, edit
from lowvit.quant.running import Outputs, hooked, outputs

_TOLERANCE = 1e-4  # of each output's largest value


def _orthogonal(size: int, generator: torch.Generator) -> Tensor:
    q, r = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=torch.float64))
    return q * r.diagonal().sign()


def _mean_keeping_rotation(size: int, generator: torch.Generator) -> Tensor:
    """A random rotation that fixes the all-ones vector, and so commutes with a LayerNorm without its affine."""
    ones = torch.ones(size, 1, dtype=torch.float64)
    rest = torch.linalg.qr(ones, mode="complete").Q[:, 1:]
    return ones @ ones.T / size + rest @ _orthogonal(size - 1, generator) @ rest.T


def _multiply(tensor: Tensor | None, matrix: Tensor, axis: int) -> None:
    """Replace each vector along ``axis`` by ``vector @ matrix``."""
    if tensor is not None:
        tensor.copy_((tensor.double().movedim(axis, -1) @ matrix.to(tensor.device)).movedim(-1, axis))


def _inputs(layer: Any, width: int) -> Tensor:
    """A view of the weight with ``width`` input channels last. A layer may read several vectors side by side."""
    return layer.weight.movedim(1, -1) if layer.weight.ndim > 2 else layer.weight.view(len(layer.weight), -1, width)


def _add_to_bias(layer: Any, shift: Tensor) -> None:
    """Have the layer give what it would with ``shift`` added to its input."""
    if layer.bias is None:
        edit(layer, "bias")
    layer.bias += (_inputs(layer, len(shift)).double() @ shift.double()).flatten(1).sum(1).float()


def _fold_affine(norm: Any, readers: list[Any], padded: bool = False) -> None:
    for reader in readers:
        if norm.bias is not None and not padded:
            _add_to_bias(reader, norm.bias)
        _inputs(reader, len(norm.weight)).mul_(norm.weight)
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
        _multiply(None if norm.bias is None else norm.bias.view(-1, stream.width), rotation, 1)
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
        _multiply(_inputs(reader, stream.width), rotation, -1)
    for writer in writers:
        _multiply(writer.weight, rotation, 0)
        _multiply(writer.bias, rotation, 0)
    for key in stream.embeddings:
        _multiply(stored[key], rotation, max(i for i, size in enumerate(stored[key].shape) if size == stream.width))


def _means(
    model: nn.Module, chunks: list[Tensor], measure: dict[nn.Module, Callable[[Tensor], Tensor]]
) -> dict[nn.Module, Tensor]:
    """For each module, the mean over tokens of what ``measure`` sums from its outputs."""
    sums: dict[nn.Module, Any] = dict.fromkeys(measure, 0)
    counts = dict.fromkeys(measure, 0)

    def add(module: nn.Module, args: Any, output: Tensor) -> None:
        sums[module] += measure[module](output.flatten(0, -2)).double()
        counts[module] += output[..., 0].numel()

    with hooked(measure, after=add):
        for chunk in chunks:
            outputs(model, chunk)
    return {module: sums[module] / counts[module] for module in measure}


def centre_norms(model: nn.Module, norms: list[Norm], chunks: list[Tensor]) -> None:
    """What all tokens share need not pass through a quantizer."""
    readers: dict[Any, list[nn.Module]] = {
        model.get_submodule(norm.name): [model.get_submodule(name) for name in norm.readers] for norm in norms
    }
    suits = [n for n, layers in readers.items() if n.bias is not None and all(isinstance(r, nn.Linear) for r in layers)]
    for norm, mean in _means(model, chunks, dict.fromkeys(suits, lambda tokens: tokens.sum(0))).items():
        norm.get_parameter("bias").sub_(mean.float())
        for reader in readers[norm]:
            _add_to_bias(reader, mean)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values**exponent) @ vectors.T


def _balance(left: Tensor, right: Tensor, generator: torch.Generator) -> Tensor:
    """A basis ``A`` in which ``x @ A`` and ``y @ inv(A).T`` have one covariance, with no channel standing out.

    Given the covariances of x and y, that leaves the least quantization noise in their dot product.
    """
    eye = torch.eye(len(left), dtype=torch.float64)
    left, right = (c / c.diagonal().mean().clamp_min(1e-30) + 0.01 * eye for c in (left.cpu(), right.cpu()))
    root, inverse_root = _power(left, 0.5), _power(left, -0.5)
    basis = _power(inverse_root @ _power(root @ right @ root, 0.5) @ inverse_root, 0.5)
    return basis @ _orthogonal(len(left), generator)


class _Operand:
    """The rows of a layer that give q, k or v."""

    def __init__(self, model: nn.Module, rows: Rows, attention: Attention, moments: dict[nn.Module, Tensor]) -> None:
        layer: Any = model.get_submodule(rows.layer)
        run, heads = slice(rows.start, rows.start + attention.width), attention.heads
        self.weight = layer.weight[run].unflatten(0, (heads, -1))
        self.bias: Any = None if layer.bias is None else layer.bias[run].view(heads, -1)
        own = moments[layer][rows.start // (attention.width // heads) :][:heads]
        self.mean, self.square = own[:, -1], own[:, :-1].clone()

    def centre(self) -> None:
        self.bias -= self.mean.float()
        # A little is left, or rounding could make the covariance of a constant negative.
        floor = 1e-8 * self.mean.square().mean(1, keepdim=True)
        self.square.sub_(self.mean[:, :, None] * self.mean[:, None, :]).diagonal(0, 1, 2).add_(floor)

    def rebase(self, head: int, basis: Tensor) -> None:
        _multiply(self.weight[head], basis, 0)
        _multiply(None if self.bias is None else self.bias[head], basis, 0)


def _head_sums(size: int, tokens: Tensor) -> Tensor:
    """(heads, size + 1, size): the sum of outer products, and then the plain sum."""
    x = tokens.double().unflatten(1, (-1, size)).transpose(0, 1)  # an operand may be all but constant
    return torch.cat([x.mT @ x, x.sum(1, keepdim=True)], 1)


def rotate_heads(
    model: nn.Module, attentions: list[Attention], chunks: list[Tensor], generator: torch.Generator
) -> None:
    """Within each head, centre k and v, and change the basis of q against k and of v against the projection."""
    sizes = {rows.layer: a.width // a.heads for a in attentions for rows in (a.q, a.k, a.v) if rows}
    moments = _means(model, chunks, {model.get_submodule(name): partial(_head_sums, n) for name, n in sizes.items()})
    for attention in attentions:
        q, k, v = (
            rows and _Operand(model, rows, attention, moments) for rows in (attention.q, attention.k, attention.v)
        )
        projection: Any = model.get_submodule(attention.projection) if attention.projection else None
        # The softmax ignores a shift common to all keys, and passes on one common to all values.
        if q and k and k.bias is not None:
            k.centre()
        if v and projection and v.bias is not None:
            v.centre()
            _add_to_bias(projection, v.mean.flatten())
        for head in range(attention.heads):
            if q and k:
                basis = _balance(q.square[head], k.square[head], generator)
                q.rebase(head, basis)
                k.rebase(head, basis.inverse().T)
            if v and projection:
                columns = projection.weight.unflatten(1, (attention.heads, -1))[:, head]
                basis = _balance(v.square[head], columns.double().T @ columns.double(), generator)
                v.rebase(head, basis)
                _multiply(columns, basis.inverse().T, 1)


class _Trials:
    """Tries each transform on a copy of the model, and keeps that if its outputs stay the same."""

    def __init__(self, model: nn.Module, probe: Tensor) -> None:
        self.model, self.probe = model, probe
        self.expected: Outputs = outputs(model, probe)
        self.skipped: dict[tuple[str, str], list[str]] = {}

    def skip(self, what: str, where: str, reason: str) -> None:
        self.skipped.setdefault((what, reason), []).append(where)

    def attempt(self, what: str, where: str, transform: Callable[[nn.Module], None]) -> bool:
        trial = copy.deepcopy(self.model)
        try:
            transform(trial)
            found = outputs(trial, self.probe)
        except RuntimeError as error:
            if "shape" not in str(error) and "size" not in str(error):
                raise
            self.skip(what, where, "its channels are not where they were expected")
            return False
        for name, expected in self.expected.items():
            change, size = (found[name].float() - expected.float()).abs().max(), expected.float().abs().max()
            if not change <= _TOLERANCE * size:
                self.skip(what, where, f"{name} of up to {size:.2g} would change by {change:.1e}")
                return False
        self.model = trial
        return True


@torch.no_grad()
def remove_outliers(model: nn.Module, structure: Structure, chunks: list[Tensor], seed: int) -> tuple[nn.Module, bool]:
    """A copy of ``model`` after each transform that suits it, and whether a stream was rotated. Others are named."""
    trials, generator = _Trials(model, chunks[0][:4]), torch.Generator().manual_seed(seed)
    norms, is_rotated = [], False
    if not structure.streams:
        trials.skip("residual stream", "this model", "it has no list of attention blocks")
    for stream in structure.streams:
        if stream.obstacle:
            trials.skip("residual stream", stream.blocks[0], stream.obstacle)
        elif trials.attempt(
            "residual stream", stream.blocks[0], partial(rotate_stream, stream=stream, generator=generator)
        ):
            is_rotated = True
            norms += [norm for norm in stream.norms if norm.in_block and not norm.padded]
    if norms:
        trials.attempt("means of the norms", "this model", partial(centre_norms, norms=norms, chunks=chunks))

    for name, attention in structure.attentions.items():
        if not (attention.q and attention.k):
            trials.skip("queries and keys", name, "they do not come straight from a linear layer")
        if not (attention.v and attention.projection):
            trials.skip("values", name, "they do not pass straight from one linear layer to another")
    if suited := [a for a in structure.attentions.values() if (a.q and a.k) or (a.v and a.projection)]:
        generator.manual_seed(seed)
        trials.attempt("attention heads", "this model", lambda trial: rotate_heads(trial, suited, chunks, generator))
    for (what, reason), places in trials.skipped.items():
        log.warning("Not rotating the %s of %s: %s.", what, some(places, 2), reason)
    return trials.model, is_rotated
