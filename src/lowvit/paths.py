"""Names in a run's folder, and where a path went when that folder moved."""

import os
from pathlib import Path

BEST, LAST, FLOAT = "best.safetensors", "last.safetensors", "float.safetensors"
CONFIG = "config.yaml"
PACKED = "packed.safetensors"  # suggested for an export
EXPORT_NAMES = {"onnx": "model.onnx", "qdq": "qdq.onnx", "packed": PACKED, "c": "c"}


def is_run(folder: Path) -> bool:
    """Whether `lowvit train` has begun in ``folder``."""
    return (folder / LAST).exists() or any(folder.glob("log-rank*.txt"))


def moved_along(path: str, old_run: str, new_run: Path) -> Path:
    """Where ``path`` is now, if it kept its place beside a run that moved."""
    try:
        return (new_run.resolve() / os.path.relpath(path, old_run)).resolve()
    except ValueError:  # on Windows, no relative path leads to another drive
        return Path(path)
