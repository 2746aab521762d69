"""The table of export formats. Each writes a model only after checking that the file gives it back."""

import copy
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
import onnxruntime as ort
import torch
from torch import Tensor, nn

from lowvit import files
from lowvit.checkpoint.container import ModelFile, write_checkpoint
from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.export import packed as packed_file
from lowvit.export.c import model as c_model
from lowvit.export.c.folder import write_folder
from lowvit.export.exported import failed
from lowvit.export.onnx import model as onnx_model
from lowvit.export.onnx.check import check_kernels, check_layers
from lowvit.export.onnx.lowering import lower
from lowvit.export.onnx.skeleton import Skeleton, export_skeleton
from lowvit.models.build import build
from lowvit.models.card import Card
from lowvit.models.describing import current_card, probe, same_outputs, sized
from lowvit.quant.finite import check_finite
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import outside_quantizers
from lowvit.quant.running import evaluating, on_cpu, outputs


@dataclass(frozen=True)
class Comparison:
    """An exported file beside the float model."""

    bytes: int
    float_bytes: int
    seconds: float | None = None  # for one image, if the file can be run here
    float_seconds: float | None = None


@dataclass(frozen=True)
class Exporter:
    suffix: str  # empty for a folder
    runtime: str  # that the comparison is timed in
    description: str
    mark: bytes  # a regex that finds any earlier file of this kind, and no other
    write: Callable[[nn.Module, Card, Path], Comparison]
    marked: str = ""  # in a folder, the file that bears the mark


def _on_cpu(model: nn.Module) -> nn.Module:
    check_finite(model, "the model")
    return on_cpu(model)


def median_seconds(*calls: Callable[[], object], rounds: int = 9) -> list[float]:
    """Time each call, taking turns so that a busy machine slows all alike."""

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    times = [[timed(call) for call in calls] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


@torch.no_grad()
def _write_checked_packed(model: nn.Module, card: Card | None, path: Path) -> nn.Module:
    with files.atomic(path) as scratch:
        packed_file.write_packed(scratch, model, card)
        with torch.random.fork_rng(devices=[]):
            back = packed_file.read_packed(ModelFile.read(scratch), None if card else copy.deepcopy(model))
        for (name, (a, _)), (b, _) in zip(
            quantized_weights(model).items(), quantized_weights(back).values(), strict=True
        ):
            if not a.quantized("weight", a.weight).allclose(b.quantized("weight", b.weight), rtol=1e-6, atol=0):
                raise failed(f"the weights of {name} read back changed")
        if card:
            with evaluating(model):
                if not same_outputs(outputs(model, probe(card, 2)), outputs(back, probe(card, 2))):
                    raise failed("the model read back gives other outputs")
    return back


def save(model: nn.Module, path: str | os.PathLike, *, packed: bool = False) -> None:
    """Write ``model`` as a safetensors file for ``lowvit.load``.

    A checkpoint keeps the float weights that training needs. A ``packed`` file keeps their codes alone.
    """
    if packed:
        _write_checked_packed(_on_cpu(model), current_card(model), Path(path))
    else:
        write_checkpoint(Path(path), model, current_card(model))


def _write_checked_onnx(model: nn.Module, card: Card | None, path: Path, example: Tensor) -> Skeleton:
    """Returns the skeleton, from which the float graph can be made too."""
    images = example.detach().cpu()[torch.arange(3) % len(example)]
    with evaluating(model), torch.autocast("cpu", enabled=False):
        skeleton = export_skeleton(model, images[:2])
        lowered = lower(skeleton, model)
        onnx.helper.set_model_props(lowered.proto, onnx_model.metadata(card))
        check_layers(model, lowered, images)  # at another batch size than was traced
    check_kernels(lowered)
    if lowered.float_products:
        log.warning("%d products have a float operand, and so run in float.", lowered.float_products)
    log.info("%d products run on integer kernels.", lowered.integer_products)
    with files.atomic(path) as scratch:
        scratch.write_bytes(lowered.proto.SerializeToString())
    return skeleton


def export_onnx(model: nn.Module, path: str | os.PathLike, *, example: Tensor | None = None) -> None:
    """Write ``model`` as one ONNX file whose quantized products run on integers, and check it layer by layer.

    ``example`` is a batch of inputs, which sets the file's input size. Default: the size in the model's card.
    """
    model = _on_cpu(model)
    card = current_card(model, must_rebuild=False)
    if example is None:
        if card is None:
            raise LowvitError("The model's input size is unknown. Pass export_onnx a batch of images as example=.")
        example = probe(card, 3)
    _write_checked_onnx(model, card and sized(card, example.shape[-2:]), Path(path), example)


def quiet_session(model: Path | bytes) -> ort.InferenceSession:
    """A session whose threads rest between runs, and so do not slow the session timed next."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnx_model.open_session(model, options)


def _export_onnx(model: nn.Module, card: Card, path: Path) -> Comparison:
    float_graph = lower(
        _write_checked_onnx(model, card, path, probe(card, 3)), model, quantized=False
    ).proto.SerializeToString()
    feed = {onnx_model.INPUT: probe(card, 1).numpy()}
    runs = [partial(quiet_session(graph).run, None, feed) for graph in (path, float_graph)]
    return Comparison(path.stat().st_size, len(float_graph), *median_seconds(*runs))


def _float_bytes(model: nn.Module) -> int:
    return 4 * sum(parameter.numel() for parameter in outside_quantizers(dict(model.named_parameters())).values())


@torch.no_grad()
def _export_packed(model: nn.Module, card: Card, path: Path) -> Comparison:
    back, plain = _write_checked_packed(_on_cpu(model), card, path), build(card)
    runs = [partial(outputs, each, probe(card, 1)) for each in (back, plain)]
    return Comparison(path.stat().st_size, _float_bytes(plain), *median_seconds(*runs))


def _export_c(model: nn.Module, card: Card, folder: Path) -> Comparison:
    compiled = write_folder(_on_cpu(model), card, folder)
    seconds = median_seconds(partial(compiled, probe(card, 1)[0].numpy())) if compiled else []
    return Comparison((folder / "weights.bin").stat().st_size, _float_bytes(model), *seconds)


EXPORTERS = {
    "onnx": Exporter(".onnx", "ONNX Runtime", "an ONNX file from lowvit", onnx_model.MARK, _export_onnx),
    "packed": Exporter(".safetensors", "torch", "a packed file", packed_file.MARK, _export_packed),
    "c": Exporter("", "C on one thread", "a C export", c_model.MARK, _export_c, c_model.CARD),
}
