"""A moving average of the model, which is what is scored and kept."""

from dataclasses import dataclass
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import nn

from lowvit.errors import check_range
from lowvit.quant.bitops import learned_widths


@dataclass(frozen=True)
class AveragingOptions:
    model_ema: bool = False
    """Score and keep a moving average of the weights."""
    model_ema_decay: float | None = None
    """What each step keeps of the average. Default: so that it spans a tenth of the run."""
    model_ema_warmup: bool = False
    """Raise the decay from 0, as timm does."""

    def __post_init__(self) -> None:
        check_range(self, 0, 1 - 1e-7, fields="model_ema_decay")


def default_decay(steps: int) -> float:
    return 1 - float(f"{min(10 / max(steps, 1), 0.5):.2g}")


class Average:
    def __init__(self, model: nn.Module, options: AveragingOptions) -> None:
        assert options.model_ema_decay is not None
        self.trained = model
        self.timm = ModelEmaV3(model, options.model_ema_decay, use_warmup=options.model_ema_warmup)
        self.model: nn.Module = self.timm.module
        self.widths = list(zip(learned_widths(self.model), learned_widths(model), strict=True))

    @torch.no_grad()
    def update(self, done: int, is_last: bool) -> None:
        """At the end, the trained model becomes its average, so that the run's last checkpoint is what was scored."""
        self.timm.update(self.trained, done)
        for averaged, width in self.widths:  # a mean of them need not keep to the budget
            averaged.copy_(width)
        if is_last:
            self.trained.load_state_dict(self.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)
