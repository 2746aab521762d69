"""The entropy-coded end of weights.bin. The runtime decodes it once, when the model is opened."""

import struct
from typing import NamedTuple

import numpy as np
import torch

from lowvit.export.coding import encode, lanes_for
from lowvit.quant.entropy import tables_for

_FLOATS = 32  # in place of a panel's bits


class Finished(NamedTuple):
    parts: bytes  # a coded_part in steps.h for each
    tables: bytes
    stream: bytes
    lanes: int
    reach: int  # the decoded bytes, with room for the stream that is not yet read to lie behind them


class CodedParts:
    def __init__(self) -> None:
        self.records: list[bytes] = []
        self.codes: list[np.ndarray] = []
        self.tables: list[np.ndarray] = []
        self.ends = [0]  # of the decoded parts

    def _add(self, codes: np.ndarray, tables: np.ndarray, bits: int, step: float) -> None:
        """``codes`` is (groups, 16, 4), and ``tables`` has one for each of those 16."""
        self.records.append(struct.pack("<IIf", codes.size, bits, step) + tables.tobytes())
        self.codes.append(codes.ravel())
        self.tables.append(tables)
        self.ends.append(self.ends[-1] + codes.size * bits // 8)

    def add_panel(self, rows: np.ndarray, bits: int) -> None:
        tables = tables_for(torch.from_numpy(rows)).numpy().astype(np.uint8)
        self._add(rows.reshape(len(rows), -1, 4).transpose(1, 0, 2), tables, bits, 0)

    def add_floats(self, rows: np.ndarray, steps: np.ndarray) -> None:
        for row, table, step in zip(rows, tables_for(torch.from_numpy(rows)).tolist(), steps, strict=True):
            self._add(row, np.full(16, table, np.uint8), _FLOATS, step)

    def finished(self) -> Finished:
        if not self.records:
            return Finished(b"", b"", b"", 0, 0)
        pairs = zip(self.tables, self.codes, strict=True)
        tables = np.concatenate([np.resize(own.repeat(4), len(codes)) for own, codes in pairs])
        found, lanes = encode(np.concatenate(self.codes), tables), lanes_for(len(tables))
        firsts = np.cumsum([0, *map(len, self.codes[:-1])])
        reach = (np.array(self.ends[1:]) + 2 * found.left[firsts // lanes]).max()
        return Finished(b"".join(self.records), found.tables.tobytes(), found.stream.tobytes(), lanes, int(reach))
