"""Images that are files, and the folders that hold them."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lowvit.console import log
from lowvit.data.decode import decode, is_image
from lowvit.data.sources.file_kinds import is_misnamed_image, is_unreadable_kind, stem, unreadable, without_masks
from lowvit.data.sources.images import ImageSet, Source, composed, sampled_places
from lowvit.errors import LowvitError, some

_SYSTEM = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "system volume information"}


@dataclass(frozen=True)
class Files(Source):
    root: Path
    names: bytes  # paths from there, end to end
    ends: np.ndarray  # where each one ends, after a first 0
    sizes: np.ndarray  # in bytes, and 0 for a file that is missing
    samples: dict[int, bytes]  # the digests of a few files
    identity: bytes  # of all names and sizes, and those digests
    removed: frozenset[int] = frozenset()

    def __iter__(self) -> Iterator[str]:
        return map(self.name, range(len(self.sizes)))

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[self.ends[index] : self.ends[index + 1]])

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        return decode(os.path.join(self.root, self.name(index)), sufficient_side, upright)  # noqa: PTH118  (faster)


def entries(folder: Path | str) -> Iterator[os.DirEntry]:
    """In any order, without hidden and system files."""
    try:
        with os.scandir(folder) as found:
            yield from (entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _SYSTEM)
    except OSError as error:
        raise LowvitError(f"Could not list {folder}: {error.strerror}. Give a readable folder of images.") from error


def visible(folder: Path | str) -> list[os.DirEntry]:
    return sorted(entries(folder), key=lambda entry: composed(entry.name))


def walk(
    folder: Path | str, in_order: bool = True, prefix: str = "", parents: tuple[str, ...] = ()
) -> Iterator[tuple[str, os.DirEntry]]:
    """Each file under ``folder``, with its path from there. Only in order are masks left out."""
    real = os.path.realpath(folder)
    if real in parents:  # a link back to a folder that is being read
        return
    for entry in without_masks(visible(folder)) if in_order else entries(folder):
        if entry.is_dir():
            yield from walk(entry.path, in_order, f"{prefix}{entry.name}/", (*parents, real))
        else:
            yield prefix + entry.name, entry


def _content_digest(path: Path) -> bytes:
    try:
        content = path.read_bytes() if path.is_file() else b""
    except OSError:
        content = b""  # reported when its turn comes
    return hashlib.sha256(content).digest()


def index(root: Path, listed: Iterable[tuple[str, int]]) -> Files:
    """The files with these names and sizes."""
    names, ends, sizes, listing = bytearray(), array("q", [0]), array("q"), hashlib.sha256()
    for name, size in listed:
        names += os.fsencode(name)
        ends.append(len(names))
        sizes.append(size)
        listing.update(os.fsencode(f"{composed(name)}\0{size}\0"))
    if not sizes:
        raise LowvitError(f"{root} holds no images. Give a folder of images, or of class folders with images.")
    files = Files(root, bytes(names), np.array(ends), np.array(sizes), {}, b"")
    samples = {place: _content_digest(root / files.name(place)) for place in sampled_places(len(sizes))}
    return replace(files, samples=samples, identity=listing.digest() + b"".join(samples.values()))


def _unconverted(root: Path, names: list[str]) -> list[str]:
    """Those that have no readable twin beside them, as a RAW has in its own JPEG."""
    twins = set[str]()
    for folder, slash in {name.rpartition("/")[:2] for name in names}:
        images = [f"{folder}{slash}{entry.name}".lower() for entry in entries(root / folder) if is_image(entry.name)]
        twins.update(images, map(stem, images))
    return [name for name in names if twins.isdisjoint((name.lower(), stem(name.lower())))]


def scan(root: Path, ignores_labels: bool = False, skips_unreadable: bool = False) -> ImageSet:
    """Index the images under ``root``. Their folders are the classes; with none, they are unlabelled."""
    labels, classes = array("q"), dict[str, int]()

    def listed() -> Iterator[tuple[str, int]]:
        ignored, photos = list[str](), list[str]()
        for name, entry in walk(root):
            if is_image(name):
                folder, slash, _ = name.partition("/")
                labels.append(classes.setdefault(folder, len(classes)) if slash and not ignores_labels else -1)
                yield name, entry.stat().st_size if entry.is_file() else 0
            else:
                (photos if is_unreadable_kind(name) or is_misnamed_image(entry) else ignored).append(name)
        if lost := _unconverted(root, photos):
            if not skips_unreadable:
                raise unreadable(root, lost)
            log.warning("Skipping photos in %s that lowvit cannot read: %s.", root, some(lost, 3))
        if ignored:
            log.warning("Ignoring files in %s that are not images: %s.", root, some(ignored, 3))

    files = index(root, listed())
    if classes and -1 in labels:
        raise LowvitError(
            f"{root} has both class folders and loose images, such as {files.name(labels.index(-1))}. Move those "
            "into a class, or pass --ignore-labels."
        )
    return ImageSet(files, np.arange(len(labels)), np.array(labels), tuple(map(composed, classes)))
