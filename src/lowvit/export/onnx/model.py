"""An exported ONNX file as a model that ``eval`` and ``predict`` can run."""

import json
from pathlib import Path

import onnx
import onnxruntime as ort
import torch
from torch import Tensor

from lowvit import files, seals
from lowvit.checkpoint.migration import migrated_card
from lowvit.errors import LowvitError, first_line
from lowvit.export.exported import ExportedModel
from lowvit.export.onnx import quant_nodes
from lowvit.models.card import Card

VERSION = 1
INPUT = "images"
# The mark is a key of the metadata, as protobuf writes it.
KIND = seals.Kind("an ONNX file from lowvit", rb"\n\x0elowvit_version\x12")


def open_session(model: Path | bytes, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def metadata(card: Card | None, format: str) -> dict[str, str]:
    """Each value is JSON."""
    values = {"lowvit_version": VERSION, "seal": seals.BLANK, "format": format, **(card.to_json() if card else {})}
    return {key: json.dumps(value) for key, value in values.items()}


def runnable(proto: onnx.ModelProto, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    """A session for a graph in any of the three formats."""
    options, stored = options or ort.SessionOptions(), {entry.key: entry.value for entry in proto.metadata_props}
    if stored.get("format") == '"qdq"':
        options.add_session_config_entry("session.x64quantprecision", "1")  # or without VNNI, 8-bit products saturate
    if stored.get("format") == '"qonnx"':
        quant_nodes.expand(proto)
    return open_session(proto.SerializeToString(), options)


class OnnxModel(ExportedModel):
    KIND = "an ONNX file"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            proto = onnx.load(path, "protobuf", load_external_data=False)
            self.session = runnable(proto)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise LowvitError(f"ONNX Runtime could not open {path}: {first_line(error)}. Export it again.") from error
        stored = self.session.get_modelmeta().custom_metadata_map
        if "lowvit_version" not in stored:
            raise LowvitError(f"{path} was not exported by lowvit, so its preprocessing and classes are unknown.")
        with files.reading(path, KeyError):
            files.check_version(path, json.loads(stored["lowvit_version"]), VERSION)
            if "preprocessing" in stored:
                known = stored.keys() & Card.__dataclass_fields__
                self.card = Card.from_json(migrated_card({key: json.loads(stored[key]) for key in known}), path)
        self.batch_size = proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value  # 0 if it is free

    def _run(self, images: Tensor) -> list[Tensor]:
        return [torch.from_numpy(array) for array in self.session.run(None, {INPUT: images.numpy()})]

    def _run_in_batches(self, images: Tensor) -> list[Tensor]:
        """The last batch is filled up with copies, whose outputs are dropped."""
        filled = images[torch.arange(len(images) + -len(images) % self.batch_size) % len(images)]
        each = zip(*map(self._run, filled.split(self.batch_size)), strict=True)
        return [torch.cat(parts)[: len(images)] for parts in each]

    def named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        found = (self._run_in_batches if self.batch_size else self._run)(images.detach().cpu())
        return {end.name: x.to(images.device) for end, x in zip(self.session.get_outputs(), found, strict=True)}
