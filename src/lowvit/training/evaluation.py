"""Top-1, top-5 and loss, the same for any number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit import devices, distributed
from lowvit.console import bar
from lowvit.data.batches import centre_batches, inference_batch
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.splits import DataOptions
from lowvit.errors import LowvitError
from lowvit.models.card import card_of
from lowvit.quant.finite import finite_output
from lowvit.quant.trace import evaluating

_UNIT = 2**24  # losses are summed as integers, whose sum does not depend on the order


@dataclass(frozen=True)
class Score:
    top1: float  # percent
    top5: float
    loss: float
    images: int
    class_top1: list[float | None]  # None for a class with no images

    def brief(self) -> dict[str, float]:
        return {"top1": self.top1, "top5": self.top5, "loss": self.loss, "images": self.images}


@torch.no_grad()
@devices.true_float32()
def evaluate(
    model: nn.Module, images: ImageSet, options: DataOptions, device: torch.device, judge: nn.Module | None = None
) -> Score:
    """Score ``model``. For unlabelled images, the predictions of ``judge`` stand in for labels."""
    card = card_of(model)
    sums = torch.zeros(4, len(card.classes), dtype=torch.int64, device=device)  # images, top-1, top-5, loss
    ranks, size = distributed.world_size(), inference_batch(card.preprocessing, device)

    def views(of: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        return centre_batches(images, card_of(of).preprocessing, options, device, distributed.rank(), ranks, size)

    judge_views = views(judge) if judge is not None and card_of(judge).preprocessing != card.preprocessing else None
    with evaluating(model.to(device)), bar("Evaluating", len(images), "images") as progress:
        for x, labels in views(model):
            if judge is not None:
                labels = finite_output(judge(x if judge_views is None else next(judge_views)[0])).argmax(1)
            logits = finite_output(model(x)).float()
            hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            loss = (F.cross_entropy(logits, labels, reduction="none").clamp_max(1e4) * _UNIT).round()
            sums.index_add_(1, labels, torch.stack([torch.ones_like(loss), hits[:, 0], hits.any(1), loss]).long())
            progress.update(len(x) * ranks)
    by_class = distributed.summed(sums).tolist()
    count, top1, top5, total_loss = map(sum, by_class)
    if not count:
        raise LowvitError("None of the validation images can be read. Check the folder.")
    class_top1 = [round(100 * hit / seen, 2) if seen else None for seen, hit in zip(*by_class[:2], strict=True)]
    return Score(100 * top1 / count, 100 * top5 / count, total_loss / _UNIT / count, count, class_top1)
