"""The steps for each of torch's operators that a model runs between its layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvit.export.c.tracing import arithmetic, layers
from lowvit.export.c.tracing.arithmetic import Sum
from lowvit.export.c.tracing.attention import Logits
from lowvit.export.c.tracing.recorder import Recorder
from lowvit.export.c.tracing.resampling import RESAMPLING, resampled
from lowvit.export.c.tracing.sizes import Size
from lowvit.models.structure.flow import MOVES, RESHAPES
from lowvit.torch_private import tree_leaves

Value = Tensor | Sum | Size | Logits  # a tensor's addresses, or what is yet to be computed for it
_FUNCTIONS = {name: name.upper() for name in ("gelu", "relu", "silu", "tanh", "sigmoid")}
_FUNCTIONS |= {"hardsigmoid": "HARD_SIGMOID", "hardswish": "HARD_SWISH", "hardtanh": "RELU6"}
_MOVES = MOVES - {"as_strided"} | {"flip", "pixel_shuffle", "pixel_unshuffle"}


class Call(NamedTuple):
    op: str
    func: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    values: Callable[[Any], Value | None]  # None for a constant
    addresses: Callable[[Tensor], Tensor]  # of any tensor, which is computed now if it has not been

    def on(self, first: Any) -> Any:
        return self.func(first, *self.args[1:], **self.kwargs)


def _joined(call: Call) -> Value:
    parts = [
        value if isinstance(value := call.values(x), Sum) else call.addresses(x) for x in call.args[0] if x.numel()
    ]
    return arithmetic.joined(parts, call.on) if any(isinstance(part, Sum) for part in parts) else call.on(parts)


def _binary(recorder: Recorder, call: Call) -> Value | None:
    op, (a, b), shape = call.op, call.args[:2], call.result.shape
    if call.kwargs or call.args[2:]:
        return None
    signs = {"sub": (1, -1), "rsub": (-1, 1)}.get(op, (1, 1))
    if op != "div" and (call.values(a) is None or isinstance(call.values(a), Size)) and call.values(b) is not None:
        a, b, signs = b, a, signs[::-1]
    left, right = call.values(a), call.values(b)
    if isinstance(left, Size | Logits) and right is None and signs == (1, 1):
        return left.then(op, b) if isinstance(left, Size) else left.then(op, shape, b)
    if isinstance(right, Size) and op in ("mul", "div"):
        return right.to_the(1 if op == "mul" else -1).times(recorder, call.addresses(a))
    if not isinstance(left, Tensor | Sum) or isinstance(right, Size | Logits):
        return None
    if right is None:
        constant = torch.as_tensor(b).double() * signs[1]
        if op not in ("mul", "div"):
            x = call.addresses(a) if signs[0] == 1 else arithmetic.computed(recorder, Sum.of(left).times(-1))
            return arithmetic.plus_constant(recorder, x.expand(shape), constant)
        factors = constant if op == "mul" else 1 / constant
        if isinstance(left, Sum):
            return left.times(factors)
        return arithmetic.times_constant(recorder, left.expand(shape), factors)
    if op == "div":
        return None
    if op == "mul" and a is b:
        return Size(call.addresses(a))
    if op == "mul" or (op == "add" and isinstance(left, Tensor) and isinstance(right, Tensor)):
        return arithmetic.combined(recorder, call.addresses(a), call.addresses(b), "MULTIPLY" if op == "mul" else "ADD")
    return arithmetic.added(recorder, Sum.of(left).times(signs[0]), Sum.of(right).times(signs[1]))


def _moved(call: Call, value: Tensor | Sum) -> Any:
    result = call.result
    if call.op in RESHAPES or call.op == "as_strided":
        is_same = call.op in RESHAPES or (result.shape == call.args[0].shape and result.is_contiguous())
        if not is_same or result.dtype != torch.float32:
            return None
        return value.moved(lambda x: x.reshape(result.shape)) if isinstance(value, Sum) else value.reshape(result.shape)
    if call.op == "constant_pad_nd" and any(call.args[2:]):
        return None
    if isinstance(value, Sum) and isinstance(result, Tensor):
        return value.moved(call.on)
    moved = call.on(call.addresses(call.args[0]))
    return moved if isinstance(moved, Tensor) else list(moved)


def _batch_norm(recorder: Recorder, x: Tensor, weight: Any, bias: Any, mean: Tensor, var: Tensor, eps: float) -> Value:
    scale = (var.double() + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    scale, shift = (part.view(-1, *[1] * (x.ndim - 2)) for part in (scale, shift))
    scaled = arithmetic.times_constant(recorder, x, scale)
    return arithmetic.plus_constant(recorder, arithmetic.computed(recorder, scaled), shift)


def _unary(recorder: Recorder, call: Call, x: Tensor) -> Value | None:
    op, args = call.op, call.args[1:]
    if op in _FUNCTIONS and (op != "hardtanh" or args == (0, 6)):
        return recorder.each_row(
            x, function="GELU_TANH" if call.kwargs.get("approximate") == "tanh" else _FUNCTIONS[op]
        )
    if op == "native_layer_norm" and len(args[0]) == 1:
        scale, shift = (
            torch.full(args[0], n) if given is None else given for given, n in zip(args[1:3], (1.0, 0.0), strict=True)
        )
        return recorder.norm(x, "LAYER", args[3], scale, shift)
    if op == "native_batch_norm" and not args[4]:
        return _batch_norm(recorder, x, *args[:4], args[6])  # type: ignore[call-arg]
    if op == "pow" and args == (2,):
        return Size(x)
    if op == "linalg_vector_norm" and len(args) == 3 and args[0] == 2 and (size := Size(x).then("sum", *args[1:])):
        return size.to_the(0.5)
    if op in ("mean", "amax") and args and 0 < len(args[0]) < x.ndim:
        return recorder.pooled(x, args[0], "MEAN" if op == "mean" else "LARGEST").reshape(call.result.shape)
    if op == "max" and args and x.ndim > 1:
        return recorder.pooled(x, [args[0]], "LARGEST").reshape(call.result[0].shape)
    if op in RESAMPLING and x.ndim == 4 and len(x) == 1:
        return resampled(recorder, x, lambda images: tree_leaves(call.on(images))[0], takes_largest="max" in op)
    if op == "convolution":
        return layers.float_convolution(recorder, x, *args)
    return layers.float_linear(recorder, x, args[0].T, None) if op == "mm" else None


def steps_for(recorder: Recorder, call: Call) -> Any:
    """The value of the result, or of each of them. None for an operator that no step does."""
    op, (first, *others) = call.op, call.args
    for x in tree_leaves(call.args) if op not in ("mean", "sum") else ():
        if isinstance(square := call.values(x), Size) and square.axis is None:
            call.addresses(x)  # it is not on its way to a norm
    if op in ("cat", "stack"):
        return _joined(call)
    if op in ("add", "sub", "rsub", "mul", "div"):
        return _binary(recorder, call)
    if op == "copy" and call.values(first) is not None:
        return call.addresses(others[0]).expand(first.shape)
    if op == "addmm" and first.ndim == 1 and not call.kwargs and call.values(first) is call.values(others[1]) is None:
        return layers.float_linear(recorder, call.addresses(others[0]), others[1].T, first)
    if (value := call.values(first)) is None or any(call.values(leaf) is not None for leaf in tree_leaves(others)):
        return None
    if isinstance(value, Size):
        return value.then(op, *others)
    if isinstance(value, Logits):
        return value.then(op, call.result.shape, *others) if isinstance(call.result, Tensor) else None
    if op in _MOVES or op == "as_strided":
        return _moved(call, value)
    return Sum.of(value).times(-1) if op == "neg" else _unary(recorder, call, call.addresses(first))
