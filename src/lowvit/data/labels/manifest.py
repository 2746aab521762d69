"""What a label store says of itself."""

import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from lowvit import files
from lowvit.data.labels.codecs import Codec
from lowvit.errors import LowvitError

MANIFEST = "store.json"
VERSION = 2
_MOST_SHARDS = 256
_FEWEST_CROPS = 128  # in a shard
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
    crc32: int | None = None  # of the other fields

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


def checksum(stored: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: stored[key] for key in sorted(stored) if key != "crc32"}).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    stored = files.read_json(path)
    version = files.check_version(path, stored.get("version"), VERSION)
    if (version > 1 or "crc32" in stored) and stored.get("crc32") != checksum(stored):
        raise LowvitError(f"{path} is damaged or was edited. Restore it, or run `lowvit label` with a new --out.")
    return files.typed(path, stored, Manifest)


def fingerprint_in(folder: Path | None) -> str | None:
    """Of the images that the store was made from, if ``folder`` is one."""
    return read_manifest(folder).fingerprint if folder and (folder / MANIFEST).exists() else None
