"""Write a model in one of the three ONNX formats, once the graph has passed its checks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from lowvit import seals
from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.export.onnx import openvino
from lowvit.export.onnx.check import Values, check_images_apart, check_kernels, check_layers
from lowvit.export.onnx.integer import IntegerLowering
from lowvit.export.onnx.lowering import Lowered, Lowering
from lowvit.export.onnx.model import KIND, metadata
from lowvit.export.onnx.qdq import QdqLowering
from lowvit.export.onnx.qonnx import QonnxLowering, run_in_qonnx
from lowvit.export.onnx.skeleton import FixedBatch, Skeleton, export_skeleton
from lowvit.export.onnx.stages import InStages
from lowvit.models.card import Card
from lowvit.quant.convert import plan_of
from lowvit.quant.layers import quantized_weights
from lowvit.quant.running import evaluating
from lowvit.quant.targets import Target, unsupported

LARGEST_BATCH = 32  # the check holds every layer's input for the whole batch
_LARGE_ATTENTION = 10**8  # multiply-adds, past which its logits decide how much memory the check takes
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes


@dataclass(frozen=True)
class Dialect:
    lowering: type[Lowering]
    opset: int
    target: Target | None = None
    run: Callable[[Lowered, Tensor], Values] = InStages  # for the check
    batch_size: int | None = None
    package: str | None = None  # that writing it needs, and the name of its extra


DIALECTS = {
    "onnx": Dialect(IntegerLowering, 21),  # the first opset with INT4
    # 18 is the oldest that torch writes. It has no Gelu, so that becomes the Erf which FINN looks for.
    # ONNX Runtime would move quantizers across transpositions, and so change the tensors that the check reads.
    "qdq": Dialect(QdqLowering, 18, "qdq", partial(InStages, optimised=False)),
    "qonnx": Dialect(QonnxLowering, 18, "qonnx", run_in_qonnx, batch_size=1, package="qonnx"),
}


def oldest_runtimes(format: str, proto: onnx.ModelProto) -> str:
    """The oldest releases in which such a file was seen to run."""
    if format != "onnx":
        return {"qdq": "ONNX Runtime 1.15, or OpenVINO 2024.6", "qonnx": "qonnx 1.0"}[format]
    types = {tensor.data_type for tensor in proto.graph.initializer}
    if onnx.TensorProto.INT2 in types:
        return "ONNX Runtime 1.24. OpenVINO cannot read its INT2 weights, and needs a model made with --target qdq"
    return f"ONNX Runtime {1.23 if onnx.TensorProto.INT4 in types else 1.18}, or OpenVINO 2024.6"


def _dialect(format: str, model: nn.Module, batch_size: int | None) -> Dialect:
    if format not in DIALECTS:
        raise LowvitError(f"The ONNX formats are {', '.join(DIALECTS)}, not {format!r}.")
    if batch_size is not None and batch_size not in range(1, LARGEST_BATCH + 1):
        raise LowvitError(
            f"--batch-size must be from 1 to {LARGEST_BATCH}, not {batch_size}. Leave it out for any size."
        )
    dialect = DIALECTS[format]
    if dialect.target and (reasons := unsupported(plan_of(model), dialect.target)):
        raise LowvitError(
            f"--format {format} cannot hold {reasons}. Make the model with `lowvit train --target {dialect.target}`"
            + (", or `lowvit quantize --format qdq`." if format == "qdq" else ".")
        )
    if dialect.package and not find_spec(dialect.package):
        raise LowvitError(f"--format {format} needs {dialect.package}. Run `pip install 'lowvit[{dialect.package}]'`.")
    return dialect


def _stored_bytes(model: nn.Module, format: str) -> int:
    """Of the weights, at least."""
    bits = {
        layer.weight: {"onnx": min(quantizer.bits().min().item(), 4), "qdq": 8}.get(format, 32)
        for layer, quantizer in quantized_weights(model).values()
    }
    return int(sum(parameter.numel() * bits.get(parameter, 32) for parameter in model.parameters()) / 8)


def write_checked(
    model: nn.Module, card: Card | None, path: Path, example: Tensor, format: str, batch_size: int | None
) -> tuple[Skeleton, Lowered]:
    seals.check_replaceable(path, KIND)
    dialect = _dialect(format, model, batch_size)
    if (size := _stored_bytes(model, format)) > _LARGEST_FILE:
        raise LowvitError(
            f"Its weights would take {size / 1e9:.1f} GB, and an ONNX file holds 2. Use --format packed or c."
        )
    batch_size = batch_size or dialect.batch_size
    # A free batch size is checked at another than was traced.
    is_large = any(plan.role == "attention" and plan.macs > _LARGE_ATTENTION for plan in plan_of(model).values())
    traced, images = (
        example.detach().cpu()[torch.arange(batch_size or count) % len(example)] for count in (2, 1 if is_large else 3)
    )
    with evaluating(model), torch.autocast("cpu", enabled=False):
        try:
            skeleton = export_skeleton(model, traced, dialect.opset, fixes_batch=bool(batch_size))
        except FixedBatch:
            log.warning("The model's code fixes the batch, so the file takes one image. --batch-size sets another.")
            batch_size, images = 1, images[:1]
            skeleton = export_skeleton(model, images, dialect.opset, fixes_batch=True)
        lowered = dialect.lowering(skeleton, model).lowered()
        onnx.helper.set_model_props(lowered.proto, metadata(card, format))
        check_layers(model, lowered, dialect.run(lowered, images))
    if is_large and not batch_size:
        check_images_apart(lowered, images[0])
    if dialect.lowering is IntegerLowering:
        check_kernels(lowered)
    if lowered.float_products:
        log.warning("%d products have a float operand, and so run in float.", lowered.float_products)
    log.info("%d products have integer operands.", lowered.integer_products)
    seals.write(path, lowered.proto.SerializeToString(), KIND)
    if format == "qdq" and find_spec("openvino"):  # the file stays, since it may be for another runtime
        with torch.autocast("cpu", enabled=False):
            openvino.check(model, lowered, images)
    return skeleton, lowered
