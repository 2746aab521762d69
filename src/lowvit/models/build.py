"""Build models from cards, and cards from timm models."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models import get_model_args, get_model_input_config
from torch import Tensor, nn

from lowvit.errors import LowvitError, first_line, some, suggestion
from lowvit.models.architectures import clip_towers, hf_vit, sret, transformers_models  # noqa: F401  (some register)
from lowvit.models.card import TRANSFORMERS, Card, Preprocessing, card_of, for_channels, with_card
from lowvit.models.classes import in_class_order, name_classes
from lowvit.models.limits import BoundedAttention
from lowvit.models.settings import OF_TRAINING
from lowvit.quant.basis.float_basis import keep_float_basis
from lowvit.quant.basis.rotations import rotations_of
from lowvit.quant.convert import apply_plan, plan_of
from lowvit.quant.edits import apply_edits, edits_of
from lowvit.quant.finite import check_finite
from lowvit.quant.running import repeatable_outputs

ACTIVATIONS = {name: getattr(nn, name) for name in "ELU GELU Hardswish LeakyReLU Mish ReLU ReLU6 SiLU Tanh".split()}


def _construct(architecture: str, args: dict[str, Any]) -> nn.Module:
    if architecture.startswith(TRANSFORMERS):
        return transformers_models.construct(architecture.removeprefix(TRANSFORMERS), **args)
    if architecture == clip_towers.ARCHITECTURE:
        return clip_towers.construct(**args)
    if not timm.is_model(architecture) or ":" in architecture:
        raise LowvitError(f"timm has no architecture {architecture!r}.{suggestion(architecture, timm.list_models())}")
    # Fixing these keeps a file's own arguments from naming weights to fetch.
    return timm.create_model(architecture, pretrained=False, checkpoint_path=None, **args)


def build(card: Card, **extra: Any) -> nn.Module:
    """The card's architecture, with random weights."""
    try:
        model = _construct(card.architecture, card.args | extra)
        for name, kind in card.activations.items():
            model.set_submodule(name, ACTIVATIONS[kind](), strict=True)
    except LowvitError:
        raise
    except Exception as error:  # an architecture does not check its arguments, and may fail on them in any way
        args = {key: value for key, value in (card.args | extra).items() if key != "config"}
        raise LowvitError(f"Could not build {card.architecture} with {args}: {first_line(error)}.") from error
    return with_card(model.eval(), card)


def mismatches(missing: Sequence[str], unexpected: Sequence[str], misshapen: Sequence[str]) -> str:
    """Some keys of each kind, or nothing if there are none."""
    faults = {"missing": missing, "unexpected": unexpected, "of the wrong shape": misshapen}
    return "; ".join(f"{fault}: {some(keys, 3)}" for fault, keys in faults.items() if keys)


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], source: object, fix: str = "Check the architecture"
) -> None:
    """Copy ``weights`` into ``model``. Any missing, stray or misshapen key is an error that names it."""
    own = model.state_dict()
    if listed := mismatches(
        [key for key in own if key not in weights],
        [key for key in weights if key not in own],
        [key for key in own if key in weights and own[key].shape != weights[key].shape],
    ):
        raise LowvitError(f"The weights in {source} do not fit the model ({listed}). {fix}.")
    model.load_state_dict(weights)
    check_finite(model, source)


def describe(model: Any) -> Card:
    """The card of a model that timm built."""
    config = model.pretrained_cfg
    channels, height, width = get_model_input_config(model)["input_size"]
    preprocessing = Preprocessing(
        (height, width),
        for_channels(config["mean"], channels),
        for_channels(config["std"], channels),
        config["interpolation"],
        config.get("crop_pct") or 0.875,
        config.get("crop_mode") or "center",
    )
    given = in_class_order(config.get("label_names") or [])
    names = name_classes(model.num_classes, given if given and len(given) == model.num_classes else None)
    return Card(config["architecture"], preprocessing, names[0], names[1], get_model_args(model))


def has_own_head(model: Any) -> bool:
    """Whether it was tuned after timm built it, and still has the preprocessing that timm publishes."""
    config = model.pretrained_cfg
    usual = timm.get_pretrained_cfg(".".join(filter(None, (config["architecture"], config.get("tag")))))
    is_usual = usual is not None and all(getattr(usual, name) == config.get(name) for name in OF_TRAINING)
    return is_usual and model.num_classes not in (0, config.get("num_classes"))


def from_timm(name: str, pretrained: bool, kwargs: Mapping[str, Any] | None = None) -> nn.Module:
    try:
        model = timm.create_model(name, pretrained=pretrained, **kwargs or {})
    except Exception as error:  # timm passes on whatever the hub client, the file reader or the model raises
        fix = "Check the name and the network, give a local folder, or train from random weights with --no-pretrained"
        fix = f"Check --model-kwargs {some(kwargs, 8)}" if kwargs else fix
        raise LowvitError(f"timm could not load {name}: {first_line(error)}. {fix}.") from error
    check_finite(model, name.removeprefix("local-dir:"))
    card = describe(model)
    return with_card(model.eval(), replace(card, args={**(kwargs or {}), **card.args}))  # timm forgets drop rates


@torch.no_grad()
def trial_run(model: nn.Module, shape: tuple[int, int, int]) -> None:
    try:
        with BoundedAttention():
            repeatable_outputs(model, torch.linspace(-1, 1, math.prod(shape)).view(1, *shape))
    except (AssertionError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise LowvitError(
            f"{card_of(model).architecture} cannot run on images of {shape[1]} x {shape[2]} alone: "
            f"{first_line(error)}. Give another --img-size or model."
        ) from error


def resize(model: Any, size: tuple[int, int]) -> None:
    """Make ``model`` take images of ``size``, resampling its position embeddings."""
    card = card_of(model)
    if card.preprocessing.size == size:
        return
    if plan_of(model):
        raise LowvitError("--img-size cannot change a quantized model. Give it when quantizing the float one.")
    args = card.args
    try:
        if hasattr(model, "set_input_size"):
            model.set_input_size(img_size=size)
            args = args | get_model_args(model) | {"img_size": size}
    except (AssertionError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise LowvitError(
            f"{card.architecture} cannot take --img-size {size[0]} {size[1]}: {first_line(error)}."
        ) from error
    preprocessing = replace(card.preprocessing, size=size)
    trial_run(model, preprocessing.shape)
    with_card(model, replace(card, args=args, preprocessing=preprocessing))


def rebuilt(model: nn.Module, card: Card, **extra: Any) -> nn.Module:
    """The same weights and quantizers, in the architecture that ``card`` and ``extra`` describe."""
    fresh = build(card, **extra)
    apply_edits(fresh, edits_of(model))
    apply_plan(fresh, plan_of(model))
    load_weights(fresh, model.state_dict(), card.architecture)
    return keep_float_basis(fresh, rotations_of(model))


def classifier_names(model: Any) -> list[str]:
    if transformers_models.is_transformers_model(model):
        return transformers_models.classifier_names(model)
    found = model.get_classifier() if hasattr(model, "get_classifier") else ()
    heads = found if isinstance(found, tuple) else (found,)
    return [name for name, module in model.named_modules() if module in heads]


@torch.no_grad()
def replace_classifier(model: Any, classes: Sequence[str]) -> None:
    card, rotations = card_of(model), rotations_of(model)
    if transformers_models.is_transformers_model(model):
        transformers_models.reset_classifier(model, tuple(classes))
        args = card.args | transformers_models.describe(model, card.preprocessing).args
    elif not hasattr(model, "reset_classifier"):
        raise LowvitError(
            f"lowvit cannot give this {card.architecture} model a classifier. Give it to `lowvit quantize`."
        )
    else:
        model.reset_classifier(len(classes))
        args = card.args | {"num_classes": len(classes)}
        if args.pop("pooler", None):  # no classifier reads it
            model.pooler = None
    for name in classifier_names(model):
        for parameter in model.get_submodule(name).parameters():
            parameter.zero_()  # so that early gradients do not disturb the encoder
    if classes:  # a new one learns from what the old one read
        keep_float_basis(model, rotations)
    task = {0: "features", 1: "values"}.get(len(classes), "classes")
    with_card(model, replace(card, classes=tuple(classes), wordnet_ids=(), class_order=None, args=args, task=task))
