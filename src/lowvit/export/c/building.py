"""Build lowvit's runtime in a cache, once for all models."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lowvit import files
from lowvit.errors import LowvitError

SOURCES = Path(__file__).with_name("sources")
_SPOILERS = ("CFLAGS", "LDFLAGS", "THREADS", "MAKEFLAGS", "GNUMAKEFLAGS", "MAKEFILES")  # make reads the environment


def missing_tool() -> str | None:
    compiler, *_ = shlex.split(os.environ.get("CC", "")) or ["cc"]
    return next((tool for tool in (compiler, "make") if not shutil.which(tool)), None)


def sources_in(folder: Path, *names: str) -> dict[str, bytes]:
    """The Makefile, the runtime, and the files in ``names``."""
    paths = [*(folder / name for name in ("Makefile", *names)), *sorted(folder.glob("runtime/*.[ch]"))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _make(sources: Mapping[str, bytes], target: str, library: Path) -> None:
    if tool := missing_tool():
        raise LowvitError(f"Running a C export needs {tool}, which was not found. Install a C compiler and make.")
    environment = {name: value for name, value in os.environ.items() if name not in _SPOILERS}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("runtime").mkdir()
        for source, text in sources.items():
            (folder / source).write_bytes(text)
        made = subprocess.run(
            ["make", "-j2", target], cwd=folder, env=environment, capture_output=True, errors="replace"
        )
        if made.returncode:
            lines = made.stderr.splitlines()
            cause = next((line for line in lines if "error" in line), lines[-1] if lines else "make failed")
            raise LowvitError(f"The C code did not compile: {cause}. Set CC to GCC or Clang, with no flags.")
        with files.atomic(library) as scratch:
            shutil.copy(folder / target, scratch)


def library_from(sources: Mapping[str, bytes], target: str) -> Path:
    described = sorted(sources.items()), platform.platform(), os.environ.get("CC")
    library = files.cache_folder() / f"{hashlib.sha256(repr(described).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        _make(sources, target, library)
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise LowvitError(f"The built library does not load here: {error}. Unset CC if it cross-compiles.") from error
    return library


def runtime() -> Path:
    return library_from(sources_in(SOURCES), "liblowvit.so")
