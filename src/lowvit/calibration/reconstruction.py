"""Train one block, straight through its quantizers, to give the float model's activations."""

from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.importance import Importance, half_weight_error
from lowvit.quant.bitops import learned_widths
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import quantizers
from lowvit.quant.trace import output_tensor

_TOKENS = 1600  # in a batch
_STEP_RATE, _OTHER_RATE = 5e-3, 2e-3


def _groups(block: nn.Module) -> list[dict[str, Any]]:
    """All but the quantized weights, their steps and the widths: moving those would undo the chosen rounding."""
    fixed = {
        p for layer, quantizer in quantized_weights(block).values() for p in (layer.weight, *quantizer.parameters())
    }
    fixed |= set(learned_widths(block))
    steps = {p for quantizer in quantizers(block).values() for p in quantizer.parameters()}
    free = [p for p in block.parameters() if p.requires_grad and p not in fixed]
    return [
        {"params": [p for p in free if p in steps], "lr": _STEP_RATE},
        {"params": [p for p in free if p not in steps], "lr": _OTHER_RATE},
    ]


def reconstruct(
    block: nn.Module, call: tuple[tuple, dict, Any], target: Tensor, importance: Importance, steps: int, seed: int
) -> Any:
    """``call`` is the block's arguments and output. Returns the new output; training that does not help is undone."""
    args, kwargs, output = call

    def squares(result: Any, picked: Any = slice(None)) -> Tensor:
        return ((output_tensor(result) - target[picked]).square() * importance.channels).mean(-1, keepdim=True)

    weights, limit = importance.tempered(), half_weight_error(squares(output))

    def loss(result: Any, picked: Any = slice(None)) -> Tensor:
        return ((squares(result, picked) / limit).log1p() * weights[picked]).mean()

    start, start_loss = {key: value.clone() for key, value in block.state_dict().items()}, loss(output)
    groups = _groups(block)
    free = [parameter for group in groups for parameter in group["params"]]
    if not (start_loss > 0 and free):
        return output
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batch, generator = max(_TOKENS // target[0, ..., 0].numel(), 1), torch.Generator().manual_seed(seed)
    with torch.enable_grad():
        for _ in range(steps):
            picked = torch.randperm(len(target), generator=generator)[:batch].to(target.device)
            # ``forward`` is called directly, because this runs inside one of the block's hooks.
            (loss(block.forward(args[0][picked], *args[1:], **kwargs), picked) / start_loss).backward(inputs=free)
            optimizer.step()
            schedule.step()
            block.zero_grad()
    trained = block.forward(*args, **kwargs)
    if loss(trained) < start_loss:
        return trained
    block.load_state_dict(start)
    return output
