"""A second device, for testing the GPU path without a GPU.

Its tensors wrap CPU ones, so a run on it gives real numbers. It keeps CUDA's rules: an operator refuses tensors from
two devices, numpy refuses its tensors, and whatever would make the host wait for it is recorded. Installing it changes
the whole process for good, so tests use it in a process of its own.
"""

import traceback
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "emulated"
_COPIES = {aten._to_copy.default, aten.copy_.default}
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
_READS = {aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default}
_SIZED_BY_VALUES = {aten.nonzero, aten.bincount, aten.masked_select, aten._unique2, aten.repeat_interleave}

settings = SimpleNamespace(memory=2**34)
_waits = None


@contextmanager
def recording_waits():
    """Yields a list of the places at which the host would have waited for the device."""
    global _waits
    _waits = found = []
    try:
        yield found
    finally:
        _waits = None


def _wait(cause):
    if _waits is not None:
        frames = [frame for frame in traceback.extract_stack() if "lowvit" in frame.filename] or [None]
        _waits.append(f"{cause} at {frames[-1]}")


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=f"{NAME}:0"
        )
        tensor.values_on_host = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def __tensor_flatten__(self):  # makes Module.to swap whole parameters, which keeps what they wrap
        return ["values_on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return OnDevice(inner["values_on_host"])

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"OnDevice({self.values_on_host})"


def _tensors(values):
    """An operator's arguments nest only in lists. torch's pytree is slow, and this runs for every operator."""
    lists = [value if isinstance(value, list | tuple) else (value,) for value in values]
    return [value for items in lists for value in items if isinstance(value, torch.Tensor)]


def _each(change, kind, value):
    if isinstance(value, list | tuple):
        return type(value)([_each(change, kind, item) for item in value])
    return change(value) if isinstance(value, kind) else value


def _on_host(value):
    return _each(attrgetter("values_on_host"), OnDevice, value)


@cache
def _has_aliases(func):
    return any(part.alias_info for part in (*func._schema.arguments, *func._schema.returns))


def _check(func, args, kwargs, tensors, target):
    on_host = [t for t in tensors if not isinstance(t, OnDevice)]
    if func in _COPIES:
        source = args[func is aten.copy_.default]
        unblocked = kwargs.get("non_blocking") or args[2:] == (True,)
        if isinstance(source, OnDevice) != target and (not target or not unblocked):
            _wait("a copy between devices")
    elif func in _INDEXING and isinstance(args[0], OnDevice):
        if any(t.ndim for t in on_host) or any(t.dtype == torch.bool for t in args[1] if t is not None):
            _wait("an index on the host, or a mask")
    elif func in _READS or func.overloadpacket in _SIZED_BY_VALUES:
        _wait(func)
    if func in _COPIES or (func in _INDEXING and isinstance(args[0], OnDevice)) or len(on_host) == len(tensors):
        return
    # A scalar on the host may be read by an elementwise operator, and nothing else may.
    written = func._schema.is_mutable and not isinstance(_tensors([kwargs.get("out", args[0])])[0], OnDevice)
    if written or any(t.ndim for t in on_host) or (on_host and func.overloadpacket in (aten.stack, aten.cat)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")


def _run(func, args, kwargs):
    tensors = _tensors([*args, *kwargs.values()])
    any_on_device = any(isinstance(t, OnDevice) for t in tensors)
    target = torch.device(kwargs["device"]).type == NAME if kwargs.get("device") else any_on_device
    if not (target or any_on_device):
        return func(*args, **kwargs)
    _check(func, args, kwargs, tensors, isinstance(args[0], OnDevice) if func is aten.copy_.default else target)
    if target and kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a generator of the device, in {func}.")
    host_args, host_kwargs = _on_host(args), {name: _on_host(value) for name, value in kwargs.items()}
    result = func(
        *host_args, **host_kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") and target else {})
    )
    if not target or (func is aten.copy_.default and not isinstance(args[0], OnDevice)):
        return args[0] if func is aten.copy_.default else result
    wrapped = _each(OnDevice, torch.Tensor, result)
    return return_and_correct_aliasing(func, args, kwargs, wrapped) if _has_aliases(func) else wrapped


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Backend(_DummyBackendModule):
    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=settings.memory)

    def get_amp_supported_dtype(self):
        return [torch.float16]

    def get_device_name(self, device):
        return "Emulated GPU"


def _empty(size, stride, dtype=None, **_):
    return OnDevice(torch.empty_strided(size, stride, dtype=dtype))


def _upload(source, target, non_blocking=False):
    _wait("a tensor made from a list")
    target.values_on_host.copy_(source)
    return target


def install():
    """Make the device, and have lowvit's commands use it."""
    from lowvit import devices

    _setup_privateuseone_for_python_backend(NAME, _Backend())
    _Factories().__enter__()
    # torch.tensor and new_tensor go past every mode.
    torch.library.impl("aten::empty_strided", "PrivateUse1", _empty)
    torch.library.impl("aten::_copy_from", "PrivateUse1", _upload)
    device = torch.device(NAME, 0)
    devices.current = lambda: device
    return device
