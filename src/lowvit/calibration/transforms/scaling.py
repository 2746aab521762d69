"""Even out the channels of a layer's input, by a factor for each that is applied at run time.

This is for layers that neither a rotation nor a Hadamard transform reaches.
The idea is SmoothQuant's (Xiao and others, 2023).
"""

import torch
from torch import Tensor, nn

from lowvit.calibration.transforms.mixers import MixerParameters, untied
from lowvit.quant.convert import Plan
from lowvit.quant.running import hooked, outputs

_POWERS = (0.0, 0.25, 0.5, 0.75)  # of a channel's range. At 1, a channel that a new image drives harder would clip.
_LEAST_GAIN = 1.5  # in the power of the noise, for which one more pass over the input is worth it


def _noise(weight: Tensor, peaks: Tensor, squares: Tensor, scale: Tensor, bits: tuple[int, int]) -> float:
    """In the layer's output, up to a constant. ``weight`` is (rows, positions, channels)."""
    weight = weight / scale
    from_input = (peaks * scale).max().square() * weight.square().sum() / 4 ** bits[0]
    from_weight = weight.abs().amax((1, 2)).square().sum() * weight.shape[1] * (squares * scale**2).sum() / 4 ** bits[1]
    return (from_input + from_weight).item()


def _shares(peaks: Tensor) -> Tensor:
    return (peaks / peaks.max().clamp_min(1e-20)).clamp_min(0.02)


@torch.no_grad()
def even_out_channels(model: nn.Module, plan: Plan, chunks: list[Tensor]) -> dict[str, MixerParameters]:
    names = {layer: name for name, layer in untied(model, plan).items() if getattr(layer, "groups", 1) == 1}
    bits = {
        layer: (spec.bits, plan[name].specs["weight"].bits if "weight" in plan[name].specs else 32)
        for layer, name in names.items()
        if (spec := plan[name].specs.get("input")) and (spec.signed or spec.offset or not spec.by_token)
    }
    chosen = {}
    peaks = {layer: layer.weight.new_zeros(2, layer.weight.shape[1]) for layer in bits}  # in each half of the chunks
    squares = {layer: torch.zeros_like(both[0]) for layer, both in peaks.items()}

    def see(layer: nn.Module, args: tuple[Tensor]) -> None:
        x = (args[0].movedim(-3, -1) if isinstance(layer, nn.Conv2d) else args[0]).flatten(0, -2)
        peaks[layer][index % 2].clamp_min_(x.abs().amax(0))
        squares[layer] += x.square().mean(0) / len(chunks)

    with hooked(bits, before=see):
        for index in range(len(chunks)):
            outputs(model, chunks[index])
    for layer, widths in bits.items():
        peak, weight = peaks[layer].amax(0), layer.weight.movedim(1, -1)
        flat = weight.reshape(len(weight), -1, len(peak))
        # A quiet channel may only have been idle. Factors from half of the images show what that costs on the others.
        halves = [_shares(half) for half in peaks[layer][: len(chunks)]]
        noise = {p: sum(_noise(flat, peak, squares[layer], half**-p, widths) for half in halves) for p in _POWERS}
        best = min(noise, key=noise.__getitem__)
        if noise[best] * _LEAST_GAIN < noise[0]:
            chosen[names[layer]] = MixerParameters(1, _shares(peak) ** -best)
    return chosen
