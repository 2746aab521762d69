"""Changes of basis that spread outliers over all channels. They fold into the weights, so the model computes the
same function, with the same architecture, at no cost."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.console import log
from lowvit.quant.trace import hooked, output_tensor

_TOLERANCE = 1e-4  # of the largest output


class _Unfit(Exception):
    """The architecture does not have the structure that a transform needs."""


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


def _fold_affine(norm: nn.LayerNorm, readers: list[nn.Linear]) -> None:
    if not readers or any(reader.bias is None for reader in readers):
        raise _Unfit("a layer after a LayerNorm is missing or has no bias")
    for reader in readers:
        pooled = reader.weight.view(reader.out_features, -1, len(norm.weight))  # a classifier may read several vectors
        if norm.bias is not None:
            reader.bias.add_((pooled.double() @ norm.bias.double()).sum(1))
        pooled.mul_(norm.weight)
    norm.reset_parameters()


def _fold_layer_scale(scale: nn.Module, writer: nn.Linear) -> None:
    if (gamma := getattr(scale, "gamma", None)) is not None:
        size = gamma.square().mean().sqrt().clamp_min(1e-12)  # stays outside, so the weights keep their magnitude
        writer.weight.mul_((gamma / size)[:, None])
        if writer.bias is not None:
            writer.bias.mul_(gamma / size)
        gamma.fill_(size)


def rotate_stream(model: Any, images: Tensor, generator: torch.Generator) -> None:
    """Rotate the residual stream of a model laid out like timm's VisionTransformer."""
    try:
        pairs = [p for b in model.blocks for p in ((b.norm1, [b.attn.qkv]), (b.norm2, [b.mlp.fc1]))]
        scaled = [p for b in model.blocks for p in ((b.ls1, b.attn.proj), (b.ls2, b.mlp.fc2))]
        last = model.norm if isinstance(model.fc_norm, nn.Identity) else model.fc_norm
        heads = [head for head in (model.head, getattr(model, "head_dist", None)) if isinstance(head, nn.Linear)]
        stem = model.patch_embed.proj
    except (AttributeError, TypeError):
        raise _Unfit("it is not laid out like a plain ViT") from None
    if not all(isinstance(norm, nn.LayerNorm) and norm.weight is not None for norm, _ in [*pairs, (last, heads)]):
        raise _Unfit("its norms are not LayerNorms")
    width = stem.out_channels
    rotation = _mean_keeping_rotation(width, generator)
    for norm, readers in [*pairs, (last, heads)]:
        _fold_affine(norm, readers)
        for reader in readers:
            _multiply(reader.weight.view(reader.out_features, -1, width), rotation, 2)
    for scale, writer in scaled:
        _fold_layer_scale(scale, writer)
    for writer in [stem, *(writer for _, writer in scaled)]:
        _multiply(writer.weight, rotation, 0)
        _multiply(writer.bias, rotation, 0)
    for name in "cls_token", "dist_token", "reg_token", "pos_embed":
        _multiply(getattr(model, name, None), rotation, -1)

    means: dict[nn.Module, Tensor] = {}
    with hooked([norm for norm, _ in pairs], after=lambda m, _, y: means.update({m: y.flatten(0, -2).mean(0)})):
        model(images)
    for norm, (reader,) in pairs:  # what all tokens share need not pass through a quantizer
        if norm.bias is not None:
            norm.bias -= means[norm]
            reader.bias += (reader.weight.double() @ means[norm].double()).float()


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


def rotate_heads(model: nn.Module, images: Tensor, generator: torch.Generator) -> None:
    """Within each head, centre k and v, and change the basis of q against k and of v against the projection."""
    attentions: dict[nn.Module, Any] = {
        m.get_submodule("qkv"): m
        for m in model.modules()
        if hasattr(m, "num_heads") and all(isinstance(getattr(m, n, None), nn.Linear) for n in ("qkv", "proj"))
    }
    if not attentions:
        raise _Unfit("it has no attention module with qkv and proj layers")
    moments: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def observe(qkv: nn.Module, args: Any, output: Tensor) -> None:
        x = output.flatten(0, -2).unflatten(1, (3, attentions[qkv].num_heads, -1)).permute(1, 2, 0, 3)
        moments[qkv] = x.mean(2).double(), (x.mT @ x).double() / x.shape[2]  # (3, heads, d) and (3, heads, d, d)

    with hooked(attentions, after=observe):
        model(images)
    for qkv, (mean, square) in moments.items():
        attention = attentions[qkv]
        proj, heads = attention.proj, attention.num_heads
        rows = attention.qkv.weight.unflatten(0, (3, heads, -1))
        bias = None if attention.qkv.bias is None else attention.qkv.bias.view(3, heads, -1)
        columns = proj.weight.unflatten(1, (heads, -1))
        if bias is not None and proj.bias is not None:
            # The softmax ignores a shift common to all keys, and passes on one common to all values.
            bias[1:] -= mean[1:].float()
            proj.bias += (proj.weight.double() @ mean[2].flatten()).float()
            square[1:] -= mean[1:, :, :, None] * mean[1:, :, None, :]
        for head in range(heads):
            reader = columns[:, head].double()
            qk = _balance(square[0, head], square[1, head], generator)
            vo = _balance(square[2, head], reader.T @ reader, generator)
            for part, basis in enumerate((qk, qk.inverse().T, vo)):
                _multiply(rows[part, head], basis, 0)
                _multiply(None if bias is None else bias[part, head], basis, 0)
            _multiply(columns[:, head], vo.inverse().T, 1)


TRANSFORMS: dict[str, Callable[[Any, Tensor, torch.Generator], None]] = {
    "residual stream": rotate_stream,
    "attention heads": rotate_heads,
}


@torch.no_grad()
def remove_outliers(model: nn.Module, images: Tensor, seed: int) -> None:
    """Apply each transform that leaves the output of the float ``model`` as it was, and name those that do not."""
    probe = images[:4]
    for name, transform in TRANSFORMS.items():
        before, expected = copy.deepcopy(model.state_dict()), output_tensor(model(probe))
        try:
            transform(model, images[:32], torch.Generator().manual_seed(seed))
            change, size = (output_tensor(model(probe)) - expected).abs().max().item(), expected.abs().max().item()
            if not change <= _TOLERANCE * size:
                raise _Unfit(f"outputs of up to {size:.2g} would change by {change:.1e}")
        except _Unfit as reason:
            model.load_state_dict(before)
            log.warning("Not rotating the %s of this model: %s.", name, reason)
