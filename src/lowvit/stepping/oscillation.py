"""Track weights whose codes flip back and forth, and freeze them (Nagel and others, 2022)."""

import torch
from torch import Tensor, nn

from lowvit.quant.layers import quantized_weights
from lowvit.stepping.stacks import stacks
from lowvit.torch_private import copy_to_each

MOMENTUM = 0.01
OSCILLATING = 0.005  # the frequency above which a weight counts


class Oscillation:
    @torch.no_grad()
    def __init__(self, model: nn.Module, freezes: bool) -> None:
        layers = quantized_weights(model)
        self.names, self.stacks = list(layers), stacks(layers)
        self.stacked: list[dict[str, Tensor]] = []
        for stack in self.stacks:
            codes = stack.codes(stack.joined(), stack.grid())
            state = {"codes": codes, "direction": torch.zeros_like(codes), "frequency": torch.zeros_like(codes)}
            if freezes:
                state |= {"average": codes.clone(), "frozen": torch.zeros_like(codes, dtype=torch.bool)}
            self.stacked.append(state)

    @property
    def state(self) -> dict[str, dict[str, Tensor]]:
        """Views of each layer's share."""
        found: dict[str, dict[str, Tensor]] = {name: {} for name in self.names}
        for stack, state in zip(self.stacks, self.stacked, strict=True):
            for key, tensor in state.items():
                for name, share in zip(stack.names, stack.split(tensor), strict=True):
                    found[name][key] = share
        return found

    @torch.no_grad()
    def update(self, freeze_above: float | None = None) -> None:
        """Call after each optimizer step."""
        for stack, state in zip(self.stacks, self.stacked, strict=True):
            weight, grid = stack.joined(), stack.grid()
            codes = stack.codes(weight, grid)
            if "frozen" in state:
                codes = torch.where(state["frozen"], state["codes"], codes)
            fall = state["codes"].sub_(codes).sign_()
            state["frequency"].lerp_((fall * state["direction"]).relu_(), MOMENTUM)
            state["direction"].sub_(fall, alpha=2).sign_()  # the new direction, or the old one if nothing changed
            if "frozen" in state:
                state["average"].lerp_(codes, MOMENTUM)
                if freeze_above is not None:
                    average = state["average"]
                    settled = torch.where(average < 0, -1.0, 1.0) if stack.spec.binary else average.round()
                    newly = (state["frequency"] > freeze_above) & ~state["frozen"]
                    codes = torch.where(newly, settled, codes)
                    state["frozen"] |= newly
                    # Placing the weight on its code again undoes the optimizer, weight decay and any move of the step.
                    copy_to_each(stack.weights, stack.split(torch.where(state["frozen"], codes * grid.step, weight)))
            state["codes"].copy_(codes)

    def shares(self) -> dict[str, float]:
        """The share of weights that oscillate, in each layer and overall, and the share that is frozen."""
        frequencies = {name: state["frequency"] for name, state in self.state.items()}
        counts = {name: int((frequency > OSCILLATING).sum()) for name, frequency in frequencies.items()}
        sizes = {name: frequency.numel() for name, frequency in frequencies.items()}
        frozen = sum(int(state["frozen"].sum()) for state in self.stacked if "frozen" in state)
        total = sum(sizes.values())
        layers = {f"oscillating/{name}": counts[name] / sizes[name] for name in counts}
        return {"oscillating": sum(counts.values()) / total, "frozen": frozen / total, **layers}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        whole = ("codes", "direction")  # held as floats for speed, stored as bytes
        return {
            n: {k: t.to(torch.int8) if k in whole else t for k, t in state.items()} for n, state in self.state.items()
        }

    def load_state_dict(self, stored: dict[str, dict[str, Tensor]]) -> None:
        for name, state in self.state.items():
            for key, tensor in state.items():
                tensor.copy_(stored[name][key])
