"""Lets the shifted and the plain blocks of a Swin stage share one compiled graph."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from lowvit.quant import torch_private


def sharing_blocks(blocks: Iterable[nn.Module]) -> set[nn.Module]:
    """All blocks of each stage that has a shifted one."""
    own = [block for block in blocks if type(block) is SwinTransformerBlock and not block.dynamic_mask]
    shifted = {(block.dim, *block.input_resolution) for block in own if any(block.shift_size)}
    return {block for block in own if (block.dim, *block.input_resolution) in shifted}


class RolledOutside:
    """Calls a block as one with a mask and no shift. All but its attention treats tokens alike, so it may be rolled."""

    def __init__(self, block: Any, make_call: Callable[[], Callable[..., Any]]) -> None:
        self.block, self.plain = block, make_call()
        with self._without_shift():
            self.shared = make_call()

    @contextmanager
    def _without_shift(self) -> Iterator[None]:
        block, shift, mask = self.block, self.block.shift_size, self.block.attn_mask
        if mask is None:
            rows, columns = (
                -(-side // size) for side, size in zip(block.input_resolution, block.window_size, strict=True)
            )
            block.attn_mask = block.norm1.weight.new_zeros(rows * columns, block.window_area, block.window_area)
        block.shift_size = 0, 0
        try:
            yield
        finally:
            block.shift_size, block.attn_mask = shift, mask

    def __call__(self, x: Tensor) -> Any:
        runs_graph = not torch.compiler.is_compiling() and not torch_private.is_forced_eager()
        if not runs_graph or any(map(torch_private.is_hooked, self.block.modules())):  # a hook would see the roll
            return self.plain(x)
        rows, columns = self.block.shift_size
        with self._without_shift():
            if not (rows or columns):
                return self.shared(x)
            return self.shared(x.roll((-rows, -columns), (1, 2))).roll((rows, columns), (1, 2))
