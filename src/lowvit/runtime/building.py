"""Build lowvit's runtime in a cache, once for all models."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from lowvit import files
from lowvit.errors import LowvitError

LIBRARY, PROGRAM, WEB = (Path(__file__).with_name(name) for name in ("library", "program", "web"))
Sources = Mapping[str, bytes]  # by their paths in an exported folder
_SPOILERS = ("CFLAGS", "LDFLAGS", "THREADS", "MAKEFLAGS", "GNUMAKEFLAGS", "MAKEFILES")  # make reads the environment


def missing_tool() -> str | None:
    compiler, *_ = shlex.split(os.environ.get("CC", "")) or ["cc"]
    return next((tool for tool in (compiler, "make") if not shutil.which(tool)), None)


def sources_in(folder: Path, prefix: str = "") -> dict[str, bytes]:
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.[ch]"))}


def library_sources() -> dict[str, bytes]:
    return sources_in(LIBRARY, "runtime/")


def run_in(folder: Path, command: list[str], fix: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name not in _SPOILERS}
    made = subprocess.run(command, cwd=folder, env=environment, capture_output=True, errors="replace")
    if made.returncode:
        lines = made.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), lines[-1] if lines else "its tool failed")
        raise LowvitError(f"The C code did not compile: {cause}. {fix}")


def cached(sources: Sources, target: str, tools: object, build: Callable[[Path], None]) -> Path:
    """The file ``target``, which ``build`` makes in a folder of the sources. ``tools`` is all else that decides it."""
    digest = hashlib.sha256(repr((sorted(sources.items()), target, tools)).encode()).hexdigest()[:24]
    if not (kept := files.cache_folder() / f"{digest}{Path(target).suffix}").exists():
        with tempfile.TemporaryDirectory() as name:
            for source, text in sources.items():
                (path := Path(name, source)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text)
            build(Path(name))
            with files.atomic(kept) as scratch:
                shutil.copy(Path(name, target), scratch)
    return kept


def library_from(sources: Sources, target: str) -> Path:
    def make(folder: Path) -> None:
        if tool := missing_tool():
            raise LowvitError(f"Running a C export needs {tool}, which was not found. Install a C compiler and make.")
        run_in(folder, ["make", "-j4", target], "Set CC to GCC or Clang, with no flags.")

    library = cached(sources, target, (platform.platform(), os.environ.get("CC")), make)
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise LowvitError(f"The built library does not load here: {error}. Unset CC if it cross-compiles.") from error
    return library


def runtime() -> Path:
    return library_from(library_sources() | {"Makefile": (PROGRAM / "Makefile").read_bytes()}, "liblowvit.so")
