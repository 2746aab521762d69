"""Parquet files, as Hugging Face data sets store them.

Parquet compresses rows in groups, and training reads them one by one in any order. So the first read from a group
copies its images into a cache, where each can be read alone.
"""

import bisect
import hashlib
import json
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from lowvit import files
from lowvit.console import log
from lowvit.data.decode import decode
from lowvit.data.sources.images import Source
from lowvit.data.tables import parquet_cache
from lowvit.data.tables.table import Table
from lowvit.errors import LowvitError

_IMAGES_AT_ONCE, _ROWS_AT_ONCE, _BUFFER = 128, 2**14, 2**20
_HASHED = 2**16  # bytes at each end of a file
_WORTH_TELLING = 2**27  # bytes of cache


def _reading(path: Path) -> AbstractContextManager[None]:
    return files.reading(path, pa.ArrowException)


def _opened(path: Path, metadata: Any = None) -> Any:
    return pq.ParquetFile(path, metadata=metadata, buffer_size=_BUFFER, pre_buffer=False)


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        start, size = file.read(_HASHED), file.seek(0, os.SEEK_END)
        file.seek(max(size - _HASHED, 0))
        return hashlib.sha256(b"%d " % size + start + file.read()).digest()


def _unusable(error: Exception) -> LowvitError:
    return LowvitError(f"Could not use {files.cache_folder()}: {error}. Delete it, or set XDG_CACHE_HOME.")


def _cells(column: Any) -> list[Any]:
    """Hugging Face's Image, when it holds no bytes, is its path."""
    is_image = pa.types.is_struct(column.type) and column.type.get_field_index("path") >= 0
    return (column.field("path") if is_image else column).to_pylist()


def _class_names(schema: Any, column: str) -> list[str]:
    with suppress(KeyError, TypeError, ValueError, AttributeError, IndexError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    return []


class Rows(Source):
    def __init__(self, paths: list[Path], footers: list[Any], column: str) -> None:
        self.paths, self.footers, self.column = paths, footers, column
        groups = [(f, g) for f, footer in enumerate(footers) for g in range(footer.num_row_groups)]
        self.groups = np.array(groups)
        self.starts = list(accumulate((footers[f].row_group(g).num_rows for f, g in groups), initial=0))
        digests = [hashlib.sha256(_digest(path) + column.encode()).hexdigest() for path in paths]
        self.identity = hashlib.sha256("".join(digests).encode()).digest()
        root, self.times = parquet_cache.root(), [path.stat().st_mtime_ns for path in paths]
        self.caches = [f"{root / digest[:24]}-{time}" for digest, time in zip(digests, self.times, strict=True)]
        try:
            parquet_cache.claim(self, paths, list(map(Path, self.caches)))
        except OSError as error:
            raise _unusable(error) from error
        if (size := sum(path.stat().st_size for path in paths)) > _WORTH_TELLING:
            log.warning(
                "Images are copied to %s as they are first read, about %.1f GB in all. It may be deleted afterwards, "
                "and XDG_CACHE_HOME moves it.",
                root,
                size / 1e9,
            )

    def name(self, index: int) -> str:
        file = self.groups[bisect.bisect_right(self.starts, index) - 1, 0]
        return f"row {index - sum(footer.num_rows for footer in self.footers[:file])} of {self.paths[file]}"

    def _contents(self, file: int, group: int) -> Iterator[bytes]:
        with _reading(self.paths[file]), _opened(self.paths[file], self.footers[file]) as parquet:
            if self.paths[file].stat().st_mtime_ns != self.times[file]:
                raise LowvitError(f"{self.paths[file]} was changed while lowvit read it. Run the command again.")
            for batch in parquet.iter_batches(_IMAGES_AT_ONCE, [group], [self.column], use_threads=False):
                cells = batch.column(0)
                yield from (
                    c or b"" for c in (cells.field("bytes") if pa.types.is_struct(cells.type) else cells).to_pylist()
                )

    def _copy(self, file: int, group: int, target: Path) -> None:
        """The file has where each image starts and the last one ends, as uint64, and then the images."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / ".lock"):  # other workers and ranks may want the same group
            if not target.exists():
                with files.atomic(target) as scratch, scratch.open("wb") as copy:
                    ends = [copy.seek(8 * (self.footers[file].row_group(group).num_rows + 1))]
                    ends += [ends[0] + end for end in accumulate(map(copy.write, self._contents(file, group)))]
                    copy.seek(0)
                    copy.write(np.array(ends, "<u8").tobytes())

    def _content(self, index: int) -> bytes:
        place = bisect.bisect_right(self.starts, index) - 1
        file, group = self.groups[place].tolist()
        if not os.path.exists(path := f"{self.caches[file]}/{group}"):  # noqa: PTH110  (faster)
            self._copy(file, group, Path(path))
        with open(path, "rb", buffering=0) as copy:  # noqa: PTH123
            copy.seek(8 * (index - self.starts[place]))
            start, end = struct.unpack("<QQ", copy.read(16))
            copy.seek(start)
            return copy.read(end - start)

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        try:
            content = self._content(int(index))
        except (OSError, struct.error) as error:
            raise _unusable(error) from error
        return decode(content, sufficient_side, upright, lambda: self.name(index))


class ParquetFiles(Table):
    def __init__(self, paths: list[Path]) -> None:
        self.paths, self.path, self._footers = paths, paths[0], []
        for path in paths:
            with _reading(path):
                self._footers.append(pq.read_metadata(path))
        self._schema, *self._others = (footer.schema.to_arrow_schema() for footer in self._footers)
        self.names = self._schema.names
        if len(set(self.names)) < len(self.names):
            raise LowvitError(f"{self.path} has several columns of one name. Rename or remove one.")
        for path, schema in zip(paths[1:], self._others, strict=True):
            if not schema.equals(self._schema):
                raise LowvitError(f"{path} has other columns than {self.path}. Keep each data set in its own folder.")

    def rows(self, columns: Sequence[str]) -> Iterator[Sequence[Any]]:
        for path, footer in zip(self.paths, self._footers, strict=True):
            if not columns:
                yield from repeat((), footer.num_rows)
                continue
            with _reading(path), _opened(path, footer) as parquet:
                for batch in parquet.iter_batches(
                    _ROWS_AT_ONCE, columns=list(dict.fromkeys(columns)), use_threads=False
                ):
                    yield from zip(*(_cells(batch.column(name)) for name in columns), strict=True)

    def holds_content(self, column: str) -> bool:
        kind = self._schema.field(column).type
        if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            with _reading(self.path), _opened(self.path, self._footers[0]) as parquet:
                batch = next(parquet.iter_batches(1, columns=[column], use_threads=False), None)
            first = (batch and batch.column(0)[0].as_py()) or {}
            return bool(first.get("bytes") or not first.get("path"))
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    def embedded(self, column: str) -> Source | None:
        return Rows(self.paths, self._footers, column) if self.holds_content(column) else None

    def class_names(self, column: str) -> list[str]:
        names = _class_names(self._schema, column)
        for path, schema in zip(self.paths[1:], self._others, strict=True):
            if _class_names(schema, column) not in ([], names):
                raise LowvitError(f"{path} has other classes than {self.path}. Keep each data set in its own folder.")
        return names
