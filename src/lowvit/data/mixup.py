"""timm's mixup (Zhang and others, 2018) and cutmix (Yun and others, 2019), on batches of bytes."""

from dataclasses import dataclass
from typing import Literal

import torch
from timm.data import Mixup
from torch import Tensor

from lowvit.errors import LowvitError, check_range


@dataclass(frozen=True)
class MixupOptions:
    mixup: float | None = None
    """Blend pairs of crops, by a share that is drawn from a beta distribution with this alpha."""
    cutmix: float | None = None
    """Paste a rectangle from another crop, whose area is drawn likewise."""
    cutmix_minmax: tuple[float, float] | None = None
    """In place of --cutmix: the least and the most of each side that a rectangle takes."""
    mixup_prob: float = 1.0
    """Chance of doing either."""
    mixup_switch_prob: float = 0.5
    """Chance of cutmix, when both are on."""
    mixup_mode: Literal["batch", "pair", "elem"] = "batch"
    """Draw once for each batch, pair of crops, or crop."""
    mixup_off_epoch: int = 0
    """Do neither from this epoch on. 0 never stops."""

    def __post_init__(self) -> None:
        check_range(self, 0, fields="mixup cutmix mixup_off_epoch")
        check_range(self, 0, 1, fields="mixup_prob mixup_switch_prob cutmix_minmax")
        if self.cutmix_minmax and self.cutmix_minmax[0] >= self.cutmix_minmax[1]:
            raise LowvitError("--cutmix-minmax takes the least share of a side and then the most, such as 0.2,0.8.")

    @property
    def active(self) -> bool:
        return bool(self.mixup or self.cutmix or self.cutmix_minmax)


def mix(images: Tensor, options: MixupOptions) -> tuple[Tensor, Tensor]:
    """Bytes (crops, height, width, 3) mixed, and the share that each of the new crops has of each old one."""
    o, count = options, len(images)
    chances = o.mixup_prob, o.mixup_switch_prob
    mixup = Mixup(o.mixup or 0, o.cutmix or 0, o.cutmix_minmax, *chances, o.mixup_mode, True, 0, count)
    even = torch.arange(count + count % 2) % count  # timm mixes only whole pairs
    mixed, shares = mixup(images[even].permute(0, 3, 1, 2).float(), even)
    return mixed[:count].round().byte().permute(0, 2, 3, 1).contiguous(), shares[:count]
