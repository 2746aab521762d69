"""Read Hugging Face ViT, DeiT and DINOv2 folders into timm models, without transformers."""

import re
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import snapshot_download
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from lowvit.console import log
from lowvit.errors import LowvitError, first_line
from lowvit.files import load_tensors, read_json
from lowvit.models.build import build, from_timm, load_weights
from lowvit.models.card import Card, Preprocessing, card_of
from lowvit.models.classes import name_classes
from lowvit.models.limits import check_size

_RENAMES = [
    (r"^(vit|deit|dinov2)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
    (r"^distillation_classifier", "head_dist"),
    (r"^(cls_)?classifier", "head"),
]
_UNUSED = ("mask_token", "pooler.")  # for pre-training; no classifier reads them
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}
_STATISTICS = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
# What each family's image processor does where its file says nothing.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "vit": {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3, "resample": 2},
    "deit": {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3, "resample": 3, "do_center_crop": True},
    "dinov2": {**_STATISTICS, "resample": 3, "do_center_crop": True},
}


def join_qkv(weights: dict[str, Tensor], names: tuple[str, str, str]) -> dict[str, Tensor]:
    """Stack separate q, k and v layers, called ``names``, into timm's ``qkv``."""
    joined = dict(weights)
    for key in weights:
        for kind in "weight", "bias":
            prefix = key.removesuffix(f".{names[0]}.{kind}")
            parts = [f"{prefix}.{name}.{kind}" for name in names]
            if all(part in joined for part in parts):
                joined[f"{prefix}.qkv.{kind}"] = torch.cat([joined.pop(part) for part in parts])
    return joined


def _read_weights(folder: Path) -> dict[str, Tensor]:
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not paths:
        raise LowvitError(f"{folder} has no model.safetensors. Save the model there with save_pretrained.")
    weights = {}
    for path in paths:
        for key, tensor in load_tensors(path).items():
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            if not key.startswith(_UNUSED):
                weights[key] = tensor.float()
    return join_qkv(weights, ("query", "key", "value"))


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return (size["shortest_edge"],) * 2 if size.get("shortest_edge") else (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _preprocessing(folder: Path, config: dict[str, Any], side: int | None) -> Preprocessing:
    path = folder / "preprocessor_config.json"
    if not path.exists():
        log.warning(
            "%s has no %s, so the usual preprocessing of %s is assumed.", folder, path.name, config["model_type"]
        )
    processor = _PROCESSORS[config["model_type"]] | (read_json(path) if path.exists() else {})
    resized = processor.get("size", config["image_size"])
    size = _pair(processor.get("crop_size") or resized) if processor.get("do_center_crop") else _pair(resized)
    normalized = processor.get("do_normalize", True)
    return Preprocessing(
        (side, side) if side else size,
        tuple(processor["image_mean"]) if normalized else (0.0,) * 3,
        tuple(processor["image_std"]) if normalized else (1.0,) * 3,
        {2: "bilinear", 3: "bicubic"}.get(processor["resample"], f"PIL filter {processor['resample']}"),
        min(size[0] / _pair(resized)[0], 1.0),
        "center" if isinstance(resized, dict) and resized.get("shortest_edge") else "squash",
    )


def _from_transformers(folder: Path, config: dict[str, Any], side: int | None) -> nn.Module:
    family, activation = config["model_type"], config.get("hidden_act", "gelu")
    if family not in _PROCESSORS or config.get("use_swiglu_ffn") or activation not in _ACTIVATIONS:
        raise LowvitError(
            f"{folder} holds a {family} model that lowvit cannot read: it reads ViT, DeiT and DINOv2 with a plain "
            "MLP. Use the timm version of the model, or lowvit.quantize from Python."
        )
    weights, preprocessing = _read_weights(folder), _preprocessing(folder, config, side)
    width, patch, prefix = config["hidden_size"], _pair(config["patch_size"]), 2 if family == "deit" else 1
    grids = [[a // b for a, b in zip(s, patch, strict=True)] for s in (preprocessing.size, _pair(config["image_size"]))]
    if not all(grids[0]):
        raise LowvitError(f"--img-size {side} is smaller than the model's patches of {patch[0]} pixels.")
    if "pos_embed" in weights:  # resampled as transformers does it
        weights["pos_embed"] = resample_abs_pos_embed(weights["pos_embed"], grids[0], grids[1], prefix, antialias=False)
    count = len(weights.get("head.weight", ()))
    args = {
        "img_size": preprocessing.size,
        "patch_size": patch,
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        # timm truncates width * ratio, so aim for the middle of the integer.
        "mlp_ratio": config["mlp_ratio"] if family == "dinov2" else (config["intermediate_size"] + 0.5) / width,
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS[activation],
        "norm_eps": config["layer_norm_eps"],
        "num_classes": count,
    }
    if family == "dinov2":
        args |= {"readout": "token_and_mean", "init_values": 1.0}
    elif "head_dist.weight" in weights:
        args["readout"] = "distilled"
    elif "dist_token" in weights:  # present, but no classifier reads it
        args["reg_tokens"], weights["reg_token"] = 1, weights.pop("dist_token")
    labels = config.get("id2label") or {}
    names = name_classes(count, [labels.get(str(index), f"LABEL_{index}") for index in range(count)])
    card = Card("lowvit_hf_vit", preprocessing, names[0], names[1], args)
    check_size(lambda: build(card), args, sum(map(Tensor.numel, weights.values())), folder)
    model = build(card)
    load_weights(model, weights, folder)
    return model


def _from_timm(folder: Path, config: dict[str, Any]) -> nn.Module:
    name, stored_bytes = f"local-dir:{folder}", sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
    check_size(lambda: timm.create_model(name), config.get("model_args", {}), stored_bytes, folder)
    return from_timm(name, pretrained=True)


def from_folder(folder: Path, side: int | None) -> nn.Module:
    """A timm or transformers folder. Its config.json tells which."""
    config = read_json(folder / "config.json")
    try:
        model = _from_timm(folder, config) if "architecture" in config else _from_transformers(folder, config, side)
    except KeyError as error:
        raise LowvitError(f"{folder / 'config.json'} has no {error}. Give a timm or transformers folder.") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, RuntimeError) as error:
        raise LowvitError(
            f"A value in the JSON files of {folder} does not fit: {first_line(error)}. Restore or download them."
        ) from error
    Card.from_json(card_of(model).to_json(), folder)  # so that the files made from this model can be read back
    return model


def download(hub_id: str) -> Path:
    try:
        folder = Path(snapshot_download(hub_id, allow_patterns=["*config.json", "model*.safetensors"]))
        if not any(folder.glob("model*.safetensors")):
            snapshot_download(hub_id, allow_patterns=["pytorch_model*.bin"])
    except Exception as error:  # the hub client's errors have no common base
        raise LowvitError(
            f"{hub_id} is not a file or folder, and the Hugging Face hub did not supply it ({type(error).__name__}: "
            f"{first_line(error)}). Check the spelling and the network."
        ) from error
    return folder
