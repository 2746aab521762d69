"""Fill a label store, from a teacher or from an FKD folder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lowvit import devices, distributed, files
from lowvit.console import bar, log
from lowvit.data.batches import Reader, inference_batch
from lowvit.data.crops import BOX_UNIT, CropOptions, Cropper, cut, stack
from lowvit.data.labels import store
from lowvit.data.labels.codecs import Codec, LabelType
from lowvit.data.labels.fkd import FkdFolder
from lowvit.data.labels.manifest import Manifest
from lowvit.data.labels.migration import earlier_digest
from lowvit.data.labels.opening import identity, read_as
from lowvit.data.labels.shard import Shard
from lowvit.data.prefetch import prefetch
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, check_range
from lowvit.models.card import Normalize, Preprocessing, card_of
from lowvit.quant.finite import finite_output
from lowvit.tasks.table import task_of
from lowvit.training.run.digest import model_digest


@dataclass(frozen=True)
class LabelOptions:
    crops: int = 4
    """Random crops to score for each image. One for each epoch you plan means that no crop repeats."""
    label_type: LabelType | None = None
    """What to keep of the teacher's probabilities. Default: marginal_smoothing_k5, or what --from-fkd holds."""
    temperature: float = 1.0
    """Divide the teacher's logits by this. Training does the same to the student's."""
    seed: int = 0
    """Seed for the crops."""

    def __post_init__(self) -> None:
        check_range(self, 1, fields="crops")
        check_range(self, 0.01, fields="temperature")
        check_range(self, 0, 2**32 - 1, fields="seed")


@dataclass
class _Views:
    """Draws the crops of some images, and cuts them out for the teacher."""

    reader: Reader
    cropper: Cropper
    preprocessing: Preprocessing
    codec: Codec
    options: LabelOptions

    def __call__(self, indices: range) -> tuple[np.ndarray, Tensor]:
        records, views = np.zeros((len(indices), self.options.crops), self.codec.dtype), list[np.ndarray]()
        for row, index in zip(records, indices, strict=True):
            pixels = self.reader.read(index, self.cropper.sufficient_side(self.preprocessing.size))
            if pixels is not None:  # otherwise its empty boxes mark the image as skipped
                crops = self.cropper.draw(pixels.shape, len(row), np.random.default_rng([self.options.seed, index]))
                row["box"], row["flip"] = (crops.boxes * BOX_UNIT).round(), crops.flips
                views += cut(pixels, crops, self.preprocessing)
        return records, stack(views, self.preprocessing)


def _fill(out: Path, manifest: Manifest, images: ImageSet, make: Callable[[list[range]], Iterator[np.ndarray]]) -> None:
    """Write this rank's share of the missing shards. ``make`` yields their records, some images at a time."""
    with ExitStack() as stack:

        def start() -> list[Shard]:
            stack.enter_context(files.exclusive(out, "shard-"))
            return store.start(out, manifest, images)

        missing = distributed.on_first(start)
        if len(missing) < manifest.shards:
            log.warning(
                "%d of the %d shards in %s are already done.", manifest.shards - len(missing), manifest.shards, out
            )
        mine = missing[distributed.rank() :: distributed.world_size()]
        pieces = make([shard.members for shard in mine])
        with bar("Labelling", sum(len(s.members) for s in mine) * manifest.crops, "crops") as progress:
            for shard in mine:
                parts: list[np.ndarray] = []
                while sum(map(len, parts)) < len(shard.members):
                    parts.append(next(pieces))
                    progress.update(parts[-1].size)
                shard.write(np.concatenate(parts))
        distributed.summed(torch.zeros(1))  # the lock is held until every rank is done


@torch.no_grad()
@devices.quick_float32()
def label(
    teacher: nn.Module,
    name: str,
    images: ImageSet,
    out: Path,
    options: LabelOptions,
    crop: CropOptions,
    data: DataOptions,
    device: torch.device,
) -> Manifest:
    card, cropper = card_of(teacher), crop.for_images(images, card_of(teacher).preprocessing.size)
    if not card.classes:
        raise LowvitError(f"{name} has no classifier. Give it one first, with `lowvit train` in float.")
    if task_of(card).name != "classes":
        raise LowvitError(
            f"Stored labels hold one class an image, which is not what {name} gives. Train with --teacher."
        )
    manifest = Manifest(
        teacher=name,
        teacher_digest=earlier_digest(teacher, out) or model_digest(teacher),
        classes=list(card.classes),
        num_classes=len(card.classes),
        label_type=options.label_type or "marginal_smoothing_k5",
        temperature=options.temperature,
        crops=options.crops,
        min_area=cropper.min_area,
        hflip=cropper.hflip,
        seed=options.seed,
        upright=True,
        images=len(images),
        fingerprint=images.fingerprint(),
    )
    views = _Views(Reader(images, data), cropper, card.preprocessing, manifest.codec, options)
    model = nn.Sequential(Normalize(card.preprocessing), teacher).to(device)
    batch = inference_batch(card.preprocessing, device)
    step = max(batch // options.crops, 1)

    def make(shards: list[range]) -> Iterator[np.ndarray]:
        keys = [m[start : start + step] for m in shards for start in range(0, len(m), step)]
        for records, pixels in prefetch(views, keys, data.workers):
            if len(pixels):
                with devices.mixed_precision(device):
                    logits = torch.cat([model(part.to(device, non_blocking=True)) for part in pixels.split(batch)])
                read = records["box"].any((1, 2))
                scored = records[read].reshape(-1)
                probabilities = (finite_output(logits.float().cpu()) / options.temperature).softmax(1)
                manifest.codec.encode(probabilities.numpy(), scored)
                records[read] = scored.reshape(-1, options.crops)
            yield records

    _fill(out, manifest, images, make)
    return manifest


def convert_fkd(
    folder: Path, images: ImageSet, out: Path, classes: int, kind: str | None, workers: int | None
) -> Manifest:
    source = FkdFolder(folder, images, classes)
    read_as(source, kind)
    manifest = Manifest(
        teacher=f"FKD folder {folder.resolve().name}",
        teacher_digest=identity(source, images),
        classes=[],
        num_classes=classes,
        label_type=source.codec.kind,
        temperature=source.temperature,
        crops=source.crops,
        min_area=None,
        hflip=None,
        seed=None,
        upright=source.upright,
        images=len(images),
        fingerprint=images.fingerprint(),
    )

    def make(shards: list[range]) -> Iterator[np.ndarray]:
        indices = [index for shard in shards for index in shard]
        return (records[None] for records in prefetch(source.records, indices, workers))

    _fill(out, manifest, images, make)
    return manifest
