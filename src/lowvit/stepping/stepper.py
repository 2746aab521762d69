"""One optimizer step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowvit import devices
from lowvit.console import log
from lowvit.stepping.averaging import Average
from lowvit.stepping.capturing import Captured
from lowvit.stepping.constraints import Constraints
from lowvit.stepping.gains import RowGains
from lowvit.stepping.optimizer import is_capturable
from lowvit.stepping.schedule import Schedule


class Stepper:
    def __init__(
        self,
        objective: nn.Module,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        constraints: Constraints,
        seed: int,
        *,
        scale_gradients: Callable[[], None] | None = None,
        clip: float | None = None,
        passes: int = 1,
        average: Average | None = None,
        learns_gains: bool = False,
    ) -> None:
        """``objective`` holds the model as ``student``. It takes a batch, and gives the loss and then any meters."""
        self.model, self.objective = objective.get_submodule("student"), objective
        self.gains = RowGains(self.model) if learns_gains else None
        self.optimizer, self.schedule, self.constraints, self.average = optimizer, schedule, constraints, average
        self.scale_gradients, self.clip, self.passes, self.seed, self.rank = scale_gradients, clip, passes, seed, 0
        self.device = next(self.model.parameters()).device
        self.is_updating = False
        """Still true after an error that left the weights between two steps."""
        self.captured: Captured | None = None
        self.rates: Tensor | None = None  # of the groups, where a graph must read them

    @property
    def scored(self) -> nn.Module:
        return self.average.model if self.average else self.model

    def distribute(self, rank: int) -> None:
        """Average each gradient over all ranks."""
        self.objective, self.rank = DistributedDataParallel(self.objective), rank

    def capture(self) -> None:
        """Replay steps as a CUDA graph."""
        if not is_capturable(self.optimizer):
            log.warning(
                "Steps are not replayed as a CUDA graph, which is faster, because this --opt does not allow it."
            )
            return
        self.captured = Captured(self._work)
        self.rates = torch.zeros(len(self.optimizer.param_groups), device=self.device)

    def _set_rates(self, rate: float) -> None:
        rates: Any = [rate * group["lr_scale"] for group in self.optimizer.param_groups]
        if self.rates is not None:
            rates = self.rates.copy_(torch.tensor(rates), non_blocking=True)
        for group, own in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = own
            if is_capturable(self.optimizer):  # a resumed one comes with the setting of another run
                group["capturable"] = self.rates is not None

    def _work(self, *batch: Tensor | None) -> Tensor:
        results = []
        for index in range(self.passes):
            is_last = index + 1 == self.passes
            with nullcontext() if is_last else getattr(self.objective, "no_sync", nullcontext)():
                with devices.mixed_precision(self.device):
                    loss, *others = self.objective(*(t if t is None else t.chunk(self.passes)[index] for t in batch))
                (loss / self.passes).backward()
            results.append(torch.stack([loss.detach(), *others]))
        if self.gains:
            self.gains.add_gradients()
        self.constraints.add_gradients()
        if self.scale_gradients:
            self.scale_gradients()
        if self.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        self.is_updating = True
        with self.gains.following() if self.gains else nullcontext():
            self.optimizer.step()
        self.model.zero_grad()
        self.constraints.after_update()
        return torch.stack(results).mean(0)

    def __call__(self, step: int, batch: Sequence[Tensor | None]) -> Tensor:
        """Returns the objective's meters, left on the device so that the host need not wait."""
        # Dropout's randomness is a function of the step, so there is no generator state to lose.
        torch.manual_seed(np.random.SeedSequence([self.seed, step, self.rank]).generate_state(1)[0].item())
        self._set_rates(self.schedule.rate(step))
        phase = self.constraints.begin(step)
        inputs = [t if t is None else t.to(self.device, non_blocking=True) for t in batch]
        result = self.captured(phase, *inputs) if self.captured else self._work(*inputs)
        if self.average:
            self.average.update(step + 1, is_last=step + 1 == self.schedule.steps)
        self.is_updating = False
        return result

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "schedule": self.schedule, "steering": self.constraints}
        return parts | ({"average": self.average} if self.average else {})

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
