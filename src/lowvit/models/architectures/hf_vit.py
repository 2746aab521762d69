"""The ViT, DeiT and DINOv2 of transformers as timm's ViT, whose fused qkv is faster and whose names never change."""

import math
import re
from functools import partial
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import (
    VisionTransformer,
    VisionTransformerDistilled,
    build_model_with_cfg,
    generate_default_cfgs,
    register_model,
)
from torch import Tensor, nn

from lowvit.errors import LowvitError
from lowvit.models.architectures.transformers_models import class_names, task_name
from lowvit.models.card import Card, Preprocessing
from lowvit.models.folders.processors import pair
from lowvit.models.limits import check_attention
from lowvit.quant.running import LOGITS, POOLED, TOKENS, Outputs

_CLASSES = re.compile(r"(ViT|DeiT|Dinov2)(Model|ForImageClassification(WithTeacher)?)")
_RENAMES = [
    (r"^(vit|deit|dinov2)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.", ""),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"attention\.o_proj", "attn.proj"),
    (r"attention\.", "attn."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
    (r"^pooler\.dense", "pooler"),
    (r"^distillation_classifier", "head_dist"),
    (r"^(cls_)?classifier", "head"),
]
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu"} | dict.fromkeys(
    ["gelu_new", "gelu_pytorch_tanh"], "gelu_tanh"
)


class _Token(VisionTransformer):
    """Without a classifier, it has the outputs of transformers' encoder."""

    def __init__(self, pooler: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pooler = nn.Linear(self.embed_dim, pooler) if pooler else None

    def named_outputs(self, images: Tensor) -> Outputs:
        if self.num_classes:
            return {LOGITS: self(images)}
        tokens = self.forward_features(images)
        return {TOKENS: tokens, POOLED: self.forward_head(tokens)}

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if self.num_classes:
            return super().forward_head(x, pre_logits)
        return x[:, 0] if self.pooler is None else self.pooler(x[:, 0]).tanh()


class _TokenAndMean(_Token):
    """DINOv2's classifier, which reads the class token beside the mean of the patch tokens."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reset_classifier(self.num_classes)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(2 * self.embed_dim, num_classes) if num_classes else nn.Identity()

    def pool(self, x: Tensor, pool_type: str | None = None) -> Tensor:
        return torch.cat([x[:, 0], x[:, self.num_prefix_tokens :].mean(1)], dim=1)


default_cfgs = generate_default_cfgs({"lowvit_hf_vit": {"fixed_input_size": True}})
_READOUTS = {"token": _Token, "distilled": VisionTransformerDistilled, "token_and_mean": _TokenAndMean}


@register_model
def lowvit_hf_vit(
    pretrained: bool = False, readout: str = "token", norm_eps: float = 1e-12, **kwargs: Any
) -> nn.Module:
    norm = partial(nn.LayerNorm, eps=norm_eps)
    return build_model_with_cfg(_READOUTS[readout], "lowvit_hf_vit", pretrained, norm_layer=norm, **kwargs)


def join_qkv(weights: dict[str, Tensor], names: tuple[str, str, str]) -> dict[str, Tensor]:
    """Stack separate q, k and v layers, called ``names``, into timm's ``qkv``."""
    joined = dict(weights)
    for key in weights:
        for kind in "weight", "bias":
            prefix = key.removesuffix(f".{names[0]}.{kind}")
            parts = [f"{prefix}.{name}.{kind}" for name in names]
            if all(part in joined for part in parts):
                joined[f"{prefix}.qkv.{kind}"] = torch.cat([joined.pop(part) for part in parts])
    return joined


def fits(model: Any) -> bool:
    config = model.config
    if not _CLASSES.fullmatch(type(model).__name__) or getattr(config, "use_swiglu_ffn", False):
        return False
    return config.hidden_act in _ACTIVATIONS and getattr(config, "pooler_act", "tanh") == "tanh"


def as_timm(model: Any, preprocessing: Preprocessing) -> tuple[Card, dict[str, Tensor]]:
    """The card and the weights of the same model in timm's code."""
    config, weights = model.config, {}
    for key, tensor in model.state_dict().items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        weights[key] = tensor
    weights = join_qkv(weights, ("q_proj", "k_proj", "v_proj"))
    weights.pop("mask_token", None)  # for pre-training
    width, patch, prefix = config.hidden_size, pair(config.patch_size), 2 if config.model_type == "deit" else 1
    grids = [[a // b for a, b in zip(s, patch, strict=True)] for s in (preprocessing.size, pair(config.image_size))]
    if not all(grids[0]):
        raise LowvitError(
            f"--img-size {min(preprocessing.size)} is smaller than the model's patches of {patch[0]} pixels."
        )
    check_attention(*[math.prod(grids[0])] * 2)
    # Resampled as transformers does it.
    weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], grids[0], grids[1], prefix, antialias=False)
    (classes, ids), is_dinov2 = class_names(model), config.model_type == "dinov2"
    args = {
        "img_size": preprocessing.size,
        "patch_size": patch,
        "embed_dim": width,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        # timm truncates width * ratio, so aim for the middle of the integer.
        "mlp_ratio": config.mlp_ratio if is_dinov2 else (config.intermediate_size + 0.5) / width,
        "qkv_bias": config.qkv_bias,
        "act_layer": _ACTIVATIONS[config.hidden_act],
        "norm_eps": config.layer_norm_eps,
        "num_classes": len(classes),
    }
    if is_dinov2:
        args |= {"readout": "token_and_mean", "init_values": 1.0}
    elif "head_dist.weight" in weights:
        args["readout"] = "distilled"
    elif "dist_token" in weights:  # present, but no classifier reads it
        args["reg_tokens"], weights["reg_token"] = 1, weights.pop("dist_token")
    if config.num_channels != 3:
        args["in_chans"] = config.num_channels
    if "pooler.weight" in weights:
        args["pooler"] = len(weights["pooler.weight"])
    return Card("lowvit_hf_vit", preprocessing, classes, ids, args, task_name(model)), weights
