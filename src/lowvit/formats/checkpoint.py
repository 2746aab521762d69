"""Checkpoints: one safetensors file that describes its model, and may hold the state of a run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from lowvit import files
from lowvit.errors import LowvitError
from lowvit.models.build import build, load_weights
from lowvit.models.card import Card, with_card
from lowvit.quant.convert import apply_plan, plan_from_json, plan_of, plan_to_json

FORMAT, VERSION = "checkpoint", 1
HEADER_KEY = "lowvit"


def write_file(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    content = safetensors.torch.save(copies, {HEADER_KEY: json.dumps(header, separators=(",", ":"))})
    path.write_bytes(content)


def model_header(model: nn.Module, card: Card | None, kind: str, version: int) -> dict[str, Any]:
    return {"format": kind, "version": version, "card": card and card.to_json(), "layers": plan_to_json(plan_of(model))}


def _split(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """Nested state as JSON, with its tensors moved into ``tensors``."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):  # as pairs, which keeps integer keys
        return {"items": [[key, _split(item, tensors, f"{name}/{key}")] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_split(item, tensors, f"{name}/{index}") for index, item in enumerate(value)]
    return value


def _join(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, dict):
        return tensors[value["tensor"]] if "tensor" in value else {k: _join(v, tensors) for k, v in value["items"]}
    return [_join(item, tensors) for item in value] if isinstance(value, list) else value


def write_checkpoint(path: Path, model: nn.Module, card: Card | None, state: dict[str, Any] | None = None) -> None:
    tensors = dict(model.state_dict())
    header = model_header(model, card, FORMAT, VERSION) | {"state": _split(state, tensors, "state")}
    with files.atomic(path) as scratch:
        write_file(scratch, header, tensors)


@dataclass(frozen=True)
class ModelFile:
    """The content of a checkpoint or a packed file."""

    path: Path
    header: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        tensors, metadata = files.load_safetensors(path)
        if HEADER_KEY not in metadata:
            raise LowvitError(f"{path} holds bare weights. Give its folder, or an architecture with --finetune {path}.")
        return cls(path, json.loads(metadata[HEADER_KEY]), tensors)

    def skeleton(self, into: nn.Module | None) -> nn.Module:
        """The converted model, before its weights are loaded."""
        card = self.header["card"] and Card.from_json(self.header["card"])
        if into is None and not card:
            raise LowvitError(f"{self.path} names no architecture. Open it with lowvit.load(path, into=float_model).")
        model = build(card) if into is None else with_card(into, card) if card else into
        plan = plan_from_json(self.header["layers"])
        if plan_of(model) != plan:
            try:
                apply_plan(model, plan)
            except (AttributeError, TypeError) as error:
                raise LowvitError(f"The layers in {self.path} are not those of the model: {error}.") from error
        return model

    def model(self, into: nn.Module | None = None) -> nn.Module:
        files.check_version(self.path, self.header["version"], VERSION)
        model = self.skeleton(into)
        load_weights(model, {key: t for key, t in self.tensors.items() if not key.startswith("state/")}, self.path)
        return model

    def state(self) -> dict[str, Any]:
        return _join(self.header["state"], self.tensors)
