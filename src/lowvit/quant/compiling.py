"""The tuned path: each block compiled as one graph."""

import os
import shutil

import torch
from torch import Tensor, nn

from lowvit.console import log
from lowvit.quant.convert import blocks_of


class _DropPath(nn.Module):
    """timm's drop path with its rate in a tensor, so that blocks with different rates share one graph."""

    keep: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.register_buffer("keep", torch.tensor(1 - rate), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        kept = torch.rand(x.shape[0], *[1] * (x.ndim - 1), device=x.device) < self.keep
        return x * (kept / self.keep).to(x.dtype)


def compile(model: nn.Module) -> nn.Module:
    """Compile the blocks of ``model`` in place and return it. Its class, keys and parameters stay the same."""
    device = next(model.parameters()).device
    compiler = os.environ.get("CXX", "g++")
    blocks = blocks_of(model)
    if not shutil.which(compiler):
        log.warning(
            "Running eagerly, which is slower: the C++ compiler %s was not found. Install it or set CXX.", compiler
        )
        return model
    if not blocks:
        log.warning("Running eagerly, which is slower: the model has no list of attention blocks to compile.")
    # Each shape of block is a separate graph of the same code; Swin has more of them than torch's default allows.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    for block in blocks.values():
        for name, child in block.named_children():
            if type(child).__name__ == "DropPath" and getattr(child, "scale_by_keep", False):
                setattr(block, name, _DropPath(vars(child)["drop_prob"]).to(device).train(child.training))
        block.compile(fullgraph=True, dynamic=False)
    return model
