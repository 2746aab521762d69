"""Leave out of a graph what nothing reads."""

from collections.abc import Iterable

import onnx


def needed(nodes: list[onnx.NodeProto], outputs: list[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


def read_by(nodes: list[onnx.NodeProto], constants: Iterable[onnx.TensorProto]) -> list[onnx.TensorProto]:
    """ONNX Runtime warns of any other constant."""
    read = {name for node in nodes for name in node.input}
    return [tensor for tensor in constants if tensor.name in read]
