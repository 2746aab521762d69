"""lowvit's label store: a manifest, and shards of fixed-size records that are read through memory maps."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np

from lowvit import files
from lowvit.data.codecs import Codec
from lowvit.data.images import ImageSet
from lowvit.errors import LowvitError, first_line

MANIFEST = "store.json"
VERSION = 1
_MOST_SHARDS = 256  # each open map holds a file descriptor
_FEWEST_CROPS = 128  # in a shard


@dataclass(frozen=True)
class Manifest:
    teacher: str
    teacher_digest: str
    classes: list[str]  # empty if only their number is known
    num_classes: int
    label_type: str
    temperature: float
    crops: int  # for each image
    min_area: float | None
    hflip: float | None
    seed: int | None
    upright: bool  # whether boxes refer to the image after its EXIF rotation
    images: int
    fingerprint: str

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


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:03}.npy"


def missing_shards(folder: Path, manifest: Manifest) -> list[int]:
    return [shard for shard in range(manifest.shards) if not shard_path(folder, shard).exists()]


def read_manifest(folder: Path) -> Manifest:
    stored = files.read_json(folder / MANIFEST)
    files.check_version(folder, stored.pop("version", None), VERSION)
    return Manifest(**stored)


def start(folder: Path, manifest: Manifest) -> list[int]:
    """Begin a store, or take up an unfinished one. Returns the shards still to write."""
    if (folder / MANIFEST).exists():
        found = read_manifest(folder)
        for name in (field.name for field in fields(Manifest) if field.name != "teacher"):
            if getattr(found, name) != getattr(manifest, name):
                what = {"fingerprint": "images", "teacher_digest": "teacher"}.get(name, name.replace("_", " "))
                raise LowvitError(f"{folder} holds labels that differ in their {what}. Choose another --out.")
    elif files.is_vacant(folder):
        files.write_json(folder / MANIFEST, {"version": VERSION, **asdict(manifest)})
    else:
        raise LowvitError(f"{folder} already holds other files. Choose a new or empty folder for --out.")
    return missing_shards(folder, manifest)


def write_shard(folder: Path, shard: int, records: np.ndarray) -> None:
    with files.atomic(shard_path(folder, shard)) as scratch, scratch.open("wb") as file:
        np.save(file, records)


class Store:
    """A finished store, checked against the images it is used with."""

    def __init__(self, folder: Path, images: ImageSet) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        if self.manifest.fingerprint != images.fingerprint():
            raise LowvitError(
                f"The labels in {folder} were made from other images ({self.manifest.images} then, {len(images)} "
                "now). Give the same --data, or run `lowvit label` again with a new --out."
            )
        if missing_shards(folder, self.manifest):
            raise LowvitError(f"The labels in {folder} are unfinished. Run the same `lowvit label` command again.")
        self.codec, self.crops = self.manifest.codec, self.manifest.crops
        self.temperature, self.upright = self.manifest.temperature, self.manifest.upright
        self._maps = [self._map(shard) for shard in range(self.manifest.shards)]

    def __getstate__(self) -> dict:
        return vars(self) | {"_maps": []}  # pickling a map for a spawned worker would copy its contents

    def _map(self, shard: int) -> np.ndarray:
        path = shard_path(self.folder, shard)
        try:
            return np.load(path, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise LowvitError(
                f"Could not read {path}: {first_line(error)}. Delete it and run the same `lowvit label` command again."
            ) from error

    def records(self, image: int) -> np.ndarray:
        self._maps = self._maps or [self._map(shard) for shard in range(self.manifest.shards)]
        shard, row = divmod(image, self.manifest.shard_images)
        return np.asarray(self._maps[shard][row])
