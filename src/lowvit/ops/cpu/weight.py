"""A weight's codes, kept between evaluations. A packed weight holds nothing else, until something needs its floats."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from lowvit import torch_private
from lowvit.ops.cpu.linear import WeightCodes
from lowvit.ops.operands import Linear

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
    grid: Tensor  # the steps and widths that the codes are for

    def restore(self) -> None:
        codes, shape = vars(self).pop("codes"), self.shape
        del self.grid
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


_OWNERS: WeakSet[Linear] = WeakSet()  # torch refuses to swap a tensor that has a weak reference


def restore_floats(layer: Linear) -> None:
    if isinstance(layer.weight, IntegerWeight):
        layer.weight.restore()


def _restore_all(_: object) -> None:
    while _OWNERS:
        restore_floats(_OWNERS.pop())


def _codes(layer: Linear) -> WeightCodes:
    weight, quantizer = layer.weight.flatten(1), layer.quantizer("weight")
    codes = WeightCodes.of(quantizer.codes(weight), quantizer.grid(weight).step)
    return codes._replace(columns=codes.columns.contiguous())


def _steps_and_widths(layer: Linear) -> Tensor:
    return torch.cat([layer.quantizer("weight").step(), layer.quantizer("weight").bits()])


def kept_codes(layer: Linear) -> WeightCodes | None:
    """They are found again only after a change. None for a weight that is not quantized."""
    if (quantizer := layer.quantizer("weight")) is None or not quantizer.enabled:
        return None
    if isinstance(layer.weight, IntegerWeight) and torch.equal(layer.weight.grid, _steps_and_widths(layer)):
        return layer.weight.codes
    key = layer.weight.data_ptr(), torch_private.version(layer.weight), quantizer.spec
    checksum = torch.cat([layer.weight.flatten(1).sum(1), _steps_and_widths(layer)])  # torch misses some changes
    if layer.kept_codes is None or layer.kept_codes[0] != key or not torch.equal(layer.kept_codes[1], checksum):
        layer.kept_codes = key, checksum, _codes(layer)
    return layer.kept_codes[2]


@torch.no_grad()
def drop_floats(layer: Linear) -> None:
    """Make an ``IntegerWeight`` of a weight that lies on its codes."""
    weight: Any = layer.weight
    codes = _codes(layer)
    weight.data = weight.new_full((), torch.nan).expand(weight.shape)  # loud, if C++ code should ever read it
    weight.codes, weight.grid, weight.__class__ = codes, _steps_and_widths(layer), IntegerWeight
    _OWNERS.add(layer)
    torch_private.before_compiling(_restore_all)  # which cannot trace a change of class
