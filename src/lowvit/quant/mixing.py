"""A transform of a layer's input that runs with the model, and whose inverse is in the layer's weights."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

MIXER = "input_mixer"  # the name under which a layer holds it


@dataclass(frozen=True)
class Mixing:
    """What a mixer is, apart from its values. Saved in every model file."""

    block: Literal[1, 2, 4, 8, 16, 32, 64]
    """Channels in each Hadamard transform. With 1 there is none."""
    scaled: bool = False
    shifted: bool = False

    @property
    def bitops(self) -> int:
        """For each float32 value. A Hadamard matrix holds only signs, so its entries count as one bit."""
        return 32 * self.block * (self.block > 1) + 32 * 32 * self.scaled + 32 * self.shifted


def hadamard(size: int) -> Tensor:
    """Sylvester's matrix, scaled to be its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * size**-0.5


class Mixer(nn.Module):
    """``x * scale + shift``, and then a Hadamard transform of each run of ``block`` channels."""

    scale: Tensor | None
    shift: Tensor | None
    matrix: Tensor

    def __init__(self, mixing: Mixing, weight: Tensor) -> None:
        super().__init__()
        if weight.shape[1] % mixing.block or (weight.ndim > 2 and mixing.block > 1):
            raise ValueError(f"{mixing} does not suit a weight of {list(weight.shape)}")
        self.mixing, shape = mixing, (weight.shape[1], *[1] * (weight.ndim - 2))
        self.register_buffer("scale", weight.new_ones(shape) if mixing.scaled else None)
        self.register_buffer("shift", weight.new_zeros(shape) if mixing.shifted else None)
        self.register_buffer("matrix", hadamard(mixing.block).to(weight), persistent=False)

    def _spread(self, x: Tensor) -> Tensor:
        block = self.mixing.block
        return x if block == 1 else (x.reshape(-1, block) @ self.matrix).view(x.shape)

    def _shifted(self, weight: Tensor) -> Tensor:
        """What the shift adds to each output. A convolution must have no padding."""
        assert self.shift is not None
        return weight.flatten(1) @ self.shift.expand(weight.shape[1:]).flatten()

    def forward(self, x: Tensor) -> Tensor:
        if self.scale is not None:
            x = x * self.scale if self.shift is None else torch.addcmul(self.shift, x, self.scale)
        elif self.shift is not None:
            x = x + self.shift
        return self._spread(x)

    @torch.no_grad()
    def fold(self, weight: Tensor, bias: Tensor | None) -> None:
        """Change a float layer's tensors so that it gives from the mixed input what it gave from the plain one."""
        if self.scale is not None:
            weight.div_(self.scale)
        if self.shift is not None and bias is not None:
            bias.sub_(self._shifted(weight))
        weight.copy_(self._spread(weight))

    @torch.no_grad()
    def unfold(self, weight: Tensor, bias: Tensor | None) -> None:
        weight.copy_(self._spread(weight))
        if self.shift is not None and bias is not None:
            bias.add_(self._shifted(weight))
        if self.scale is not None:
            weight.mul_(self.scale)


def mixers(model: nn.Module) -> dict[str, Mixer]:
    """By the name of the layer."""
    return {name: mixer for name, layer in model.named_modules() if (mixer := getattr(layer, MIXER, None))}
