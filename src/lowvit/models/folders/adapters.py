"""LoRA and its kin, which peft merges into the weights that they adapt."""

import sys
import warnings
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lowvit import files
from lowvit.console import log
from lowvit.errors import LowvitError, optional, some

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_PREFIX = "base_model.model."


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.peft = folder, optional("peft", f"{folder} holds an adapter, which")
        self.settings = files.read_json(folder / CONFIG) | {"task_type": None}
        if self.settings.get("megatron_config"):  # peft would import whatever module it names
            raise LowvitError(f"{folder} holds an adapter for Megatron. Merge it yourself, and save the model.")
        if not any((folder / name).is_file() for name in WEIGHTS):
            raise LowvitError(f"{folder} has no {WEIGHTS[0]}. Restore or download the file.")
        with files.reading(folder, Exception):
            stored: dict[str, Tensor] = self.peft.load_peft_weights(str(folder), "cpu")
        self.weights = {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()}

    @property
    def base(self) -> str:
        if not isinstance(name := self.settings.get("base_model_name_or_path"), str) or not name:
            raise LowvitError(f"{self.folder / CONFIG} names no model to adapt. Set base_model_name_or_path in it.")
        return f"{name}@{revision}" if (revision := self.settings.get("revision")) else name

    def rename(self, names: dict[str, str]) -> None:
        """Follow modules whose names have changed since it was trained."""
        owners = {
            key: next((name for name in accumulate(key.split("."), "{}.{}".format) if name in names), "")
            for key in self.weights
        }
        if all(names.get(owner, owner) == owner for owner in owners.values()):
            return
        adapted = {owner for key, owner in owners.items() if owner and "." in key.removeprefix(f"{owner}.")}
        self.weights = {
            names.get(owner, "") + key.removeprefix(owner): self.weights[key] for key, owner in owners.items()
        }
        self.settings |= {"target_modules": [names[owner] for owner in adapted]}
        self.settings |= dict.fromkeys(
            self.settings.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"}
        )
        for setting in self.settings.keys() & {"rank_pattern", "alpha_pattern"}:
            given = self.settings[setting] or {}
            keys = {names[owner]: self.peft.utils.other.get_pattern_key(given, owner) for owner in adapted}
            self.settings[setting] = {name: given[key] for name, key in keys.items() if key in given}

    def merge_into(self, model: nn.Module) -> None:
        with warnings.catch_warnings(action="ignore"):
            wrapped = self.peft.PeftModel(model, self.peft.PeftConfig.from_peft_type(**self.settings))
            expected = self.peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False).keys()
            loaded = self.peft.set_peft_model_state_dict(wrapped, {_PREFIX + key: t for key, t in self.weights.items()})
        absent = [key for key in loaded.missing_keys if key.replace(".default", "") in expected]
        if strays := [*loaded.unexpected_keys, *absent]:
            raise LowvitError(
                f"The adapter in {self.folder} does not fit {self.base}: {some(strays, 2)}. Check its config."
            )
        wrapped.merge_and_unload()
        model.requires_grad_().eval()


def merged(model: Any) -> Any:
    """A model in memory with any adapters merged into it, and without peft's wrapper."""
    if (peft := sys.modules.get("peft")) is None:
        return model
    adapted = {n: m for n, m in model.named_modules() if isinstance(m, peft.tuners.tuners_utils.BaseTunerLayer)}
    if not adapted:
        return model
    log.warning("Merging the adapters into %d layers.", len(adapted))
    if hasattr(model, "merge_and_unload"):
        return model.merge_and_unload().requires_grad_()
    for name, layer in adapted.items():  # they were injected
        if not layer.disable_adapters:
            layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    return model.requires_grad_()
