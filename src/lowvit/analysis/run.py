"""A finished or unfinished run, as the report reads it."""

from pathlib import Path

import torch

from lowvit.analysis.analyze import read_analysis
from lowvit.loading import load_torch_model
from lowvit.models.card import card_of
from lowvit.quant.bitops import bitops, layer_bitops, stored_bytes
from lowvit.quant.convert import width_label
from lowvit.quant.layers import quantized_layers
from lowvit.quant.quantizer import outside_quantizers
from lowvit.tasks.table import task_named
from lowvit.training import run_folder
from lowvit.training.metrics import read_metrics
from lowvit.training.source_model import nominal_widths
from lowvit.training.state import is_worse


class Run:
    @torch.no_grad()
    def __init__(self, folder: Path) -> None:
        self.name, self.summary = folder.resolve().name, run_folder.read_summary(folder)
        self.scores, self.metrics = self.summary["scores"], read_metrics(folder)
        self.shown = self.scores.get("best", self.scores["last"])  # that of the checkpoint which the run stands for
        self.task = task_named(self.summary["task"])
        self.column, self.headline = self.task.columns[self.task.headline], self.shown[self.task.headline]
        self.ended_worse = is_worse(self.scores["last"], self.scores["start"], self.summary)
        self.model = load_torch_model(folder)
        self.card = card_of(self.model)
        self.widths = "W{}A{}".format(*(bits or 32 for bits in nominal_widths(self.model))).replace("W32A32", "float")
        self.megabytes = stored_bytes(self.model) / 1e6
        own = outside_quantizers(dict(self.model.named_parameters())).values()
        self.float_megabytes = 4 * sum(parameter.numel() for parameter in own) / 1e6
        layers = quantized_layers(self.model)
        self.gbitops = bitops(self.model).item() / 1e9
        self.float_gbitops = 32 * 32 * sum(layer.plan.macs for layer in layers.values()) / 1e9
        self.layers = [(name, width_label(layer), layer_bitops(layer).item() / 1e6) for name, layer in layers.items()]
        self.analysis = read_analysis(folder)

    def classes_that_lost(self, count: int = 10) -> list[tuple[str, float, float]]:
        before = self.scores.get("reference", self.scores["start"]).get("class_top1", ())
        rows = zip(self.card.classes, before, self.shown.get("class_top1", ()), strict=False)
        lost = [(name, a, b) for name, a, b in rows if a is not None and b is not None and b < a]
        return sorted(lost, key=lambda row: row[2] - row[1])[:count]
