"""Refuse a model far larger than its file, or images far larger than it can take, before time or memory is spent."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_module_registration_hook
from torch.overrides import TorchFunctionMode

from lowvit.errors import LowvitError
from lowvit.quant.attention import is_batched_matmul

MAX_ARGUMENT = 2**20  # in an architecture's arguments, other than the number of classes
MAX_MODULES = 10_000  # timm's largest models have under 3,000
MAX_TOKENS = 2**14  # that all attend to each other. One head's logits then take a gigabyte.
_SPARE_VALUES = 2**27  # for buffers that are computed and not stored, such as masks
_FILLING = (Tensor.uniform_, Tensor.normal_, Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_)


class _TooMany(BaseException):
    """Ends a constructor, whatever errors it catches."""


class _SkipFilling(TorchFunctionMode):
    """Without memory, torch fills a tensor in Python, and far more slowly than with it."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in _FILLING else func(*args, **(kwargs or {}))


def check_attention(queries: int, keys: int) -> None:
    if queries * keys > MAX_TOKENS**2:
        raise LowvitError(
            f"At this size attention is among {queries:,} tokens, and lowvit takes {MAX_TOKENS:,}. Lower --img-size."
        )


class BoundedAttention(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and len(args) > 1:
            check_attention(args[0].shape[-2], args[1].shape[-2])
        elif is_batched_matmul(func, args):
            check_attention(args[0].shape[-2], args[1].shape[-1])
        return func(*args, **(kwargs or {}))


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, dict):
        yield from _numbers([item for key, item in value.items() if key != "num_classes"])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield value


def check_size(make: Callable[[], nn.Module], args: dict[str, Any], stored_values: int, source: object) -> None:
    """``make`` builds the architecture from ``args``. It is tried here without memory for its tensors."""

    def refuse(claim: str) -> LowvitError:
        return LowvitError(f"{source} describes a model with {claim}. Restore or download the file.")

    def count_module(*_: Any) -> None:
        if next(modules) > MAX_MODULES:
            raise _TooMany

    if not all(abs(number) <= MAX_ARGUMENT for number in _numbers(args)):
        raise refuse(f"an argument above {MAX_ARGUMENT:,}")
    modules = count(1)
    try:
        with register_module_module_registration_hook(count_module), torch.device("meta"), _SkipFilling():
            model = make()
    except _TooMany:
        raise refuse(f"more than {MAX_MODULES:,} modules") from None
    except Exception:
        # Building it in earnest reports the error, unless the constructor only wanted to read a tensor's values.
        return
    values = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    if values > 2 * stored_values + _SPARE_VALUES:
        raise refuse(f"{values:,} values, and holds at most {stored_values:,}")
