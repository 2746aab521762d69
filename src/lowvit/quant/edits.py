"""Changes to a float model's modules that keep its outputs. A model file lists them, and loading repeats them."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.quant.attention import use_sdpa
from lowvit.quant.extending import extend

Edit = Literal["unfuse", "bias", "basis"]
Edits = dict[str, list[Edit]]  # by the name of the module
BASIS = "basis"  # the name under which a module holds the layer that rotates its output


def _linear(weight: Tensor, bias: Tensor | None, like: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    for name, values in ("weight", weight), ("bias", bias):
        if values is not None:
            setattr(layer, name, nn.Parameter(values.detach().clone().contiguous(), like.requires_grad))
    return layer


class MultiheadAttention(nn.MultiheadAttention):
    """torch's module as four linear layers around SDPA. Like SDPA, it does not give the attention weights."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint of what attn_mask holds
    ) -> tuple[Tensor, None]:
        def heads(layer: nn.Linear, x: Tensor) -> Tensor:
            return (
                layer(x if self.batch_first else x.transpose(0, 1)).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            )

        def additive(mask: Tensor) -> Tensor:
            return torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask

        q, k, v = heads(self.q_proj, query), heads(self.k_proj, key), heads(self.v_proj, value)
        mask = None
        if attn_mask is not None:
            mask = additive(attn_mask.unflatten(0, (-1, self.num_heads)) if attn_mask.ndim == 3 else attn_mask)
        if key_padding_mask is not None:
            padding = additive(key_padding_mask)[:, None, None]
            mask = padding if mask is None else mask + padding
        mixed = F.scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0)
        output = self.out_proj(mixed.transpose(1, 2).flatten(2))
        return output if self.batch_first else output.transpose(0, 1), None


class ConvTranspose2d(nn.ConvTranspose2d):
    """A transposed convolution whose patches do not overlap, as a linear layer on each pixel."""

    linear: nn.Linear

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        patches = self.linear(input.permute(0, 2, 3, 1)).unflatten(3, (-1, *self.kernel_size))
        return patches.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)


def _open_clip_attention(
    module: Any, forward: Callable, x: Tensor, k_x: Any = None, v_x: Any = None, attn_mask: Tensor | None = None
) -> Tensor:
    q, k, v = (
        layer(x if own is None else own).unflatten(2, (module.num_heads, -1)).transpose(1, 2)
        for layer, own in ((module.q_proj, x), (module.k_proj, k_x), (module.v_proj, v_x))
    )
    mask = attn_mask.unflatten(0, (len(x), -1)) if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
    mixed = F.scaled_dot_product_attention(
        module.ln_q(q), module.ln_k(k), v, mask, module.attn_drop.p * module.training
    )
    return module.out_drop(module.out_proj(module.ln_inner(mixed.transpose(1, 2).flatten(2))))


class Projection(nn.Module):
    """A linear layer in the place of a matrix that open_clip's tower multiplies by."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.linear = _linear(matrix.T, None, matrix)

    def __rmatmul__(self, x: Tensor) -> Tensor:
        return self.linear(x)


def _is_of_open_clip(module: nn.Module, name: str) -> bool:
    return (type(module).__module__, type(module).__name__) == ("open_clip.transformer", name)


def can_unfuse(module: Any) -> bool:
    if _is_of_open_clip(module, "Attention"):
        return module.logit_scale is None and module.head_scale is None and not hasattr(module, "q_proj")
    if _is_of_open_clip(module, "VisionTransformer"):
        return isinstance(module.proj, Tensor)
    if type(module) is nn.MultiheadAttention:
        return module.bias_k is None and not module.add_zero_attn
    if type(module) is nn.ConvTranspose2d:
        plain = module.padding == module.output_padding == (0, 0) and module.dilation == (1, 1) and module.groups == 1
        return plain and module.stride == module.kernel_size
    return False


def _unfuse(module: Any) -> None:
    if not can_unfuse(module):
        raise TypeError(f"{type(module).__name__} cannot be taken apart")
    if _is_of_open_clip(module, "VisionTransformer"):
        projection, replaced = Projection(module.proj), []
        del module.proj
        module.proj = projection
    elif isinstance(module, nn.ConvTranspose2d):
        bias = None if module.bias is None else module.bias.repeat_interleave(module.weight[0, 0].numel())
        module.linear = _linear(module.weight.flatten(1).T, bias, module.weight)
        replaced, module.__class__ = ["weight", "bias"], ConvTranspose2d
    else:
        apart = [f"{part}_proj_weight" for part in "qkv"]
        fused = module.in_proj_weight
        weights = [getattr(module, name) for name in apart] if fused is None else fused.chunk(3)
        biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
        for part, weight, bias in zip("qkv", weights, biases, strict=True):
            module.add_module(f"{part}_proj", _linear(weight, bias, module.out_proj.weight))
        # Without in_proj_bias, TransformerEncoderLayer calls this module instead of its own fused kernel.
        replaced = [*apart, "in_proj_weight", "in_proj_bias"]
        if isinstance(module, nn.MultiheadAttention):
            module.__class__ = MultiheadAttention
        else:
            extend(module, _open_clip_attention)
    for name in replaced:
        setattr(module, name, None)


def _add_bias(layer: Any) -> None:
    layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)), layer.weight.requires_grad)


def _through_basis(module: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    output, basis = forward(module, *args, **kwargs), getattr(module, BASIS)
    return basis(output) if isinstance(output, Tensor) else (basis(output[0]), *output[1:])


def _add_basis(module: nn.Module) -> None:
    """An identity layer after a LayerNorm, or after a block as wide as its first one."""
    norm, *_ = (inner.weight for inner in module.modules() if isinstance(inner, nn.LayerNorm))
    module.add_module(BASIS, _linear(torch.ones_like(norm).diag(), torch.zeros_like(norm), norm))
    extend(module, _through_basis)


_EDITS: dict[Edit, Callable[[nn.Module], None]] = {
    "unfuse": _unfuse,
    "bias": _add_bias,
    "basis": _add_basis,
}


def edit(module: nn.Module, kind: Edit) -> None:
    """Make the change, unless it has been made."""
    if kind not in (done := vars(module).get("edits_by_lowvit", [])):
        children = set(module.children())
        _EDITS[kind](module)
        vars(module)["edits_by_lowvit"] = [*done, kind]
        for added in set(module.children()) - children:
            added.train(module.training)


def edits_of(model: nn.Module) -> Edits:
    return {name: done for name, module in model.named_modules() if (done := vars(module).get("edits_by_lowvit"))}


def apply_edits(model: nn.Module, edits: Edits) -> None:
    if edits:
        use_sdpa(model)  # so that an added bias is read
    for name, kinds in edits.items():
        for kind in kinds:
            edit(model.get_submodule(name), kind)
