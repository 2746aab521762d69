"""Watch one forward pass, and list every matrix product in it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lowvit.quant.layers import quantized_class

# What linear, conv, matmul, einsum and the fused transformer layers come down to.
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution", "_trilinear"}
_FUSED = ("attention", "_transformer_encoder_layer")
_ACTIVATIONS = {"gelu", "relu", "silu", "hardswish", "leaky_relu", "mish", "elu", "sigmoid", "hardtanh"}


@dataclass
class Product:
    """The matrix products that one module runs itself."""

    kind: str  # "layer", "attention", or "other" for a product that lowvit cannot reach
    macs: int = 0
    heads: int = 1
    width: int = 0  # of an attention's queries, over all heads
    after_activation: bool = False


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run ``model`` eagerly in evaluation mode, then restore each module's mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def hooked(
    modules: Iterable[nn.Module], before: Callable | None = None, after: Callable | None = None
) -> Iterator[None]:
    """Hold a forward pre-hook and a forward hook on each of ``modules``."""
    with ExitStack() as stack:
        for module in modules:
            if before:
                stack.enter_context(module.register_forward_pre_hook(before))
            if after:
                stack.enter_context(module.register_forward_hook(after))
        yield


def output_tensor(output: Any) -> Tensor:
    """The main tensor of a module's output, which may be a tuple or a transformers record."""
    return output if isinstance(output, Tensor) else output_tensor(output[0])


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, images: int) -> None:
        super().__init__()
        self.names = {module: name for name, module in model.named_modules()}
        self.images = images
        self.stack: list[nn.Module] = []
        self.products: dict[tuple[str, str], Product] = {}
        self.activated = False
        self.in_attention = False

    def record(self, kind: str, macs: int, **details: int) -> None:
        key = self.names[self.stack[-1]], kind
        product = self.products.setdefault(key, Product(kind, after_activation=self.activated, **details))
        product.macs += macs // self.images
        self.activated = False

    def enter(self, module: nn.Module, args: Any) -> None:
        self.stack.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if quantized_class(module):
            self.record("layer", output.numel() * module.get_parameter("weight")[0].numel())
        self.stack.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        self.activated |= name in _ACTIVATIONS
        multiplies = name in _PRODUCTS or any(word in name for word in _FUSED)
        if multiplies and not self.in_attention and not quantized_class(self.stack[-1]):
            self.record("other", 0)
        return func(*args, **(kwargs or {}))


class _AttentionRecorder(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.recorder.in_attention = func is F.scaled_dot_product_attention
        if self.recorder.in_attention:
            q, k, v = [*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)][:3]
            heads = q.shape[-3] if q.ndim > 3 else 1
            macs = q[..., 0].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])
            self.recorder.record("attention", macs, heads=heads, width=heads * q.shape[-1])
        return func(*args, **kwargs)


@torch.no_grad()
def trace(model: nn.Module, images: Tensor) -> list[tuple[str, Product]]:
    """The products of a float model, each with the name of the module that runs it, in order of first use."""
    recorder = _Recorder(model, len(images))
    with (
        evaluating(model),
        hooked(model.modules(), recorder.enter, recorder.leave),
        recorder,
        _AttentionRecorder(recorder),
    ):
        model(images)
    return [(name, product) for (name, _), product in recorder.products.items()]


def find_blocks(model: nn.Module, attentions: Iterable[str]) -> dict[str, nn.Module]:
    """The repeated units of ``model``: all members of each container whose members hold the named modules."""
    blocks: dict[str, nn.Module] = {}
    for name in attentions:
        path = name.split(".")
        for depth in range(len(path) - 2, -1, -1):
            prefix = ".".join(path[:depth])
            container = model.get_submodule(prefix)
            if isinstance(container, nn.Sequential | nn.ModuleList):
                blocks |= {f"{prefix}.{key}".lstrip("."): member for key, member in container.named_children()}
                break
    return blocks


def within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")
