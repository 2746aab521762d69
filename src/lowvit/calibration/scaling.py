"""Even out the channels of a layer's input, by a factor for each that is applied at run time.

This is for models whose stream cannot be rotated. The idea is SmoothQuant's (Xiao and others, 2023).
"""

from typing import Any

import torch
from torch import Tensor, nn

from lowvit.console import log
from lowvit.quant.blocks import within
from lowvit.quant.convert import Plan
from lowvit.quant.edits import edit, edits_of
from lowvit.quant.running import hooked, outputs

_POWERS = (0.0, 0.25, 0.5, 0.75)  # of a channel's range. At 1, a channel that a new image drives harder would clip.
_LEAST_GAIN = 1.5  # in the power of the noise, for which one more pass over the input is worth it


def _noise(weight: Tensor, peaks: Tensor, squares: Tensor, scale: Tensor, bits: tuple[int, int]) -> float:
    """In the layer's output, up to a constant. ``weight`` is (rows, positions, channels)."""
    weight = weight / scale
    from_input = (peaks * scale).max().square() * weight.square().sum() / 4 ** bits[0]
    from_weight = weight.abs().amax((1, 2)).square().sum() * weight.shape[1] * (squares * scale**2).sum() / 4 ** bits[1]
    return (from_input + from_weight).item()


@torch.no_grad()
def even_out_channels(model: nn.Module, plan: Plan, blocks: list[str], chunks: list[Tensor]) -> None:
    bits: dict[Any, tuple[int, int]] = {
        layer: (planned.specs["input"].bits, planned.specs["weight"].bits if "weight" in planned.specs else 32)
        for name, planned in plan.items()
        if "input" in planned.specs and getattr(layer := model.get_submodule(name), "groups", 1) == 1
    }
    peaks: dict[nn.Module, Tensor] = {}
    squares: dict[nn.Module, Any] = dict.fromkeys(bits, 0)

    def see(layer: nn.Module, args: tuple[Tensor]) -> None:
        x = (args[0].movedim(-3, -1) if isinstance(layer, nn.Conv2d) else args[0]).flatten(0, -2)
        peak = x.abs().amax(0)
        peaks[layer] = torch.maximum(peak, peaks.get(layer, peak))
        squares[layer] += x.square().mean(0) / len(chunks)

    with hooked(bits, before=see):
        for chunk in chunks:
            outputs(model, chunk)
    for layer, widths in bits.items():
        peak, weight = peaks[layer], layer.weight.movedim(1, -1)
        shares = (peak / peak.max().clamp_min(1e-20)).clamp_min(0.02)  # a quiet channel may only have been idle
        flat = weight.reshape(len(weight), -1, len(peak))
        noise = {power: _noise(flat, peak, squares[layer], shares**-power, widths) for power in _POWERS}
        best = min(noise, key=noise.__getitem__)
        if noise[best] * _LEAST_GAIN < noise[0]:
            edit(layer, "scale")
            layer.input_scale.view(-1).mul_(shares**-best)
            weight.mul_(shares**best)
    scaled = [name for name, kinds in edits_of(model).items() if "scale" in kinds]
    # Blocks share compiled graphs, and torch does not notice a hook that only some of them have.
    inner = {name.removeprefix(block) for block in blocks for name in scaled if within(name, block)}
    for name in {block + suffix for block in blocks for suffix in inner} & plan.keys():
        edit(model.get_submodule(name), "scale")
    if scaled:
        log.warning("No stream is rotated, so %d layers get a factor for each input channel instead.", len(scaled))
