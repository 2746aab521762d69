"""The files that answers go into. Each replaces only what lowvit wrote, and only once it is whole."""

import csv
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from lowvit import files, seals
from lowvit.errors import LowvitError, some

_ARRAYS = seals.Kind("a file of embeddings", rb"lowvit-crc32 \w{8} embeddings\Z")
_FORMULA = "=", "+", "-", "@", "\t", "\r", "\n"  # how a cell starts that a spreadsheet would run
_SEAL = "lowvit-pixels-crc32"


def _not_replaced(path: Path) -> LowvitError:
    return LowvitError(
        f"{path} exists and is not as lowvit wrote it, so it is not replaced. Choose another --out, or delete it."
    )


def _as_cell(value: Any) -> Any:
    if isinstance(value, str):
        return "'" * (value.startswith(_FORMULA) or value.lstrip().startswith(_FORMULA)) + value
    return f"{value:.6g}"


def _note_of(table: Path) -> Path:
    """A CSV file has no place for a seal, so a hidden file beside it holds its checksum."""
    return table.with_name(f".{table.name[:200]}.crc32")


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _check_table(path: Path) -> None:
    note = _note_of(path)
    is_own = path.is_file() and note.is_file() and note.read_bytes() == _checksum(path.read_bytes()).encode()
    if path.exists() and not (is_own or (path.is_file() and not path.stat().st_size)):
        raise _not_replaced(path)


def save_csv(path: Path, columns: list[str], rows: Iterable[dict[str, Any]]) -> None:
    """The first row may have more ``columns``."""
    _check_table(path)
    with files.atomic(path) as scratch:
        with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            first = list(islice(rows := iter(rows), 1))
            writer = csv.DictWriter(file, list(first[0]) if first else columns)
            writer.writeheader()
            writer.writerows({name: _as_cell(value) for name, value in row.items()} for row in chain(first, rows))
        _check_table(path)
    files.write_text(_note_of(path), _checksum(path.read_bytes()))


@contextmanager
def saving_arrays(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a dict to fill, which becomes an ``.npz`` file."""
    seals.check_replaceable(path, _ARRAYS)
    with files.atomic(path) as scratch:
        scratch.touch()  # so that a folder that cannot be written shows at once
        yield (arrays := dict[str, Any]())
        with scratch.open("wb") as file:
            np.savez(file, **arrays)
        with zipfile.ZipFile(scratch, "a") as archive:
            archive.comment = f"{seals.BLANK} embeddings".encode()
        seals.write_sealed(scratch, scratch.read_bytes())
        seals.check_replaceable(path, _ARRAYS)


def _check_map(path: Path) -> None:
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        if _SEAL in image.info and image.info[_SEAL] == _checksum(image.tobytes()):
            return
    if path.exists():
        raise _not_replaced(path)


def save_maps(folder: Path, names: Sequence[str], maps: Iterable[tuple[str, Image.Image]]) -> None:
    """A PNG for each photo, in the same subfolder and with the same stem. It keeps the texts in its ``info``."""
    if folder.exists() and not folder.is_dir():
        raise LowvitError(f"{folder} is a file, and each photo gets one of its own. Give a folder as --out.")
    targets = {name: str(PurePosixPath(name).with_suffix(".png")) for name in names}
    counts = Counter(targets[name].casefold() for name in names)
    if twins := [name for name in names if counts[targets[name].casefold()] > 1]:
        raise LowvitError(f"{some(twins, 2)} would both become {targets[twins[0]]}. Rename one of them.")
    for target in targets.values():
        _check_map(folder / target)
    for name, image in maps:
        texts = PngImagePlugin.PngInfo()
        for key, text in (image.info | {_SEAL: _checksum(image.tobytes())}).items():
            texts.add_text(str(key), text)
        with files.atomic(folder / targets[name]) as scratch:
            image.save(scratch, "PNG", pnginfo=texts, compress_level=1)
