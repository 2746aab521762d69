"""A file that lowvit writes under a name of the user's choice holds its own checksum.

Only a file whose seal is whole may be replaced, and only by one of the same kind.
"""

import mmap
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowvit import files
from lowvit.errors import LowvitError

ZEROS = "0" * 8
BLANK = f"lowvit-crc32 {ZEROS}"  # goes into a file before any of the user's text
_SEAL = re.compile(rb'(?s)(?:\A.{8}\{"__metadata__":\{"lowvit":"\{\\"crc32\\":\\"|lowvit-crc32 )(.{8})')


@dataclass(frozen=True)
class Kind:
    description: str
    mark: bytes = b""  # a regex that tells it from lowvit's other files


def _checksum(content: Any, field: slice) -> bytes:
    """Of a whole file, with zeros in the field that holds it."""
    with memoryview(content) as view:
        return b"%08x" % zlib.crc32(view[field.stop :], zlib.crc32(ZEROS.encode(), zlib.crc32(view[: field.start])))


def _field(content: Any) -> slice | None:
    found = _SEAL.search(content)
    return slice(*found.span(1)) if found else None


def is_whole(content: Any) -> bool | None:
    """None, if there is no seal."""
    return content[field] == _checksum(content, field) if (field := _field(content)) else None


def write_sealed(path: Path, content: bytes) -> None:
    field = _field(content)
    assert field, "the content has a blank seal"
    with path.open("wb") as file:
        file.writelines([content[: field.start], _checksum(content, field), memoryview(content)[field.stop :]])


def check_replaceable(path: Path, kind: Kind) -> None:
    """Fail if writing ``path`` would destroy anything but an unchanged file of that kind from lowvit."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    cause = f"exists and is not {kind.description}"
    if path.is_file():
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if re.search(kind.mark, content) is not None:
                if whole := is_whole(content):
                    return
                cause = "has no seal from lowvit" if whole is None else "was changed after lowvit wrote it"
    raise LowvitError(f"{path} {cause}, so lowvit will not replace it. Choose another name, or delete it.")


def write(path: Path, content: bytes, kind: Kind) -> None:
    with files.atomic(path) as scratch:
        write_sealed(scratch, content)
        check_replaceable(path, kind)
