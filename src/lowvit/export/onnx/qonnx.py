"""QONNX, whose Quant nodes state their true widths, as FINN reads it (Pappalardo and others, 2022)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowvit.export.onnx.lowering import Lowered
from lowvit.export.onnx.model import INPUT
from lowvit.export.onnx.quant_nodes import DOMAIN
from lowvit.export.onnx.static import StaticLowering
from lowvit.quant.quantizer import Quantizer, WeightQuantizer


class QonnxLowering(StaticLowering):
    def _quant(self, x: Any, step: np.ndarray, quantizer: Quantizer) -> str:
        if quantizer.spec.binary:
            return self.g("BipolarQuant", x, step, domain=DOMAIN)
        form = {"signed": int(quantizer.spec.signed), "narrow": 0, "rounding_mode": "ROUND"}
        return self.g("Quant", x, step, np.float32(0), np.float32(quantizer.bits()[0]), domain=DOMAIN, **form)

    def round_activation(self, x: str, step: np.ndarray, quantizer: Quantizer) -> str:
        return self._quant(x, step, quantizer)

    def weight(self, codes: np.ndarray, steps: np.ndarray, axis: int, quantizer: WeightQuantizer) -> str:
        shape = [-1 if each == axis else 1 for each in range(codes.ndim)]
        step = steps[0] if quantizer.spec.groups == 1 else steps.reshape(shape)
        return self._quant(codes * step, step, quantizer)

    def lowered(self) -> Lowered:
        """FINN wants every tensor's shape, every node's name, and constants that no two nodes share."""
        from qonnx.core.modelwrapper import ModelWrapper
        from qonnx.transformation.general import GiveUniqueNodeNames, GiveUniqueParameterTensors, RemoveUnusedTensors
        from qonnx.transformation.infer_shapes import InferShapes

        lowered = super().lowered()
        wrapper = ModelWrapper(lowered.proto)
        for step in InferShapes(), GiveUniqueParameterTensors(), RemoveUnusedTensors(), GiveUniqueNodeNames():
            wrapper = wrapper.transform(step, make_deepcopy=False, cleanup=False)
        lowered.proto.CopyFrom(wrapper.model)
        return lowered


def run_in_qonnx(lowered: Lowered, images: Tensor) -> dict[str, Tensor]:
    """Every tensor of the graph, from qonnx's own executor."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx

    found = execute_onnx(ModelWrapper(lowered.proto), {INPUT: images.numpy()}, return_full_exec_context=True)
    return {name: torch.tensor(found[name]) for name in lowered.checked_tensors()}
