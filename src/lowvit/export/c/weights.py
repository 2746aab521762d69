"""weights.bin: codes at their true width in the kernels' order, the steps, and the floats and tables they read."""

import hashlib
import struct

import numpy as np
from torch import Tensor

from lowvit import seals
from lowvit.export.c.coded import CodedParts
from lowvit.export.c.matrices import CACHE_LINE, GROUP, PANEL, RUN, padded, refused
from lowvit.export.coding import narrowest_width
from lowvit.quant.entropy import as_codes

_START = b"lowvit weights\n\0" + seals.BLANK.encode().ljust(32, b"\0")  # of the header in steps.h
_LARGEST_SUM = 2**15 - 1


def _pad(values: np.ndarray, *multiples: int) -> np.ndarray:
    """Along the last axes."""
    sizes = zip(values.shape, (1,) * (values.ndim - len(multiples)) + multiples, strict=True)
    return np.pad(values, [(0, -size % multiple) for size, multiple in sizes])


def pack_panel(codes: np.ndarray, bits: int) -> bytes:
    """``codes`` is (PANEL, inputs). widen_runs in packing.h undoes this."""
    lifted = (codes.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
    groups = lifted.reshape(PANEL, -1, RUN // GROUP, GROUP).transpose(1, 2, 0, 3).reshape(-1, RUN // GROUP, CACHE_LINE)
    blocks, below = [], 0
    for field in (field for field in (8, 4, 2, 1) if bits & field):
        parts = (groups >> below & 2**field - 1).reshape(len(groups), field, -1, CACHE_LINE)
        blocks.append(np.bitwise_or.reduce(parts << np.arange(0, 8, field, dtype=np.uint8)[:, None], 2))
        below += field
    return np.concatenate(blocks, 1).tobytes()


def rounds_for_any(top: float, largest: float) -> int:
    """Over how many groups pairs of products fit in 16 bits, for centred codes and factors of up to ``largest``."""
    return int(_LARGEST_SUM // ((top + 1) * largest)) * (2 * top * largest <= _LARGEST_SUM)


def rounds_for(top: int, codes: np.ndarray) -> np.ndarray:
    """The same for each panel of known weights. Few are large, so far more rounds are safe."""
    pairs = _pad(codes, PANEL, GROUP).astype(np.int16).reshape(-1, PANEL, padded(codes.shape[1], GROUP) // GROUP, 2, 2)
    first, second = pairs[..., 0], pairs[..., 1]
    totals = np.pad((abs(first) + abs(second)).cumsum(2, dtype=np.int32), [(0, 0), (0, 0), (1, 0), (0, 0)])
    groups, found = pairs.shape[2], np.zeros(len(pairs), np.int32)
    for rounds in sorted({-(-groups // parts) for parts in range(1, groups + 1)}, reverse=True):
        sums = np.diff(totals[:, :, [*range(0, groups, rounds), groups]], axis=2).max((1, 2, 3))
        found[(found == 0) & ((top + 1) // 2 * sums <= _LARGEST_SUM)] = rounds
        if found.all():
            break
    # One pair is multiplied before anything is centred.
    largest = np.maximum(abs(first + second), np.maximum(abs(first), abs(second))).max((1, 2, 3)).astype(np.int32)
    return found * (top * largest <= _LARGEST_SUM)


def fletcher(content: bytes) -> bytes:
    """Fletcher's two sums, over 32-bit words."""
    sums = np.frombuffer(content, "<u4").cumsum(dtype=np.uint64)
    return np.array([sums[-1], sums.sum()], "<u8").tobytes()


def checksum_in(content: bytes) -> tuple[int, int]:
    first, second = np.frombuffer(content, "<u8", 2, len(_START)).tolist()
    return first, second


class Weights:
    """Each part starts a cache line, and equal parts are stored once."""

    def __init__(self) -> None:
        self.content, self.positions = bytearray(2 * CACHE_LINE), dict[bytes, int]()  # with room for the header
        self.coded = CodedParts()

    def add(self, part: bytes) -> int:
        if (key := hashlib.sha256(part).digest()) not in self.positions:
            self.positions[key] = len(self.content)
            self.content += part + bytes(-len(part) % CACHE_LINE)
        if len(self.content) >= 2**32:
            raise refused("weights of 4 GB or more", "Use fewer bits.")
        return self.positions[key]

    def floats(self, values: Tensor | None, multiple: int = PANEL) -> int:
        return 0 if values is None else self.add(_pad(values.numpy().astype("<f4"), multiple).tobytes())

    def signed_bytes(self, values: Tensor) -> int:
        return self.add(_pad(values.numpy(), PANEL).tobytes())

    def integers(self, values: Tensor | np.ndarray | None) -> int:
        return 0 if values is None else self.add(np.asarray(values, "<i4").tobytes())

    def panels(self, codes: Tensor, bits: Tensor) -> int:
        """The position of their table. A panel is as wide as its widest row."""
        rows, widths = _pad(codes.numpy(), PANEL, RUN), _pad(bits.numpy(), PANEL).reshape(-1, PANEL).max(1).tolist()
        packed = [pack_panel(panel, width) for panel, width in zip(np.split(rows, len(widths)), widths, strict=True)]
        return self.add(np.cumsum([self.add(b"".join(packed)), *map(len, packed)]).astype("<u4").tobytes())

    def coded_panels(self, codes: Tensor) -> int:
        """The same, for positions among the decoded parts. A panel is as wide as its largest code."""
        rows = _pad(codes.numpy(), PANEL, RUN)
        if (key := hashlib.sha256(b"coded %d %s" % (len(rows), rows.tobytes())).digest()) not in self.positions:
            first = len(self.coded.ends) - 1
            for panel in np.split(rows, len(rows) // PANEL):
                self.coded.add_panel(panel, narrowest_width(panel))
            self.positions[key] = self.add(np.array(self.coded.ends[first:], "<u4").tobytes())
        return self.positions[key]

    def coded_floats(self, values: Tensor) -> int | None:
        """Their position among the decoded parts, if they are whole numbers of steps."""
        if found := as_codes(values.numpy()):
            start = self.coded.ends[-1]
            self.coded.add_floats(_pad(found[0], PANEL), found[1])
            return start
        return None

    def finished(self, header: bytes) -> tuple[bytes, int]:
        """The file and the room that it needs. ``header`` is its fields from the checksum up to the coded parts'."""
        coded = self.coded.finished()
        parts = [self.add(part) if part else 0 for part in (coded.parts, coded.tables)]
        plain = len(self.content) + CACHE_LINE  # a vector may be read past the last part
        stream = coded.stream and coded.stream.ljust(padded(len(coded.stream) + 2, CACHE_LINE), b"\0")
        behind = max(coded.reach + len(stream) - len(coded.stream), len(stream))
        room = padded(plain + behind + 2 * CACHE_LINE, CACHE_LINE) if stream else 0
        if max(room, plain) >= 2**32:
            raise refused("weights of 4 GB or more", "Use fewer bits.")
        header += struct.pack("<7I", plain, self.coded.ends[-1], room, len(self.coded.records), *parts, coded.lanes)
        summed = header + self.content[2 * CACHE_LINE :] + bytes(CACHE_LINE) + stream
        return _START + fletcher(summed) + summed, room
