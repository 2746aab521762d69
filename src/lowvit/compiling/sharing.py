"""Makes blocks of one size look alike while they are called, so that they share one compiled graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from lowvit import torch_private
from lowvit.quant.layers import quantized_weights
from lowvit.quant.mixing import MIXER, Mixer, mixers


class Change(NamedTuple):
    owner: nn.Module
    name: str
    value: Any


def _shapes(block: nn.Module) -> list[tuple[str, torch.Size]]:
    return [(name, parameter.shape) for name, parameter in block.named_parameters()]


def _neutral_scales(block: nn.Module, peers: list[nn.Module]) -> list[Change]:
    """Calibration scales some layers' inputs and not others'. Those get a scale of 1."""
    scaled = {name: mixer.mixing for peer in peers for name, mixer in mixers(peer).items() if mixer.mixing.block == 1}
    return [
        Change(layer, MIXER, Mixer(scaled[name], layer.weight))
        for name, (layer, _) in quantized_weights(block).items()
        if name in scaled and layer.input_mixer is None
    ]


def _no_shift(block: Any, peers: list[Any]) -> list[Change]:
    """Each block of a Swin stage gets a mask. The shift happens outside, since only attention tells tokens apart."""
    if type(block) is not SwinTransformerBlock or block.dynamic_mask:
        return []
    if any(block.shift_size):
        return [Change(block, "shift_size", (0, 0))]
    masks = [
        peer.attn_mask for peer in peers if any(peer.shift_size) and peer.input_resolution == block.input_resolution
    ]
    return [Change(block, "attn_mask", torch.zeros_like(mask)) for mask in masks[:1]]


def changes_for(blocks: Sequence[nn.Module]) -> list[list[Change]]:
    kinds = [(type(block), _shapes(block)) for block in blocks]
    groups = [[peer for peer, other in zip(blocks, kinds, strict=True) if other == kind] for kind in kinds]
    return [
        _neutral_scales(block, peers) + _no_shift(block, peers) for block, peers in zip(blocks, groups, strict=True)
    ]


class SharedGraph:
    """Calls a block with its changes in place. They leave its results as they are."""

    def __init__(self, block: nn.Module, changes: list[Change], make_call: Callable[[], Callable[..., Any]]) -> None:
        self.block, self.changes, self.plain = block, changes, make_call()
        with self._changed():
            self.shared = make_call()

    @contextmanager
    def _changed(self) -> Iterator[Any]:
        """Gives the shift that the caller must make up for, if any."""
        with ExitStack() as stack:
            before, like = {}, next(self.block.parameters())  # the model may have moved
            for owner, name, value in self.changes:
                before[name] = getattr(owner, name)
                stack.callback(setattr, owner, name, before[name])
                setattr(owner, name, value.to(like) if isinstance(value, Tensor | nn.Module) else value)
            yield before.get("shift_size")

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # A hook would see the changes.
        if not torch_private.runs_graphs() or any(map(torch_private.is_hooked, self.block.modules())):
            return self.plain(x, *args, **kwargs)
        with self._changed() as shift:
            if shift is None:
                return self.shared(x, *args, **kwargs)
            return self.shared(x.roll((-shift[0], -shift[1]), (1, 2))).roll(shift, (1, 2))
