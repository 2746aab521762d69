from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from lowvit import devices, distributed
from lowvit.cli.config import SETTINGS, Config, TrustCode, section
from lowvit.cli.launch import Processes, on_ranks
from lowvit.data.crops import CropOptions
from lowvit.data.labels.manifest import fingerprint_in
from lowvit.data.sources import listing
from lowvit.data.sources.matching import completed
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.errors import LowvitError, check_range
from lowvit.loading import open_model
from lowvit.models.card import card_of, with_card
from lowvit.models.settings import ModelSettings
from lowvit.training.labelling import LabelOptions, convert_fkd, label


@dataclass(frozen=True)
class SourceOptions:
    out: Path
    """The store's folder. An unfinished store is continued."""
    teacher: str | None = None
    """The MODEL that scores the crops."""
    from_fkd: Path | None = None
    """Convert this FKD label folder, instead of running a teacher."""
    num_classes: int = 1000
    """The number of classes in --from-fkd, which its files do not record."""

    def __post_init__(self) -> None:
        check_range(self, 1, fields="num_classes")
        if bool(self.teacher) == bool(self.from_fkd):
            raise LowvitError("Give one source of labels: --teacher MODEL or --from-fkd FOLDER.")
        if self.teacher and self.num_classes != SourceOptions.num_classes:
            raise LowvitError("--num-classes is for --from-fkd. A teacher knows its classes.")


def command(
    *,
    source: Annotated[SourceOptions, section("Source and store", 0)],
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
    data: Annotated[DataOptions, section("Data", 1)],
    options: Annotated[LabelOptions, section("Labels", 2)] = LabelOptions(),
    crop: Annotated[CropOptions, section("Crops", 3)] = CropOptions(),
    trust_code: TrustCode = False,
    nproc: Processes = 1,
    config: Config = None,
) -> None:
    """Store a teacher's predictions for random crops of the training images.

    Example: lowvit label --teacher google/vit-base-patch16-224 --data photos --crops 4 --out labels
    """
    if source.from_fkd and (
        replace(options, label_type=None) != LabelOptions() or crop != CropOptions() or settings != ModelSettings()
    ):
        raise LowvitError(
            "--from-fkd keeps the folder's crops and scores. Of the label options, give only --label-type."
        )

    def work() -> None:
        earlier = distributed.on_first(lambda: listing.read(source.out))
        images = open_splits(data, earlier, lambda: distributed.on_first(lambda: fingerprint_in(source.out)))[0]
        if source.from_fkd:
            made = convert_fkd(
                source.from_fkd, images, source.out, source.num_classes, options.label_type, data.workers
            )
        else:
            name = str(source.teacher)
            teacher = open_model(name, settings, trust_code=trust_code)
            if settings.class_order:
                with_card(teacher, completed(card_of(teacher), images))
            made = label(teacher, name, images, source.out, options, crop, data, devices.current())
        if distributed.rank() == 0:
            size = made.codec.dtype.itemsize
            print(
                f"{source.out}: {made.images:,} images, {made.crops} crops each, {made.label_type}, {size} bytes a crop"
            )

    on_ranks(nproc, work)
