"""What the user says about the images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lowvit.errors import LowvitError, check_range, flag

FROM_PYTHON = Path("/(a torch Dataset)")  # stands for --data
COLUMN_OPTIONS = ("image_column", "label_column", "label_separator", "merge_rows", "split_column", "image_root")


@dataclass(frozen=True)
class DataOptions:
    data: Path
    """A folder of images, of class folders or of splits; a CSV or COCO file; or Parquet or tar files, or their
    folder. With --dataset, its root."""
    dataset: Literal["cifar10", "cifar100", "svhn", "stl10", "fashion-mnist"] | None = None
    """Read this torchvision data set under --data."""
    download: bool = False
    """Download --dataset if it is not there."""
    skip_unreadable: bool = False
    """Name each unreadable image and carry on without it."""
    workers: int | None = None
    """Loader processes for each rank. Default: none on a CPU, up to 8 beside a GPU."""
    val_data: Path | None = None
    """Validation images, of any kind that --data takes. Default: those in --data, or else a tenth is held out."""
    ignore_labels: bool = False
    """Take the images as unlabelled, whatever their folders are called or their table says."""
    image_column: str | None = None
    """The column of paths or images, or in tar files their extension. Default: the one with a usual name."""
    label_column: tuple[str, ...] = ()
    """The column of labels, or several of 0 and 1 that are named after classes. In tar files, an extension or a key
    of the JSON."""
    label_separator: str | None = None
    """What stands between several labels in one cell. Default: |, or ; where that is plain."""
    split_column: str | None = None
    """The column that says train, val or test."""
    image_root: Path | None = None
    """The folder that a table's paths start from. Default: the table's own, or one in it."""
    merge_rows: bool = False
    """Give an image that is in several rows of a table the labels of them all."""

    def __post_init__(self) -> None:
        check_range(self, 0, fields="workers")
        if self.download and not self.dataset:
            raise LowvitError("--download needs --dataset, to say what to download.")
        for name in "data", "val_data", "image_root":
            path = getattr(self, name)
            if path not in (None, FROM_PYTHON) and not (path.exists() or (name == "data" and self.download)):
                raise LowvitError(f"{flag(name)} {path} is not a folder or a file. Give the place of your images.")
        if self.ignore_labels and (self.label_column or self.label_separator):
            raise LowvitError(
                "--ignore-labels leaves nothing for --label-column or --label-separator. Give one of them."
            )
        if self.label_separator == "":
            raise LowvitError("--label-separator is empty. Give what stands between two labels, such as ' '.")
