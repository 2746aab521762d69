"""Quantize q, k and v together, before they are split into heads, so that the splitting moves bytes and not floats."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
from torch import nn

from lowvit.export.onnx.builder import Builder, Coded, grid_arrays
from lowvit.export.onnx.skeleton import DOMAIN, Skeleton
from lowvit.ops import functional as fn
from lowvit.quant.attention import CHILD, QAttention
from lowvit.quant.quantizer import Quantizer

_LAYOUT = ("Reshape", "Transpose", "Slice", "Split", "Squeeze")
_PART_FIRST = [2, 0, 3, 1, 4]  # of (batch, tokens, part, heads, features)


def _layout_chain(name: str, producers: dict[str, onnx.NodeProto]) -> list[onnx.NodeProto]:
    node = producers.get(name)
    return [*_layout_chain(node.input[0], producers), node] if node is not None and node.op_type in _LAYOUT else []


def _shows_tokens(chain: list[onnx.NodeProto]) -> bool:
    """Whether the chain starts by reshaping to (batch, tokens, part, heads, features), and reorders that once."""
    orders = [list(node.attribute[0].ints) for node in chain if node.op_type == "Transpose"]
    reshapes = [node.op_type == "Reshape" for node in chain]
    return orders == [_PART_FIRST] and reshapes[0] and sum(reshapes) == 1 and chain[1].op_type == "Transpose"


@dataclass(frozen=True)
class JointQkv:
    """A layer's output whose plain slices are q, k and v, with codes of one range."""

    quantizers: list[Quantizer]
    operands: list[str]
    chains: list[list[onnx.NodeProto]]  # from that output to each of the three
    columns: int
    heads: int
    centred: bool

    def by_column(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The steps, and any offsets."""
        steps, offsets, *_ = zip(*map(grid_arrays, self.quantizers), strict=True)
        repeats = self.columns // (3 * self.quantizers[0].spec.groups)
        return np.repeat(steps, repeats), None if offsets[0] is None else np.repeat(offsets, repeats)

    def _centre(self, g: Builder, in_steps: str) -> tuple[str, str]:
        """The output without the mean of v, and that mean as the attention needs it."""
        rows = g("Reshape", g("Reshape", in_steps, self.chains[0][0].input[1]), [0, 0, -1])
        # As a product, because ONNX Runtime's ReduceMean is slow over a middle axis of one image.
        tokens = g("Shape", rows, start=1, end=2)
        shares = g("Expand", g("Reciprocal", g.to_float(tokens)), g("Concat", [1], tokens, axis=0))
        means = g("Mul", g("MatMul", shares, rows), np.repeat(np.array([0, 0, 1], np.float32), self.columns // 3))
        of_v = g("Slice", g("Mul", means, self.by_column()[0]), [2 * self.columns // 3], [self.columns], [2])
        return g("Sub", rows, means), g("Reshape", of_v, [0, self.heads, 1, -1])

    def quantize(self, g: Builder, in_steps: str) -> tuple[dict[str, Coded], str | None]:
        """The codes, and any mean of v. ``in_steps`` is the layer's output, less the offsets and over the steps."""
        (lo, hi), zero = fn.bounds(self.quantizers[0].spec.bits, signed=True), np.int8(0)
        in_steps, mean = self._centre(g, in_steps) if self.centred else (in_steps, None)
        codes = g("Clip", g("QuantizeLinear", in_steps, np.float32(1), zero), np.int8(lo), np.int8(hi))
        renamed = {self.chains[0][0].input[0]: codes}
        for node in (node for chain in self.chains for node in chain):
            if node.output[0] not in renamed:
                renamed |= {name: f"{name}/codes" for name in node.output}
                sources, results = [renamed[node.input[0]], *node.input[1:]], [renamed[name] for name in node.output]
                on_codes = onnx.helper.make_node(node.op_type, sources, results)
                on_codes.attribute.extend(node.attribute)
                g.nodes.append(on_codes)
        q, k, v = (
            Coded(renamed[name], zero, *grid_arrays(quantizer)[:2], int(-lo), is_exact=False)
            for name, quantizer in zip(self.operands, self.quantizers, strict=True)
        )
        unsigned = g("Cast", g("Sub", q.name, np.int8(lo)), to=onnx.TensorProto.UINT8)  # as a left operand must be
        return {"q": replace(q, name=unsigned, zero=np.uint8(-lo), largest=int(hi - lo)), "k": k, "v": v}, mean


def joint_qkv(skeleton: Skeleton, model: nn.Module, name: str, output: str) -> JointQkv | None:
    """For the use of the layer ``name`` that gives ``output``, if it is one."""
    owner = name.rpartition(".")[0]
    described = skeleton.attentions.get(owner)
    if not (described and described.q and described.q.layer == name):
        return None
    layer, columns = getattr(model.get_submodule(owner), CHILD, None), len(model.get_parameter(f"{name}.weight"))
    starts = [rows and rows.start for rows in (described.q, described.k, described.v)]
    if starts != [0, described.width, 2 * described.width] or columns != 3 * described.width:
        return None
    if type(layer) is not QAttention:
        return None
    quantizers = [found for found in map(layer.quantizer, "qkv") if found and found.width is None]
    if len(quantizers) < 3 or len({q.spec for q in quantizers}) > 1:
        return None
    if not quantizers[0].spec.signed or quantizers[0].spec.bits > 7:  # int8 must be safe for k and v
        return None
    nodes = skeleton.proto.graph.node
    producers = {tensor: node for node in nodes for tensor in node.output}
    for node in (node for node in nodes if node.domain == DOMAIN and len(node.input) > 2):
        chains = [_layout_chain(tensor, producers) for tensor in node.input[:3]]
        if all(chain and chain[0].input[0] == output for chain in chains):
            if layer.plan.centred and (quantizers[0].spec.offset or not all(map(_shows_tokens, chains))):
                return None
            return JointQkv(quantizers, list(node.input[:3]), chains, columns, described.heads, layer.plan.centred)
    return None
