"""A finished or unfinished run, as the report reads it."""

from pathlib import Path

import torch

from lowvit.analysis.analyze import read_analysis
from lowvit.analysis.class_changes import ClassChange, largest_falls
from lowvit.analysis.search.record import read_record
from lowvit.analysis.verdict import run_chance_in_words, run_drop_in_words, training_in_words
from lowvit.export.sizes import file_bytes, float_bytes
from lowvit.loading import load_torch_model
from lowvit.models.card import card_of
from lowvit.quant.bitops import bitops, layer_bitops
from lowvit.quant.convert import width_label
from lowvit.quant.layers import quantized_layers
from lowvit.tasks.drop import drop_in
from lowvit.tasks.table import task_named
from lowvit.training.run import run_folder
from lowvit.training.run.metrics import read_metrics
from lowvit.training.run.state import chosen_score
from lowvit.training.source_model import own_widths


class Run:
    @torch.no_grad()
    def __init__(self, folder: Path) -> None:
        self.name, self.summary = folder.resolve().name, run_folder.read_summary(folder)
        self.scores, self.metrics = self.summary["scores"], read_metrics(folder)
        self.shown = chosen_score(self.summary)
        self.task = task_named(self.summary["task"])
        self.column, self.headline = self.task.columns[self.task.headline], self.shown[self.task.headline]
        self.drop = drop_in(self.shown)
        self.model = load_torch_model(folder)
        self.card = card_of(self.model)
        own = own_widths(self.model)
        self.widths = f"W{own.bits or own.wbits or 32:g}A{own.abits or 32}".replace("W32A32", "float")
        layers = quantized_layers(self.model)
        self.float_megabytes = float_bytes(self.model) / 1e6
        self.megabytes = file_bytes(self.model, "packed") / 1e6 if layers else self.float_megabytes
        self.gbitops = bitops(self.model).item() / 1e9
        self.float_gbitops = 32 * 32 * sum(layer.plan.macs for layer in layers.values()) / 1e9
        self.layers = [(name, width_label(layer), layer_bitops(layer).item() / 1e6) for name, layer in layers.items()]
        self.analysis, search = read_analysis(folder), read_record(folder)
        self.search = search if search and search.exported else None  # once it is finished
        self.drop_in_words = run_drop_in_words(self.summary)
        self.near_chance = run_chance_in_words(self.summary, len(self.card.classes))
        self.remark = self.task.remark(self.shown, self.card)
        self.setback = training_in_words(self.summary, "calibrated start" if layers else "start")

    def classes_that_fell(self) -> list[ClassChange]:
        return largest_falls(self.card.classes, self.scores.get("reference", self.scores["start"]), self.shown)
