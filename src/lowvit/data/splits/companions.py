"""Tables and shards that lie beside folders of images: whether they are the data, its labels, or neither."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from lowvit import files
from lowvit.data.sources.cells import as_text
from lowvit.data.sources.columns import Columns, UnclearLabels, names_images, names_labels
from lowvit.data.sources.file_kinds import is_photo, stem
from lowvit.data.sources.folders import entries, walk
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.split_names import Role, role_of
from lowvit.data.splits.folders import Folder, has_loose_images, image_folders, images_under
from lowvit.data.tables.table import as_path, columns_of
from lowvit.data.tables.table_files import kind_of, open_table
from lowvit.errors import LowvitError

_FIGURES = ("assets", "figures", "figs", "docs", "doc", "media", "static")
_SHARD = re.compile(r"[_-]\d{5,}(-of-\d+)?\.tar$|(^|/)\d{5,}\.tar$")
_FEW, _DEEPEST = 3, 3  # images; folders
_MOST_TABLES = 20  # more files of one suffix are notes, one for each image


def _words(path: Path) -> list[str]:
    """Those at the start of a text."""
    with files.reading(path), path.open(encoding="utf-8", errors="replace") as file:
        return re.findall(r"[^\s/\"'(),;|=]+", file.read(2**18))


def _has_own_images(root: Path) -> bool:
    """Any but a README's figures: those that it shows, those in a folder for them, and a stray one or two."""
    shown = set(_words(root / "README.md") if (root / "README.md").is_file() else ())
    tops = (entry for entry in entries(root) if entry.name.lower() not in _FIGURES)
    found = (e.name for top in tops for _, e in (walk(top.path, in_order=False) if top.is_dir() else [("", top)]))
    return len(list(islice((name for name in found if is_photo(name) and name not in shown), _FEW))) == _FEW


def _files_apart(folder: Path, prefix: str = "") -> Iterator[str]:
    """The files in ``folder`` and in its folders without images. Those with images take long to list."""
    for entry in entries(folder):
        if not entry.is_dir():
            if kind_of(entry.name):
                yield prefix + entry.name
        elif prefix.count("/") < _DEEPEST and not has_loose_images(Path(entry.path)):
            yield from _files_apart(Path(entry.path), f"{prefix}{entry.name}/")


def shards_under(root: Path, options: DataOptions) -> list[str]:
    """The Parquet or tar files, if they and not the folders are the data."""
    if not _has_own_images(root):
        names = [name for name, _ in walk(root)]
        return [n for n in names if kind_of(n) == "Parquet"] or [n for n in names if kind_of(n) == "tar"]
    names = sorted(_files_apart(root))
    first = next((name for name in names if kind_of(name) == "Parquet"), None)
    table = open_table([root / first], options) if first else None
    rival = first if table and any(map(table.holds_content, table.names)) else next(filter(_SHARD.search, names), None)
    if rival:
        raise LowvitError(
            f"{root} has image files, and also images in {rival}. Give a folder with only one of the two as --data."
        )
    return []


def _tables(root: Path, splits: list[Folder]) -> list[str]:
    """Those on the way to each split's images, and Parquet files wherever they lie apart from images."""
    ends = [inner[0] if len(inner := image_folders(split.path)) == 1 else split.path for split in splits]
    folders = {folder for end in ends for folder in (end, *end.parents) if folder.is_relative_to(root)}
    paths = [Path(e.path) for folder in folders for e in entries(folder) if kind_of(e.name) in ("text", "Parquet")]
    counts = Counter((path.parent, path.suffix) for path in paths)
    names = {
        path.relative_to(root).as_posix()
        for path in paths
        if counts[path.parent, path.suffix] <= _MOST_TABLES
        and (path.suffix != ".txt" or role_of(path.stem) or names_labels(path.stem) or names_images(path.stem))
    }
    return sorted(names | {name for name in _files_apart(root) if kind_of(name) == "Parquet"})


def _image_tables(root: Path, names: list[str], options: DataOptions) -> dict[str, Columns | None]:
    """The tables that list images, unlike a log. None for one that needs mending, or a flag."""
    found: dict[str, Columns | None] = {}
    for name in names:
        try:
            found[name] = columns_of(open_table([root / name], options), options)
        except UnclearLabels:
            found[name] = None
        except LowvitError:
            if any(map(is_photo, _words(root / name))):
                if Path(name).stem == "metadata":
                    raise
                found[name] = None
    return found


def _contradicts(table: Path, columns: Columns, root: Path, options: DataOptions) -> bool:
    """Whether the table gives different labels to images in one folder of ``root``, which so is no class."""
    homes: dict[str, str | None] = {}  # by the ends of an image's path. None if those fit images in several folders.

    def endings(path: str) -> list[str]:
        steps = (stem(path) if is_photo(path) else path).split("/")
        return ["/".join(steps[start:]) for start in range(len(steps))]

    for name, _ in walk(root, in_order=False):
        home, slash, _ = name.partition("/")
        for ending in endings(name) if slash and is_photo(name) else ():
            homes[ending] = home if homes.get(ending, home) == home else None
    labels: dict[str, list[str]] = {}
    for path, *cells in open_table([table], options).rows([columns.image, *columns.labels]):
        own = list(map(as_text, cells))
        known = next((homes[ending] for ending in endings(as_path(path)) if ending in homes), None)
        if known and labels.setdefault(known, own) != own:
            return True
    return False


def labelling_tables(root: Path, splits: dict[Role | None, Folder], options: DataOptions) -> list[str]:
    """The tables to read in place of the folders under ``root``, because the labels are in them."""
    if options.ignore_labels and images_under(root):
        return []
    names = _tables(root, list(splits.values()))
    figures = _FIGURES if (root / "README.md").exists() else ()
    is_lone = bool(names) and None in splits and not has_loose_images(root)  # as images/ is, or there is none
    is_lone = is_lone and sum(folder.name.lower() not in figures for folder in image_folders(root)) < 2
    if is_lone and (plain := [name for name in names if "/" not in name and name.lower().endswith((".csv", ".tsv"))]):
        return plain
    if not (tables := _image_tables(root, names, options)):
        return []
    labelled = {name: columns for name, columns in tables.items() if not columns or columns.labels}
    classed = [split.path for split in splits.values() if not split.has_masks and len(image_folders(split.path)) > 1]
    if is_lone and not classed:
        return list(tables)
    rivals = [
        name
        for name, columns in labelled.items()
        if not classed or (columns and any(_contradicts(root / name, columns, own, options) for own in classed))
    ]
    if rivals and classed and Path(rivals[0]).stem != "metadata":  # which wins, as it does for Hugging Face
        raise LowvitError(
            f"{root / rivals[0]} has other labels than the folders. Give --data {root / rivals[0]}, move it away to go "
            "by the folders, or pass --ignore-labels."
        )
    return list(tables) if rivals else []
