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
from lowvit.export.c.addresses import Addresses
from lowvit.export.c.layers import check_quantizers, split_mask, weighted_steps
from lowvit.export.c.steps import Attention, Matrix, Program, Rows, Step, View, refused
from lowvit.models.structure.flow import MOVES, RESHAPES
from lowvit.ops.reference import Reference
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import QConv2d, Weighted, quantized_layers
from lowvit.quant.running import hooked, outputs, sharing_copy
from lowvit.torch_private import TorchDispatchMode, tree_leaves

_MOST_AXES = 4
_MOST_KEYS = 1 << 14  # over which the kernels can sum the softmax's codes
_GELUS: dict[str, Callable[[Tensor], Tensor]] = {
    "GELU": F.gelu,
    "GELU_TANH": partial(F.gelu, approximate="tanh"),
    "QUICK_GELU": lambda x: x * (1.702 * x).sigmoid(),
}


class _Tracer(TorchDispatchMode):
    """Layers are not run: only where values go matters, and not what they are."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.image, self.space, self.addresses = image, Addresses(), WeakTensorKeyDictionary()
        self.steps: list[Step] = []
        self.running, self.is_muted = ["the model"], False
        self.pixels = self.space.of(Matrix(image[..., 0].numel(), image.shape[-1])).view(image.shape)
        self.addresses[image] = self.pixels

    @property
    def name(self) -> str:
        return self.running[-1]

    @contextmanager
    def muted(self) -> Iterator[None]:
        self.is_muted = True
        yield
        self.is_muted = False

    def addresses_of(self, x: Tensor) -> Tensor:
        if x in self.addresses:
            return self.addresses[x]
        values = x.reshape(-1, x.shape[-1])
        return self.space.of(Matrix(len(values), x.shape[-1], values=values.clone())).view(x.shape)

    def add(self, step: Step, shape: tuple[int, ...]) -> Tensor:
        """Returns the addresses of its result."""
        self.steps.append(step)
        return self.space.of(step.target).view(shape)

    def view(self, addresses: Tensor, in_order: bool = False, whole: bool = False) -> View:
        """The last axis as rows. They are copied together if they do not lie as asked."""
        rows = addresses.reshape(-1, addresses.shape[-1])
        if not (views := self.space.views(rows)) or any(view.matrix is self.space.matrices[0] for view in views):
            raise refused(f"{self.name}, which works on something other than whole tokens")
        first = views[0]
        if len(views) == 1 and (first.is_in_order or not in_order) and (first.has_whole_rows or not whole):
            return first
        joined, row = Matrix(len(rows), rows.shape[1]), 0
        for view in views:
            self.steps.append(Rows(self.name, view, joined, row))
            row += len(view.table)
        return View.of(joined)

    def each_row(self, addresses: Tensor, **work: Any) -> Tensor:
        view = self.view(addresses)
        return self.add(Rows(self.name, view, Matrix(len(view.table), addresses.shape[-1]), **work), addresses.shape)

    def arithmetic(self, op: str, a: Any, b: Any, shape: torch.Size) -> Tensor | None:
        if a not in self.addresses and op != "div":
            a, b = b, a
        if a not in self.addresses:
            return None
        left = self.addresses[a].expand(shape)
        if not (isinstance(b, Tensor) and b in self.addresses):
            b = torch.as_tensor(b).float().expand(shape)
            rows = b.reshape(-1, shape[-1]).double()
            if (rows == rows[0]).all():
                ones, row = torch.ones_like(rows[0]), rows[0]
                scale, shift = {"add": (ones, row), "mul": (row, 0 * ones), "div": (1 / row, 0 * ones)}[op]
                return self.each_row(left, scale=scale, shift=shift)
        if op != "add":
            return None
        right = self.addresses_of(b).expand(shape)
        if b in self.addresses and right.max() > left.max():  # the later one can take the addition over
            left, right = right, left
        return self.each_row(left, addend=self.view(right, in_order=True, whole=True).matrix)

    def mean(self, addresses: Tensor, axes: list[int], shape: torch.Size) -> Tensor:
        """Over tokens. The last axis that is left holds the channels."""
        moved = addresses.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
        view = self.view(moved.reshape(len(moved), -1, moved.shape[-1]).transpose(0, 1), whole=True)
        view = View(view.matrix, view.table.view(-1, len(moved)), view.start, view.width)
        return self.add(Rows(self.name, view, Matrix(len(view.table), view.width), averages=True), shape)

    def computed(self, op: str, func: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
        """The addresses of the results, or None for an operator that no step does."""
        if op in ("cat", "stack"):
            return func([self.addresses_of(part) for part in args[0]], *args[1:], **kwargs)
        if op in ("add", "mul", "div") and not kwargs:
            return self.arithmetic(op, args[0], args[1], result.shape)
        if args[0] not in self.addresses or any(self.varies(other) for other in args[1:]):
            return None
        source = self.addresses[args[0]]
        if op in RESHAPES or (op == "as_strided" and result.shape == source.shape and result.is_contiguous()):
            return source.reshape(result.shape) if result.dtype == torch.float32 else None
        if op in MOVES - {"as_strided"} and not (op == "constant_pad_nd" and any(args[2:])):
            return func(source, *args[1:], **kwargs)
        if op == "native_layer_norm" and len(args[1]) == 1:
            scale, shift = (
                torch.full(args[1], default) if given is None else given
                for given, default in zip(args[2:4], (1.0, 0.0), strict=True)
            )
            return self.each_row(source, epsilon=args[4], scale=scale.double(), shift=shift.double())
        if op in ("gelu", "relu", "silu", "tanh"):
            return self.each_row(source, function="GELU_TANH" if kwargs.get("approximate") == "tanh" else op.upper())
        if op == "mean" and args[1:] and len(args[1]) < source.ndim:
            return self.mean(source, args[1], result.shape)
        return None

    def varies(self, value: Any) -> bool:
        return any(isinstance(leaf, Tensor) and leaf in self.addresses for leaf in tree_leaves(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), func.overloadpacket.__name__.rstrip("_")
        if self.is_muted or not self.varies([args, kwargs]) or op.endswith("_like") or op.startswith("new_"):
            return result
        if (found := self.computed(op, func, args, kwargs or {}, result)) is None:
            raise refused(f"the operator {op.strip('_')} in {self.name}")
        self.addresses.update(zip(tree_leaves(result), tree_leaves(found), strict=False))
        return result

    def stand_in(self, addresses: Tensor) -> Tensor:
        self.addresses[result := torch.zeros(addresses.shape)] = addresses
        return result

    def weighted(self, name: str, layer: Weighted, x: Tensor) -> Tensor:
        with self.muted():
            if x not in self.addresses:
                return Reference().qlinear(layer, x)
            if not isinstance(layer, QConv2d):
                encode, product = weighted_steps(name, layer, self.view(self.addresses[x]))
                self.steps.append(encode)
                return self.stand_in(self.add(product, (*x.shape[:-1], -1)))
            if not (self.addresses[x].equal(self.pixels) and layer.tiles(x.shape[2:])):
                raise refused(f"the convolution {name}, which does more than cut the image into whole patches")
            height, width = layer.kernel_size
            down, across = x.shape[2] // height, x.shape[3] // width
            patches = Matrix(down * across, layer.weight[0].numel(), patch=(height, width))
            encode, product = weighted_steps(name, layer, View.of(patches))
            self.steps.append(encode)
            return self.stand_in(self.add(product, (1, down, across, -1)).permute(0, 3, 1, 2))

    def tokens_of_heads(self, x: Tensor) -> View:
        """``x`` is (windows, heads, tokens, features)."""
        tokens = self.addresses.get(x, x).transpose(1, 2).flatten(2)
        return self.view(tokens if x in self.addresses else self.addresses_of(tokens), in_order=True)

    def attention(
        self, name: str, layer: QAttention, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float
    ) -> Tensor:
        with self.muted():
            if q.ndim != 4 or k.shape != v.shape or q[:, :, 0].shape != k[:, :, 0].shape or self.varies(mask):
                raise refused(f"{name}, whose q, k and v differ in shape or whose mask depends on the image")
            if k.shape[2] > _MOST_KEYS:
                raise refused(f"{name}, which has over {_MOST_KEYS} keys", "Use a smaller image.")
            windows, heads, queries, features = q.shape
            a, b, c = map(self.tokens_of_heads, (q, k, v))
            target = Matrix(windows * queries, heads * features)
            parts = (None, None) if mask is None else split_mask(name, mask.expand(*q.shape[:3], k.shape[2]))
            step = Attention(name, layer, a, b, c, target, windows, heads, scale, *parts)
            return self.stand_in(self.add(step, (windows, queries, heads, features)).transpose(1, 2))

    def activation(self, function: str, x: Tensor) -> Tensor:
        with self.muted():
            if x not in self.addresses:
                return _GELUS[function](x)
            return self.stand_in(self.each_row(self.addresses[x], function=function))

    def output(self, name: str, x: Tensor) -> tuple[Matrix, tuple[int, ...]]:
        self.running = [f"the output {name}"]
        if not (2 <= x.ndim <= _MOST_AXES + 1 and len(x) == 1):
            raise refused(f"{self.name}, whose shape for one image is {list(x.shape)}")
        self.each_row(self.addresses_of(x))
        return self.steps[-1].target, tuple(x.shape[1:])


class _Recording(Reference):
    """The back end that hands each operator to the tracer, with the layer of ``model`` that is running."""

    def __init__(self, tracer: _Tracer, model: nn.Module) -> None:
        self.tracer = tracer
        self.layers: dict[str, Any] = quantized_layers(model)

    def qlinear(self, layer: Any, x: Tensor) -> Tensor:
        return self.tracer.weighted(self.tracer.name, self.layers[self.tracer.name], x)

    def qattention(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float, dropout: float
    ) -> Tensor:
        return self.tracer.attention(self.tracer.name, self.layers[self.tracer.name], q, k, v, mask, scale)


def _known_gelu(module: nn.Module) -> str | None:
    """Libraries write their own GELUs out in many ways, so each is known by its values."""
    if not re.search("gelu", type(module).__name__, re.IGNORECASE) or list(module.parameters()):
        return None
    x = torch.linspace(-6, 6, 97)
    return next((name for name, gelu in _GELUS.items() if module(x).allclose(gelu(x), atol=1e-5)), None)


@torch.no_grad()
def trace_steps(model: nn.Module, shape: tuple[int, int, int]) -> Program:
    check_quantizers(model)
    tracer, hollow = _Tracer(torch.zeros(1, *shape)), sharing_copy(model)
    names = {module: name for name, module in hollow.named_modules() if name}
    for module in names:
        if function := _known_gelu(module):
            vars(module)["forward"] = partial(tracer.activation, function)

    def leave(*_: Any) -> None:
        tracer.running.pop()

    entered = hooked(names, lambda module, args: tracer.running.append(names[module]), leave)
    with entered, ops.using(_Recording(tracer, model)), tracer:
        results = outputs(hollow, tracer.image)
    return Program(tracer.steps, {name: tracer.output(name, x) for name, x in results.items()})
