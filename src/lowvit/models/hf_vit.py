"""timm's ViT, with the LayerNorm epsilon and the classifiers that Hugging Face models use."""

from functools import partial
from typing import Any

import torch
from timm.models import (
    VisionTransformer,
    VisionTransformerDistilled,
    build_model_with_cfg,
    generate_default_cfgs,
    register_model,
)
from torch import Tensor, nn


class _TokenAndMean(VisionTransformer):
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
_READOUTS = {"token": VisionTransformer, "distilled": VisionTransformerDistilled, "token_and_mean": _TokenAndMean}


@register_model
def lowvit_hf_vit(
    pretrained: bool = False, readout: str = "token", norm_eps: float = 1e-12, **kwargs: Any
) -> nn.Module:
    norm = partial(nn.LayerNorm, eps=norm_eps)
    return build_model_with_cfg(_READOUTS[readout], "lowvit_hf_vit", pretrained, norm_layer=norm, **kwargs)
