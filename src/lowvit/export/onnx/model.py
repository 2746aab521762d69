"""An exported ONNX file as a model that ``eval`` and ``predict`` can run."""

import json
from pathlib import Path

import onnxruntime as ort
import torch
from torch import Tensor

from lowvit import files
from lowvit.errors import LowvitError, first_line
from lowvit.export.exported import ExportedModel
from lowvit.models.card import Card

VERSION = 1
INPUT = "images"
MARK = rb"\n\x0elowvit_version\x12"  # that key of the metadata, as protobuf writes it


def open_session(model: Path | bytes, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def metadata(card: Card | None) -> dict[str, str]:
    """Each value is JSON."""
    return {
        key: json.dumps(value) for key, value in {"lowvit_version": VERSION, **(card.to_json() if card else {})}.items()
    }


class OnnxModel(ExportedModel):
    KIND = "an ONNX file"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.session = open_session(path)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise LowvitError(f"ONNX Runtime could not open {path}: {first_line(error)}. Export it again.") from error
        stored = self.session.get_modelmeta().custom_metadata_map
        if "lowvit_version" not in stored:
            raise LowvitError(f"{path} was not exported by lowvit, so its preprocessing and classes are unknown.")
        with files.reading(path, KeyError):
            files.check_version(path, json.loads(stored["lowvit_version"]), VERSION)
            if "preprocessing" in stored:
                known = stored.keys() & Card.__dataclass_fields__
                self.card = Card.from_json({key: json.loads(stored[key]) for key in known}, path)

    def named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        names = [output.name for output in self.session.get_outputs()]
        arrays = self.session.run(names, {INPUT: images.detach().cpu().numpy()})
        return {name: torch.from_numpy(array).to(images.device) for name, array in zip(names, arrays, strict=True)}
