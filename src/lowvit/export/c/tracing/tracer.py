"""Run a model once on one image, and write down a step for everything that it computes from that image."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from lowvit import ops
from lowvit.export.c.matrices import Matrix, refused
from lowvit.export.c.operators.step import Program
from lowvit.export.c.tracing import arithmetic, layers
from lowvit.export.c.tracing.attention import Logits, attention
from lowvit.export.c.tracing.recorder import Recorder
from lowvit.export.c.tracing.sizes import Size
from lowvit.export.c.tracing.torch_operators import Call, Value, steps_for
from lowvit.models.structure.flow import MOVES
from lowvit.ops.reference import Reference
from lowvit.quant.layers import QConv2d, quantized_layers
from lowvit.quant.running import hooked, outputs, sharing_copy
from lowvit.torch_private import TorchDispatchMode, tree_leaves

_MOST_AXES = 4
_GELUS: dict[str, Callable[[Tensor], Tensor]] = {
    "GELU": F.gelu,
    "GELU_TANH": partial(F.gelu, approximate="tanh"),
    "QUICK_GELU": lambda x: x * (1.702 * x).sigmoid(),
}


class _Tracer(TorchDispatchMode):
    """Layers are not run: only where values go matters, and not what they are."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.recorder, self.values, self.is_muted = Recorder(shape), WeakTensorKeyDictionary(), False
        self.image = self.stand_in(self.recorder.pixels)

    @contextmanager
    def muted(self) -> Iterator[None]:
        self.is_muted = True
        yield
        self.is_muted = False

    def value(self, x: Any) -> Value | None:
        return self.values.get(x) if isinstance(x, Tensor) else None

    def varies(self, *tensors: Any) -> bool:
        return any(self.value(leaf) is not None for leaf in tree_leaves(tensors))

    def addresses(self, x: Tensor) -> Tensor:
        if (value := self.value(x)) is None:
            return self.recorder.constant(x.reshape(-1, x.shape[-1])).view(x.shape)
        if isinstance(value, arithmetic.Sum):
            value = self.values[x] = arithmetic.computed(self.recorder, value)
        if isinstance(value, Size) and value.axis is None:
            value = self.values[x] = arithmetic.combined(self.recorder, value.x, value.x, "MULTIPLY")
        if not isinstance(value, Tensor):
            raise refused(f"{self.recorder.name}, which uses a part of a norm or of an attention on its own")
        return value

    def stand_in(self, value: Tensor | Logits) -> Tensor:
        self.values[result := torch.zeros((value.bias if isinstance(value, Logits) else value).shape)] = value
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), func.overloadpacket.__name__.rstrip("_")
        if self.is_muted or not self.varies(args, kwargs) or op.endswith("_like") or op.startswith("new_"):
            return result
        found = steps_for(self.recorder, Call(op, func, args, kwargs or {}, result, self.value, self.addresses))
        if found is None:
            raise refused(f"the operator {op.strip('_')} in {self.recorder.name}")
        self.values.update(zip(tree_leaves(result), found if isinstance(found, list) else [found], strict=False))
        if func.overloadpacket.__name__ == f"{op}_" and op not in MOVES:
            self.update_views_of(result)
        return result

    def update_views_of(self, changed: Tensor) -> None:
        """A change in place shows in every tensor that shares its memory."""
        storage = changed.untyped_storage()
        others = [x for x in self.values if x is not changed and x.untyped_storage() is storage]
        if others and not isinstance(self.values[changed], Logits):
            slots = torch.full((storage.nbytes() // changed.element_size(),), -1)
            slots.as_strided(changed.shape, changed.stride(), changed.storage_offset()).copy_(self.addresses(changed))
            for x in others:
                new = slots.as_strided(x.shape, x.stride(), x.storage_offset())
                self.values[x] = new.where(new >= 0, self.addresses(x))

    def activation(self, function: str, x: Tensor) -> Tensor:
        with self.muted():
            if not self.varies(x):
                return _GELUS[function](x)
            return self.stand_in(self.recorder.each_row(self.addresses(x), function=function))

    def output(self, name: str, x: Tensor) -> tuple[Matrix, tuple[int, ...]]:
        self.recorder.running = [f"the output {name}"]
        if not (2 <= x.ndim <= _MOST_AXES + 1 and len(x) == 1):
            raise refused(f"{self.recorder.name}, whose shape for one image is {list(x.shape)}")
        addresses = self.addresses(x)
        # An image's channels become rows, so that the copy reads each cache line once.
        split = min(self.recorder.layout(addresses).order[-1] + 1, x.ndim - 1)
        rows = addresses.reshape(x.shape[:split].numel(), -1)
        self.recorder.fill(target := Matrix(len(rows), rows.shape[1]), rows)
        return target, tuple(x.shape[1:])


class _Recording(Reference):
    """The back end that records each layer's step. A layer on constants alone is computed."""

    def __init__(self, tracer: _Tracer, model: nn.Module) -> None:
        self.tracer, self.recorder = tracer, tracer.recorder
        self.layers: dict[str, Any] = quantized_layers(model)

    def qlinear(self, layer: Any, x: Tensor) -> Tensor:
        is_convolution = isinstance(layer, QConv2d)
        if is_convolution and not layer.plan.specs:
            return layer.convolve(x, layer.weight)
        with self.tracer.muted():
            if not self.tracer.varies(x):
                return Reference().qlinear(layer, x)
            x = self.tracer.addresses(x)
            if not layer.plan.specs:
                return self.tracer.stand_in(layers.float_linear(self.recorder, x, layer.weight, layer.bias))
            record: Any = layers.convolution if is_convolution else layers.linear
            return self.tracer.stand_in(record(self.recorder, layer, x))

    def _heads(self, x: Tensor) -> Tensor:
        """A constant is stored with its heads side by side, as a layer would give it."""
        if self.tracer.varies(x) or x.ndim < 3:
            return self.tracer.addresses(x)
        tokens = x.transpose(-3, -2)
        return self.tracer.addresses(tokens.flatten(-2)).view(tokens.shape).transpose(-3, -2)

    def _attend(self, logits: Logits, v: Tensor) -> Tensor:
        return self.tracer.stand_in(attention(self.recorder, self.layers[self.recorder.name], logits, self._heads(v)))

    def qattention(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float, dropout: float
    ) -> Tensor:
        with self.tracer.muted():
            if not self.tracer.varies(q, k, v, mask):
                return Reference().qattention(layer, q, k, v, mask, scale, dropout)
            if self.tracer.varies(mask):
                raise refused(f"{self.recorder.name}, whose mask depends on the image")
            logits = Logits.of(self._heads(q), self._heads(k))
            scales = torch.tensor(scale).expand_as(logits.scale)
            bias = logits.bias if mask is None else mask.expand_as(logits.bias)
            return self._attend(logits._replace(scale=scales, bias=bias), v)

    def qattention_product(self, layer: Any, left: Tensor, right: Tensor, is_second: bool) -> Tensor:
        with self.tracer.muted():
            if not self.tracer.varies(left, right):
                return Reference().qattention_product(layer, left, right, is_second)
            if not is_second:
                return self.tracer.stand_in(Logits.of(self._heads(left), self._heads(right)))
            if not (isinstance(logits := self.tracer.value(left), Logits) and logits.is_softmax):
                raise refused(f"{self.recorder.name}, whose weights are not a softmax of its logits")
            return self._attend(logits, right)


def _known_gelu(module: nn.Module) -> str | None:
    """Libraries write their own GELUs out in many ways, so each is known by its values."""
    if not re.search("gelu", type(module).__name__, re.IGNORECASE) or list(module.parameters()):
        return None
    x = torch.linspace(-6, 6, 97)
    return next((name for name, gelu in _GELUS.items() if module(x).allclose(gelu(x), atol=1e-5)), None)


@torch.no_grad()
def trace_steps(model: nn.Module, shape: tuple[int, int, int]) -> Program:
    layers.check_quantizers(model)
    tracer, hollow = _Tracer(shape), sharing_copy(model)
    names, running = {module: name for name, module in hollow.named_modules() if name}, tracer.recorder.running
    for module in names:
        if function := _known_gelu(module):
            vars(module)["forward"] = partial(tracer.activation, function)

    def leave(*_: Any) -> None:
        running.pop()

    entered = hooked(names, lambda module, args: running.append(names[module]), leave)
    with entered, ops.using(_Recording(tracer, model)), tracer:
        results = outputs(hollow, tracer.image)
    return Program(tracer.recorder.steps, {name: tracer.output(name, x) for name, x in results.items()})
