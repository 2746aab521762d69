"""Quantize q, k and v together, before they are split into heads, so that the splitting moves bytes and not floats."""

from dataclasses import replace

import numpy as np
import onnx
from torch import nn

from lowvit.export.onnx.builder import Builder, Coded, grid_arrays
from lowvit.models.structure.products import Attention
from lowvit.quant import functional as fn
from lowvit.quant.attention import QAttention

_LAYOUT = ("Reshape", "Transpose", "Slice", "Split", "Squeeze")


def _layout_chain(name: str, producers: dict[str, onnx.NodeProto]) -> list[onnx.NodeProto]:
    node = producers.get(name)
    return [*_layout_chain(node.input[0], producers), node] if node is not None and node.op_type in _LAYOUT else []


def quantize_together(
    g: Builder, described: Attention, source: nn.Module, layer: QAttention, inputs: list[str], qkv_output: str
) -> dict[str, Coded]:
    """The codes of q, k and v, or nothing if they are not plain slices of ``qkv_output`` with one range."""
    quantizers = [found for found in map(layer.quantizer, "qkv") if found and found.width is None]
    columns, starts = (
        len(source.get_parameter("weight")),
        [rows and rows.start for rows in (described.q, described.k, described.v)],
    )
    if starts != [0, described.width, 2 * described.width] or columns != 3 * described.width:
        return {}
    if layer.plan.centred or len(quantizers) < 3 or len({q.spec for q in quantizers}) > 1:
        return {}
    if not quantizers[0].spec.signed or quantizers[0].spec.bits > 7:  # int8 must be safe for k and v
        return {}
    producers = {name: node for node in g.nodes for name in node.output}
    chains = [_layout_chain(name, producers) for name in inputs[:3]]
    if not all(chain and chain[0].input[0] == qkv_output for chain in chains):
        return {}

    spec = quantizers[0].spec
    lo, hi = fn.bounds(spec.bits, spec.signed)
    zero, grids = np.int8(0), [grid_arrays(q) for q in quantizers]
    steps, offsets = [grid[0] for grid in grids], [grid[1] for grid in grids if grid[1] is not None]

    def by_column(values: list[np.ndarray]) -> np.ndarray:
        return np.repeat(values, columns // (3 * spec.groups))

    x = g("Div", g("Sub", qkv_output, by_column(offsets)) if offsets else qkv_output, by_column(steps))
    codes = g("QuantizeLinear", x, np.float32(1), zero)
    renamed = {qkv_output: g("Clip", codes, np.int8(lo), np.int8(hi))}
    for node in (node for chain in chains for node in chain):
        if node.output[0] not in renamed:
            renamed |= {name: f"{name}/codes" for name in node.output}
            sources, results = [renamed[node.input[0]], *node.input[1:]], [renamed[name] for name in node.output]
            on_codes = onnx.helper.make_node(node.op_type, sources, results)
            on_codes.attribute.extend(node.attribute)
            g.nodes.append(on_codes)
    q, k, v = (Coded(renamed[inputs[i]], zero, steps[i], offsets[i] if offsets else None, int(-lo)) for i in range(3))
    unsigned = g("Cast", g("Sub", q.name, np.int8(lo)), to=onnx.TensorProto.UINT8)  # as a left operand must be
    return {"q": replace(q, name=unsigned, zero=np.uint8(-lo), largest=int(hi - lo)), "k": k, "v": v}
