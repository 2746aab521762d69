"""Watch one forward pass, and record which module computed what from what."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from lowvit.quant.attention import QAttention, QWrittenAttention, is_batched_matmul
from lowvit.quant.layers import Weighted, quantized_class
from lowvit.quant.running import evaluating, hooked, outputs
from lowvit.torch_private import TorchDispatchMode, base_of, tree_leaves

IMAGES = 2  # in the traced batch. With one, a batch axis would look like any other axis of length 1.
# What linear, conv, matmul, einsum and the fused transformer layers come down to.
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution", "_trilinear"}
_FUSED = ("attention", "_transformer_encoder_layer")


@dataclass(eq=False)
class Call:
    """One call of a module."""

    name: str
    module: nn.Module
    parent: "Call | None"
    children: list["Call"] = field(default_factory=list)
    nodes: list["Node"] = field(default_factory=list)  # that it computes itself
    outputs: list["Node"] = field(default_factory=list)

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class Rows:
    """A run of a linear layer's outputs, which holds an operand of attention head after head."""

    layer: str
    start: int


@dataclass(eq=False, repr=False)
class Node:
    """One operation, and the tensor that it gives."""

    op: str
    """An aten operator, or images, stored, constant, layer, sdpa, matmul, product (any other) or output."""
    call: Call
    inputs: list["Node"]
    shape: torch.Size
    varies: bool  # with the images
    users: list["Node"] = field(default_factory=list)
    key: str = ""  # of a stored tensor, in the state dict
    macs: int = 0  # for the whole batch
    rows: list[Rows | None] = field(default_factory=list)  # for each operand of sdpa or matmul


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, Weighted) or quantized_class(module) is not None


def _is_proportional(a: Tensor, b: Tensor) -> bool:
    a, b = (x / x.abs().max() for x in (a, b))
    return bool((a - b).abs().max() < 1e-5)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {module: name for name, module in model.named_modules()}
        self.keys = {tensor: key for key, tensor in model.state_dict(keep_vars=True).items() if torch.is_tensor(tensor)}
        self.root = self.call = Call("", model, None)
        self.nodes: list[Node] = []
        self.node_of = WeakTensorKeyDictionary()
        self.linear_outputs: dict[Call, dict[str, Tensor]] = {}  # by each running call that they were made under
        self.muted = 0  # inside something that is recorded as a whole

    def read(self, tensor: Tensor) -> Node:
        if tensor not in self.node_of:
            key = self.keys.get(tensor, "")
            self.node_of[tensor] = Node("stored" if key else "constant", self.root, [], tensor.shape, False, key=key)
        return self.node_of[tensor]

    def add(self, op: str, inputs: list[Tensor], results: list[Tensor], macs: int = 0) -> Node:
        sources = [self.read(tensor) for tensor in inputs]
        varies = op == "images" or any(source.varies for source in sources)
        node = Node(op, self.call, sources, results[0].shape if results else torch.Size(), varies, macs=macs)
        for source in sources:
            source.users.append(node)
        self.node_of.update(dict.fromkeys(results, node))
        self.nodes.append(node)
        self.call.nodes.append(node)
        return node

    def _rows(self, operand: Tensor) -> Rows | None:
        tokens = (operand.transpose(-3, -2).flatten(-2) if operand.ndim > 3 else operand).flatten(0, -2)
        for name, output in self.linear_outputs.get(self.call, {}).items():
            if len(output) == len(tokens) and output.shape[1] % tokens.shape[1] == 0:
                for index, run in enumerate(output.split(tokens.shape[1], 1)):
                    if _is_proportional(run, tokens):
                        return Rows(name, index * tokens.shape[1])
        return None

    def add_attention(self, op: str, args: tuple, kwargs: dict[str, Any], result: Tensor) -> None:
        """While muted."""
        operands = [*args[:3], *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
        if op == "sdpa":
            q, k, v = operands
            macs, by_token = q[..., 0].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1]), operands
        else:  # whether its right operand is k, which is transposed, or v shows only later
            macs, by_token = result.numel() * args[0].shape[-1], [args[0], args[1].mT, args[1]]
        others = [t for t in _tensors([args, kwargs]) if not any(t is operand for operand in operands)]
        self.add(op, [*operands, *others], [result], macs).rows = [self._rows(operand) for operand in by_token]

    def enter(self, module: nn.Module, args: Any) -> None:
        if not self.muted and not isinstance(module, QAttention):
            self.call = Call(self.names[module], module, self.call)
            self.call.parent.children.append(self.call)  # type: ignore[union-attr]
        self.muted += bool(self.muted or is_layer(module) or isinstance(module, QAttention))

    def leave(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if self.muted == 1 and isinstance(module, QWrittenAttention):
            self.add("product", _tensors(args), [output])
        elif self.muted == 1 and isinstance(module, QAttention):
            self.add_attention("sdpa", args, kwargs, output)
        elif self.muted == 1:
            macs = output.numel() * module.get_parameter("weight")[0].numel()
            self.add("layer", _tensors([args, kwargs]), [output], macs)
            if isinstance(module, nn.Linear) and self.call.parent:
                kept = self.linear_outputs.setdefault(self.call.parent, {})
                kept[self.call.name] = output.reshape(-1, output.shape[-1]).clone()
        self.muted = max(self.muted - 1, 0)
        if not self.muted and not isinstance(module, QAttention):
            self.call.outputs = [self.read(tensor) for tensor in _tensors(output)]
            self.linear_outputs.pop(self.call, None)
            self.call = self.call.parent or self.root

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.muted:
            name, made = func.overloadpacket.__name__, _tensors(result)
            op = name.rstrip("_")
            if op in _PRODUCTS or any(word in op for word in _FUSED):
                op = "product"
            reads_only_shape = op.endswith("_like") or op.startswith("new_")
            self.add(op, [] if reads_only_shape else _tensors([args, kwargs]), made)
            if name.endswith("_") and made and (base := base_of(args[0])) is not None:
                self.add("copy", [base, made[0]], [base])
        return result


class _AttentionRecorder(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = "sdpa" if func is F.scaled_dot_product_attention else "matmul" if is_batched_matmul(func, args) else None
        if self.recorder.muted or not op:
            return func(*args, **(kwargs or {}))
        self.recorder.muted = 1
        result = func(*args, **(kwargs or {}))
        self.recorder.add_attention(op, args, kwargs or {}, result)
        self.recorder.muted = 0
        return result


@torch.no_grad()
def trace(model: nn.Module, images: Tensor) -> tuple[Call, list[Node]]:
    """The tree of calls, and their nodes in the order in which they ran."""
    recorder = _Recorder(model)
    batch = torch.cat([images[:IMAGES]] * IMAGES)[:IMAGES].clone()
    recorder.add("images", [], [batch])
    inner = [module for module in model.modules() if module is not model]
    watching = hooked(inner, recorder.enter, recorder.leave, with_kwargs=True)
    with evaluating(model), watching, recorder, _AttentionRecorder(recorder):
        results = outputs(model, batch)
    recorder.add("output", list(results.values()), [])
    return recorder.root, recorder.nodes
