"""Fetch a model from the Hugging Face hub. Files are asked for by name, since a mirror need not list them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from lowvit.errors import LowvitError, first_line
from lowvit.files import read_json
from lowvit.models.architectures import clip_towers
from lowvit.models.folders import adapters

_WHOLE = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# Each library's config, and the names that its weights may have.
CONFIGS = {"config.json": _WHOLE, clip_towers.CONFIG: clip_towers.WEIGHTS, adapters.CONFIG: adapters.WEIGHTS}
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")


def download(hub_id: str) -> Path:
    """``hub_id`` may end in ``@REVISION``."""
    repository, _, revision = hub_id.partition("@")

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(repository, name, revision=revision or None))

    def first_of(names: tuple[str, ...]) -> Path | None:
        for name in names:
            with suppress(EntryNotFoundError):
                return fetch(name)
        return None

    try:
        config = first_of(tuple(CONFIGS)) or fetch("config.json")  # for its error
        if read_json(config).keys() & {"model_type", "peft_type"}:
            first_of(_PROCESSORS)
        weights = first_of(CONFIGS[config.name]) or (first_of((adapters.CONFIG,)) and first_of(adapters.WEIGHTS))
        if weights and weights.suffix == ".json":
            for shard in sorted(set(read_json(weights)["weight_map"].values())):
                fetch(shard)
    except Exception as error:  # the hub client's errors have no common base
        raise LowvitError(
            f"{hub_id} is not a file or folder, and the Hugging Face hub did not supply it ({type(error).__name__}: "
            f"{first_line(error)}). Check the spelling and the network."
        ) from error
    return config.parent


def folder_of(model: Any) -> Path | None:
    """Where on this machine transformers loaded ``model`` from."""
    if model.name_or_path and Path(model.name_or_path).is_dir():
        return Path(model.name_or_path)
    with suppress(OSError, ValueError):
        return Path(hf_hub_download(model.name_or_path, "config.json", local_files_only=True)).parent
    return None
