"""Sets of images. They hold arrays, not an object for each image, so forked loader workers copy nothing."""

import hashlib
import os
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowvit.console import log
from lowvit.data.decode import SUFFIXES, decode
from lowvit.errors import LowvitError, some

_SYSTEM = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information"}
_SAMPLED = 64  # files whose content goes into a fingerprint, beside every name and size


@dataclass(frozen=True)
class Files:
    root: Path
    names: bytes  # relative paths, end to end
    ends: np.ndarray  # where each one ends, after a first 0
    sizes: np.ndarray  # in bytes, and 0 for a dangling link
    samples: dict[int, bytes]  # the digests of a few files
    identity: bytes  # of all names and sizes, and those digests
    removed: frozenset[int] = frozenset()  # files that are gone, and keep their place

    def __iter__(self) -> Iterator[str]:
        return map(self.name, range(len(self.sizes)))

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[self.ends[index] : self.ends[index + 1]])

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        return decode(f"{self.root}/{self.name(index)}", sufficient_side, upright)


@dataclass(frozen=True)
class Pixels:
    array: np.ndarray  # uint8 (images, height, width, 3)

    def name(self, index: int) -> str:
        return str(index)

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        return self.array[index].copy()

    @property
    def identity(self) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(self.array).data).digest()


@dataclass(frozen=True)
class ImageSet:
    source: Files | Pixels
    members: np.ndarray  # indices into the source
    labels: np.ndarray  # for each member, an index into ``classes``, or -1
    classes: tuple[str, ...]  # empty if the images are unlabelled

    def __len__(self) -> int:
        return len(self.members)

    def name(self, index: int) -> str:
        return self.source.name(self.members[index])

    def read(self, index: int, sufficient_side: int | None = None, upright: bool = True) -> np.ndarray:
        return self.source.read(self.members[index], sufficient_side, upright)

    def is_removed(self, index: int) -> bool:
        return isinstance(self.source, Files) and self.members[index] in self.source.removed

    def subset(self, picked: np.ndarray) -> "ImageSet":
        return replace(self, members=self.members[picked], labels=self.labels[picked])

    def sample(self, count: int, seed: int) -> "ImageSet":
        return self.subset(np.random.default_rng(seed).permutation(len(self))[:count])

    def fingerprint(self) -> str:
        """Changes when images are added, removed, renamed or resized, but not when their folder moves."""
        return hashlib.sha256(self.source.identity + self.members.astype("<i8").tobytes()).hexdigest()


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def visible(folder: Path | str) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM]
    except OSError as error:
        raise LowvitError(f"Could not list {folder}: {error.strerror}. Give a readable folder of images.") from error
    return sorted(kept, key=lambda entry: composed(entry.name))


def _walk(folder: str, prefix: str, parents: tuple[str, ...]) -> Iterator[tuple[str, os.DirEntry]]:
    real = os.path.realpath(folder)
    if real in parents:  # a link back to a folder that is being read
        return
    for entry in visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*parents, real))
        else:
            yield prefix + entry.name, entry


def _content_digest(path: Path) -> bytes:
    try:
        content = path.read_bytes() if path.is_file() else b""
    except OSError:
        content = b""  # reported when its turn comes
    return hashlib.sha256(content).digest()


def index(root: Path, entries: Iterable[tuple[str, int]]) -> ImageSet:
    """The images with these names and sizes. Their folders are the classes; with none, they are unlabelled."""
    names, ends, sizes, labels, listing = bytearray(), array("q", [0]), array("q"), array("q"), hashlib.sha256()
    classes: dict[str, int] = {}
    for name, size in entries:
        folder, slash, _ = name.partition("/")
        labels.append(classes.setdefault(folder, len(classes)) if slash else -1)
        names += os.fsencode(name)
        ends.append(len(names))
        sizes.append(size)
        listing.update(os.fsencode(f"{composed(name)}\0{size}\0"))
    if not labels:
        raise LowvitError(f"{root} holds no images. Give a folder of images, or of class folders with images.")
    files = Files(root, bytes(names), np.array(ends), np.array(sizes), {}, b"")
    if classes and -1 in labels:
        raise LowvitError(
            f"{root} has both class folders and loose images, such as {files.name(labels.index(-1))}. Move those "
            "into a class."
        )
    picked = np.unique(np.linspace(0, len(labels) - 1, _SAMPLED).astype(int)).tolist()
    samples = {place: _content_digest(root / files.name(place)) for place in picked}
    files = replace(files, samples=samples, identity=listing.digest() + b"".join(samples.values()))
    return ImageSet(files, np.arange(len(labels)), np.array(labels), tuple(map(composed, classes)))


def scan(root: Path) -> ImageSet:
    """Index the images under ``root``."""

    def entries() -> Iterator[tuple[str, int]]:
        ignored = []
        for name, entry in _walk(str(root), "", ()):
            if name[name.rfind(".") :].lower() in SUFFIXES:
                yield name, entry.stat().st_size if entry.is_file() else 0
            else:
                ignored.append(name)
        if ignored:
            log.warning("Ignoring files in %s that are not a supported kind of image: %s.", root, some(ignored, 3))

    return index(root, entries())
