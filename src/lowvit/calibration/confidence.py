"""Give a classifier its confidence back. Errors, and least-squares fits, pull its logits toward their mean."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lowvit.quant.layers import Weighted, quantized_layers
from lowvit.quant.running import LOGITS, outputs
from lowvit.tasks.task import Task

_GAINS = 2 ** torch.linspace(-0.5, 1.5, 81)


def _multiply(layers: list[Weighted], gain: float) -> None:
    """The codes stay as they are."""
    for layer in layers:
        step = layer.weight_quantizer.base_step if layer.weight_quantizer else None
        for tensor in layer.weight, layer.bias, step:
            if tensor is not None:
                tensor.mul_(gain)


@torch.no_grad()
def restore_confidence(model: nn.Module, reference: nn.Module, views: Iterable[Tensor], task: Task) -> None:
    """Multiply the logits by the factor that brings them closest to float on ``views``, which nothing was fitted to."""
    if not task.classifies:
        return
    ours, theirs = [], []
    for chunk in views:
        ours.append(outputs(model, chunk.clone())[LOGITS])
        theirs.append(outputs(reference, chunk.clone())[LOGITS])
    actual, expected = torch.cat(ours), {LOGITS: torch.cat(theirs)}
    gain = min(
        [1.0, *_GAINS.tolist()], key=lambda gain: task.divergence({LOGITS: actual * gain}, expected).mean().item()
    )
    heads = [
        layer
        for layer in quantized_layers(model).values()
        if isinstance(layer, Weighted) and layer.plan.role == "classifier" and len(layer.weight) == actual.shape[1]
    ]
    _multiply(heads, gain)
    # Something other than a mean of the heads may come after them.
    if not outputs(model, chunk.clone())[LOGITS].allclose(gain * ours[-1], atol=1e-2 * actual.std().item()):
        _multiply(heads, 1 / gain)
