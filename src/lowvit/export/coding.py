"""The entropy coder of packed files and C exports: interleaved rANS (Duda, 2013; Giesen, 2014).

Symbols take turns among many lanes, so numpy works on all lanes at once. docs/formats.md describes the stream, and
runtime/decode.c reads it too.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lowvit.quant.entropy import SYMBOLS, TABLES

_PRECISION, _WORD = 15, 16  # bits of a frequency, and of what a lane reads at a time
_MOST_LANES, _SYMBOLS_A_LANE = 4096, 2048
_ZERO, _PIECE = SYMBOLS // 2, 2**22


class Encoded(NamedTuple):
    tables: np.ndarray  # uint16. For each: its first symbol, its count of them, and their cumulative frequencies.
    stream: np.ndarray  # uint16: each lane's state, low half first, and then the words
    left: np.ndarray  # the words that are still to be read, before each turn of the lanes


def narrowest_width(codes: np.ndarray) -> int:
    """The fewest bits that hold the signed ``codes``, and at least 2."""
    return max(int(codes.max()), ~int(codes.min()), 1).bit_length() + 1


def lanes_for(symbols: int) -> int:
    return min(max(symbols // _SYMBOLS_A_LANE, 1), _MOST_LANES)


def _frequencies(counts: np.ndarray) -> np.ndarray:
    """Each table's add up to 2^15, and a symbol that occurs has at least 1."""
    counts[:, _ZERO] += counts.sum(1) == 0
    shares = counts * 2**_PRECISION / counts.sum(1, keepdims=True)
    frequencies = np.maximum(shares.round().astype(np.int64), counts > 0)
    frequencies[np.arange(TABLES), counts.argmax(1)] += 2**_PRECISION - frequencies.sum(1)
    for row in np.flatnonzero((frequencies < (counts > 0)).any(1)):  # so flat that the largest could not give enough
        frequencies[row] = 2**_PRECISION // SYMBOLS
    return frequencies


def _stored_tables(frequencies: np.ndarray) -> np.ndarray:
    spans = ((row, *np.flatnonzero(row)[[0, -1]]) for row in frequencies)
    return np.concatenate([[low, high + 1 - low, 0, *row[low : high + 1].cumsum()] for row, low, high in spans])


def _read_tables(stored: np.ndarray) -> np.ndarray:
    frequencies, at, stored = np.zeros((TABLES, SYMBOLS), np.int64), 0, stored.astype(np.int64)
    for row in frequencies:
        low, count = stored[at : at + 2]
        row[low : low + count] = np.diff(stored[at + 2 : (at := at + 3 + count)])
    if (frequencies < 0).any() or (frequencies.sum(1) != 2**_PRECISION).any():
        raise ValueError("the tables of its codes do not add up")
    return frequencies


def encode(codes: np.ndarray, tables: np.ndarray) -> Encoded:
    """``codes`` are int8, and ``tables`` uint8, one for each code."""

    def keys(part: slice) -> np.ndarray:
        return tables[part].astype(np.intp) * SYMBOLS + _ZERO + codes[part]

    pieces = (slice(start, start + _PIECE) for start in range(0, len(codes), _PIECE))
    counts = np.sum([np.bincount(keys(piece), minlength=TABLES * SYMBOLS) for piece in pieces], 0)
    frequencies = _frequencies(counts.reshape(TABLES, SYMBOLS))
    sizes, starts, lanes = frequencies.ravel(), (frequencies.cumsum(1) - frequencies).ravel(), lanes_for(len(codes))
    states, words = np.full(lanes, 2**_WORD), []
    for start in reversed(range(0, len(codes), lanes)):
        key = keys(slice(start, start + lanes))
        x, size = states[: len(key)], sizes[key]
        is_full = x >= size << 2 * _WORD - _PRECISION
        words.append(x[is_full].astype("<u2"))
        whole, rest = np.divmod(x >> _WORD * is_full, size)
        x[:] = (whole << _PRECISION) + rest + starts[key]
    stream = np.concatenate([states.astype("<u4").view("<u2"), *words[::-1]])
    return Encoded(_stored_tables(frequencies).astype("<u2"), stream, np.cumsum(list(map(len, words)))[::-1])


def decode(stored_tables: np.ndarray, stream: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """The int8 code for each of ``tables``. Damage raises ValueError or IndexError."""
    frequencies, lanes = _read_tables(stored_tables), lanes_for(len(tables))
    sizes, starts = frequencies.ravel(), (frequencies.cumsum(1) - frequencies).ravel()
    key_at = np.repeat(np.arange(TABLES * SYMBOLS, dtype=np.uint16), sizes)
    states, at = stream[: 2 * lanes].copy().view("<u4").astype(np.int64), 2 * lanes
    symbols = np.empty(len(tables), np.uint8)
    for start, end in pairwise([*range(0, len(tables), lanes), len(tables)]):
        x = states[: end - start]
        slot = x & 2**_PRECISION - 1
        key = key_at[(tables[start:end].astype(np.intp) << _PRECISION) + slot].astype(np.intp)
        symbols[start:end] = key
        x[:] = sizes[key] * (x >> _PRECISION) + slot - starts[key]
        low = np.flatnonzero(x < 2**_WORD)
        x[low] = x[low] << _WORD | stream[at : (at := at + len(low))]
    if at != len(stream) or (states != 2**_WORD).any():
        raise ValueError("its codes do not end where they should")
    return (symbols ^ _ZERO).view(np.int8)
