"""The folders that hold copies of Parquet files' images. Each lasts while its file is unchanged, or a job reads it."""

import gc
import hashlib
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from lowvit import files

_COPY = re.compile(r"[0-9a-f]{24}-\d+")
_ORIGIN = "origin"  # in each folder: the state of its file, and the file's path


def root() -> Path:
    return files.cache_folder() / "parquet"


def _origin(path: bytes) -> bytes:
    found = os.stat(path)  # noqa: PTH116  (a path may not be text)
    return hashlib.sha256(b"%d %d %d" % (found.st_size, found.st_mtime_ns, found.st_ctime_ns)).digest() + path


def _is_current(folder: Path) -> bool:
    try:
        origin = (folder / _ORIGIN).read_bytes()
        return origin == _origin(origin[hashlib.sha256().digest_size :])
    except (OSError, ValueError):
        return False


def _being_read() -> set[str]:
    """Each reader lists its folders, and holds one lock, which the system lets go when the reader dies."""
    names = set()
    for listed in root().glob("*.reader"):
        try:
            FileLock(lock := listed.with_suffix(".lock")).acquire(timeout=0).lock.release()
        except Timeout:
            names.update(listed.read_text().split())
        else:
            listed.unlink()
            lock.unlink(missing_ok=True)
    return names


def claim(reader: object, paths: Sequence[Path], folders: Sequence[Path]) -> None:
    """Keep ``folders``, the copies of ``paths``, while ``reader`` lives. Delete the copies that are of no use."""
    root().mkdir(parents=True, exist_ok=True)
    with FileLock(root() / ".lock"):
        listed = root() / f"{secrets.token_hex(8)}.reader"
        listed.write_text("\n".join(folder.name for folder in folders))
        held = FileLock(listed.with_suffix(".lock"), thread_local=False)
        held.acquire()
        weakref.finalize(reader, held.release)
        for path, folder in zip(paths, folders, strict=True):
            folder.mkdir(exist_ok=True)
            (folder / _ORIGIN).write_bytes(_origin(os.fsencode(path.absolute())))
        stale = [folder for folder in root().iterdir() if _COPY.fullmatch(folder.name) and not _is_current(folder)]
        if stale:
            gc.collect()  # an earlier job of this process may linger in a cycle
        in_use = _being_read()
        for folder in stale:
            if folder.name not in in_use:
                shutil.rmtree(folder, ignore_errors=True)
