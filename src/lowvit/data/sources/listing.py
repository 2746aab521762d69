"""What the image folders held when a run or a label store began.

Every image keeps its place in the order, the split and the labels. So an unreadable image can be replaced or removed
without losing the work that was done before it was found.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowvit import files
from lowvit.console import log
from lowvit.data.sources.folders import Files, index
from lowvit.data.sources.images import ImageSet, composed
from lowvit.errors import LowvitError, first_line, some

FILE, VERSION = "images.npz", 1
_MOST_CHANGED, _SHARE_CHANGED = 20, 0.01  # whichever is more


@dataclass(frozen=True)
class Listing:
    folder: Path  # the run or the store
    splits: dict[str, Files]

    def apply(self, split: str, images: ImageSet) -> ImageSet:
        """``images``, a whole folder or table, laid out as it was then. Fails if it has changed too much."""
        then, now = self.splits.get(split), images.source
        if then is None or not isinstance(now, Files) or now.identity == then.identity:
            return images
        if len(images) != len(now.sizes):  # a table that repeats images
            return images
        places = {composed(name): place for place, name in enumerate(now)}
        found = [places.pop(composed(name), None) for name in then]
        entries = [(then, old) if new is None else (now, new) for old, new in enumerate(found)]
        removed = frozenset(old for old, new in enumerate(found) if new is None)
        kept = index(now.root, ((source.name(place), int(source.sizes[place])) for source, place in entries))
        samples = {place: then.samples[place] if place in removed else s for place, s in kept.samples.items()}
        source = replace(kept, samples=samples, identity=then.identity, removed=removed)
        changes = {"added": list(places)} | {
            change: [then.name(place) for place in sorted(changed)]
            for change, changed in (("removed", removed), ("replaced", self.replaced(split, source)))
        }
        listed = "; ".join(f"{change} {some(names, 3)}" for change, names in changes.items() if names)
        most = min(max(_MOST_CHANGED, int(_SHARE_CHANGED * len(found))), len(found) // 2)
        if places or sum(map(len, changes.values())) > most:
            raise LowvitError(
                f"The {split} images have changed since {self.folder} was made ({listed}). Up to {most} may be "
                "replaced or removed, and none added. Restore them, or begin again with a new --out."
            )
        if listed:
            log.warning("Some %s images have changed since %s was made: %s.", split, self.folder, listed)
        labels = images.labels[[new or 0 for new in found]]  # a removed image's label is never read
        return ImageSet(source, np.arange(len(found)), labels, images.classes)

    def replaced(self, split: str, now: Files) -> set[int]:
        """The files that have other content than they had. ``now`` must be laid out as it was then."""
        then = self.splits[split]
        resized = np.flatnonzero(now.sizes != then.sizes).tolist()
        return {*resized, *(place for place, digest in now.samples.items() if digest != then.samples[place])}


def write(folder: Path, splits: Mapping[str, ImageSet]) -> None:
    arrays: dict[str, np.ndarray] = {}
    for split, images in splits.items():
        if isinstance(source := images.source, Files):
            texts = {"names": source.names, "identity": source.identity, "samples": b"".join(source.samples.values())}
            numbers = {"ends": source.ends, "sizes": source.sizes, "sampled": np.array(list(source.samples))}
            numbers |= {key: np.frombuffer(text, np.uint8) for key, text in texts.items()}
            arrays |= {f"{split}.{key}": array for key, array in numbers.items()}
    if arrays:
        with files.atomic(folder / FILE) as scratch, scratch.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, version=VERSION, **arrays)


def read(folder: Path | None) -> Listing | None:
    if folder is None or not (folder / FILE).exists():
        return None
    splits = {}
    try:
        with np.load(folder / FILE) as stored:
            files.check_version(folder / FILE, stored["version"].item(), VERSION)
            for split in {key.partition(".")[0] for key in stored} - {"version"}:
                keys = "names", "ends", "sizes", "sampled", "samples", "identity"
                names, ends, sizes, sampled, samples, identity = (stored[f"{split}.{key}"] for key in keys)
                digests = dict(zip(sampled.tolist(), map(bytes, samples.reshape(len(sampled), -1)), strict=True))
                splits[split] = Files(folder, names.tobytes(), ends, sizes, digests, identity.tobytes())
    except Exception as error:  # zipfile, zlib and numpy have no common error, and the work can go on without this
        log.warning("Ignoring %s, so no image may have changed: %s.", folder / FILE, first_line(error))
        return None
    return Listing(folder, splits)
