"""Atomic writes, and reads that never run code from a file."""

import argparse
import json
import os
import pickle
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors
import torch
from filelock import FileLock, Timeout

from lowvit.errors import LowvitError, first_line

T = TypeVar("T")


class _Unread:
    """Takes the place of a setting that a training script saved beside its weights."""

    def __init__(self, *_: Any) -> None:
        pass


_STAND_INS = {
    _Unread: "pathlib.PosixPath pathlib.WindowsPath pathlib.PurePosixPath pathlib.PureWindowsPath "
    "pathlib._local.PosixPath pathlib._local.WindowsPath datetime.datetime datetime.timedelta types.SimpleNamespace",
    dict: "lightning.fabric.utilities.data.AttributeDict lightning_fabric.utilities.data.AttributeDict "
    "pytorch_lightning.utilities.parsing.AttributeDict",
}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces ``path`` only if the block succeeds."""
    scratch = path.with_name(f".{path.name[:50]}.{secrets.token_hex(6)}.partial")  # another writer has its own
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
def exclusive(folder: Path, *own: str) -> Iterator[None]:
    """Hold ``folder`` against other processes. The system lets go when the holder dies.

    ``own`` starts the names of the files that only the holder writes. What a killed holder left of those is removed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise LowvitError(f"Another process is writing to {folder}. Wait for it, or choose another --out.") from None
    with held:
        for prefix in own:
            for scratch in folder.glob(f".{prefix}*.partial"):
                scratch.unlink()
        yield


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lowvit"


def is_vacant(folder: Path) -> bool:
    """Whether ``folder`` is absent or holds hidden files only."""
    return not folder.exists() or (folder.is_dir() and all(p.name.startswith(".") for p in folder.iterdir()))


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def as_json(value: Any, indent: int | None = None) -> str:
    """A NaN, which JSON lacks, becomes null."""
    return json.dumps(
        json.loads(json.dumps(value), parse_constant=lambda text: None if text == "NaN" else float(text)), indent=indent
    )


def write_json(path: Path, value: Any) -> None:
    write_text(path, as_json(value, indent=1) + "\n")


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Blame the file for these errors, and for those of reading and parsing."""
    blamed: tuple[type[Exception], ...] = (OSError, ValueError, RecursionError, *errors)
    try:
        yield
    except blamed as error:
        raise LowvitError(f"Could not read {path}: {first_line(error)}. Restore or download the file.") from error


def typed(path: Path, value: Any, kind: type[T]) -> T:
    """``value``, which was read from ``path``, as a ``kind`` whose every part has the declared type."""
    with reading(path, msgspec.ValidationError):
        return msgspec.convert(value, kind)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return typed(path, json.loads(path.read_bytes()), dict[str, Any])


def check_version(path: Path, found: object, newest: int) -> int:
    if type(found) is not int or found < 1:
        raise LowvitError(f"Could not read {path}: it has no format version. Restore or download the file.")
    if found > newest:
        raise LowvitError(f"{path} has format version {found}, and this lowvit reads up to {newest}. Upgrade lowvit.")
    return found


def load_torch(path: Path) -> Any:
    """Read a ``torch.save`` file that holds only tensors, numpy arrays and plain containers."""
    rebuilders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhilefd")]
    allowed += [(f, f"numpy.{core}.multiarray.{name}") for name, f in rebuilders.items() for core in ("core", "_core")]
    allowed += [(stand_in, name) for stand_in, names in _STAND_INS.items() for name in names.split()]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        what = f"a {named[1]}, which" if named else "Python objects that"
        raise LowvitError(
            f"{path} is damaged, or holds {what} lowvit will not unpickle. Save its tensors alone."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise LowvitError(f"Could not read {path}: {first_line(error)}. Restore or download the file.") from error


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def load_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    with reading(path, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        # Copied out of the mapped file, which a later save may replace.
        return {key: file.get_tensor(key).clone() for key in file.offset_keys()}, file.metadata() or {}


def load_tensors(path: Path) -> Any:
    """Read a safetensors or ``torch.save`` file, told apart by content."""
    return load_safetensors(path)[0] if is_safetensors(path) else load_torch(path)
