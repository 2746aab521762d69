"""Train one block, straight through its quantizers, to give the float model's activations."""

from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.importance import Importance
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import quantizers
from lowvit.quant.trace import output_tensor

_TOKENS = 1600  # in a batch
# Weights move slowly: they are many, and would learn the calibration images by heart.
_WEIGHT_RATE = 1e-3  # in weight steps
_STEP_RATE = 2e-3
_OTHER_RATE = 1e-3


def _groups(block: nn.Module) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = [
        {"params": [layer.weight], "lr": _WEIGHT_RATE * quantizer.grid(layer.weight).step.mean().item()}
        for layer, quantizer in quantized_weights(block).values()
    ]
    steps = [p for q in quantizers(block).values() for p in (q.log_gain, q.shift) if p is not None]
    groups.append({"params": steps, "lr": _STEP_RATE})
    taken = {p for group in groups for p in group["params"]} | {q.width for q in quantizers(block).values()}
    return [*groups, {"params": [p for p in block.parameters() if p not in taken], "lr": _OTHER_RATE}]


def reconstruct(
    block: nn.Module, call: tuple[tuple, dict, Any], target: Tensor, importance: Importance, steps: int, seed: int
) -> Any:
    """``call`` is the block's arguments and output. Returns the new output; training that does not help is undone."""
    args, kwargs, output = call
    weights = importance.tempered()

    def loss(result: Any, picked: Any = slice(None)) -> Tensor:
        return ((output_tensor(result) - target[picked]).square() * weights[picked] * importance.channels).mean()

    start, start_loss = {key: value.clone() for key, value in block.state_dict().items()}, loss(output)
    if not (start_loss > 0 and any(parameter.requires_grad for parameter in block.parameters())):
        return output
    optimizer = torch.optim.Adam(_groups(block), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batch, generator = max(_TOKENS // target[0, ..., 0].numel(), 1), torch.Generator().manual_seed(seed)
    with torch.enable_grad():
        for _ in range(steps):
            picked = torch.randperm(len(target), generator=generator)[:batch].to(target.device)
            # ``forward`` is called directly, because this runs inside one of the block's hooks.
            (loss(block.forward(args[0][picked], *args[1:], **kwargs), picked) / start_loss).backward()
            optimizer.step()
            schedule.step()
            block.zero_grad()
    trained = block.forward(*args, **kwargs)
    if loss(trained) < start_loss:
        return trained
    block.load_state_dict(start)
    return output
