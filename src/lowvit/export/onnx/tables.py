"""Store a constant as a table and an index, or as codes and steps. Runtimes expand it once, on loading.

torch's exporter writes out Swin's masks and position biases in full, which is an eighth of a 4-bit file.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from lowvit.export.onnx.builder import Builder
from lowvit.quant.entropy import as_codes

_LEAST_VALUES = 4096


def as_table(g: Builder, constant: onnx.TensorProto) -> bool:
    """Add nodes that give ``constant`` under its own name, if that halves its size."""
    shape = list(constant.dims)
    if constant.data_type != TensorProto.FLOAT or math.prod(shape) < _LEAST_VALUES:
        return False
    values, choices = numpy_helper.to_array(constant), []
    for split in range(1, len(shape)):
        matrix = values.reshape(math.prod(shape[:split]), -1)
        for axis, lines in enumerate([matrix, matrix.T]):
            places: dict[bytes, int] = {}
            index = np.array([places.setdefault(line.tobytes(), len(places)) for line in lines], np.int32)
            choices.append((matrix.take(np.unique(index, return_index=True)[1], axis), index, axis))
    choices = [choice for choice in choices if 2 * (choice[0].size + choice[1].size) <= values.size]
    if choices:
        table, index, axis = min(choices, key=lambda choice: choice[0].size + choice[1].size)
        g("Reshape", g("Gather", table, index, axis=axis), shape)
    elif len(shape) > 1 and (found := as_codes(values)):
        g("Reshape", g("Mul", g("Cast", found[0], to=TensorProto.FLOAT), found[1][:, None]), shape)
    else:
        return False
    g.nodes[-1].output[0] = constant.name
    return True
