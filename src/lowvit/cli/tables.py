"""Tables on standard output."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import nn

from lowvit.errors import printable
from lowvit.quant.bitops import bitops, layer_bitops
from lowvit.quant.convert import width_label
from lowvit.quant.layers import quantized_layers


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], left: int = 1) -> None:
    """The first ``left`` columns are text, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell)).replace("\n", r"\n")) for cell in row))  # Text has no markup
    console = Console()
    console.width = console.width if console.is_terminal else 10_000  # a pipe gets whole lines
    console.print(table)


@torch.no_grad()
def print_widths(model: nn.Module) -> None:
    layers = quantized_layers(model)
    rows = [(name, width_label(layer), f"{layer_bitops(layer) / 1e6:,.1f}") for name, layer in layers.items()]
    print_table(
        ["Layer", "Widths", "M BitOps"], [*rows, ("total", "", f"{bitops(model) / 1e6:,.1f}")] if rows else [], left=2
    )
