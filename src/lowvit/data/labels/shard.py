"""One file of a label store."""

import io
import math
import zlib
from pathlib import Path

import numpy as np

from lowvit import files
from lowvit.data.labels.manifest import Manifest
from lowvit.errors import LowvitError, first_line


class DamagedShard(LowvitError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return "{} is damaged: {}. Run the same `lowvit label` command again to mend it.".format(*self.args)


class Shard:
    """A .npy file with a row for each image. It is open only during a read, since macOS allows few open files."""

    _CHECKSUM: tuple = (("crc32", "<u4"),)

    def __init__(self, folder: Path, manifest: Manifest, number: int) -> None:
        self.path, self.members = folder / f"shard-{number:03}.npy", manifest.members(number)
        self._store_checksum, self._header = manifest.crc32, b""
        self._row = np.dtype([("records", manifest.codec.dtype, (manifest.crops,)), *self._CHECKSUM])

    def _checksums(self, rows: np.ndarray, first: int) -> list[int]:
        """They cover the store and the image's number too, so a row from elsewhere does not pass."""
        start = zlib.crc32(self._header, self._store_checksum or 0)
        return [
            zlib.crc32(records.tobytes(), zlib.crc32(image.to_bytes(8, "little"), start))
            for image, records in enumerate(rows["records"], first)
        ]

    def _is_whole(self, rows: np.ndarray, first: int) -> bool:
        return rows["crc32"].tolist() == self._checksums(rows, first)

    def write(self, records: np.ndarray) -> None:
        rows, header = np.zeros(len(records), self._row), io.BytesIO()
        rows["records"] = records
        np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(rows))
        self._header = header.getvalue()
        rows["crc32"] = self._checksums(rows, self.members.start)
        with files.atomic(self.path) as scratch, scratch.open("wb") as file:
            file.writelines([self._header, rows.tobytes()])

    def _read(self, start: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                content = file.read(size)
        except OSError as error:
            raise LowvitError(f"Could not read {self.path}: {first_line(error)}. Check its disk.") from error
        if len(content) != size:
            raise DamagedShard(self.path, "it is cut short")
        return content

    def open(self, checked_bytes: float = math.inf) -> "Shard":
        """Check the file's size, and its first rows."""
        start = self._read(0, 10)
        self._header = self._read(0, len(start) + int.from_bytes(start[8:], "little"))
        if self.path.stat().st_size != len(self._header) + len(self.members) * self._row.itemsize:
            raise DamagedShard(self.path, "it has the wrong size")
        self.records(self.members[: math.ceil(min(checked_bytes / self._row.itemsize, len(self.members)))])
        return self

    def records(self, images: range) -> np.ndarray:
        """(images, crops)"""
        start = len(self._header) + (images.start - self.members.start) * self._row.itemsize
        rows = np.frombuffer(self._read(start, len(images) * self._row.itemsize), self._row)
        if not self._is_whole(rows, images.start):
            raise DamagedShard(self.path, "it does not match its checksums")
        return rows["records"]
