"""Track weights whose codes flip back and forth, and freeze them (Nagel and others, 2022)."""

import torch
from torch import Tensor, nn

from lowvit.quant.layers import quantized_weights

MOMENTUM = 0.01
OSCILLATING = 0.005  # the frequency above which a weight counts


class Oscillation:
    def __init__(self, model: nn.Module, freezes: bool) -> None:
        self.layers = quantized_weights(model)
        self.state: dict[str, dict[str, Tensor]] = {}
        for name, (layer, quantizer) in self.layers.items():
            codes = quantizer.codes(layer.weight.detach())
            self.state[name] = {
                "codes": codes,
                "direction": torch.zeros_like(codes),
                "frequency": torch.zeros_like(codes),
            }
            if freezes:
                self.state[name] |= {"average": codes.clone(), "frozen": torch.zeros_like(codes, dtype=torch.bool)}

    @torch.no_grad()
    def update(self, freeze_above: float | None = None) -> None:
        """Call after each optimizer step."""
        for name, (layer, quantizer) in self.layers.items():
            state = self.state[name]
            codes = quantizer.codes(layer.weight)
            if "frozen" in state:
                codes = torch.where(state["frozen"], state["codes"], codes)
            fall = state["codes"].sub_(codes).sign_()
            state["frequency"].lerp_((fall * state["direction"]).relu_(), MOMENTUM)
            state["direction"].sub_(fall, alpha=2).sign_()  # the new direction, or the old one if nothing changed
            if "frozen" in state:
                state["average"].lerp_(codes, MOMENTUM)
                if freeze_above is not None:
                    average = state["average"]
                    settled = torch.where(average < 0, -1.0, 1.0) if quantizer.spec.binary else average.round()
                    newly = (state["frequency"] > freeze_above) & ~state["frozen"]
                    codes = torch.where(newly, settled, codes)
                    state["frozen"] |= newly
                    # Placing the weight on its code again undoes the optimizer, weight decay and any move of the step.
                    pinned = codes * quantizer.grid(layer.weight).step
                    layer.weight.copy_(torch.where(state["frozen"], pinned, layer.weight))
            state["codes"] = codes

    def shares(self) -> dict[str, float]:
        """The share of weights that oscillate, in each layer and overall, and the share that is frozen."""
        counts = {name: int((state["frequency"] > OSCILLATING).sum()) for name, state in self.state.items()}
        sizes = {name: state["codes"].numel() for name, state in self.state.items()}
        frozen = sum(int(state["frozen"].sum()) for state in self.state.values() if "frozen" in state)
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
