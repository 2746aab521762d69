"""How much each activation matters to the model's output, from its gradients. Needs no labels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.console import track
from lowvit.quant.trace import hooked, output_tensor

_CHUNK = 4  # images in a backward pass, which is what bounds memory here
_HALF_WEIGHT = 8  # times the median
_SOFTENING = 1.5  # so that images which the model is sure of still count


@dataclass
class Importance:
    """Mean squared gradients of one tensor, as a product of two factors that each average 1."""

    tokens: Tensor  # the tensor's shape, with 1 for the last axis
    channels: Tensor  # the last axis

    def elements(self) -> Tensor:
        return self.tokens * self.channels

    def tempered(self) -> Tensor:
        """Token weights for fitting many parameters, which full weights would fit to a few class tokens."""
        return self.tokens.sqrt()


def half_weight_error(squares: Tensor) -> Tensor:
    """Given each token's squared error, the one at which a token counts half.

    Outlier tokens have errors far beyond repair, and plain least squares would spoil the others to chase them.
    """
    return (_HALF_WEIGHT * squares.median()).clamp_min(1e-30)


def _normalised(squares: Tensor) -> Tensor:
    # The floor stands for what a local gradient cannot see, such as the harm of clipping a token that is ignored.
    return 0.9 * squares / squares.mean().clamp_min(1e-30) + 0.1


def _direction(output: Tensor, generator: torch.Generator) -> Tensor:
    """A random direction along which a squared change estimates the KL divergence, if ``output`` holds logits."""
    noise = torch.randn(output.shape, generator=generator).to(output)
    if output.ndim != 2 or output.shape[1] == 1:
        return noise
    probabilities = (output / _SOFTENING).softmax(1)
    noise *= probabilities.sqrt()
    return noise - probabilities * noise.sum(1, keepdim=True)


def measure(model: nn.Module, images: Tensor, modules: list[nn.Module]) -> dict[nn.Module, Importance]:
    """The importance of each module's output, on its first use in a forward pass."""
    sums: dict[nn.Module, Importance] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        if output_tensor(output).requires_grad:
            outputs.setdefault(module, output_tensor(output))

    generator = torch.Generator().manual_seed(0)
    # Small images leave room for more in a pass.
    chunks = images.split(max(_CHUNK, _CHUNK * 224**2 // images[0, 0].numel()))

    def add(chunk: Tensor, start: int) -> None:
        result = output_tensor(model(chunk.clone().requires_grad_()))
        direction = _direction(result.detach(), generator)
        grads = torch.autograd.grad(result, list(outputs.values()), direction, materialize_grads=True)
        for module, grad in zip(outputs, grads, strict=True):
            rows = len(grad) // len(chunk)  # more than one an image where attention runs in windows
            if module not in sums:
                # Allocated once: small pieces kept from each pass would pin the large blocks freed around them.
                tokens = grad.new_empty(rows * len(images), *grad.shape[1:-1], 1)
                sums[module] = Importance(tokens, grad.new_zeros(grad.shape[-1]))
            squares = grad.square()
            sums[module].tokens[rows * start : rows * start + len(grad)] = squares.mean(-1, keepdim=True)
            sums[module].channels += squares.flatten(0, -2).sum(0)
        outputs.clear()

    with torch.enable_grad(), hooked(modules, after=keep):
        for index, chunk in enumerate(track(chunks, "Weighing activations", len(chunks), "batches")):
            add(chunk, index * len(chunks[0]))
    return {module: Importance(_normalised(s.tokens), _normalised(s.channels)) for module, s in sums.items()}
