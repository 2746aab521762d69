"""The table of export formats. Each writes a model only after checking that the file gives it back."""

import copy
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import torch
from torch import Tensor, nn

from lowvit import files, seals
from lowvit.checkpoint.container import FLOAT_KIND, QUANTIZED_KIND, VERSION, ModelFile, write_checkpoint
from lowvit.console import log
from lowvit.errors import LowvitError, some
from lowvit.export import packed as packed_file
from lowvit.export.c import model as c_model
from lowvit.export.c.folder import write_folder
from lowvit.export.exported import failed
from lowvit.export.onnx import model as onnx_model
from lowvit.export.onnx import openvino
from lowvit.export.onnx.integer import IntegerLowering
from lowvit.export.onnx.writing import DIALECTS, oldest_runtimes, write_checked
from lowvit.export.sizes import float_bytes
from lowvit.models.build import build
from lowvit.models.card import Card
from lowvit.models.describing import current_card, probe, same_outputs, sized
from lowvit.models.settings import ModelSettings, check_fit_for_memory, settled
from lowvit.options import options_from
from lowvit.paths import BEST, FLOAT, LAST, is_run
from lowvit.quant.convert import plan_of
from lowvit.quant.finite import check_finite
from lowvit.quant.layers import quantized_weights
from lowvit.quant.running import evaluating, on_cpu, outputs
from lowvit.runtime import wasm

_LARGEST_COMPARED = 2**30  # bytes of float weights. No ONNX file holds twice that, and timing takes several copies.


@dataclass(frozen=True)
class Comparison:
    """An exported file beside the float model."""

    bytes: int
    float_bytes: int
    seconds: float | None = None  # for one image, if the file can be run here
    float_seconds: float | None = None
    opens_in: str = ""  # the oldest runtimes that do
    runtime: str = ""  # that it was timed in, if not its exporter's


@dataclass(frozen=True)
class Exporter:
    suffix: str  # empty for a folder
    runtime: str  # that the comparison is timed in
    kind: seals.Kind
    write: Callable[..., Comparison]  # takes the model, its card and the path
    takes_batch_size: bool = False  # as a keyword of write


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


def _check_weights_file(path: Path, kind: seals.Kind) -> None:
    seals.check_replaceable(path, kind)
    in_model = (path.parent / "config.json").exists() and path.match("model*.safetensors") and not path.exists()
    if in_model or (path.name in (BEST, LAST, FLOAT) and is_run(path.parent)):
        raise LowvitError(f"{path} would be taken for the weights of {path.parent}. Choose another name.")


@torch.no_grad()
def _write_checked_packed(model: nn.Module, card: Card | None, path: Path) -> nn.Module:
    _check_weights_file(path, packed_file.KIND)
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


def _card_with(options: dict[str, Any], function: str, model: nn.Module, must_rebuild: bool = True) -> Card | None:
    (settings,) = options_from(function, options, ModelSettings)
    check_fit_for_memory(settings, function)
    if (card := current_card(model, must_rebuild)) is None and options:
        raise LowvitError(f"The file has no architecture, so it cannot hold {some(options)}. Leave that out.")
    return card and settled(card, settings)


def save(model: nn.Module, path: str | os.PathLike, *, packed: bool = False, **options: Any) -> None:
    """Write ``model`` as a safetensors file for ``lowvit.load``.

    A checkpoint keeps the float weights that training needs. A ``packed`` file keeps their codes alone. Only
    an unchanged file from lowvit is replaced, and only by its own kind: float, quantized or packed.
    ``options`` give its preprocessing and classes, as for ``lowvit.load``.
    """
    card = _card_with(options, "save", model)
    if packed:
        _write_checked_packed(_on_cpu(model), card, Path(path))
    else:
        _check_weights_file(Path(path), QUANTIZED_KIND if plan_of(model) else FLOAT_KIND)
        write_checkpoint(Path(path), model, card)


def export_onnx(
    model: nn.Module,
    path: str | os.PathLike,
    *,
    example: Tensor | None = None,
    format: str = "onnx",
    batch_size: int | None = None,
    **options: Any,
) -> None:
    """Write ``model`` as one ONNX file whose quantized products run on integers, and check it layer by layer.

    ``example`` is a batch of inputs, which sets the file's input size. Default: the size in the model's card.
    ``format`` is onnx, qdq or qonnx. ``batch_size`` fixes the batch, which otherwise is free, or 1 in qonnx.
    ``options`` give its preprocessing and classes, as for ``lowvit.load``.
    """
    model = _on_cpu(model)
    card = _card_with(options, "export_onnx", model, must_rebuild=False)
    if example is None:
        if card is None:
            raise LowvitError("The model's input size is unknown. Pass export_onnx a batch of images as example=.")
        example = probe(card, 3)
    write_checked(model, card and sized(card, example.shape[-2:]), Path(path), example, format, batch_size)


def quiet_session(model: Path | onnx.ModelProto) -> ort.InferenceSession:
    """A session whose threads rest between runs, and so do not slow the session timed next."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnx_model.runnable(onnx.load(model) if isinstance(model, Path) else model, options)


def _in_onnx_runtime(graphs: list[onnx.ModelProto], images: Tensor) -> list[Callable[[], object]]:
    return [partial(quiet_session(graph).run, None, {onnx_model.INPUT: images.numpy()}) for graph in graphs]


def _in_openvino(graphs: list[onnx.ModelProto], images: Tensor) -> list[Callable[[], object]]:
    compiled = [openvino.compiled(graph.SerializeToString(), list(images.shape)) for graph in graphs]
    if slow := openvino.float_layers(compiled[0]):
        log.warning("On this processor, OpenVINO runs %d layers in float.", slow)
    return [partial(each, images.numpy()) for each in compiled]


def _export_onnx(format: str, model: nn.Module, card: Card, path: Path, batch_size: int | None = None) -> Comparison:
    skeleton, lowered = write_checked(model, card, path, probe(card, 3), format, batch_size)
    graphs, plain_bytes = [lowered.proto], float_bytes(model)
    if plain_bytes < _LARGEST_COMPARED:
        graphs.append(IntegerLowering(skeleton, model, quantized=False).lowered().proto)
        plain_bytes = graphs[1].ByteSize()
    result = Comparison(path.stat().st_size, plain_bytes, opens_in=oldest_runtimes(format, lowered.proto))
    if format == "qonnx":  # its speed is that of the hardware built from it
        return result
    runner, images = _in_onnx_runtime, probe(card, batch_size or 1)
    if format == "qdq" and find_spec("openvino"):
        runner, result = _in_openvino, replace(result, runtime="OpenVINO")
    elif format == "qdq":
        log.warning("To also check and time this file in OpenVINO, run `pip install 'lowvit[openvino]'`.")
    ours, *plain = (seconds / len(images) for seconds in median_seconds(*runner(graphs, images)))
    return replace(result, seconds=ours, float_seconds=plain[0] if plain else None)


@torch.no_grad()
def _export_packed(model: nn.Module, card: Card, path: Path) -> Comparison:
    back, plain = _write_checked_packed(_on_cpu(model), card, path), build(card)
    ours, theirs = median_seconds(*(partial(outputs, each, probe(card, 1)) for each in (back, plain)))
    reader = f"a lowvit that reads format version {VERSION}"
    return Comparison(path.stat().st_size, float_bytes(plain), ours, theirs, reader)


def _export_c(model: nn.Module, card: Card, folder: Path) -> Comparison:
    compiled = write_folder(_on_cpu(model), card, folder)
    seconds = median_seconds(partial(compiled, probe(card, 1)[0].numpy()))[0]
    return Comparison((folder / "weights.bin").stat().st_size, float_bytes(model), seconds)


def _export_wasm(model: nn.Module, card: Card, folder: Path) -> Comparison:
    wasm.check_toolchain()
    write_folder(_on_cpu(model), card, folder, "wasm")
    return Comparison((folder / "weights.bin").stat().st_size, float_bytes(model))


def _onnx_exporter(format: str) -> Exporter:
    write = partial(_export_onnx, format)
    return Exporter(".onnx", "ONNX Runtime", onnx_model.KIND, write, takes_batch_size=True)


EXPORTERS = {
    **{format: _onnx_exporter(format) for format in DIALECTS},
    "packed": Exporter(".safetensors", "torch", packed_file.KIND, _export_packed),
    "c": Exporter("", "C on one thread", c_model.KIND, _export_c),
    "wasm": Exporter("", "a browser", c_model.KIND, _export_wasm),
}
