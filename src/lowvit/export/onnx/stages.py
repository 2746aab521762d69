"""Run a graph for its check, one attention at a time. The tensors of them all would far exceed what the model needs."""

from itertools import pairwise

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnx import helper
from torch import Tensor

from lowvit.export.onnx.lowering import Lowered
from lowvit.export.onnx.model import INPUT, open_session
from lowvit.export.onnx.pruning import needed, read_by
from lowvit.quant.attention import QAttention


class InStages:
    """Gives the checked tensors by name, if they are asked for in the order of the layers."""

    def __init__(self, lowered: Lowered, images: Tensor, optimised: bool = True) -> None:
        self.lowered, self.optimised, self.values = lowered, optimised, {INPUT: images.numpy()}
        self.nodes = needed(lowered.nodes, list(lowered.checked_tensors()))
        self.made_at = {name: place for place, node in enumerate(self.nodes) for name in node.output}
        varying, self.fixed = {INPUT}, list[onnx.NodeProto]()  # the latter give the same for any images
        for node in self.nodes:
            varying.update(node.output) if varying.intersection(node.input) else self.fixed.append(node)
        self.wanted_until = {
            name: place for place, node in enumerate(self.nodes) for name in node.input if name in varying
        }
        for use in lowered.uses:
            for name in use.tensors:
                self.wanted_until[name] = max(self.wanted_until.get(name, 0), self.made_at[use.output])
        self.wanted_until |= dict.fromkeys([INPUT, *(end.name for end in lowered.proto.graph.output)], len(self.nodes))
        ends = {self.made_at[use.output] + 1 for use in lowered.uses if isinstance(use.layer, QAttention)}
        self.stages, self.checked = pairwise(sorted({0, *ends, len(self.nodes)})), lowered.checked_tensors()

    def _run(self, start: int, end: int) -> None:
        self.values = {name: value for name, value in self.values.items() if self.wanted_until.get(name, 0) >= start}
        made = (name for node in self.nodes[start:end] for name in node.output)
        names = [name for name in made if name in self.checked or self.wanted_until.get(name, 0) >= end]
        earlier = [node for node in self.fixed if self.made_at[node.output[0]] < start]
        nodes = needed([*earlier, *self.nodes[start:end]], names)
        read = {name for node in nodes for name in node.input} - {name for node in nodes for name in node.output}
        given = {name: value for name, value in self.values.items() if name in read}
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for n, v in given.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        graph, whole = (
            helper.make_graph(nodes, "stage", inputs, outputs, read_by(nodes, self.lowered.constants)),
            self.lowered.proto,
        )
        stage = helper.make_model(graph, opset_imports=whole.opset_import, ir_version=whole.ir_version)
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena = False
        if not self.optimised:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        found = open_session(stage.SerializeToString(), options).run(names, given) if names else []
        self.values |= dict(zip(names, map(np.asarray, found), strict=True))

    def __getitem__(self, name: str) -> Tensor:
        while name not in self.values:
            self._run(*next(self.stages))
        return torch.from_numpy(self.values[name])
