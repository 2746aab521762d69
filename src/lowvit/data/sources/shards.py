"""Tar files as WebDataset writes them: the files of one sample follow each other, and differ after the first dot."""

import functools
import hashlib
import json
import os
import tarfile
from array import array
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lowvit import files
from lowvit.console import log
from lowvit.data.decode import UnreadableImage, decode, is_image
from lowvit.data.sources.cells import LabelCells, marks_in, quoted
from lowvit.data.sources.columns import names_labels
from lowvit.data.sources.file_kinds import is_unreadable_kind, unreadable
from lowvit.data.sources.images import ImageSet, Source, sampled_places
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, some

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_TEXT = 2**20  # of a label or a JSON file
_Sample = dict[str, tuple[int, int]]  # for each extension, the start and the size of its content


def _members(file: BinaryIO, path: Path) -> Iterator[tarfile.TarInfo]:
    try:
        archive: Any = tarfile.TarFile(fileobj=file, encoding="utf-8")
    except tarfile.ReadError as error:
        raise LowvitError(f"{path} is damaged or compressed. Give plain tar files, which gunzip makes.") from error
    while (member := archive.next()) and member.size >= 0:
        archive.members.clear()  # or it would keep them all
        yield member
    file.seek(archive.offset)
    if member or any(file.read(_BLOCK)):  # tarfile takes a damaged header for the end
        raise ValueError("it is cut short, or damaged")


def _samples(file: BinaryIO, path: Path) -> Iterator[tuple[str, _Sample]]:
    """Each with its name."""
    last_key, sample, seen = "", _Sample(), set[str]()
    for member in _members(file, path):
        folder, _, base = member.name.rpartition("/")
        stem, _, extension = base.partition(".")
        if (member.islnk() or member.issym() or member.issparse()) and is_image(base):
            raise LowvitError(f"{quoted(base)} in {path} is a link or sparse. Make it with tar -h --hard-dereference.")
        if not (stem and member.isreg()):
            continue
        if (key := f"{folder}/{stem}".removeprefix("./").lstrip("/")) != last_key:
            yield last_key, sample
            last_key, sample = key, {}
        if (whole := f"{key}.{extension.lower()}") in seen:
            raise LowvitError(f"{path} has {quoted(whole)} twice. Make it again, with each name once.")
        seen.add(whole)
        sample[extension.lower()] = member.offset_data, member.size
    yield last_key, sample


class Shards(Source):
    def __init__(self, paths: list[Path], places: np.ndarray) -> None:
        """``places`` has each image's shard, start and size."""
        self.paths, self.places = list(map(str, paths)), places
        digest = hashlib.sha256(places.astype("<i8", copy=False).data)
        for index in sampled_places(len(places)):
            digest.update(self._content(index))
        self.identity = digest.digest()

    def _bytes(self, shard: int, start: int, size: int) -> bytes:
        try:
            with open(self.paths[shard], "rb", buffering=0) as file:  # noqa: PTH123  (faster)
                file.seek(start)
                return file.read(size)
        except OSError as error:
            raise UnreadableImage(f"Could not read {self.paths[shard]}: {error.strerror}. Restore it.") from error

    def _content(self, index: int) -> bytes:
        return self._bytes(*self.places[index].tolist())

    def name(self, index: int) -> str:
        shard, start, _ = self.places[index].tolist()
        name = self._bytes(shard, start - _BLOCK, 100).partition(b"\0")[0]
        return f"{os.fsdecode(name)} in {self.paths[shard]}"

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        return decode(self._content(index), sufficient_side, upright, lambda: self.name(index))


def _extensions(present: tuple[str, ...], path: Path, options: DataOptions) -> tuple[str | None, str | None]:
    """Those of a sample's image and of its label."""
    names, column = {extension[-100:]: extension for extension in present}, options.image_column
    images = [name for name in names if (name == column.lower().lstrip(".") if column else is_image(f".{name}"))]
    if len(images) > 1:
        raise LowvitError(f"A sample in {path} has several images: {some(images)}. Name one with --image-column.")
    if not images and "cls" in names and not any(is_unreadable_kind(f".{name}") for name in names):
        raise LowvitError(
            f"A sample in {path} has {some(names)}, and no image beside it. Check --image-column, or make the file "
            "with tar --sort=name."
        )
    label = next((names[n] for n in (*(options.label_column or ("cls", "class", "label")), "json") if n in names), None)
    if images and options.label_column and label is None:
        raise LowvitError(f"A sample in {path} has {some(names)}. Name its label with --label-column.")
    return names[images[0]] if images else None, None if options.ignore_labels else label


def _label_in(record: Any, path: Path, wanted: tuple[str, ...]) -> Any:
    if not isinstance(record, dict):
        return record
    keys = [key for key in wanted or record if key in record and (wanted or names_labels(key))]
    if len(keys) < len(wanted) or (not wanted and len(keys) > 1):
        raise LowvitError(
            f"The JSON in {path} has {some(map(quoted, record), 20)}. Name its label with --label-column."
        )
    if len(keys) > 1:
        return list(compress(keys, marks_in(keys, [record[key] for key in keys], path)))
    return record[keys[0]] if keys else None


def read_shards(paths: list[Path], options: DataOptions) -> ImageSet:
    places, cells, lost = array("q"), LabelCells(paths[0], options.label_separator), list[str]()
    for shard, path in enumerate(paths):
        extensions = functools.cache(functools.partial(_extensions, path=path, options=options))
        unlabelled, imageless = set[str](), set[str]()
        with files.reading(path, tarfile.TarError), path.open("rb") as file:
            for key, sample in _samples(file, path):
                image, holder = extensions(tuple(sample))
                if image is None:
                    lost += filter(is_unreadable_kind, (f"{key}.{end}" for end in sample))
                    if lost and not options.skip_unreadable:
                        raise unreadable(path, lost)
                    if holder:
                        imageless.add(key)
                    continue
                if not holder:
                    unlabelled.add(key)
                places.extend((shard, *sample[image]))
                label = None
                if holder:
                    start, size = sample[holder]
                    file.seek(start)
                    label = file.read(min(size, _LONGEST_TEXT))
                if label and holder == "json":
                    label = _label_in(json.loads(label), path, options.label_column)
                cells.add(label)
        if apart := unlabelled & imageless:
            raise LowvitError(
                f"The image and the label of {quoted(min(apart))} are apart in {path}. Make it with tar "
                "--sort=name, or pass --ignore-labels."
            )
    if lost:
        log.warning("Skipping photos in %s that lowvit cannot read: %s.", some(paths, 1), some(map(quoted, lost), 3))
    if not places:
        raise LowvitError(f"{paths[0]} holds no images. Give tar files of images, or another --image-column.")
    source = Shards(paths, np.frombuffer(places, np.int64).reshape(-1, 3))
    return cells.read()[0].images(source, np.arange(len(source.places)))
