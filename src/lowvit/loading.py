"""What MODEL means, everywhere."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from torch import nn

from lowvit import files
from lowvit.checkpoint.container import ModelFile
from lowvit.checkpoint.filling import Filled, fill, has_names_of, with_its_classes
from lowvit.checkpoint.foreign import Choice, read_checkpoint
from lowvit.checkpoint.timm_training import with_timm_args
from lowvit.checkpoint.vvtq import read_vvtq
from lowvit.console import log
from lowvit.errors import LowvitError, suggestion
from lowvit.export import packed
from lowvit.export.c.model import CModel, is_c_export
from lowvit.export.exported import ExportedModel
from lowvit.export.onnx.model import OnnxModel
from lowvit.models.architectures.transformers_models import is_transformers_model
from lowvit.models.build import classifier_names, from_timm, rebuilt, replace_classifier, resize
from lowvit.models.card import card_of, with_card
from lowvit.models.classes import name_classes
from lowvit.models.folders.hub import download
from lowvit.models.folders.huggingface import Changes, from_folder, holds_model
from lowvit.models.settings import OF_TRAINING, ModelSettings, check_known, settled
from lowvit.options import options_from
from lowvit.paths import BEST, FLOAT, LAST
from lowvit.quant.convert import plan_of


def _from_file(path: Path, into: nn.Module | None) -> nn.Module:
    if files.is_safetensors(path):
        file = ModelFile.read(path)
        return packed.read_packed(file, into) if file.header["format"] == packed.FORMAT else file.model(into)
    with path.open("rb") as opened:
        start = opened.read(8)
    # torch.save writes a zip archive or a pickle; an ONNX model starts with its version field.
    if start.startswith((b"PK", b"\x80")):
        return read_vvtq(path)
    if start.startswith(b"\x08") and any(start[4:]):  # zeros end the length of a damaged safetensors header
        return OnnxModel(path)
    raise LowvitError(f"{path} is not a model file. Give a run, a checkpoint, an exported file or a model's folder.")


def _open_stored(path: Path, changes: Changes, into: nn.Module | None) -> nn.Module:
    model = CModel(path, changes.trust_code) if path.is_dir() else _from_file(path, into)
    if not changes.kwargs:
        return model
    if isinstance(model, ExportedModel) or plan_of(model) or is_transformers_model(model):
        raise LowvitError(f"--model-kwargs cannot change {path}. Give it with the model that this was made from.")
    return rebuilt(model, replace(card_of(model), args=card_of(model).args | changes.kwargs))


def _open(name: str, changes: Changes, pretrained: bool, into: nn.Module | None = None) -> nn.Module:
    path = Path(name).expanduser()
    if timm.is_model(name) and not re.search(r"[/:]", name) and not path.exists():
        return from_timm(name, pretrained and changes.pretrained, changes.kwargs)
    if not pretrained:
        raise LowvitError(f"--no-pretrained needs a timm name, not {name}.{suggestion(name, timm.list_models())}")
    if path.is_file():
        return _open_stored(path, changes, into)
    if path.is_dir():
        for file in path / BEST, path / LAST:
            if file.exists():
                return _open_stored(file, changes, into)
        if is_c_export(path):
            return _open_stored(path, changes, into)
        if holds_model(path):
            return from_folder(path, changes)
        if inner := sorted((c.parent for c in path.glob("*/config.json")), key=lambda p: (len(p.name), p.name)):
            raise LowvitError(f"{path} holds models in subfolders. Give one of them, such as {inner[-1]}.")
        raise LowvitError(f"{path} has neither a checkpoint nor a config.json. Give a run, or a model's folder.")
    hub_id = name.removeprefix("hf-hub:")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", hub_id) and not (
        path.parent.exists() or path.suffix in (".onnx", ".safetensors")
    ):
        return from_folder(download(hub_id), changes)
    raise LowvitError(f"{name} is not a file, a folder, a timm name or a hub id.{suggestion(name, timm.list_models())}")


def is_quantized_by_lowvit(name: str) -> bool:
    """Whether MODEL is such a run, checkpoint or packed file. It is not built to find out."""
    path = Path(name).expanduser()
    file = next((file for file in (path, path / BEST, path / LAST) if file.is_file()), None)
    return bool(file and files.is_safetensors(file) and ModelFile.read(file).header["layers"])


def _check_has_layers(name: object, model: nn.Module) -> nn.Module:
    if isinstance(model, ExportedModel):
        raise LowvitError(f"{name} is {model.KIND}, which can only be run. Give its run or its packed file.")
    return model


def _finished(model: nn.Module, settings: ModelSettings) -> nn.Module:
    if settings.size:
        if settings.size != card_of(model).preprocessing.size:
            _check_has_layers("With --img-size, the model", model)
        resize(model, settings.size)
    if settings != ModelSettings():  # a model without a card can do without
        with_card(model, settled(card_of(model), settings))
    return model.eval()


def open_with_weights(
    name: str, settings: ModelSettings, source: str, num_classes: int | None = None, may_resize: bool = True
) -> Filled:
    """The architecture ``name`` with the weights in ``source``, whose classifier may be missing or of no use."""
    checkpoint = read_checkpoint(source, Choice(settings.use_ema, settings.checkpoint_key))
    settings = with_timm_args(settings, checkpoint, name)
    changes = Changes(None, settings.kwargs(), pretrained=False)
    is_transformers_file = any("embeddings." in key for key in checkpoint.weights)
    model = _check_has_layers(
        name, _open(name, changes._replace(size=settings.size if is_transformers_file else None), True)
    )
    if plan_of(model):
        raise LowvitError(f"{name} is quantized, and its steps fit only its own weights. Give a float --model.")
    if is_transformers_file and not has_names_of(model, checkpoint) and not timm.is_model(name):
        # transformers knows what its modules were once called, and lowvit's ViT has other names again.
        model = _open(name, changes._replace(size=settings.size, weights=checkpoint.weights), True)
        has_classifier = bool(card_of(model).classes)
    else:
        if num_classes not in (None, len(card_of(model).classes)):
            replace_classifier(model, name_classes(num_classes or 0, None)[0])
        model, has_classifier = fill(model, checkpoint, settings.size, may_resize and not num_classes)
    if has_classifier:
        with_its_classes(model, checkpoint._replace(classes=[]) if settings.classes else checkpoint)
    elif settings.checkpoint and classifier_names(model) and card_of(model).classes:
        log.warning("%s has no classifier, so the model is an encoder.", source)
        replace_classifier(model, ())
    if timm.is_model(name):
        with_card(model, replace(card_of(model), unknown=OF_TRAINING))
    check_known(card_of(_finished(model, settings)), source)
    return Filled(model, has_classifier)


def open_model(
    model: str | os.PathLike,
    settings: ModelSettings = ModelSettings(),
    pretrained: bool = True,
    into: nn.Module | None = None,
    trust_code: bool = False,
    feeds_images: bool = True,
) -> nn.Module:
    """Unless lowvit ``feeds_images`` to it, one of its own files need not know how."""
    name = os.fspath(model).removeprefix("local-dir:")
    if settings.checkpoint and into is None:
        return open_with_weights(name, settings, settings.checkpoint).model
    if settings.use_ema is not None or settings.checkpoint_key:
        raise LowvitError("--use-ema and --checkpoint-key do nothing without --checkpoint.")
    loaded = _open(name, Changes(settings.size, settings.kwargs(), trust_code=trust_code), pretrained, into)
    if into is not None and (loaded is not into or settings.checkpoint):
        raise LowvitError(f"into= needs a file that lowvit.save wrote, and {settings.checkpoint or model} is not one.")
    if "card" in vars(_finished(loaded, settings)) and (feeds_images or not Path(name).expanduser().is_file()):
        check_known(card_of(loaded), name)
    return loaded


def load(
    model: str | os.PathLike,
    *,
    checkpoint: str | os.PathLike | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    classes: str | os.PathLike | None = None,
    img_size: int | tuple[int, int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pretrained: bool = True,
    into: nn.Module | None = None,
    trust_code: bool = False,
    **options: Any,
) -> nn.Module:
    """Open a timm name, a hub id, a timm or Hugging Face folder, a run, an export or a VVTQ checkpoint.

    The model is in evaluation mode, and its ``card`` has ``preprocessing`` and ``classes``. ``checkpoint`` is a file
    of your own weights for it. The keywords and ``options`` are the model flags of ``lowvit eval``. ``into`` is a model
    to fill from a lowvit file, for architectures that neither timm nor transformers can build.
    """
    options |= {"checkpoint": checkpoint, "model_kwargs": model_kwargs, "classes": classes, "img_size": img_size}
    (settings,) = options_from("load", options | {"mean": mean, "std": std}, ModelSettings)
    return open_model(model, settings, pretrained, into, trust_code, feeds_images=False)


def load_torch_model(
    name: str | os.PathLike, settings: ModelSettings = ModelSettings(), pretrained: bool = True
) -> nn.Module:
    """For uses that need the model's layers."""
    return _check_has_layers(name, open_model(name, settings, pretrained))


def float_model_of(name: str | os.PathLike, model: nn.Module) -> nn.Module | None:
    """The float model that a run's quantized ``model`` was made from, in the same basis and with the same settings."""
    path = Path(name) if Path(name).is_dir() else Path(name).parent
    is_run = Path(name).is_dir() or Path(name).name in (BEST, LAST)
    return (
        with_card(load(path / FLOAT), card_of(model)) if is_run and plan_of(model) and (path / FLOAT).exists() else None
    )
