import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lowvit.export.c.matrices import CACHE_LINE, RUN, View, padded
from lowvit.export.c.operators.step import Step
from lowvit.export.c.weights import rounds_for_any
from lowvit.export.c.writer import Fields, Writer
from lowvit.quant.attention import QAttention

_LOG2_E = math.log2(math.e)
_BATCH = 12  # of queries, as in heads.h


@dataclass(eq=False)
class Attention(Step):
    OPERATOR = "attention"
    layer: QAttention
    q: View  # these three are in order, window after window
    k: View
    v: View
    windows: int
    scales: Tensor  # for each head
    biases: Tensor | None  # (heads, queries, keys)
    masks: Tensor | None  # (windows, queries, keys)

    @property
    def heads(self) -> int:
        return len(self.scales)

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of each operand, for one head in one window."""
        q, k, v = ((len(view.table) // self.windows, view.width // self.heads) for view in self.sources())
        return {"q": q, "k": k, "v": v, "softmax": (q[0], k[0])}

    def grids(self) -> dict[str, Tensor]:
        """Each operand's step, zero, lowest and highest code, for each head. Keys and values are signed."""
        found = {}
        for operand in QAttention.OPERANDS:
            quantizer = self.layer.get_submodule(f"{operand}_quantizer")
            step, offset, low, high = quantizer.grid(torch.empty(0))  # type: ignore[operator]
            moved = -low - (high - low + 1) / 2 * (operand in ("k", "v"))
            parts = step, moved - (0 if offset is None else offset / step), low + moved, high + moved
            found[operand] = torch.stack([torch.as_tensor(p).flatten().expand(self.heads) for p in parts], 1)
        return found

    def sources(self) -> list[View]:
        return [self.q, self.k, self.v]

    def shorten(self, rows: int) -> bool:
        if rows and self.windows == 1:
            self.q = self.q.first(rows)
        return rows > 0

    def scratch(self) -> list[int]:
        (queries, _), (keys, features), (_, values), _ = self.shapes().values()
        keys, features, values = map(padded, (keys, features, values))
        parts = [_BATCH * features + CACHE_LINE, 3 * keys * (features + values), 4 * keys, 4 * values]
        parts += [4 * _BATCH * keys, _BATCH * keys + CACHE_LINE, 4 * _BATCH * max(keys, values)]
        parts += [_BATCH * (2 * padded(max(keys, features), RUN) + CACHE_LINE)]
        return parts + [4 * queries * keys] * (self.biases is not None)

    def quantizers(self, writer: Writer) -> Fields:
        grids = self.grids()
        q, k, v, softmax = (float(grid[:, 2:].abs().max()) for grid in grids.values())
        return {
            "grids": writer.floats(torch.cat(list(grids.values()), 1), 1),
            "logit_rounds": rounds_for_any(q, k),
            "value_rounds": rounds_for_any(softmax, v),
        }

    def _biases(self, writer: Writer) -> Fields:
        """A table of relative positions has few distinct entries, and a shifted Swin few distinct masks."""
        found = dict.fromkeys(("biases", "bias_index", "bias_count", "masks", "mask_index"), 0)
        if self.biases is None:
            return found
        table, index = self.biases[:, : len(self.q.table)].flatten(1).unique(dim=1, return_inverse=True)
        found |= {
            "biases": writer.floats(table * _LOG2_E, 1),
            "bias_index": writer.integers(index),
            "bias_count": table.shape[1],
        }
        if self.masks is not None:
            masks, index = self.masks.unique(dim=0, return_inverse=True)
            found["masks"] = writer.floats(masks * _LOG2_E)
            found["mask_index"] = writer.integers(index.where(self.masks.flatten(1).any(1), -1))
        return found

    def fields(self, writer: Writer) -> Fields:
        (queries, features), (keys, _), (_, values), _ = self.shapes().values()
        return {
            "windows": self.windows,
            "heads": self.heads,
            "features": features,
            "queries": queries,
            "keys": keys,
            **{name: writer.viewed(view) for name, view in zip("qkv", self.sources(), strict=True)},
            **self.quantizers(writer),
            "scale": float(self.scales[0]),
            **self._biases(writer),
            "by_peak": bool(self.layer.plan.peak),
            "centres_values": bool(self.layer.plan.centred),
            "target": writer.place(self.target),
            "value_features": values,
            "scales": writer.floats(self.scales if self.scales.diff().any() else None),
        }


class FloatAttention(Attention):
    OPERATOR = "float_attention"

    def scratch(self) -> list[int]:
        keys, features = self.shapes()["k"]
        return [4 * padded(keys) * (features + 2 * _BATCH), _BATCH * CACHE_LINE]

    def quantizers(self, writer: Writer) -> Fields:
        return {"grids": 0, "logit_rounds": 0, "value_rounds": 0}
