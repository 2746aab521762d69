"""Open a folder of timm, transformers, open_clip or peft."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

from lowvit.console import log
from lowvit.errors import LowvitError, suggestion
from lowvit.files import read_json
from lowvit.models.architectures import clip_towers, hf_vit, transformers_models
from lowvit.models.build import build, from_timm, load_weights, mismatches, trial_run
from lowvit.models.card import Card, card_of, with_card
from lowvit.models.folders import adapters
from lowvit.models.folders.hub import CONFIGS, download
from lowvit.models.folders.processors import has_processor, preprocessing_in, reduces_labels
from lowvit.models.limits import check_size
from lowvit.quant.finite import check_finite

_UNREAD = ("mask_token", "num_batches_tracked", "position_ids")  # no output depends on these


class Changes(NamedTuple):
    """What to take in place of a folder's own."""

    size: tuple[int, int] | None
    kwargs: dict[str, Any]  # for timm's constructor, or transformers' config
    pretrained: bool = True  # whether a timm model's own weights are wanted
    weights: dict[str, Tensor] | None = None  # with transformers' names
    trust_code: bool = False  # whether a folder that is a program may be run
    adapter: adapters.Adapter | None = None


class Tower(NamedTuple):
    """The vision model in a checkpoint that holds more."""

    kind: str
    config: Any
    prefix: str = ""  # that its keys have in the checkpoint, unless transformers knows it


def _base_class(family: str) -> str:
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    names = MODEL_MAPPING_NAMES.get(family, family)
    return names if isinstance(names, str) else names[0]


def _clip_tower(config: Any) -> Tower:
    config.vision_config.projection_dim = config.projection_dim
    return Tower("CLIPVisionModelWithProjection", config.vision_config)


VISION_TOWERS: dict[str, Callable[[Any], Tower]] = {
    "CLIPModel": _clip_tower,
    "SiglipModel": lambda config: Tower("SiglipVisionModel", config.vision_config),
    "SamModel": lambda config: Tower("SamVisionModel", config.vision_config),
    "VisionEncoderDecoderModel": lambda config: Tower(
        _base_class(config.encoder.model_type), config.encoder, "encoder."
    ),
}


def _stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def _class_and_config(folder: Path, settings: dict[str, Any]) -> tuple[str, Any]:
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto

    family = settings["model_type"]
    if family not in CONFIG_MAPPING or "quantization_config" in settings:
        what = "a quantized" if family in CONFIG_MAPPING else "a kind of model that transformers lacks, the"
        raise LowvitError(f"{folder} holds {what} {family}. Give a float model that transformers knows.")
    classifiers = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES if "id2label" in settings else {}
    usual = classifiers.get(family) or _base_class(family)
    name = (settings.get("architectures") or ([usual] if isinstance(usual, str) else usual))[0]
    if "id2label" in settings:  # transformers takes only text
        settings = settings | {
            "id2label": {key: str(label) for key, label in settings["id2label"].items()},
            "label2id": None,
        }
    return name, CONFIG_MAPPING[family].from_dict(transformers_models.local_only(settings) | {"return_dict": True})


def _read(folder: Path, settings: dict[str, Any], changes: Changes) -> Any:
    """The model as transformers loads it. Any weight that it would leave random or unused is an error."""
    check_size(nn.Module, settings, 0, folder)  # the numbers alone, before a config builds lists from them
    name, config = _class_and_config(folder, settings)
    prefix, weights, adapter = "", changes.weights, changes.adapter
    if is_tower := name in VISION_TOWERS:
        name, config, prefix = VISION_TOWERS[name](config)
        log.warning("Taking the vision tower, as %s.", name)
    kind = transformers_models.model_class(name)
    if any(getattr(config, key, None) for key in ("num_frames", "frames_per_clip", "video_size")):
        raise LowvitError(f"{folder} holds a {name}, which takes videos. lowvit takes a model of single images.")
    if kind.main_input_name != "pixel_values":
        raise LowvitError(f"{folder} holds a {name}, which takes more than images. Save its vision model alone.")
    check_size(
        lambda: kind(config), {}, _stored_bytes(folder) + sum(t.numel() for t in (weights or {}).values()), folder
    )
    model, report = kind.from_pretrained(
        None if weights else folder,
        state_dict=weights,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        key_mapping={f"^{re.escape(prefix)}": ""} if prefix else None,
    )
    missing, unexpected = report["missing_keys"], [] if is_tower else report["unexpected_keys"]
    if model.base_model is model and any(key.startswith("pooler.") for key in missing):  # add_pooling_layer=False
        model.pooler, missing = None, [key for key in missing if not key.startswith("pooler.")]
    unexpected = [key for key in unexpected if "pooler.dense." not in key]  # a classifier that reads no pooler
    faults = missing, unexpected, [key for key, *_ in report["mismatched_keys"]]
    spared = (*_UNREAD, *["classifier."] * bool(adapter and "classifier.weight" in adapter.weights))
    if listed := mismatches(*(sorted(k for k in keys if not any(word in k for word in spared)) for keys in faults)):
        source = "The checkpoint's weights do not fit the" if weights else f"The weights in {folder} do not fit its"
        raise LowvitError(f"{source} {name} ({listed}). Check its config.json.")
    if adapter:
        adapter.rename(transformers_models.renamed_modules(model))
        adapter.merge_into(model)
    check_finite(model, folder)
    return model.eval()


def _for_classifier_in(weights: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, changed if the weights have a classifier of another size."""
    count = len(weights.get("classifier.weight", ()))
    if not count or count == len(settings.get("id2label", ())):
        return settings
    return settings | {"architectures": None, "id2label": {str(n): str(n) for n in range(count)}}


def _from_transformers(folder: Path, settings: dict[str, Any], changes: Changes) -> nn.Module:
    from transformers import CONFIG_MAPPING

    if changes.kwargs and settings["model_type"] in CONFIG_MAPPING:
        known = CONFIG_MAPPING[settings["model_type"]]().to_dict().keys() | settings.keys()
        for key in changes.kwargs.keys() - known:
            raise LowvitError(f"The config of {folder} has no {key}. Check --model-kwargs.{suggestion(key, known)}")
    with transformers_models.quietly(), torch.random.fork_rng(devices=[]):
        adapter = changes.adapter
        own = adapter.weights if adapter else changes.weights or {}
        loaded = _read(folder, _for_classifier_in(own, settings) | changes.kwargs, changes)
        source = adapter.folder if adapter and has_processor(adapter.folder) else folder
        preprocessing, unknown = preprocessing_in(source, loaded, changes.size)
    if hf_vit.fits(loaded):
        card, weights = hf_vit.as_timm(loaded, preprocessing)
        load_weights(model := build(replace(card, unknown=unknown)), weights, folder)
        return model
    model = transformers_models.as_lowvit_model(loaded)
    card = transformers_models.describe(loaded, preprocessing)
    with_card(model, replace(card, unknown=unknown, reduces_labels=reduces_labels(source)))
    trial_run(model, preprocessing.shape)
    return model


def _from_timm(folder: Path, config: dict[str, Any], changes: Changes) -> nn.Module:
    name = f"local-dir:{folder}"
    check_size(lambda: timm.create_model(name), config.get("model_args", {}), _stored_bytes(folder), folder)
    model = from_timm(name, changes.pretrained, changes.kwargs)
    if changes.adapter:
        changes.adapter.merge_into(model)
    return model


def _from_open_clip(folder: Path, changes: Changes) -> nn.Module:
    card, weights = clip_towers.read(folder)
    card = replace(card, args=card.args | changes.kwargs)
    log.warning("Taking the visual tower.")
    check_size(lambda: build(card), card.args, _stored_bytes(folder), folder)
    load_weights(model := build(card), weights, folder)
    return model


def _from_config(folder: Path, config_in: Path, changes: Changes) -> nn.Module:
    config = read_json(config_in / "config.json")
    if not config.keys() & {"architecture", "model_type"}:
        raise LowvitError(f"{config_in / 'config.json'} has no 'model_type'. Give a timm or transformers folder.")
    return (_from_timm if "architecture" in config else _from_transformers)(folder, config, changes)


def _from_adapter(folder: Path, changes: Changes) -> nn.Module:
    adapter = adapters.Adapter(folder)
    log.warning("Merging the adapter into %s.", adapter.base)
    places = Path(adapter.base), folder / adapter.base, folder.parent / adapter.base
    base = next((place for place in places if place.is_dir()), None) or download(adapter.base)
    return _from_config(base, folder if (folder / "config.json").exists() else base, changes._replace(adapter=adapter))


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in CONFIGS)


def from_folder(folder: Path, changes: Changes) -> nn.Module:
    """Its config tells which library it is from."""
    try:
        if (folder / adapters.CONFIG).exists():
            model = _from_adapter(folder, changes)
        elif (folder / "config.json").exists():
            model = _from_config(folder, folder, changes)
        else:
            model = _from_open_clip(folder, changes)
    except LowvitError:
        raise
    except Exception as error:  # the libraries pass on whatever a reader, a config or a constructor raises
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise LowvitError(f"Could not load {folder}: {reason}. Restore or download its files.") from error
    Card.from_json(card_of(model).to_json(), folder)  # so that the files made from this model can be read back
    return model
