"""The model that a run starts from."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import timm
from timm.layers import get_act_layer
from torch import nn

from lowvit.checkpoint.finetune import load_start
from lowvit.console import log
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.splits import unknown_classes
from lowvit.errors import LowvitError, check_range, some
from lowvit.loading import load_torch_model
from lowvit.models.build import build, load_weights, rebuilt, replace_classifier
from lowvit.models.card import card_of
from lowvit.models.classes import name_classes
from lowvit.quant.convert import EDGE_ROLES, plan_of
from lowvit.quant.edits import apply_edits, edits_of
from lowvit.quant.mixing import mixers
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import outside_quantizers
from lowvit.tasks.table import task_of


@dataclass(frozen=True)
class ModelOptions:
    model: str
    """A timm name, a hub id, a timm or Hugging Face folder, a run, a lowvit file or a VVTQ checkpoint."""
    img_size: int | None = None
    """Resample the model to take square images of this side."""
    pretrained: bool = True
    """Load the published weights of a timm name."""
    finetune: str | None = None
    """Take the weights from this file or https URL, which may hold a self-supervised encoder."""
    num_classes: int | None = None
    """The size of the classifier in --finetune, or of a new one, if it is not the architecture's."""
    classifier_only: bool = False
    """Train the classifier alone."""
    act_layer: str | None = None
    """Replace the activation function with this timm one, such as relu."""
    drop: float | None = None
    """Dropout rate."""
    drop_path: float | None = None
    """Drop path rate of the last block. Default: the architecture's own."""

    def __post_init__(self) -> None:
        check_range(self, 0, 0.99, fields="drop drop_path")
        check_range(self, 1, fields="img_size num_classes")
        try:
            get_act_layer(self.act_layer)
        except KeyError:
            raise LowvitError(
                f"timm has no activation {self.act_layer!r}. Try gelu, relu, silu or hard_swish."
            ) from None


def open_source_model(
    options: ModelOptions, images: ImageSet, supervised: bool, is_taught: bool
) -> tuple[nn.Module, bool]:
    """The model before quantization, and whether its classifier is untrained."""
    is_name = timm.is_model(options.model)
    model = load_torch_model(options.model, options.img_size, options.pretrained and not (options.finetune and is_name))
    untrained = not options.pretrained or not card_of(model).classes
    resized = options.num_classes not in (None, len(card_of(model).classes))
    if plan_of(model) and (resized or options.finetune):
        raise LowvitError(
            f"{options.model} is quantized, and its steps fit only its own weights. Give a float --model with "
            f"{'--num-classes' if resized else '--finetune'}."
        )
    if resized:
        replace_classifier(model, name_classes(options.num_classes or 0, None)[0])
        untrained = True
    if options.finetune:
        untrained = not load_start(model, options.finetune)
    if options.act_layer:
        card = card_of(model)
        model = rebuilt(model, replace(card, args=card.args | {"act_layer": options.act_layer}))

    card = card_of(model)
    if untrained and card.classes and not (supervised or is_taught) and (resized or options.finetune):
        source = options.finetune or f"{options.model} with --num-classes {options.num_classes}"
        raise LowvitError(f"{source} has no classifier to learn from. Train in float first, without widths.")
    if not (supervised or task_of(card).reads_labels):
        return model, False
    unknown = unknown_classes(images, card)
    if supervised and not images.classes:
        raise LowvitError("Float training needs class folders. For unlabelled images, give --teacher or --labels.")
    if supervised and (unknown or not task_of(card).reads_labels or (untrained and not options.num_classes)):
        log.warning("Training a new classifier for the %d classes in the data.", len(images.classes))
        replace_classifier(model, images.classes)
        return model, True
    if unknown:
        raise LowvitError(
            f"The model lacks the classes {some(unknown)}. Tune it in float first, with `lowvit "
            "train --model MODEL --data DIR --out FLOAT` and no widths or teacher, then give --model FLOAT."
        )
    return model, untrained


def with_dropout(model: nn.Module, options: ModelOptions) -> nn.Module:
    rates = {"drop_rate": options.drop, "drop_path_rate": options.drop_path}
    given = {name: rate for name, rate in rates.items() if rate is not None}
    return rebuilt(model, card_of(model), **given) if given else model


def nominal_widths(model: nn.Module) -> tuple[int | None, int | None]:
    """The weight and activation widths that most of the blocks were planned with."""
    inner = [layer.specs for layer in plan_of(model).values() if layer.role not in (*EDGE_ROLES, "attention")]
    pairs: Any = Counter(
        tuple(specs[op].bits if op in specs else None for op in ("weight", "input")) for specs in inner
    )
    return pairs.most_common(1)[0][0] if pairs else (None, None)


def check_widths_given(model: nn.Module, quant: QuantOptions) -> None:
    if plan_of(model) and not quant.active:
        widths = " ".join(f"--{s}bits {bits}" for s, bits in zip("wa", nominal_widths(model), strict=True) if bits)
        raise LowvitError(f"The model is quantized. Give {widths} to train it further, or other widths for new steps.")


def without_quantizers(model: nn.Module) -> nn.Module:
    """A float model with the latent weights of ``model``."""
    plain = build(card_of(model))
    apply_edits(plain, edits_of(model))
    load_weights(plain, outside_quantizers(model.state_dict()), "the model")
    for name, mixer in mixers(model).items():
        layer: Any = plain.get_submodule(name)
        mixer.unfold(layer.weight, layer.bias)
    return plain
