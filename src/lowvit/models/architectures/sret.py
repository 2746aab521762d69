"""SReT, the Sliced Recursive Transformer (Shen, Liu and Xing, arXiv 2111.05297), registered with timm."""

from functools import partial
from typing import Any

import torch
from timm.layers import Attention, DropPath, Mlp, get_act_layer, to_2tuple, trunc_normal_
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn
from torch.nn import functional as F

_DEPTHS = (2, 5, 3)  # distinct blocks in each stage
_SLICES = ((8, 2), (4, 1), (1, 1))  # in each stage, on a block's first and second use
_Norm = partial(nn.LayerNorm, eps=1e-6)
_CONFIG = {
    "interpolation": "bilinear",
    "first_conv": "patch_embed.conv1",
    "classifier": "head",
    "fixed_input_size": True,
}
default_cfgs = generate_default_cfgs(dict.fromkeys(("sret_t", "sret_lt", "sret_s"), _CONFIG))


class _Coefficient(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.bias


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp: nn.Module, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.attn = _Norm(width), Attention(width, heads, qkv_bias=True)
        self.norm2, self.mlp = _Norm(width), mlp
        self.drop_path = DropPath(drop_path) if drop_path else nn.Identity()
        self.coefficient1, self.coefficient2, self.coefficient3, self.coefficient4 = (_Coefficient() for _ in range(4))

    def forward(self, x: Tensor, slices: int, order: Tensor | None) -> Tensor:
        """Attend within ``slices`` equal runs of tokens, taken in ``order``."""
        tokens = self.norm1(x if order is None else x[:, order])
        attended = self.attn(tokens.reshape(-1, x.shape[1] // slices, x.shape[2])).reshape(x.shape)
        if order is not None:
            attended = attended[:, order.argsort()]
        x = self.coefficient1(x) + self.coefficient2(self.drop_path(attended))
        return self.coefficient3(x) + self.coefficient4(self.drop_path(self.mlp(self.norm2(x))))


class _Projection(nn.Module):
    def __init__(self, width: int, mlp: nn.Module) -> None:
        super().__init__()
        self.norm1, self.mlp = _Norm(width), mlp
        self.coefficient1, self.coefficient2 = _Coefficient(), _Coefficient()

    def forward(self, x: Tensor) -> Tensor:
        return self.coefficient1(x) + self.coefficient2(self.mlp(self.norm1(x)))


class _Stage(nn.Module):
    def __init__(self, blocks: list[nn.Module], slices: tuple[int, int]) -> None:
        super().__init__()
        self.blocks, self.slices = nn.ModuleList(blocks), slices

    def forward(self, image: Tensor) -> Tensor:
        x = image.flatten(2).transpose(1, 2).contiguous()  # (batch, tokens, width)
        for index, block in enumerate(self.blocks):
            if index % 2:
                x = block(x)
                continue
            second = index % 4 == 2
            # Shuffling in training only keeps evaluation repeatable.
            shuffled = self.training and second and self.slices[1] > 1
            x = block(x, self.slices[second], torch.randperm(x.shape[1], device=x.device) if shuffled else None)
        return x.transpose(1, 2).reshape(image.shape)


class _Stem(nn.Sequential):
    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        for n in 1, 2, 3:
            self.add_module(f"conv{n}", nn.Conv2d(channels[n - 1], channels[n], 3, stride=2, padding=1))
            self.add_module(f"bn{n}", nn.BatchNorm2d(channels[n]))
            self.add_module(f"relu{n}", nn.ReLU())


class _Pool(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, 2 * width, 3, stride=2, padding=1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


class SReT(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        mlp_ratio: float,
        projection_ratio: float,
        img_size: int | tuple[int, int] = 224,
        in_chans: int = 3,
        num_classes: int = 1000,
        act_layer: str = "gelu",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_features, self.in_chans = 4 * width, in_chans
        self.pos_embed = nn.Parameter(trunc_normal_(torch.empty(1, width, *self._grid(img_size)), std=0.02))
        self.patch_embed = _Stem((in_chans, width // 2, width, width))
        rates = iter(torch.linspace(0, drop_path_rate, sum(_DEPTHS), device="cpu").tolist())
        self.transformers = nn.ModuleList()
        for stage, depth in enumerate(_DEPTHS):
            size, blocks = width << stage, list[nn.Module]()
            mlp = partial(Mlp, size, act_layer=get_act_layer(act_layer), drop=drop_rate)
            for _ in range(depth):
                block = _Block(size, heads << stage, mlp(int(size * mlp_ratio)), next(rates))
                for _ in range(2):
                    blocks += [block, _Projection(size, mlp(int(size * projection_ratio)))]
            self.transformers.append(_Stage(blocks, _SLICES[stage]))
        self.pools = nn.ModuleList([_Pool(width), _Pool(2 * width)])
        self.norm = _Norm(self.num_features)
        self.reset_classifier(num_classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    @staticmethod
    def _grid(img_size: int | tuple[int, int]) -> tuple[int, ...]:
        if any(side % 32 for side in to_2tuple(img_size)):
            raise ValueError("its image sides must be multiples of 32, so that tokens divide into slices")
        return tuple(side // 8 for side in to_2tuple(img_size))

    def set_input_size(self, img_size: tuple[int, int]) -> None:
        self.pos_embed = nn.Parameter(F.interpolate(self.pos_embed, self._grid(img_size), mode="bicubic"))

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed"}

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.transformers[0](self.patch_embed(x) + self.pos_embed)
        for pool, stage in zip(self.pools, self.transformers[1:], strict=True):
            x = stage(pool(x))
        return x

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.norm(x.mean((2, 3)))
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def _create(name: str, pretrained: bool, shape: tuple[int, int, float, float], kwargs: dict[str, Any]) -> SReT:
    sizes: dict[str, Any] = dict(zip(("width", "heads", "mlp_ratio", "projection_ratio"), shape, strict=True))
    return build_model_with_cfg(SReT, name, pretrained, **sizes | kwargs)


@register_model
def sret_t(pretrained: bool = False, **kwargs: Any) -> SReT:
    return _create("sret_t", pretrained, (64, 2, 3.6, 1), kwargs)


@register_model
def sret_lt(pretrained: bool = False, **kwargs: Any) -> SReT:
    return _create("sret_lt", pretrained, (64, 2, 4, 1), kwargs)


@register_model
def sret_s(pretrained: bool = False, **kwargs: Any) -> SReT:
    return _create("sret_s", pretrained, (126, 3, 3, 2), kwargs)
