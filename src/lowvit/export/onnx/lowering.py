"""Replace the skeleton's placeholders by ONNX operators. Each ONNX format says by which."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import nn

from lowvit import __version__
from lowvit.errors import LowvitError
from lowvit.export.onnx.builder import Builder, Use
from lowvit.export.onnx.pruning import needed, read_by
from lowvit.export.onnx.skeleton import DOMAIN, Skeleton
from lowvit.export.onnx.tables import as_table
from lowvit.ops.reference import LEAST_PEAK
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import QConv2d, Weighted

INT2_OPSET = 25


@dataclass(frozen=True)
class Lowered:
    proto: onnx.ModelProto
    nodes: list[onnx.NodeProto]  # with those that only the check reads
    constants: list[onnx.TensorProto]  # likewise
    uses: list[Use]
    integer_products: int
    float_products: int

    def between_layers(self) -> set[str]:
        """The tensors that the graph and each of its layers take and give."""
        ends = {value.name for value in (*self.proto.graph.input, *self.proto.graph.output)}
        return ends | {name for use in self.uses for name in (*use.inputs[:3], use.output)}

    def checked_tensors(self) -> set[str]:
        """Those, and the operands that each layer makes."""
        return self.between_layers().union(*(use.tensors for use in self.uses))

    def exposing(self, tensors: set[str]) -> tuple[bytes, list[str]]:
        """The graph with ``tensors`` among its outputs, and the names of those in order."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        del proto.graph.node[:], proto.graph.initializer[:]
        proto.graph.node.extend(self.nodes)
        proto.graph.initializer.extend(read_by(self.nodes, self.constants))
        added = tensors - {value.name for value in (*proto.graph.input, *proto.graph.output)}
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(added))
        return proto.SerializeToString(), [output.name for output in proto.graph.output]


def conv_attributes(layer: QConv2d) -> dict[str, Any]:
    if layer.padding_mode != "zeros":
        raise LowvitError(f"A convolution has {layer.padding_mode} padding, and only zeros can be exported to ONNX.")
    if isinstance(layer.padding, str):
        reach = [
            d * (k - 1) * (layer.padding == "same") for d, k in zip(layer.dilation, layer.kernel_size, strict=True)
        ]
        pads = [*(total // 2 for total in reach), *(total - total // 2 for total in reach)]
    else:
        pads = [*layer.padding, *layer.padding]
    shape = {"kernel_shape": layer.kernel_size, "strides": layer.stride, "dilations": layer.dilation}
    return shape | {"pads": pads, "group": layer.groups}


class Lowering:
    """Each method adds nodes, and returns the output of the last."""

    SHARES_CONSTANTS = True
    USES_TABLES = False

    def __init__(self, skeleton: Skeleton, model: nn.Module, quantized: bool = True) -> None:
        """With ``quantized`` off, the float model's graph, to compare against."""
        self.skeleton, self.model, self.quantized = skeleton, model, quantized
        self.g = Builder(self.SHARES_CONSTANTS)
        self.uses: list[Use] = []
        self.means: dict[str, str] = {}  # made ahead of their attention, by the name of its v

    def weighted(self, use: Use, layer: Weighted, sides: list[int]) -> str:
        """``sides`` are the height and width of a convolution's input."""
        raise NotImplementedError

    def logits(self, use: Use, rank: int, scale: float, features: int | None = None) -> str:
        """Attention's first product. Without ``features``, it may leave out what a softmax would ignore."""
        raise NotImplementedError

    def mix(self, use: Use, rank: int, weights: str, values: str) -> str:
        """Attention's second product."""
        raise NotImplementedError

    def _centred(self, use: Use, values: str) -> tuple[str, str | None]:
        """The values to quantize, and the mean that was taken off them."""
        if not (self.quantized and use.layer.plan.centred):
            return values, None
        mean = self.means.pop(values, None) or self.g("ReduceMean", values, [-2])
        use.transformed["v"] = self.g("Sub", values, mean)
        return use.transformed["v"], mean

    def _written_mix(self, use: Use, rank: int) -> str:
        g, weights, (values, mean) = self.g, use.inputs[0], self._centred(use, use.inputs[1])
        if self.quantized and use.layer.plan.peak:
            peak = g("Max", g("ReduceMax", weights, [-1]), np.float32(LEAST_PEAK))
            output = g("Mul", self.mix(use, rank, g("Div", weights, peak), values), peak)
        else:
            output = self.mix(use, rank, weights, values)
        return g("Add", output, g("Mul", mean, g("ReduceSum", weights, [-1]))) if mean else output

    def _sdpa(self, use: Use, rank: int, scale: float, hides_rows: bool) -> str:
        """As ``Reference.qattention``. ``hides_rows`` is whether the mask can hide all keys of a query."""
        g, logits = self.g, self.logits(use, rank, scale)
        logits = g("Add", logits, use.inputs[3]) if len(use.inputs) > 3 else logits
        values, mean = self._centred(use, use.inputs[2])
        if self.quantized and use.layer.plan.peak:
            top = g("ReduceMax", logits, [-1])
            weights = g("Exp", g("Sub", logits, g("Max", top, np.finfo(np.float32).min) if hides_rows else top))
            total = g("ReduceSum", weights, [-1])
            total = g("Max", total, np.float32(0.5)) if hides_rows else total
            output = g("Div", self.mix(use, rank, weights, values), total)
        else:
            weights = g("Softmax", logits, axis=-1)
            weights = g("Where", g("IsNaN", weights), np.float32(0), weights) if hides_rows else weights
            output = self.mix(use, rank, weights, values)
        if mean and hides_rows:
            mean = g("Mul", mean, g("Sign", g("ReduceMax", weights, [-1])))
        return g("Add", output, mean) if mean else output

    def _attention(self, use: Use, attributes: dict[str, Any]) -> str:
        rank, features = attributes["rank_and_row"]
        if not use.layer.plan.written_out:
            return self._sdpa(use, rank, attributes["scale"], bool(attributes["hides_rows"]))
        return self._written_mix(use, rank) if attributes["is_second"] else self.logits(use, rank, 1, features)

    @torch.no_grad()
    def lowered(self) -> Lowered:
        g, skeleton = self.g, self.skeleton.proto
        whole = [c for c in skeleton.graph.initializer if not (self.USES_TABLES and self.quantized and as_table(g, c))]
        for node in skeleton.graph.node:
            if node.domain != DOMAIN:
                g.nodes.append(node)
                continue
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            g.scope = attributes["layer"].decode()
            layer: Any = self.model.get_submodule(g.scope)
            self.uses.append(use := Use(layer, list(node.input), node.output[0]))
            if isinstance(layer, QAttention):
                self._attention(use, attributes)
            else:
                self.weighted(use, layer, attributes.get("sides", []))
            g.nodes[-1].output[0] = node.output[0]
        constants = [*whole, *g.constants.values()]
        ends = skeleton.graph.input, skeleton.graph.output
        nodes = needed(g.nodes, [output.name for output in ends[1]])
        graph = helper.make_graph(nodes, "lowvit", *ends, read_by(nodes, constants))
        has_int2 = any(constant.data_type == TensorProto.INT2 for constant in constants)
        proto = helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", INT2_OPSET if has_int2 else self.skeleton.opset)],
            producer_name="lowvit",
            producer_version=__version__,
        )
        proto.opset_import.extend(helper.make_opsetid(name, 1) for name in {node.domain for node in graph.node} - {""})
        return Lowered(proto, g.nodes, constants, self.uses, g.integer_products, g.float_products)
