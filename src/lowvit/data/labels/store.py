"""lowvit's label store: a manifest, and shards with a row of records and a checksum for each image."""

from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np

from lowvit import files
from lowvit.console import log
from lowvit.data.labels.manifest import MANIFEST, Manifest, checksum, read_manifest
from lowvit.data.labels.migration import shards_of
from lowvit.data.labels.shard import DamagedShard, Shard
from lowvit.data.sources import listing
from lowvit.data.sources.folders import Files
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, some

_BYTES_CHECKED_ON_OPENING = 2**17  # of each shard. The rest is checked as it is read.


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


def start(folder: Path, manifest: Manifest, images: ImageSet) -> list[Shard]:
    """Begin a store, or take up an earlier one. Returns the shards still to write."""
    if (folder / MANIFEST).exists():
        found = read_manifest(folder)
        for name in (field.name for field in fields(Manifest) if field.name not in ("teacher", "version", "crc32")):
            if getattr(found, name) != getattr(manifest, name):
                what = {"fingerprint": "images", "teacher_digest": "teacher"}.get(name, name.replace("_", " "))
                raise LowvitError(f"{folder} holds labels that differ in their {what}. Choose another --out.")
    elif files.is_vacant(folder):
        found = replace(manifest, crc32=checksum(asdict(manifest)))
        files.write_json(folder / MANIFEST, asdict(found))
    else:
        raise LowvitError(f"{folder} already holds other files. Choose a new or empty folder for --out.")
    shards = shards_of(folder, found)
    for image in _replaced(folder, images):
        shards[image // found.shard_images].path.unlink(missing_ok=True)
    listing.write(folder, {"training": images})
    return [shard for shard in shards if not _is_done(shard)]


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
        self._shards = shards_of(folder, self.manifest)
        if not all(shard.path.exists() for shard in self._shards):
            raise LowvitError(f"The labels in {folder} are unfinished. Run the same `lowvit label` command again.")
        for shard in self._shards:
            shard.open(_BYTES_CHECKED_ON_OPENING)

    def records(self, image: int) -> np.ndarray:
        return self._shards[image // self.manifest.shard_images].records(range(image, image + 1))[0]
