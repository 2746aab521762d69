"""Label stores of format version 1, which have no checksums and another digest of their teacher."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lowvit import files
from lowvit.console import log
from lowvit.data.labels.manifest import MANIFEST, Manifest, read_manifest
from lowvit.data.labels.shard import Shard
from lowvit.models.card import card_of


class _PlainShard(Shard):
    _CHECKSUM = ()

    def _is_whole(self, rows: np.ndarray, first: int) -> bool:
        return True

    def write(self, records: np.ndarray) -> None:
        with files.atomic(self.path) as scratch, scratch.open("wb") as file:
            np.save(file, records)


def shards_of(folder: Path, manifest: Manifest) -> list[Shard]:
    kind = _PlainShard if manifest.version == 1 else Shard
    return [kind(folder, manifest, number) for number in range(manifest.shards)]


def _listed(owner: object, names: str) -> str:
    return ", ".join(f"{name}={getattr(owner, name)!r}" for name in names.split())


def earlier_digest(teacher: nn.Module, store: Path) -> str | None:
    """Of ``teacher``, if there is a ``store`` that knows it by the earlier kind."""
    if not (store / MANIFEST).exists() or read_manifest(store).version > 1:
        return None
    if not teacher.state_dict():
        log.warning("%s does not record its ONNX teacher's weights. If they have changed, use a new --out.", store)
    card = card_of(teacher)
    view = f"Preprocessing({_listed(card.preprocessing, 'size mean std interpolation crop_pct crop_mode')})"
    described = f"{_listed(card, 'architecture')}, preprocessing={view}, {_listed(card, 'classes wordnet_ids args')}"
    digest = hashlib.sha256(f"Card({described})".encode())
    for tensor in teacher.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
