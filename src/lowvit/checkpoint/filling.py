"""Give an architecture the weights in someone else's checkpoint, and say what was left out."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from lowvit.checkpoint.foreign import Checkpoint, choose_copy
from lowvit.checkpoint.vvtq import QUANTIZER_FIELDS, to_timm_keys
from lowvit.console import log
from lowvit.errors import some
from lowvit.models.architectures.transformers_models import is_transformers_model
from lowvit.models.build import build, classifier_names, describe, load_weights, replace_classifier, resize
from lowvit.models.card import card_of, for_channels, with_card
from lowvit.models.classes import numbered
from lowvit.models.settings import named

_Weights = dict[str, Tensor]
_OWN_HEADS = ("head", "fc", "classifier")  # as people call the layer that they put beside an encoder


class Filled(NamedTuple):
    model: nn.Module
    has_classifier: bool  # that came from the checkpoint


def _prefixes(model: nn.Module, weights: _Weights) -> list[str]:
    """Under which the checkpoint has a copy of the model."""
    own = list(model.state_dict())
    starts = [key.removesuffix(own[0]) for key in weights if f".{key}".endswith(f".{own[0]}")]
    counts = {prefix: sum(prefix + key in weights for key in own) for prefix in starts}
    return [prefix for prefix in counts if counts[prefix] >= 0.9 * max(counts.values())]


def has_names_of(model: nn.Module, checkpoint: Checkpoint) -> bool:
    """Whether the weights are named as the model's own, apart from any head."""
    own = [key for key in model.state_dict() if not key.startswith(_OWN_HEADS)]
    return any(
        all(prefix + key in checkpoint.weights for key in own) for prefix in _prefixes(model, checkpoint.weights)
    )


def _inner(model: nn.Module, checkpoint: Checkpoint) -> tuple[_Weights, _Weights]:
    """The weights of the model itself, and those of whatever was wrapped around it."""
    prefixes = _prefixes(model, checkpoint.weights) or [""]
    prefix = choose_copy(prefixes, checkpoint.choice, checkpoint.source)
    others = tuple(other for other in prefixes if other and not prefix.startswith(other))
    weights = {key: tensor for key, tensor in checkpoint.weights.items() if not key.startswith(others)}
    inside = {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
    return to_timm_keys(inside), {key: tensor for key, tensor in weights.items() if not key.startswith(prefix)}


def _misshapen(model: nn.Module, weights: _Weights) -> bool:
    own, heads = model.state_dict(), tuple(classifier_names(model))
    return any(own[key].shape != t.shape for key, t in weights.items() if key in own and not key.startswith(heads))


def _built_with(model: nn.Module, **args: Any) -> nn.Module:
    card = card_of(model)
    fresh = build(replace(card, args=card.args | args))
    view, (channels, height, width) = card.preprocessing, describe(fresh).preprocessing.shape
    mean, std = (for_channels(values, channels) for values in (view.mean, view.std))
    view = replace(view, size=(height, width), mean=mean, std=std)
    return with_card(fresh, replace(card_of(fresh), preprocessing=view))


def _square_size(model: Any, weights: _Weights) -> tuple[int, int] | None:
    """The size that has as many patches as the checkpoint's position embedding."""
    own, theirs = getattr(model, "pos_embed", None), weights.get("pos_embed")
    if not isinstance(own, Tensor) or theirs is None or (own.ndim, theirs.ndim) != (3, 3) or own.shape == theirs.shape:
        return None
    patches = theirs.shape[1] - own.shape[1] + model.patch_embed.num_patches
    side, (height, width) = math.isqrt(max(patches, 1)), model.patch_embed.patch_size
    return (side * height, side * width) if side**2 == patches else None


def _shaped_for(model: Any, weights: _Weights, size: tuple[int, int] | None) -> nn.Module:
    """The architecture, with the channels and the input size that the weights were trained with."""
    if is_transformers_model(model):
        return model
    stem = weights.get(f"{model.pretrained_cfg.get('first_conv') or 'patch_embed.proj'}.weight")
    if stem is not None and stem.ndim == 4 and stem.shape[1] == 1 != card_of(model).preprocessing.shape[0]:
        model = _built_with(model, in_chans=1)
    if not hasattr(model, "set_input_size"):
        return model
    if size and not _misshapen(at_size := _built_with(model, img_size=size), weights):
        return at_size
    if square := _square_size(model, weights):
        return _built_with(model, img_size=square)
    if size and _misshapen(model, weights):
        resize(model, size)  # which gives a Swin other windows than its constructor would
    return model


def _lone_classifier(outside: _Weights) -> _Weights:
    """A linear layer, by weight and bias, that is all there is beside the encoder."""
    heads = {key: t for key, t in outside.items() if any(f".{name}." in f".{key}" for name in _OWN_HEADS)}
    kinds = sorted(key.rpartition(".")[2] for key in heads)
    is_alone = all(key in heads or key.startswith(("criterion.", "loss")) for key in outside)
    return heads if is_alone and kinds == ["bias", "weight"] and {t.ndim for t in heads.values()} == {1, 2} else {}


def _under(weights: _Weights, names: list[str]) -> _Weights:
    return {key: tensor for key, tensor in weights.items() if key.startswith(tuple(f"{name}." for name in names))}


def _shapes(weights: _Weights) -> dict[str, Any]:
    return {key: tensor.shape for key, tensor in weights.items()}


def _take_classifier(model: nn.Module, weights: _Weights, outside: _Weights, may_resize: bool) -> bool:
    """Make the model's classifier fit the checkpoint's, if that has one. One from ``outside`` moves to ``weights``."""
    theirs = _under(weights, classifier_names(model) or ["head"])
    beside = {} if theirs or not may_resize else _lone_classifier(outside)
    counts = {len(tensor) for key, tensor in (theirs or beside).items() if tensor.ndim == 2}
    if may_resize and len(counts) == 1 and (count := counts.pop()) != len(card_of(model).classes):
        trial = build(card_of(model))
        replace_classifier(trial, numbered(count))
        own = _under(trial.state_dict(), classifier_names(trial))
        if sorted(_shapes(own).values()) == sorted(_shapes(theirs or beside).values()):
            replace_classifier(model, card_of(trial).classes)
    names = classifier_names(model)
    own = _under(model.state_dict(), names)
    if beside and sorted(_shapes(own).values()) == sorted(_shapes(beside).values()):
        log.warning("Taking %s for the classifier.", some(beside))
        weights |= {f"{names[0]}.{key.rpartition('.')[2]}": outside.pop(key) for key in beside}
    return bool(own) and _shapes(_under(weights, names)) == _shapes(own)


def with_its_classes(model: nn.Module, checkpoint: Checkpoint) -> nn.Module:
    """The architecture's names say nothing about a classifier from elsewhere."""
    card = card_of(model)
    if card.classes and len(checkpoint.classes) == len(card.classes):
        return with_card(model, named(card, checkpoint.classes, checkpoint.source))
    return with_card(model, replace(card, classes=numbered(len(card.classes)), wordnet_ids=(), class_order=None))


def fill(model: nn.Module, checkpoint: Checkpoint, size: tuple[int, int] | None, may_resize: bool) -> Filled:
    """Load every weight of the encoder, or fail. Unless ``may_resize``, the classifier keeps its number of classes."""
    weights, outside = _inner(model, checkpoint)
    model = _shaped_for(model, weights, size)
    own = model.state_dict()
    left_out = {
        "quantizer values": [key for key in weights if key.rpartition(".")[2] in QUANTIZER_FIELDS and key not in own],
        "for pre-training": [key for key in weights if key.endswith("mask_token") and key not in own],
    }
    weights = {key: t for key, t in weights.items() if not any(key in keys for keys in left_out.values())}
    has_classifier = _take_classifier(model, weights, outside, may_resize)
    own, heads = model.state_dict(), classifier_names(model) or ["head", "pooler"]
    if _shapes(_under(weights, heads)) != _shapes(_under(own, heads)):
        left_out["a head that is not this model's classifier"] = unfit = list(_under(weights, heads))
        weights = {key: tensor for key, tensor in weights.items() if key not in unfit} | _under(own, heads)
    load_weights(model, weights, checkpoint.source, "Check the architecture, --model-kwargs and --img-size")
    for reason, keys in ({"outside the encoder": list(outside)} | left_out).items():
        if keys:
            log.warning("Left out of %s (%s): %s.", checkpoint.source, reason, some(keys, 3))
    return Filled(model, has_classifier)
