"""Append ONNX nodes, and turn tensors into integer codes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from lowvit.export.coding import narrowest_width
from lowvit.export.onnx.model import INPUT
from lowvit.ops import functional as fn
from lowvit.quant.layers import Quantized
from lowvit.quant.mixing import Mixer
from lowvit.quant.quantizer import Quantizer
from lowvit.quant.targets import onnx_widths


def array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


_NARROW_TYPES = {2: TensorProto.INT2, 4: TensorProto.INT4}


class TokenGrid(NamedTuple):
    """The tensors that hold each token's step, and its offset in steps."""

    step: str
    shift: str | None


@dataclass(frozen=True)
class Coded:
    """A tensor of 8-bit integers that stands for ``(stored - zero) * step + offset``."""

    name: str
    zero: Any  # a numpy scalar of the stored type
    step: np.ndarray  # a scalar, or (heads, 1, 1)
    offset: np.ndarray | None
    largest: int  # stored magnitude
    tokens: TokenGrid | None = None  # if given, it stands in for the step and the offset
    unit: float = 1.0  # what a code of 1 is stored as, if the tensor is a float one
    is_transposed: bool = False
    source: str | None = None  # what was rounded, if that is not the operand as the layer takes it
    is_exact: bool = True  # whether it is rounded from the very float that the model would round


@dataclass
class Use:
    """Where one use of a layer sits in the graph."""

    layer: Quantized
    inputs: list[str]
    output: str
    codes: dict[str, Coded] = field(default_factory=dict)
    transformed: dict[str, str] = field(default_factory=dict)  # the operands that change before they are quantized

    @property
    def tensors(self) -> list[str]:
        """Those that the check reads."""
        coded = (name for codes in self.codes.values() for name in (codes.name, codes.source) if name)
        return [*self.inputs[:3], self.output, *self.transformed.values(), *coded]


def grid_arrays(quantizer: Quantizer) -> tuple[np.ndarray, np.ndarray | None, np.ndarray, np.ndarray]:
    """An activation's step, offset, and lowest and highest code, each a scalar or (heads, 1, 1)."""
    shape = () if quantizer.spec.groups == 1 else (-1, 1, 1)
    offset = None if (found := quantizer.offset()) is None else array(found).reshape(shape)
    lo, hi = (array(bound).reshape(shape) for bound in fn.bounds(quantizer.bits(), quantizer.spec.signed))
    return array(quantizer.step()).reshape(shape), offset, lo, hi


def may_saturate(left: int, right: int) -> bool:
    """Whether uint8 x int8 can overflow on x86 without VNNI, which adds pairs of products in 16 bits."""
    return 2 * left * right > 2**15 - 1


class Builder:
    def __init__(self, shares_constants: bool) -> None:
        self.shares_constants = shares_constants
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple, onnx.TensorProto] = {}
        self.scope = ""
        self.integer_products = self.float_products = 0
        self._one = ""

    def constant(self, value: Any) -> str:
        value = np.asarray(value)
        key = (value.dtype.name, value.shape, value.tobytes()) if self.shares_constants else (len(self.constants),)
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(value, f"c{len(self.constants)}")
        return self.constants[key].name

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input is the name of a tensor, or a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"{self.scope}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def to_float(self, name: str) -> str:
        return self("Cast", name, to=TensorProto.FLOAT)

    def scaled(self, sums: str, scale: np.ndarray | str) -> str:
        """Integer ``sums`` times ``scale``, in the form that ONNX Runtime fuses into the product before it.

        That form multiplies two scales. One is a 1 computed from the batch size, since two constants would be
        folded into one before the fusion looks.
        """
        if not self._one:
            self._one = self("Min", self.to_float(self("Size", INPUT)), np.float32(1))
        return self("Mul", self.to_float(sums), self("Mul", self._one, scale))

    def for_each_column(self, scale: np.ndarray, right: str, rank: int) -> np.ndarray | str:
        """A scale for each head, spread over the columns of ``right``: only then does the fused product apply it."""
        if not scale.ndim:
            return scale
        summed = (np.arange(rank) == rank - 2).astype(np.int64)
        return self("Expand", scale, self("Add", self("Mul", self("Shape", right), 1 - summed), summed))

    def quantize(self, x: str, quantizer: Quantizer, beside: Coded | None = None, peaks_at_1: bool = False) -> Coded:
        """Codes as uint8, or as int8 where they are the right operand of a product ``beside`` which that is safe."""
        step, offset, lo, hi = grid_arrays(quantizer)
        magnitude = int(max(-lo.min(), hi.max()))
        signed = beside is not None and hi.max() < 128 and not may_saturate(beside.largest, magnitude)
        kind: Any = np.int8 if signed else np.uint8
        zero = kind(0 if signed else -lo.min())
        if offset is not None:
            x = self("Sub", x, offset)
        if step.ndim:
            codes = self("QuantizeLinear", x, step.flatten(), np.full(step.size, zero), axis=-3)
        else:
            codes = self("QuantizeLinear", x, step, zero)
        low, high = (lo + zero).astype(kind), (hi + zero).astype(kind)
        # Clamping the bytes is cheaper than clamping the floats, and gives the same codes.
        if high.min() != high.max():
            codes = self("Max", self("Min", codes, high), low)
        elif quantizer.bits().min() < 8 and not (peaks_at_1 and (1 / step < hi + 0.49).all()):
            codes = self("Clip", codes, low.min(), high.max())
        return Coded(codes, zero, step, offset, magnitude if signed else int(high.max()))

    def quantize_by_token(self, x: str, quantizer: Quantizer) -> Coded:
        """The arithmetic of ``fn.for_each_token``, in its order."""
        share, offset, lo, hi = grid_arrays(quantizer)
        low, high, one = self("ReduceMin", x, [-1]), self("ReduceMax", x, [-1]), np.ones((), np.float32)
        least, zero, top = np.float32(fn.LEAST_RANGE), np.uint8(-lo), np.uint8(hi - lo)
        if offset is None:
            sizes = (high, self("Neg", low)) if lo else (high,)  # without a sign or an offset, it follows a ReLU
            step, shift = self("Mul", self("Max", *sizes, least), share), None
        else:
            step = self("Mul", self("Max", self("Sub", high, low), least), share)
            shift = self("Round", self("Div", self("Mul", low, offset), step))
            x = self("Sub", x, self("Mul", shift, step))
        # A QuantizeLinear with blocks would spare the division, but OpenVINO cannot load one at a free batch size.
        codes = self("QuantizeLinear", self("Div", x, step), one, zero)
        codes = self("Clip", codes, np.uint8(0), top) if top < 255 else codes
        return Coded(codes, zero, one, None, int(top), TokenGrid(step, shift))

    def mix(self, x: str, mixer: Mixer) -> str:
        for op, values in ("Mul", mixer.scale), ("Add", mixer.shift):
            x = x if values is None else self(op, x, array(values))
        if (block := mixer.mixing.block) == 1:
            return x
        return self("Reshape", self("MatMul", self("Reshape", x, [-1, block]), array(mixer.matrix)), self("Shape", x))

    def dequantize(self, x: Coded) -> str:
        value = self("Sub", self.to_float(x.name), np.float32(x.zero))
        if x.tokens:
            return self("Mul", self("Add", value, x.tokens.shift) if x.tokens.shift else value, x.tokens.step)
        value = self("Mul", value, x.step)
        return value if x.offset is None else self("Add", value, x.offset)

    def _bit_field(self, values: np.ndarray, bits: int) -> str:
        """Flat int32 ``values`` of 1, 2 or 4 ``bits``, stored several to a byte."""
        places = 2 ** np.arange(0, 8, bits, dtype=np.int32)
        packed = np.pad(values, (0, -len(values) % len(places))).reshape(-1, len(places)) @ places
        shifted = self("Div", self("Cast", packed.astype(np.uint8)[:, None], to=TensorProto.INT32), places)
        return self("Slice", self("Reshape", self("Mod", shifted, np.int32(2**bits)), [-1]), [0], [len(values)])

    def weight_codes(self, codes: np.ndarray) -> str:
        """Store ``codes`` in the fewest bits that hold them. Runtimes widen them to int8 once, on loading."""
        bits = narrowest_width(codes)
        if bits not in (*_NARROW_TYPES, 8) and bits in onnx_widths(codes.size):
            lifted, below = codes.astype(np.int32).ravel() + 2 ** (bits - 1), 0
            total: Any = np.int32(-(2 ** (bits - 1)))
            for size in (size for size in (4, 2, 1) if bits & size):
                part = self._bit_field(lifted >> below & 2**size - 1, size)
                total, below = self("Add", self("Mul", part, np.int32(2**below)), total), below + size
            return self("Cast", self("Reshape", total, list(codes.shape)), to=TensorProto.INT8)
        if kind := next((kind for width, kind in _NARROW_TYPES.items() if bits <= width), None):
            narrow = codes.astype(np.int8).astype(helper.tensor_dtype_to_np_dtype(kind))
            return self("Cast", narrow, to=TensorProto.INT8)
        return self.constant(codes.astype(np.int8))

    def unsigned(self, codes: str) -> str:
        """int8 constants as uint8 with a zero point of 128."""
        return self("Cast", self("Add", self("Cast", codes, to=TensorProto.INT32), np.int32(128)), to=TensorProto.UINT8)
