"""Refuse NaN and infinity, which would otherwise pass for a model that guesses."""

import torch
from torch import Tensor, nn

from lowvit.errors import LowvitError, some


@torch.no_grad()
def check_finite(model: nn.Module, source: object) -> None:
    broken = [name for name, parameter in model.named_parameters() if not parameter.isfinite().all()]
    broken += [name for name, buffer in model.named_buffers() if buffer.isnan().any()]  # a mask may hold -inf
    if broken:
        raise LowvitError(f"{some(broken, 3)} of {source} holds NaN or infinity. Use an earlier checkpoint.")


def finite_output(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise LowvitError(
            "The model's output is NaN or infinite, so its weights are broken. Use an earlier checkpoint."
        )
    return logits


def finite_outputs(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: finite_output(tensor) for name, tensor in outputs.items()}
