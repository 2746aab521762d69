"""Build timm models from cards, and cards from timm models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.models import get_model_args, get_model_input_config
from torch import Tensor, nn

from lowvit.errors import LowvitError, first_line, some, suggestion
from lowvit.models import hf_vit, sret  # noqa: F401  (importing registers them with timm)
from lowvit.models.card import Card, Preprocessing, card_of, with_card
from lowvit.models.classes import name_classes
from lowvit.quant.convert import apply_plan, plan_of
from lowvit.quant.finite import check_finite


def build(card: Card, **extra: Any) -> nn.Module:
    """The card's architecture, with random weights."""
    if not timm.is_model(card.architecture) or ":" in card.architecture:
        hint = suggestion(card.architecture, timm.list_models())
        raise LowvitError(f"timm has no architecture {card.architecture!r}.{hint}")
    try:
        # Fixing these keeps a file's own arguments from naming weights to fetch.
        model = timm.create_model(card.architecture, pretrained=False, checkpoint_path=None, **card.args | extra)
    except Exception as error:  # an architecture does not check its arguments, and may fail on them in any way
        raise LowvitError(
            f"Could not build {card.architecture} with {card.args | extra}: {first_line(error)}."
        ) from error
    return with_card(model.eval(), card)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Copy ``weights`` into ``model``. Any missing, stray or misshapen key is an error that names it."""
    own = model.state_dict()
    faults = {
        "missing": [key for key in own if key not in weights],
        "unexpected": [key for key in weights if key not in own],
        "of the wrong shape": [key for key in own if key in weights and own[key].shape != weights[key].shape],
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault}: {some(keys, 3)}" for fault, keys in faults.items() if keys)
        raise LowvitError(f"The weights in {source} do not fit the model ({listed}). Check the architecture.")
    model.load_state_dict(weights)
    check_finite(model, source)


def describe(model: Any, pretrained: bool = True) -> Card:
    """The card of a model that timm built."""
    config = model.pretrained_cfg
    size = tuple(get_model_input_config(model)["input_size"][1:])
    preprocessing = Preprocessing(
        size,
        tuple(config["mean"]),
        tuple(config["std"]),
        config["interpolation"],
        config.get("crop_pct") or 0.875,
        config.get("crop_mode") or "center",
    )
    given = config.get("label_names")
    names = name_classes(model.num_classes, given if given and len(given) == model.num_classes else None, pretrained)
    return Card(config["architecture"], preprocessing, names[0], names[1], get_model_args(model))


def from_timm(name: str, pretrained: bool) -> nn.Module:
    try:
        model = timm.create_model(name, pretrained=pretrained)
    except Exception as error:  # timm passes on whatever the hub client, the file reader or the model raises
        raise LowvitError(
            f"timm could not load {name}: {first_line(error)}. Check the name and the network, give a local "
            "folder, or train from random weights with --no-pretrained."
        ) from error
    check_finite(model, name.removeprefix("local-dir:"))
    return with_card(model.eval(), describe(model))


def resize(model: Any, side: int) -> None:
    """Make ``model`` take square images of ``side`` pixels, resampling its position embeddings."""
    card = card_of(model)
    if card.preprocessing.size == (side, side):
        return
    if plan_of(model):
        raise LowvitError("--img-size cannot change a quantized model. Give it when quantizing the float one.")
    args = card.args
    try:
        if hasattr(model, "set_input_size"):
            model.set_input_size(img_size=(side, side))
            args = args | get_model_args(model) | {"img_size": (side, side)}
        with torch.no_grad():
            model(torch.zeros(1, 3, side, side))
    except (AssertionError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise LowvitError(f"{card.architecture} cannot take --img-size {side}: {first_line(error)}.") from error
    with_card(model, replace(card, args=args, preprocessing=replace(card.preprocessing, size=(side, side))))


def rebuilt(model: nn.Module, card: Card, **extra: Any) -> nn.Module:
    """The same weights and quantizers, in the architecture that ``card`` and ``extra`` describe."""
    fresh = build(card, **extra)
    apply_plan(fresh, plan_of(model))
    load_weights(fresh, model.state_dict(), card.architecture)
    return fresh


def classifier_names(model: Any) -> list[str]:
    found = model.get_classifier()
    heads = found if isinstance(found, tuple) else (found,)
    return [name for name, module in model.named_modules() if module in heads]


@torch.no_grad()
def replace_classifier(model: Any, classes: Sequence[str]) -> None:
    card = card_of(model)
    model.reset_classifier(len(classes))
    for name in classifier_names(model):
        for parameter in model.get_submodule(name).parameters():
            parameter.zero_()  # so that early gradients do not disturb the encoder
    with_card(
        model, replace(card, classes=tuple(classes), wordnet_ids=(), args=card.args | {"num_classes": len(classes)})
    )
