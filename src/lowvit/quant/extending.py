"""Add to what a stock module does, in place, keeping the name of its class and its keys."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

Around = Callable[..., Any]  # takes the module, its earlier forward, and the arguments of the call


def _blank(stock: Any, arounds: tuple[Around, ...]) -> nn.Module:
    return object.__new__(_subclass(stock, arounds))


@functools.cache
def _subclass(stock: Any, arounds: tuple[Around, ...]) -> type[nn.Module]:
    base, around = _subclass(stock, arounds[:-1]) if arounds[1:] else stock, arounds[-1]

    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return around(self, base.forward, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple:
        return _blank, (stock, arounds), self.__getstate__()  # pickle could not find this class by its name

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": stock.__module__}
    return type(stock.__name__, (base,), members | {"extends": (stock, arounds)})


def extend(module: nn.Module, around: Around) -> None:
    """Send the calls of ``module`` through ``around``, a function that pickle can find by its name."""
    stock: Any
    stock, arounds = getattr(type(module), "extends", (type(module), ()))
    if around not in arounds:
        module.__class__ = _subclass(stock, (*arounds, around))
