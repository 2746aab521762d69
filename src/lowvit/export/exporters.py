"""Write a model to a file, after checking that the file gives the model back."""

import copy
import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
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
from lowvit.export.onnx.check import check_kernels, check_layers, failed
from lowvit.export.onnx.lowering import lower
from lowvit.export.onnx.model import INPUT, metadata, open_session
from lowvit.export.onnx.skeleton import export_skeleton
from lowvit.export.packed import read_packed, write_packed
from lowvit.models.build import build, describe
from lowvit.models.card import Card
from lowvit.quant.finite import check_finite
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import outside_quantizers
from lowvit.quant.trace import evaluating, output_tensor


@dataclass(frozen=True)
class Comparison:
    """An exported file beside the float model."""

    bytes: int
    float_bytes: int
    seconds: float  # for one image
    float_seconds: float


def _float_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in outside_quantizers(model.state_dict()).items()}


def _card(model: nn.Module) -> Card | None:
    """The model's card, if it has or can be given one that still describes it."""
    with suppress(LowvitError, AttributeError, ValueError):
        card = vars(model).get("card") or describe(model)
        with torch.random.fork_rng(devices=[]):
            if _float_shapes(build(card)) == _float_shapes(model):
                return card
    log.warning("timm cannot rebuild this model, so the file has no architecture, preprocessing or classes.")
    return None


def _on_cpu(model: nn.Module) -> nn.Module:
    check_finite(model, "the model")
    return model if next(model.parameters()).is_cpu else copy.deepcopy(model).cpu()


def _probe(card: Card, count: int) -> Tensor:
    return torch.randn(count, 3, *card.preprocessing.size, generator=torch.Generator().manual_seed(0))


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
        write_packed(scratch, model, card)
        with torch.random.fork_rng(devices=[]):
            back = read_packed(ModelFile.read(scratch), None if card else copy.deepcopy(model))
        for (name, (a, _)), (b, _) in zip(
            quantized_weights(model).items(), quantized_weights(back).values(), strict=True
        ):
            if not a.quantized("weight", a.weight).allclose(b.quantized("weight", b.weight), rtol=1e-6, atol=0):
                raise failed(f"the weights of {name} read back changed")
        if card:
            with evaluating(model):
                if not output_tensor(model(_probe(card, 2))).allclose(back(_probe(card, 2)), atol=1e-4):
                    raise failed("the model read back gives other logits")
    return back


def save(model: nn.Module, path: str | os.PathLike, *, packed: bool = False) -> None:
    """Write ``model`` as a safetensors file for ``lowvit.load``.

    A checkpoint keeps the float weights that training needs. A ``packed`` file keeps their codes alone.
    """
    if packed:
        _write_checked_packed(_on_cpu(model), _card(model), Path(path))
    else:
        write_checkpoint(Path(path), model, _card(model))


def _write_checked_onnx(model: nn.Module, card: Card | None, path: Path, example: Tensor | None) -> onnx.ModelProto:
    """Returns the skeleton, from which the float graph can be made too."""
    if example is None:
        if card is None:
            raise LowvitError("The model's input size is unknown. Pass export_onnx a batch of images as example=.")
        example = _probe(card, 3)
    images = example.detach().cpu()[torch.arange(3) % len(example)]
    with evaluating(model):
        skeleton = export_skeleton(model, images[:2])
        lowered = lower(skeleton, model)
        onnx.helper.set_model_props(lowered.proto, metadata(card))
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

    ``example`` is a batch of inputs. It is needed only for a model that timm did not build.
    """
    _write_checked_onnx(_on_cpu(model), _card(model), Path(path), example)


def quiet_session(model: Path | bytes) -> ort.InferenceSession:
    """A session whose threads rest between runs, and so do not slow the session timed next."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return open_session(model, options)


@torch.no_grad()
def export_and_compare(model: nn.Module, card: Card, path: Path) -> Comparison:
    image = _probe(card, 1)
    if path.suffix.lower() == ".onnx":
        skeleton = _write_checked_onnx(model, card, path, None)
        float_graph = lower(skeleton, model, quantized=False).proto.SerializeToString()
        runs = [partial(quiet_session(graph).run, None, {INPUT: image.numpy()}) for graph in (path, float_graph)]
        return Comparison(path.stat().st_size, len(float_graph), *median_seconds(*runs))
    back, plain = _write_checked_packed(_on_cpu(model), card, path), build(card)
    float_bytes = 4 * sum(parameter.numel() for parameter in plain.parameters())
    return Comparison(path.stat().st_size, float_bytes, *median_seconds(lambda: back(image), lambda: plain(image)))
