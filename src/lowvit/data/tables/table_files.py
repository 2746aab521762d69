"""The kinds of file that hold a table or images, by their suffix."""

from pathlib import Path

from lowvit.data.sources.options import DataOptions
from lowvit.data.tables.csv_files import CsvFile
from lowvit.data.tables.json_lines import JsonLines
from lowvit.data.tables.table import Table
from lowvit.errors import LowvitError, some

_KINDS = {"text": (".csv", ".tsv", ".jsonl", ".txt"), "Parquet": (".parquet",), "tar": (".tar", ".tgz", ".tar.gz")}


def kind_of(name: str) -> str | None:
    return next((kind for kind, suffixes in _KINDS.items() if name.lower().endswith(suffixes)), None)


def open_table(paths: list[Path], options: DataOptions) -> Table:
    if {kind_of(path.name) for path in paths} == {"Parquet"}:
        from lowvit.data.tables.parquet import ParquetFiles  # pyarrow is large, and only this needs it

        return ParquetFiles(paths)
    if len(paths) > 1:
        raise LowvitError(f"There are several tables: {some(paths)}. Give one as --data, and one as --val-data.")
    return JsonLines(paths[0]) if paths[0].suffix.lower() == ".jsonl" else CsvFile(paths[0], options.image_column)
