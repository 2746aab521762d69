"""Small networks of our own, which use the operators that few families do."""

import torch
from families import shaken
from helpers import images, tiny
from torch import nn
from torch.nn import functional as F

import lowvit
from lowvit.models.card import with_card


def as_export(network, **options):
    lowvit.quantize(shaken(network), 6, 7, calibration=images(), calib="ranges", rotate=False, **options)
    return with_card(network, tiny(classes=()).card)


class Mixing(nn.Module):
    """Attention with rotary positions, norms of q and k, and values that are wider than the keys."""

    def __init__(self):
        super().__init__()
        self.qk, self.v, self.out = nn.Linear(20, 24), nn.Linear(20, 36), nn.Linear(36, 20)
        self.norm, self.angles = nn.RMSNorm(6), nn.Buffer(torch.randn(16, 6))
        self.bias = nn.Parameter(torch.randn(2, 16, 16))

    def forward(self, x):
        q, k = self.qk(x).unflatten(2, (2, 2, 6)).permute(2, 0, 3, 1, 4)
        q = q * self.angles.cos() + torch.cat([-q[..., 3:], q[..., :3]], -1) * self.angles.sin()
        v = self.v(x).unflatten(2, (2, -1)).transpose(1, 2)
        return self.out(F.scaled_dot_product_attention(q, self.norm(k), v, self.bias).transpose(1, 2).flatten(2))


class EveryOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 20, 5, 2, 2), nn.BatchNorm2d(20)
        self.dense, self.each = nn.Conv2d(20, 20, 3, padding=1), nn.Conv2d(20, 20, 3, padding=1, groups=20)
        self.mixing, self.left_out = Mixing(), nn.ModuleList([Mixing(), nn.Conv2d(20, 20, 3, padding=1, groups=20)])

    def forward(self, images):
        x = F.max_pool2d(F.hardswish(self.norm(self.stem(images))), 3, 2, 1)
        x = self.left_out[1](self.each((self.dense(x) + x).relu())) * x.mean((2, 3), keepdim=True).sigmoid()
        tokens = self.left_out[0](self.mixing(x.flatten(2).mT))
        return {"map": F.interpolate(tokens.mT.unflatten(2, (4, 4)), (7, 5), mode="bilinear")}


def every_operator():
    torch.manual_seed(0)
    return as_export(EveryOperator(), exclude=("left_out",))
