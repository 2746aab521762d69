"""Compare each compiled graph with eager mode, on the first input that it is trained on.

The two never agree exactly: a last digit tips a value into another code, and that spreads. So a difference is judged
against what eager mode itself does when its input is nudged by rounding noise. The gradient of a single step can fail
that by chance, but a fault fails it on every attempt.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lowvit import signals, torch_private
from lowvit.console import log
from lowvit.errors import LowvitError, first_line, some
from lowvit.ops.cpu.backend import rounds_gradients
from lowvit.quant.layers import quantized_layers
from lowvit.quant.running import output_tensor

_ATTEMPTS = 8
# The nudge, and the difference that is always allowed, both as shares.
_FLOAT32, _ROUNDED, _HALF = (1e-5, 0.02), (2**-12, 0.1), (2**-9, 0.1)
_ADVICE = "Train without compiling: add --resume auto --no-compile, or leave out lowvit.compile."


def _results(call: Callable, block: nn.Module, x: Tensor, nudge: float, seed: int) -> dict[str, Tensor]:
    """The output for a nudged ``x``, and the gradients along a random direction."""
    draw = partial(torch.randn, device=x.device, generator=torch.Generator(x.device).manual_seed(seed))
    leaf = (x.detach() * (1 + nudge * draw(x.shape))).requires_grad_(x.requires_grad)
    # Each call gets the same dropout. A backward pass that rounds also draws numbers.
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        output = output_tensor(call(torch.empty_like(x).copy_(leaf)))
        found = {"the output": output.detach().float()}
        inputs = {name: t for name, t in [("the input", leaf), *block.named_parameters()] if t.requires_grad}
        if inputs:
            direction = draw(output.shape, dtype=output.dtype)
            with torch.autocast(x.device.type, enabled=False):
                grads = torch.autograd.grad(output, list(inputs.values()), direction, materialize_grads=True)
            found |= {f"the gradient of {name}": grad.float() for name, grad in zip(inputs, grads, strict=True)}
    return found


def differences(block: nn.Module, x: Tensor, compiled: Callable, eager: Callable) -> list[str]:
    """The names of the results in which two ways to call ``block`` differ by more than rounding explains."""
    is_half = torch.is_autocast_enabled(x.device.type) or x.dtype.itemsize < 4
    rounds = any(map(rounds_gradients, quantized_layers(block).values()))
    nudge, share = _HALF if is_half else _ROUNDED if rounds and x.is_cpu else _FLOAT32
    suspects: list[str] = []
    for seed in range(_ATTEMPTS):
        actual, expected = (_results(call, block, x, nudge, seed) for call in (compiled, eager))
        sizes = {name: tensor.norm() for name, tensor in expected.items()}
        least = 0.01 * torch.stack(list(sizes.values())).median()  # some gradients are zero but for rounding
        excess = {name: (actual[name] - expected[name]).norm() - share * (sizes[name] + least) for name in sizes}
        if suspects := [
            name for name in suspects or sizes if (sizes[name] + least).isfinite() and not excess[name] <= 0
        ]:
            nudged = _results(eager, block, x, 2 * nudge, seed)
            noise = {name: 2 * (nudged[name] - expected[name]).norm() for name in suspects}
            suspects = [name for name in suspects if noise[name].isfinite() and not excess[name] <= noise[name]]
        if not suspects:
            break
    return suspects


@dataclass
class CheckResults:
    """Shared by the blocks of a model, so that one is checked for all that run the same graph."""

    passed: set[tuple] = field(default_factory=set)  # graphs
    eager: set[tuple] = field(default_factory=set)  # kinds of block
    without_gradients: bool = False  # whether such calls are checked too, as a teacher's are


class Checked:
    """Calls a compiled block."""

    def __init__(self, name: str, block: nn.Module, compiled: Callable[..., Any], results: CheckResults) -> None:
        self.name, self.block, self.compiled, self.results = name, block, compiled, results
        shapes = tuple((key, t.shape) for key, t in (*block.named_parameters(), *block.named_buffers()))
        self.kind = type(block), shapes, str(getattr(block, "shift_size", ""))  # shifted windows are another graph

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_checked = torch.is_grad_enabled() or self.results.without_gradients
        if torch_private.runs_graphs() and is_checked and self.kind not in self.results.eager:
            others = tuple(a if isinstance(a, int) else type(a) for a in (*args, *kwargs.values()))
            mode = self.block.training, torch.is_autocast_enabled(x.device.type)
            graph = self.kind, others, mode, x.shape, x.stride(), x.dtype, x.requires_grad
            if graph not in self.results.passed:
                self._check(x, args, kwargs)
                self.results.passed.add(graph)
        call = torch_private.eager_call(self.block) if self.kind in self.results.eager else self.compiled
        return call(x, *args, **kwargs)

    def _check(self, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> None:
        buffers = {buffer: buffer.clone() for buffer in self.block.buffers()}
        try:
            with (
                saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),  # hides this from activation checkpointing
                torch_private.whole_graphs_under_ddp(),
            ):
                wrong = differences(
                    self.block,
                    x,
                    lambda x: self.compiled(x, *args, **kwargs),
                    lambda x: torch_private.eager_call(self.block)(x, *args, **kwargs),
                )
        except torch_private.capture_error() as error:
            log.warning("Running blocks like %s eagerly, which is slower: %s.", self.name, first_line(error))
            self.results.eager.add(self.kind)
            return
        except torch_private.compiler_error() as error:
            signals.check()  # a scheduler's signal kills the compiler too
            cause = first_line(getattr(error, "inner_exception", error))
            raise LowvitError(f"torch could not compile {self.name}: {cause}. {_ADVICE}") from error
        finally:
            for buffer, before in buffers.items():
                buffer.data.copy_(before)  # BatchNorm's statistics
        if wrong:
            raise LowvitError(
                f"Compiled by torch {torch.__version__}, {self.name} differs from eager mode in {some(wrong, 3)}. "
                f"{_ADVICE}"
            )
        compared = "output" if self.results.without_gradients else "output and gradients"
        log.info("Compiled, %s gives the %s of eager mode.", self.name, compared)
