"""lowvit's label store: a manifest, and shards with a row of records and a checksum for each image."""

import io
import json
import math
import zlib
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from lowvit import files
from lowvit.console import log
from lowvit.data.labels.codecs import Codec
from lowvit.data.sources import listing
from lowvit.data.sources.folders import Files
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, first_line, some

MANIFEST = "store.json"
VERSION = 2
_MOST_SHARDS = 256
_FEWEST_CROPS = 128  # in a shard
_BYTES_CHECKED_ON_OPENING = 2**17  # of each shard. The rest is checked as it is read.
_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


@dataclass(frozen=True)
class Manifest:
    teacher: str
    teacher_digest: str
    classes: list[str]  # empty if only their number is known
    num_classes: _Count
    label_type: str
    temperature: Annotated[float, Meta(gt=0)]
    crops: _Count  # for each image
    min_area: float | None
    hflip: float | None
    seed: int | None
    upright: bool  # whether boxes refer to the image after its EXIF rotation
    images: _Count
    fingerprint: str
    version: int = VERSION
    crc32: int | None = None  # of the other fields. Version 1 has no checksums.

    @property
    def shard_images(self) -> int:
        return max(math.ceil(self.images / _MOST_SHARDS), math.ceil(_FEWEST_CROPS / self.crops))

    @property
    def shards(self) -> int:
        return math.ceil(self.images / self.shard_images)

    @property
    def codec(self) -> Codec:
        return Codec(self.label_type, self.num_classes)

    def members(self, shard: int) -> range:
        return range(shard * self.shard_images, min((shard + 1) * self.shard_images, self.images))


def _checksum(stored: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: stored[key] for key in sorted(stored) if key != "crc32"}).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    stored = files.read_json(path)
    version = files.check_version(path, stored.get("version"), VERSION)
    if (version > 1 or "crc32" in stored) and stored.get("crc32") != _checksum(stored):
        raise LowvitError(f"{path} is damaged or was edited. Restore it, or run `lowvit label` with a new --out.")
    return files.typed(path, stored, Manifest)


def fingerprint_in(folder: Path | None) -> str | None:
    """Of the images that the store was made from, if ``folder`` is one."""
    return read_manifest(folder).fingerprint if folder and (folder / MANIFEST).exists() else None


class DamagedShard(LowvitError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return "{} is damaged: {}. Run the same `lowvit label` command again to mend it.".format(*self.args)


class Shard:
    """A .npy file with a row for each image. It is open only during a read, since macOS allows few open files."""

    def __init__(self, folder: Path, manifest: Manifest, number: int) -> None:
        self.path, self.members = folder / f"shard-{number:03}.npy", manifest.members(number)
        self._store_checksum, self._header = manifest.crc32, b""
        checksum = [] if manifest.crc32 is None else [("crc32", "<u4")]
        self._row = np.dtype([("records", manifest.codec.dtype, (manifest.crops,)), *checksum])

    def _checksums(self, rows: np.ndarray, first: int) -> list[int]:
        """They cover the store and the image's number too, so a row from elsewhere does not pass."""
        start = zlib.crc32(self._header, self._store_checksum or 0)
        return [
            zlib.crc32(records.tobytes(), zlib.crc32(image.to_bytes(8, "little"), start))
            for image, records in enumerate(rows["records"], first)
        ]

    def write(self, records: np.ndarray) -> None:
        rows, header = np.zeros(len(records), self._row), io.BytesIO()
        rows["records"] = records
        described = records if self._store_checksum is None else rows
        np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(described))
        self._header = header.getvalue()
        if self._store_checksum is not None:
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
        if self._store_checksum is not None and rows["crc32"].tolist() != self._checksums(rows, images.start):
            raise DamagedShard(self.path, "it does not match its checksums")
        return rows["records"]


def _replaced(folder: Path, images: ImageSet) -> list[int]:
    """The members of ``images`` whose files have changed since they were labelled."""
    listed = listing.read(folder)
    then = listed and listed.splits.get("training")
    if not (listed and then and isinstance(images.source, Files) and then.identity == images.source.identity):
        return []
    return np.flatnonzero(np.isin(images.members, list(listed.replaced("training", images.source)))).tolist()


def _is_done(shard: Shard) -> bool:
    try:
        return shard.path.exists() and bool(shard.open())
    except DamagedShard:
        log.warning("%s is damaged, and will be made again.", shard.path)
        return False


def start(folder: Path, manifest: Manifest, images: ImageSet) -> tuple[Manifest, list[int]]:
    """Begin a store, or take up an earlier one. Returns its manifest, and the shards still to write."""
    if (folder / MANIFEST).exists():
        found = read_manifest(folder)
        for name in (field.name for field in fields(Manifest) if field.name not in ("teacher", "version", "crc32")):
            if getattr(found, name) != getattr(manifest, name):
                what = {"fingerprint": "images", "teacher_digest": "teacher"}.get(name, name.replace("_", " "))
                raise LowvitError(f"{folder} holds labels that differ in their {what}. Choose another --out.")
    elif files.is_vacant(folder):
        found = replace(manifest, crc32=_checksum(asdict(manifest)))
        files.write_json(folder / MANIFEST, asdict(found))
    else:
        raise LowvitError(f"{folder} already holds other files. Choose a new or empty folder for --out.")
    shards = [Shard(folder, found, number) for number in range(found.shards)]
    for image in _replaced(folder, images):
        shards[image // found.shard_images].path.unlink(missing_ok=True)
    listing.write(folder, {"training": images})
    return found, [number for number, shard in enumerate(shards) if not _is_done(shard)]


class Store:
    """A finished store, checked against the images it is used with."""

    def __init__(self, folder: Path, images: ImageSet) -> None:
        self.manifest = read_manifest(folder)
        if (self.manifest.fingerprint, self.manifest.images) != (images.fingerprint(), len(images)):
            raise LowvitError(
                f"The labels in {folder} were made from other images ({self.manifest.images} then, {len(images)} "
                "now). Give the same --data, or run `lowvit label` again with a new --out."
            )
        if replaced := _replaced(folder, images):
            raise LowvitError(
                f"The labels in {folder} were made from other images in place of {some(map(images.name, replaced))}. "
                "Run the same `lowvit label` command again to bring them up to date."
            )
        self.codec, self.crops = self.manifest.codec, self.manifest.crops
        self.temperature, self.upright = self.manifest.temperature, self.manifest.upright
        self._shards = [Shard(folder, self.manifest, number) for number in range(self.manifest.shards)]
        if not all(shard.path.exists() for shard in self._shards):
            raise LowvitError(f"The labels in {folder} are unfinished. Run the same `lowvit label` command again.")
        for shard in self._shards:
            shard.open(_BYTES_CHECKED_ON_OPENING)

    def records(self, image: int) -> np.ndarray:
        return self._shards[image // self.manifest.shard_images].records(range(image, image + 1))[0]
