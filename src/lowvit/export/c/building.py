"""Build an exported folder's library in a cache, so that the folder stays fit to be copied to another machine."""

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
from lowvit.export.c.sources.model import Model

_SETTINGS = ("CC", "CFLAGS", "LDFLAGS", "THREADS")  # that the Makefile takes from the environment


def missing_tool() -> str | None:
    compiler, *_ = shlex.split(os.environ.get("CC", "")) or ["cc"]
    return next((tool for tool in (compiler, "make") if not shutil.which(tool)), None)


def _sources_in(folder: Path) -> dict[str, bytes]:
    """What the library is built from."""
    paths = [folder / "Makefile", folder / "model.c", folder / "model.h", *sorted(folder.glob("runtime/*.[ch]"))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _key(sources: Mapping[str, bytes]) -> str:
    described = sorted(sources.items()), platform.platform(), [os.environ.get(name) for name in _SETTINGS]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:24]


def _library_for(sources: Mapping[str, bytes]) -> Path:
    """The kernels are the same for every model, and are compiled once."""
    cache = files.cache_folder() / _key({name: text for name, text in sources.items() if not name.startswith("model.")})
    if (library := cache / f"{_key(sources)}.so").exists():
        return library
    if tool := missing_tool():
        raise LowvitError(f"Running a C export needs {tool}, which was not found. Install a C compiler and make.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "runtime").mkdir()
        for source, text in sources.items():
            (folder / source).write_bytes(text)
        for compiled in cache.glob("*.o"):
            shutil.copyfile(compiled, folder / "runtime" / compiled.name)
        made = subprocess.run(["make", "-j2", "libmodel.so"], cwd=folder, capture_output=True, errors="replace")
        if made.returncode:
            lines = made.stderr.splitlines()
            cause = next((line for line in lines if "error" in line), lines[-1] if lines else "make failed")
            raise LowvitError(f"The C code did not compile: {cause}. Check CC and CFLAGS, or export the model again.")
        results = {cache / path.name: path for path in folder.glob("runtime/*.o")} | {library: folder / "libmodel.so"}
        for kept, path in results.items():
            if not kept.exists():
                with files.atomic(kept) as scratch:
                    shutil.copy(path, scratch)
    return library


def built(folder: Path, kernels: str | None = None) -> Model:
    with files.reading(folder):
        library = _library_for(_sources_in(folder))
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            raise LowvitError(
                f"The built library does not load here: {error}. Unset CC if it cross-compiles."
            ) from error
        return Model(folder, library, kernels)
