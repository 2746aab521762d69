"""Open checkpoints written by the original VVTQ code."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.planning import make_plan
from lowvit.checkpoint.foreign import Choice, read_checkpoint
from lowvit.errors import LowvitError
from lowvit.models.architectures.hf_vit import join_qkv
from lowvit.models.build import from_timm, load_weights, replace_classifier
from lowvit.models.card import card_of, with_card
from lowvit.models.classes import name_classes, numbered
from lowvit.models.settings import OF_TRAINING
from lowvit.quant.convert import apply_plan
from lowvit.quant.layers import LayerPlan, Quantized
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import Spec

QUANTIZER_FIELDS = ("nbits", "alpha", "beta", "init_state")
_SPLIT = ("proj_q", "proj_k", "proj_v")
_RECOMPUTED = ("relative_position_index", "attn_mask")  # timm builds these buffers itself
# Where the original keeps the quantizer of each of our activations.
_ACTIVATIONS = [
    (r"attn\.qkv\.input", "attn.quant_input"),
    (r"attn\.sdpa\.softmax", "attn.quant_attn"),
    (r"attn\.sdpa\.([qkv])", r"attn.quant_\1"),
    (r"attn\.proj\.input", "attn.quant_output"),
    (r"mlp\.fc(\d)\.input", r"mlp.quant\1"),
    (r"patch_embed\.conv(\d)\.input", r"patch_embed.quant\1"),
    (r"(proj|conv)\.input", "quant"),
    (r"^head(\.fc|_dist)?\.input", "quant"),
]


def to_timm_keys(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if "layers.0.downsample.reduction.weight" in weights:  # timm's Swin merges patches at the start of the next stage

        def rename(key: str) -> str:
            key = re.sub(r"^layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) + 1}.downsample", key)
            return re.sub(r"^head\.", "head.fc.", key)

        weights = {rename(key): tensor for key, tensor in weights.items()}
    return join_qkv({key: tensor for key, tensor in weights.items() if not key.endswith(_RECOMPUTED)}, _SPLIT)


def _architecture(weights: dict[str, Tensor]) -> str | None:
    if (stem := weights.get("patch_embed.conv3.weight")) is not None:
        hidden = len(weights.get("transformers.0.blocks.0.mlp.fc1.weight", ()))
        return {(64, 230): "sret_t", (64, 256): "sret_lt", (126, 378): "sret_s"}.get((len(stem), hidden))
    if "layers.0.blocks.0.attn.relative_position_bias_table" in weights:
        return "swin_tiny_patch4_window7_224"
    if "cls_token" in weights and (
        size := {192: "tiny", 384: "small", 768: "base"}.get(weights["cls_token"].shape[-1])
    ):
        return f"deit_{size}{'_distilled' * ('dist_token' in weights)}_patch16_224"
    return None


def _owners(layer: str, operand: str, architecture: str) -> list[str]:
    """The original's names for one of our quantizers: three for the q, k and v weights."""
    if operand == "weight":
        return [layer.removesuffix("qkv") + part for part in _SPLIT] if layer.endswith(".qkv") else [layer]
    name = f"{layer}.{operand}"
    if architecture.startswith("swin") and layer.startswith("patch_embed"):
        return []  # stored, but never applied
    return [re.sub(old, new, name) for old, new in _ACTIVATIONS if re.search(old, name)][:1]


class _Quantizers:
    """The original's quantizer entries, read into our specs, steps and offsets."""

    def __init__(self, weights: dict[str, Tensor], architecture: str, path: Path) -> None:
        self.weights, self.architecture, self.path = weights, architecture, path

    def live(self, owner: str) -> tuple[int, Tensor, Tensor | None] | None:
        nbits = self.weights.get(f"{owner}.nbits")
        if nbits is None or nbits.max() < 0:
            return None
        alpha, beta = self.weights.get(f"{owner}.alpha"), self.weights.get(f"{owner}.beta")
        if alpha is None or alpha.shape != (7,) or nbits.numel() != 1 or nbits < 1.5:
            raise LowvitError(
                f"{self.path} has a head-wise or 1-bit quantizer at {owner}, whose steps cannot be carried over. "
                "Start from its weights with --finetune."
            )
        bits = int(nbits.clamp(2, 8).round())
        return bits, alpha[bits - 2].clamp_min(1e-4), None if beta is None else beta[bits - 2]

    def read(self, layer: str, operand: str) -> list[tuple[int, Tensor, Tensor | None]]:
        return [found for owner in _owners(layer, operand, self.architecture) if (found := self.live(owner))]

    def plan(self, layer: str, template: LayerPlan) -> LayerPlan:
        specs = {}
        for operand in template.specs:
            if found := self.read(layer, operand):
                signed = operand != "softmax" and not (operand == "input" and layer.endswith("fc2"))
                mixed = len({bits for bits, _, _ in found}) > 1
                specs[operand] = Spec(found[0][0], signed, found[0][2] is not None, len(found), len(found) * mixed)
        return replace(template, specs=specs, peak=False)

    @torch.no_grad()
    def load(self, name: str, layer: Quantized) -> None:
        for operand in layer.OPERANDS:
            if quantizer := layer.quantizer(operand):
                bits, steps, offsets = zip(*self.read(name, operand), strict=True)
                if quantizer.width is not None:
                    quantizer.width.copy_(torch.tensor(bits))
                quantizer.assign(torch.stack(steps), offsets[0])


def read_vvtq(path: Path) -> nn.Module:
    weights = to_timm_keys(read_checkpoint(str(path), Choice()).weights)
    architecture = _architecture(weights)
    head = weights.get("head.weight", weights.get("head.fc.weight"))
    if not architecture or head is None:
        raise LowvitError(
            f"{path} is not a DeiT, Swin-T or SReT from VVTQ. Name its architecture, with --checkpoint {path}."
        )
    model = from_timm(architecture, pretrained=False)
    # Without quantizers it may be from any script. VVTQ's own trains on ImageNet.
    is_vvtq = any(key.rpartition(".")[2] in QUANTIZER_FIELDS for key in weights)
    classes, ids = name_classes(len(head), None) if is_vvtq else (numbered(len(head)), ())
    replace_classifier(model, classes)
    card = card_of(model)
    preprocessing = replace(card.preprocessing, interpolation="bilinear", crop_pct=0.875)
    with_card(
        model, replace(card, wordnet_ids=ids, preprocessing=preprocessing, unknown=() if is_vvtq else OF_TRAINING)
    )
    load_weights(model, {key: t for key, t in weights.items() if key.rpartition(".")[2] not in QUANTIZER_FIELDS}, path)

    stored = _Quantizers(weights, architecture, path)
    template = make_plan(model, torch.zeros(1, *preprocessing.shape), QuantOptions(8, 8))
    plan = {name: stored.plan(name, layer) for name, layer in template.items()}
    if any(layer.specs for layer in plan.values()):
        apply_plan(model, plan)
        for name in plan:
            layer: Any = model.get_submodule(name)
            stored.load(name, layer)
    return model
