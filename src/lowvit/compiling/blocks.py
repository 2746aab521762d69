"""The tuned path: each block compiled as one graph."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from lowvit import torch_private
from lowvit.compiling.check import Checked, CheckResults
from lowvit.compiling.quick_gelu import quick_gelu
from lowvit.compiling.sharing import Change, SharedGraph, changes_for
from lowvit.console import log
from lowvit.devices import keep_freed_memory
from lowvit.quant.blocks import blocks_of
from lowvit.quant.layers import quantized_layers


class _DropPath(nn.Module):
    """timm's drop path with its rate in a tensor, so that blocks with different rates share one graph."""

    keep: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.register_buffer("keep", torch.tensor(1 - rate), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        kept = torch.rand(x.shape[0], *[1] * (x.ndim - 1), device=x.device) < self.keep
        return x * (kept / self.keep).to(x.dtype)


def _is_drop_path(module: nn.Module) -> bool:
    """timm's, or one of the copies that transformers has for each family."""
    is_named = type(module).__name__.endswith("DropPath") and isinstance(getattr(module, "drop_prob", None), float)
    return is_named and getattr(module, "scale_by_keep", True)


def _unify_drop_paths(blocks: list[nn.Module], device: torch.device) -> None:
    children = [(block, name, child) for block in blocks for name, child in block.named_children()]
    names = {name for _, name, child in children if _is_drop_path(child)}
    for block, name, child in children:
        if name in names:  # including the Identity that stands for a rate of 0
            setattr(block, name, _DropPath(getattr(child, "drop_prob", 0.0)).to(device).train(child.training))


class _Padded:
    """Pads a short batch to the size that was compiled, which is far cheaper than compiling again."""

    def __init__(self, block: nn.Module, compiled: Callable[..., Any]) -> None:
        self.block, self.compiled = block, compiled
        self.sizes: dict[bool, int] = {}  # by training mode

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        size = self.sizes.setdefault(self.block.training, len(x))
        batched = any(isinstance(other, Tensor) and other.ndim > 1 for other in (*args, *kwargs.values()))
        if len(x) >= size or batched or not torch.is_grad_enabled():
            return self.compiled(x, *args, **kwargs)
        rows = torch.arange(size, device=x.device) % len(x)
        padded = x.new_empty_strided((size, *x.shape[1:]), x.stride()).copy_(x[rows])
        output = self.compiled(padded, *args, **kwargs)
        return output[: len(x)] if isinstance(output, Tensor) else self.compiled(x, *args, **kwargs)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    with quick_gelu():
        return torch_private.inductor(graph, inputs)


def _guarded(name: str, block: nn.Module, results: CheckResults, changes: list[Change], compiled: Callable) -> Callable:
    if changes:
        return SharedGraph(block, changes, partial(_guarded, name, block, results, [], compiled))
    checked = Checked(name, block, compiled, results)
    has_batch_norm = any(isinstance(module, torch_private.BatchNorm) for module in block.modules())
    return checked if has_batch_norm else _Padded(block, checked)


def obstacle(device: torch.device) -> str | None:
    """Why Inductor cannot compile for ``device`` on this machine, if it plainly cannot."""
    if device.type == "cpu":
        compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
        return None if shutil.which(compiler) else f"the C++ compiler {compiler} was not found. Install it or set CXX"
    if device.type == "mps":
        return "lowvit does not compile for Apple's GPUs"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "this GPU is too old for Triton"
    if not find_spec("triton"):
        return "the triton package is not installed"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang", "cl"])):
        return "Triton needs a C compiler, and none was found. Install gcc or set CC"
    return None


def compile(model: nn.Module, *, exact_gradients: bool = False) -> nn.Module:
    """Compile the blocks of ``model`` in place and return it. Its class, keys and parameters stay the same.

    On the CPU, backward products round their gradients to int8 or bf16 without bias, unless ``exact_gradients``.
    The first training step compares each graph with eager mode, and raises ``LowvitError`` if they differ.
    """
    device, blocks = next(model.parameters()).device, blocks_of(model)
    if device.type == "cpu":
        keep_freed_memory()
    if reason := obstacle(device) or (not blocks and "the model has no list of attention blocks to compile"):
        log.warning("Running eagerly, which is slower: %s.", reason)
        return model
    for block in blocks.values():
        for layer in quantized_layers(block).values():
            layer.rounds_gradients = not exact_gradients
    _compile_blocks(blocks, device, CheckResults())
    return model


def compile_teacher(teacher: nn.Module, student: nn.Module) -> None:
    """Freeze ``teacher``, and compile its blocks. A student's float self has them where the student does."""
    modules, theirs = dict(teacher.requires_grad_(False).named_modules()), blocks_of(student)
    same = {name: modules[name] for name, block in theirs.items() if type(modules.get(name)) is type(block)}
    if blocks := blocks_of(teacher) or same:
        _compile_blocks(blocks, next(teacher.parameters()).device, CheckResults(without_gradients=True))


def _compile_blocks(blocks: dict[str, nn.Module], device: torch.device, results: CheckResults) -> None:
    torch_private.allow_graphs(64)
    _unify_drop_paths(list(blocks.values()), device)
    for (name, block), changes in zip(blocks.items(), changes_for(list(blocks.values())), strict=True):
        block.compile(backend=_inductor, fullgraph=True, dynamic=False)
        torch_private.wrap_compiled(block, partial(_guarded, name, block, results, changes))
