"""Give the user features in the float model's basis, though the model computes in a rotated one.

A plain call needs no conversion, since rotations keep what the model returns. Any other call, such as of
``forward_features`` or for ``hidden_states``, runs on a twin whose marked modules convert on the way in and out.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lowvit import torch_private
from lowvit.quant.basis.rotations import Basis, Boundary, Rotations, boundary_of, has_its_readers

_PLAIN = ("pixel_values", "pixel_mask", "labels", "return_dict", "interpolate_pos_encoding", "num_items_in_batch")
_METHODS = ("forward", "get_intermediate_layers")  # as prefixes


class _Calls(threading.local):
    def __init__(self) -> None:
        self.are_rotated = False
        self.has_new_head = False  # of the model that is running


_calls = _Calls()


def _is_watched(module: nn.Module) -> bool:
    """Whether a hook would see the stream. What happens inside a block is in bases of its own."""
    boundary = boundary_of(module)
    inner = () if boundary and boundary.reads else module.children()
    return torch_private.is_hooked(module) or any(map(_is_watched, inner))


@contextmanager
def rotated(is_wanted: bool = True) -> Iterator[None]:
    """In this thread, models run with no conversion. That is what calibration, training and export see."""
    before = _calls.are_rotated
    _calls.are_rotated = before or is_wanted
    try:
        yield
    finally:
        _calls.are_rotated = before


def needs_no_twin(model: nn.Module) -> bool:
    is_entered = getattr(vars(model).get("forward"), "func", None) is _enter
    return not is_entered or not any(map(_is_watched, model.children()))


def _converted(module: nn.Module, basis: Basis | None, value: Any, to_float: bool) -> Any:
    if basis is None:
        return value
    if not isinstance(value, Tensor):
        return (_converted(module, basis, value[0], to_float), *value[1:])
    is_last = not isinstance(module, nn.Conv2d) and value.shape[-1] % basis.widths[-1] == 0
    return basis.converted(value, to_float, -1 if is_last else 1)


def _converting(module: nn.Module, boundary: Boundary, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if not args:
        args = (kwargs.pop(next(iter(inspect.signature(forward).parameters))),)
    output = forward(_converted(module, boundary.reads, args[0], to_float=False), *args[1:], **kwargs)
    return _converted(module, boundary.writes, output, to_float=True)


def twin(module: nn.Module) -> nn.Module:
    """A copy that shares its weights and hooks, and in which all that passes between marked modules is as in float."""
    boundary = boundary_of(module)
    if boundary is None and hasattr(module, "weight"):  # a layer keeps what it has cached
        return module
    copy = torch_private.shallow_copy(module, twin)
    for name, value in vars(module).items():
        if isinstance(value, partial) and value.func in (_enter, _at_last_norm):
            del vars(copy)[name]
    if boundary is None:
        return copy
    for name, basis in boundary.tensors.items():
        stored = getattr(module, name)
        axis = max(axis for axis, size in enumerate(stored.shape) if size == basis.widths[-1])
        vars(copy)[name] = basis.converted(stored, True, axis)
    if boundary.reads or boundary.writes:
        is_compiled = torch_private.is_compiled(module) and not torch_private.is_hooked(module)
        forward = module if is_compiled else vars(copy).get("forward") or type(module).forward.__get__(copy)
        vars(copy)["forward"] = partial(_converting, module, boundary, forward)
    return copy


def _is_ordinary_call(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
    shows_states = getattr(getattr(model, "config", None), "output_hidden_states", False)
    is_unset = all(name in _PLAIN or value is None or value is False for name, value in kwargs.items())
    return len(args) <= 1 and is_unset and not shows_states


def _enter(model: nn.Module, method: str, is_root: bool, *args: Any, **kwargs: Any) -> Any:
    is_ordinary_call = is_root and method == "forward" and _is_ordinary_call(model, args, kwargs)
    if not (_calls.are_rotated or (is_ordinary_call and needs_no_twin(model))):
        return getattr(twin(model), method)(*args, **kwargs)
    before = _calls.has_new_head
    _calls.has_new_head = not has_its_readers(model) if is_root else before
    try:
        with rotated():
            return getattr(type(model), method)(model, *args, **kwargs)
    finally:
        _calls.has_new_head = before


def _at_last_norm(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """For those who call a model's parts by hand: this norm gives float's features, and a head takes them."""
    forward, boundary = partial(type(module).forward, module), boundary_of(module)
    if boundary is None or (_calls.are_rotated and not _calls.has_new_head):
        return forward(*args, **kwargs)
    reads, writes = (basis if basis and basis.scale else None for basis in (boundary.reads, boundary.writes))
    return _converting(module, Boundary(reads, writes), forward, *args, **kwargs)


def _put(module: nn.Module, method: str, function: Any, *args: Any) -> None:
    """On the instance, so that its class stays."""
    vars(module)[method] = entry = partial(function, module, *args)
    vars(entry).update(__wrapped__=getattr(type(module), method).__get__(module), __name__=method)
    torch_private.bind_replicas(module)


def keep_float_basis(model: nn.Module, rotations: Rotations | None = None) -> nn.Module:
    """Make the marked ``model``, or one that ``rotations`` describes, convert what it shows."""
    if rotations:
        rotations.mark(model)
    marked = {module: boundary for module in model.modules() if (boundary := boundary_of(module))}
    writers = {module for module, b in marked.items() if b.tensors or (b.writes and not b.writes.scale)}
    for module in model.modules() if writers else ():
        boundary = marked.get(module, Boundary())
        if any(basis and basis.scale for basis in (boundary.reads, boundary.writes)):
            _put(module, "forward", _at_last_norm)
        elif writers <= set(module.modules()):  # it holds all streams from their start, as an encoder does
            for method in dir(type(module)):
                if method.startswith(_METHODS) and inspect.isfunction(getattr(type(module), method)):
                    _put(module, method, _enter, method, module is model)
    return model
