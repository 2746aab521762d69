"""What the operators ask of the layers and quantizers in ``lowvit.quant``."""

from typing import Any, Protocol

from torch import Tensor


class Layer(Protocol):
    training: bool
    rounds_gradients: bool

    @property
    def plan(self) -> Any: ...

    def quantizer(self, operand: str) -> Any:
        """None for an operand that stays float."""


class Linear(Layer, Protocol):
    """A linear layer or a convolution, with the operands input and weight."""

    weight: Tensor
    bias: Tensor | None
    kept_codes: Any

    def mixed(self, x: Tensor) -> Tensor: ...

    def rows(self, x: Tensor) -> Tensor | None:
        """``x`` as the left side of one matrix product with the weight. None if the layer must ``convolve``."""

    def from_rows(self, product: Tensor) -> Tensor: ...

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor: ...


class Attention(Layer, Protocol):
    """With the operands q, k, v and softmax."""
