"""A weight that holds only its codes, until something other than evaluation uses it."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lowvit.quant import torch_private
from lowvit.quant.integer_linear import WeightCodes

_ATTRIBUTES = "shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad", "grad"
_DESCRIBING = (
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    Tensor.__len__,
    Tensor.numel,
    Tensor.size,
    Tensor.is_floating_point,
    Tensor.is_complex,
    Tensor.requires_grad_,
    torch_private.may_share_data,
)
_MOVING = Tensor.to, Tensor.cpu, Tensor.float


class IntegerWeight(nn.Parameter):
    """Turns into a plain parameter, in place, as soon as its values are read or changed."""

    codes: WeightCodes
    marks: Tensor  # of the quantizer that the codes are for

    def restore(self) -> None:
        codes, shape = vars(self).pop("codes"), self.shape
        del self.marks
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        with torch.inference_mode(self.is_inference()):
            self.data = codes.values().contiguous().view(shape)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # What follows is all that Module.to does to a parameter that is in place already.
        if func == Tensor.data.__set__ and args[0] is args[1]:  # type: ignore[attr-defined]
            return None
        if func in _DESCRIBING or func in _MOVING:
            result = torch_private.without_overrides(func, args, kwargs)
            if func in _DESCRIBING or result is args[0]:
                return result
        for leaf in torch_private.tree_leaves((args, kwargs)):
            if isinstance(leaf, cls):
                leaf.restore()
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict) -> Any:
        self.restore()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.restore()
        return self.__reduce_ex__(protocol)


_OWNERS: WeakSet[nn.Module] = WeakSet()  # torch refuses to swap a tensor that has a weak reference


def restore_floats(layer: nn.Module) -> None:
    if isinstance(layer.weight, IntegerWeight):
        layer.weight.restore()


def _restore_all(_: object) -> None:
    while _OWNERS:
        restore_floats(_OWNERS.pop())


def drop_floats(layer: nn.Module, codes: WeightCodes, marks: Tensor) -> None:
    """Make an ``IntegerWeight`` of a layer's weight, whose values are those of ``codes``."""
    weight: Any = layer.weight
    weight.data = weight.new_full((), torch.nan).expand(weight.shape)  # loud, if C++ code should ever read it
    weight.codes, weight.marks, weight.__class__ = codes, marks, IntegerWeight
    _OWNERS.add(layer)
    torch_private.before_compiling(_restore_all)  # which cannot trace a change of class
