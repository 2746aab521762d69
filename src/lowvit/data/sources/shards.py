"""Tar files as WebDataset writes them: the files of one sample follow each other, and differ after the first dot."""

import hashlib
import json
import os
import re
import tarfile
from array import array
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lowvit import files
from lowvit.data.decode import UnreadableImage, decode, is_image
from lowvit.data.sources.columns import check_not_joined, labels_in, marked, names_labels
from lowvit.data.sources.images import ImageSet, LabelList, Source, sampled_places
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, some

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_TEXT = 2**20  # of a label, a JSON file or an extended header
_PAX_PATH = re.compile(rb"(?m)^\d+ path=(.*)$")


class _Member(NamedTuple):
    key: bytes
    extension: str
    start: int
    size: int


def _members(file: BinaryIO, path: Path) -> Iterator[_Member]:
    """tarfile would take minutes over a million samples, so it only vouches for the first header."""
    try:
        tarfile.TarInfo.frombuf(file.read(_BLOCK), "utf-8", "surrogateescape")
    except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
        return
    except tarfile.HeaderError as error:
        raise LowvitError(f"{path} is damaged or compressed. Give plain tar files, which gunzip makes.") from error
    start, length, long_name = 0, file.seek(0, os.SEEK_END), b""
    while start < length:
        file.seek(start)
        if (header := file.read(_BLOCK))[0] == 0:
            return
        size, kind = int(header[124:136].strip(b"\0 ") or b"0", 8), header[156:157]
        if size < 0 or (start := start + _BLOCK) + size > length:
            raise ValueError("it is cut short")
        if kind in b"xL":  # the next member's extended header
            text = file.read(min(size, _LONGEST_TEXT))
            long_name = text.rstrip(b"\0") if kind == b"L" else b"".join(_PAX_PATH.findall(text))
        else:
            prefix = header[345:500].rstrip(b"\0") if header[257:263] == b"ustar\0" else b""
            name, long_name = long_name or prefix + b"/" + header[:100].partition(b"\0")[0], b""
            folder, _, base = name.rpartition(b"/")
            stem, _, extension = base.partition(b".")
            if kind in b"0\0" and stem:
                yield _Member(folder.strip(b"/") + b"/" + stem, extension.decode(errors="replace").lower(), start, size)
            elif kind in b"12" and is_image(os.fsdecode(base)):
                raise LowvitError(f"{os.fsdecode(base)} in {path} is a link. Make it with tar -h --hard-dereference.")
        start += size + -size % _BLOCK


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


def _image_of(sample: dict[str, _Member], path: Path, wanted: str | None) -> _Member | None:
    found = [e for e in sample if (e == wanted.lower().lstrip(".") if wanted else is_image(f".{e}"))]
    if len(found) > 1:
        raise LowvitError(f"A sample in {path} has several images: {some(found)}. Name one with --image-column.")
    return sample[found[0]] if found else None


def _label_of(sample: dict[str, _Member], file: BinaryIO, path: Path, options: DataOptions) -> Any:
    def text(extension: str) -> str:
        file.seek(sample[extension].start)
        return file.read(min(sample[extension].size, _LONGEST_TEXT)).decode("utf-8-sig")

    wanted = options.label_column
    for extension in wanted[:1] or ("cls", "class", "label"):
        if extension in sample:
            return text(extension)
    record = json.loads(text("json")) if "json" in sample else {}
    if not isinstance(record, dict):
        return record
    keys = [key for key in wanted or record if key in record and (wanted or names_labels(key))]
    if (wanted and len(keys) < len(wanted)) or (not wanted and len(keys) > 1):
        raise LowvitError(f"A sample in {path} has {some([*sample, *record], 20)}. Name its label with --label-column.")
    return marked(keys, [record[key] for key in keys], path) if len(keys) > 1 else record[keys[0]] if keys else None


def read_shards(paths: list[Path], options: DataOptions) -> ImageSet:
    places, labels = array("q"), LabelList()
    for shard, path in enumerate(paths):
        with files.reading(path), path.open("rb") as file:
            for key, group in groupby(_members(file, path), lambda member: member.key):
                sample = {member.extension: member for member in group}
                if image := _image_of(sample, path, options.image_column):
                    places.extend((shard, image.start, image.size))
                    label = None if options.ignore_labels else _label_of(sample, file, path, options)
                    labels.add(labels_in(label, options.label_separator))
                elif "cls" in sample:
                    raise LowvitError(
                        f"{os.fsdecode(key).lstrip('/')} in {path} has {some(sample)}, and no image beside it. Check "
                        "--image-column, or make the file with tar --sort=name."
                    )
    if not places:
        raise LowvitError(f"{paths[0]} holds no images. Give tar files of images, or another --image-column.")
    images = labels.images(Shards(paths, np.frombuffer(places, np.int64).reshape(-1, 3)), np.arange(labels.count))
    if not options.label_separator:
        check_not_joined(images.classes, paths[0])
    return images
