"""What MODEL means, everywhere."""

import os
import re
from pathlib import Path

import timm
from torch import nn

from lowvit import files
from lowvit.checkpoint.container import ModelFile
from lowvit.checkpoint.vvtq import read_vvtq
from lowvit.errors import LowvitError, suggestion
from lowvit.export import packed
from lowvit.export.c.model import CModel, is_c_export
from lowvit.export.exported import ExportedModel
from lowvit.export.onnx.model import OnnxModel
from lowvit.models.build import from_timm, resize
from lowvit.models.card import MAX_SIDE
from lowvit.models.huggingface import download, from_folder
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


def _open(name: str, img_size: int | None, pretrained: bool, into: nn.Module | None) -> nn.Module:
    path = Path(name).expanduser()
    if timm.is_model(name) and not re.search(r"[/:]", name) and not path.exists():
        return from_timm(name, pretrained)
    if not pretrained:
        raise LowvitError(f"--no-pretrained needs a timm name, not {name}.{suggestion(name, timm.list_models())}")
    if path.is_file():
        return _from_file(path, into)
    if path.is_dir():
        for file in path / BEST, path / LAST:
            if file.exists():
                return _from_file(file, into)
        if is_c_export(path):
            return CModel(path)
        if (path / "config.json").exists():
            return from_folder(path, img_size)
        if inner := sorted((c.parent for c in path.glob("*/config.json")), key=lambda p: (len(p.name), p.name)):
            raise LowvitError(f"{path} holds models in subfolders. Give one of them, such as {inner[-1]}.")
        raise LowvitError(f"{path} has neither a checkpoint nor a config.json. Give a run, or a model's folder.")
    hub_id = name.removeprefix("hf-hub:")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", hub_id) and not (
        path.parent.exists() or path.suffix in (".onnx", ".safetensors")
    ):
        return from_folder(download(hub_id), img_size)
    raise LowvitError(f"{name} is not a file, a folder, a timm name or a hub id.{suggestion(name, timm.list_models())}")


def load(
    model: str | os.PathLike, *, img_size: int | None = None, pretrained: bool = True, into: nn.Module | None = None
) -> nn.Module:
    """Open a timm name, a hub id, a timm or Hugging Face folder, a run, an export or a VVTQ checkpoint.

    The model is in evaluation mode, and its ``card`` has ``preprocessing`` and ``classes``. ``into`` is a model to
    fill from a lowvit file, for architectures that neither timm nor transformers can build.
    """
    if img_size is not None and not 1 <= img_size <= MAX_SIDE:
        raise LowvitError(f"--img-size must be between 1 and {MAX_SIDE}, not {img_size}.")
    loaded = _open(os.fspath(model).removeprefix("local-dir:"), img_size, pretrained, into)
    if into is not None and loaded is not into:
        raise LowvitError(f"into= needs a file that lowvit.save wrote, and {model} is not one.")
    if img_size:
        resize(loaded, img_size)
    return loaded.eval()


def load_torch_model(name: str | os.PathLike, img_size: int | None = None, pretrained: bool = True) -> nn.Module:
    """``load``, for uses that need the model's layers."""
    model = load(name, img_size=img_size, pretrained=pretrained)
    if isinstance(model, ExportedModel):
        raise LowvitError(f"{name} is {model.KIND}, which can only be run. Give its run or its packed file.")
    return model


def float_model_of(name: str | os.PathLike, model: nn.Module) -> nn.Module | None:
    """The float model that a run's quantized ``model`` was made from, in the same basis."""
    path = Path(name) if Path(name).is_dir() else Path(name).parent
    is_run = Path(name).is_dir() or Path(name).name in (BEST, LAST)
    return load(path / FLOAT) if is_run and plan_of(model) and (path / FLOAT).exists() else None
