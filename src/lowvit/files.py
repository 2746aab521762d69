"""Atomic writes, and reads that never run code from a file."""

import argparse
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from filelock import FileLock, Timeout

from lowvit.errors import LowvitError, first_line


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces ``path`` only if the block succeeds."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except (OSError, safetensors.SafetensorError) as error:
        raise LowvitError(
            f"Could not write {path}: {first_line(error)}. Any earlier file is untouched; check space and permissions."
        ) from error


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold ``folder`` against other processes. The system lets go when the holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise LowvitError(f"Another process is writing to {folder}. Wait for it, or choose another --out.") from None
    with held:
        yield


def is_vacant(folder: Path) -> bool:
    """Whether ``folder`` is absent or holds hidden files only."""
    return not folder.exists() or (folder.is_dir() and all(p.name.startswith(".") for p in folder.iterdir()))


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LowvitError(f"Could not read {path}: {first_line(error)}. Restore or download the file.") from error


def check_version(path: Path, found: object, supported: int) -> None:
    if found != supported:
        raise LowvitError(f"{path} has format version {found}, and this lowvit reads {supported}. Upgrade lowvit.")


def load_torch(path: Path) -> Any:
    """Read a ``torch.save`` file that holds only tensors, numpy arrays and plain containers."""
    rebuilders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhilefd")]
    allowed += [(f, f"numpy.{core}.multiarray.{name}") for name, f in rebuilders.items() for core in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise LowvitError(
            f"{path} is damaged, or holds Python objects that lowvit will not unpickle. Save its tensors alone."
        ) from error
    except (OSError, RuntimeError, EOFError, LookupError) as error:
        raise LowvitError(f"Could not read {path}: {first_line(error)}. Restore or download the file.") from error


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def load_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Copied out of the mapped file, which a later save may replace.
            return {key: file.get_tensor(key).clone() for key in file.offset_keys()}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise LowvitError(f"Could not read {path}: {first_line(error)}. Restore or download the file.") from error


def load_tensors(path: Path) -> Any:
    """Read a safetensors or ``torch.save`` file, told apart by content."""
    return load_safetensors(path)[0] if is_safetensors(path) else load_torch(path)
