"""QONNX's quantizers in standard operators, so that ONNX Runtime runs a file whole. qonnx takes a node at a time."""

from typing import Any

import onnx
from onnx import helper, numpy_helper

from lowvit.export.onnx.pruning import read_by
from lowvit.ops import functional as fn

DOMAIN = "qonnx.custom_op.general"


def _standard(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> list[onnx.NodeProto]:
    (x, step, *rest), (y,) = node.input, node.output
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{y}/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    if node.op_type == "BipolarQuant":
        codes = add("Sign", x)  # of weights that lie on their codes, so never 0
    else:
        bits = float(numpy_helper.to_array(constants[rest[1]]))
        bounds = fn.bounds(bits, helper.get_node_attr_value(node, "signed"))
        codes = add("Round", add("Clip", add("Div", x, step), *(add("Constant", value_float=end) for end in bounds)))
    return [*nodes, helper.make_node("Mul", [codes, step], [y])]


def expand(proto: onnx.ModelProto) -> None:
    constants = {tensor.name: tensor for tensor in proto.graph.initializer}
    nodes = [new for old in proto.graph.node for new in (_standard(old, constants) if old.domain == DOMAIN else [old])]
    for field, items in (proto.graph.node, nodes), (proto.graph.initializer, read_by(nodes, constants.values())):
        del field[:]
        field.extend(items)
