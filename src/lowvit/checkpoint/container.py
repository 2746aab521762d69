"""Checkpoints: one safetensors file that describes its model, and may hold the state of a run."""

import json
import mmap
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor, nn

from lowvit import files, seals
from lowvit.checkpoint.migration import migrated
from lowvit.errors import LowvitError, some
from lowvit.models.build import build, load_weights, trial_run
from lowvit.models.card import Card, with_card
from lowvit.models.limits import check_size
from lowvit.quant.basis.float_basis import keep_float_basis
from lowvit.quant.basis.rotations import Rotations, rotations_of
from lowvit.quant.convert import Plan, apply_plan, plan_of, plan_to_json
from lowvit.quant.edits import Edits, apply_edits, edits_of
from lowvit.quant.layers import quantized_layers
from lowvit.quant.running import hooked

FORMAT = "checkpoint"
VERSION = 3  # of checkpoints and packed files
HEADER_KEY = "lowvit"
# The header ends with the layers and the state, and a run's last checkpoint is of neither kind.
FLOAT_KIND = seals.Kind("a float checkpoint from lowvit.save", rb'\\"layers\\":\{\},\\"state\\":null\}')
QUANTIZED_KIND = seals.Kind("a quantized checkpoint from lowvit.save", rb'\}\},\\"state\\":null\}')


def _damaged(path: Path) -> LowvitError:
    return LowvitError(f"{path} is damaged: it does not match its checksum. Copy or export it again, or use a backup.")


def _verify(path: Path) -> bool:
    """Whether the file has a checksum. One that does not match is an error."""
    with files.reading(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if (is_whole := seals.is_whole(content)) is False:
            raise _damaged(path)
    return bool(is_whole)


def write_file(path: Path, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    stored, addresses = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()  # safetensors refuses tensors that share memory
        stored[key] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
    text = json.dumps({"crc32": seals.ZEROS} | header, separators=(",", ":"))
    seals.write_sealed(path, safetensors.torch.save(stored, {HEADER_KEY: text}))


def model_header(model: nn.Module, card: Card | None, kind: str) -> dict[str, Any]:
    described = {"card": card and card.to_json(), "edits": edits_of(model), "rotations": rotations_of(model).to_json()}
    return {"format": kind, "version": VERSION, **described, "layers": plan_to_json(plan_of(model))}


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
    header = model_header(model, card, FORMAT) | {"state": _split(state, tensors, "state")}
    with files.atomic(path) as scratch:
        write_file(scratch, header, tensors)


def _other_transformers(card: Card | None) -> str | None:
    """The version that a model was made with, if it is not this one. transformers rewrites its modules now and then."""
    config = card.args.get("config") if card else None
    made_with = config.get("transformers_version") if isinstance(config, dict) else None
    return made_with if made_with and made_with != metadata.version("transformers") else None


def _check_all_run(model: nn.Module, card: Card) -> None:
    idle: dict[nn.Module, str] = {layer: name for name, layer in quantized_layers(model).items()}

    def reach(layer: nn.Module, args: Any) -> None:
        idle.pop(layer, None)

    with hooked(list(idle), before=reach):
        trial_run(model, card.preprocessing.shape)
    if idle:
        raise ValueError(f"{some(idle.values(), 2)} would not be used")


@dataclass(frozen=True)
class _Header:
    format: Literal["checkpoint", "packed"]
    card: dict[str, Any] | None
    layers: dict[str, Any]


@dataclass(frozen=True)
class ModelFile:
    """The content of a checkpoint or a packed file."""

    path: Path
    header: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        is_verified = _verify(path)
        tensors, stored = files.load_safetensors(path)
        if HEADER_KEY not in stored:
            raise LowvitError(
                f"{path} holds bare weights. Give its folder, or an architecture with --checkpoint {path}."
            )
        with files.reading(path):
            header = files.typed(path, json.loads(stored[HEADER_KEY]), dict[str, Any])
        has_checksum = header.pop("crc32", None) is not None
        if (files.check_version(path, header.get("version"), VERSION) > 1 or has_checksum) and not is_verified:
            raise _damaged(path)
        files.typed(path, header, _Header)
        return cls(path, migrated(header, path), tensors)

    def skeleton(self, into: nn.Module | None) -> nn.Module:
        """The converted model, before its weights are loaded."""
        card = self.header["card"] and Card.from_json(self.header["card"], self.path)
        plan = files.typed(self.path, self.header["layers"], Plan)
        if into is None and not card:
            raise LowvitError(f"{self.path} names no architecture. Open it with lowvit.load(path, into=float_model).")
        # A byte of a packed file holds up to eight weights.
        values = sum(t.numel() * (8 if t.dtype == torch.uint8 else 1) for t in self.tensors.values())
        if sum(spec.groups + spec.widths for layer in plan.values() for spec in layer.specs.values()) > values:
            raise LowvitError(f"{self.path} describes more steps than it holds. Restore or download the file.")
        if into is None:
            check_size(lambda: build(card), card.args, values, self.path)
        model = build(card) if into is None else with_card(into, card) if card else into
        edits = files.typed(self.path, self.header.get("edits"), Edits)
        rotations = files.typed(self.path, self.header.get("rotations"), Rotations)
        try:
            apply_edits(model, edits)
            if plan_of(model) != plan:
                apply_plan(model, plan)
            keep_float_basis(model, rotations)
            if into is None and _other_transformers(card):
                _check_all_run(model, card)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            advice = f" Open it with transformers {version}." if (version := _other_transformers(card)) else ""
            raise LowvitError(f"The layers in {self.path} are not those of the model: {error}.{advice}") from error
        return model

    def model(self, into: nn.Module | None = None) -> nn.Module:
        model = self.skeleton(into)
        load_weights(model, {key: t for key, t in self.tensors.items() if not key.startswith("state/")}, self.path)
        return model

    def state(self) -> Any:
        with files.reading(self.path, KeyError, TypeError):
            return _join(self.header.get("state"), self.tensors)
