"""Which device to use, in what precision, and what to say when it runs out of memory."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch

from lowvit.errors import LowvitError
from lowvit.torch_private import HAS_BF16


def current() -> torch.device:
    """This process's GPU, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if built_for := [int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", arch))]:
        major, minor = torch.cuda.get_device_capability(min(device.index, torch.cuda.device_count() - 1))
        if 10 * major + minor < min(built_for):
            raise LowvitError(
                f"This build of torch has no code for a GPU of compute capability {major}.{minor}. Install one for "
                "CUDA 12.6, or set CUDA_VISIBLE_DEVICES to nothing for the CPU."
            )
    return device


def check_enough_for(processes: int) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise LowvitError(
            f"{processes} processes on this machine need a GPU each, and it shows {gpus}. Start {gpus} with --nproc "
            "or torchrun's --nproc-per-node, or check CUDA_VISIBLE_DEVICES."
        )


def name(device: torch.device) -> str:
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    return torch.get_device_module(device).get_device_name(device)


def memory(device: torch.device) -> int:
    """A GPU's size in bytes. What is free would not do for choosing defaults, since it changes between runs."""
    return torch.get_device_module(device).get_device_properties(device).total_memory


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the system: faulting them in again costs a sixth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)


def return_freed_memory() -> None:
    """glibc keeps freed blocks that lie between living ones, and over a long calibration they add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def trains_in_bf16(device: torch.device) -> bool:
    # Older GPUs only emulate bf16, which is slower than float32, and Inductor will not compile it for them.
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16) if trains_in_bf16(device) else nullcontext()


@contextmanager
def _onednn_matmul(precision: str) -> Iterator[None]:
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


@cache
def _onednn_keeps_float32() -> bool:
    """Allowed to round to bf16, it does so only for Intel's AMX. One product shows that this still holds."""
    values = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    with _onednn_matmul("bf16"), torch.autocast("cpu", enabled=False):
        return HAS_BF16 and torch.equal(values @ torch.eye(256).to(values), values)


@contextmanager
def quick_float32() -> Iterator[None]:
    """Have oneDNN multiply float32 matrices where that loses nothing. MKL takes three times as long on AMD's Zen 5."""
    with _onednn_matmul("bf16") if _onednn_keeps_float32() else nullcontext():
        yield


@contextmanager
def true_float32() -> Iterator[None]:
    """Turn off TF32 and its kin. Recent GPUs use it for convolutions unasked, and it keeps only 10 bits."""
    backends: Any = torch.backends
    kinds = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv
    with ExitStack() as stack:
        for kind in kinds:
            stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # torch has older switches too. It refuses to read one that disagrees with these, as the user's already may.
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for kind in kinds:
            kind.fp32_precision = "ieee"
        with quick_float32():
            yield


@contextmanager
def when_memory_runs_out(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only torch's GPU allocator has an error class. CUDA's libraries and the CPU's allocator have words.
        signs = ("out of memory", "_ALLOC_FAILED", "DefaultCPUAllocator")
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)):
            raise
        raise LowvitError(f"Ran out of memory while {doing}. {advice}") from error
