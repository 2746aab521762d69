"""Train one block, straight through its quantizers, to give the float model's activations."""

from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.importance import Importance, half_weight_error
from lowvit.calibration.replay import Replay
from lowvit.quant.bitops import learned_widths
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import quantizers
from lowvit.quant.running import output_tensor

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


def reconstruct(replay: Replay, targets: list[Tensor], importance: Importance, steps: int, seed: int) -> None:
    """Train the current part of ``replay`` toward a target for each chunk. Training that does not help is undone."""
    block, every = replay.module, range(len(targets))

    def squares(index: int) -> Tensor:
        errors = (output_tensor(replay.run(index)) - targets[index]).square()
        return (errors * importance.channels(block, errors)).mean(-1, keepdim=True)

    def loss(index: int, errors: Tensor) -> Tensor:
        return ((errors / limit).log1p() * importance.tempered(block, index, errors)).mean()

    before = [squares(index) for index in every]
    limit = half_weight_error(torch.cat([errors.flatten() for errors in before]))
    start_loss = torch.stack([loss(index, before[index]) for index in every]).mean()
    start, groups = {key: value.clone() for key, value in block.state_dict().items()}, _groups(block)
    free = [parameter for group in groups for parameter in group["params"]]
    if not (start_loss > 0 and free):
        return
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batch, generator = max(round(_TOKENS / before[0].numel()), 1), torch.Generator().manual_seed(seed)
    with torch.enable_grad():
        for _ in range(steps):
            for index in torch.randperm(len(targets), generator=generator)[:batch].tolist():
                (loss(index, squares(index)) / start_loss).backward(inputs=free)
            optimizer.step()
            schedule.step()
            block.zero_grad()
    if not torch.stack([loss(index, squares(index)) for index in every]).mean() < start_loss:
        block.load_state_dict(start)
