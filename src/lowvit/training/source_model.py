"""The model that a run starts from."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import Any

from timm.layers import get_act_layer
from torch import nn

from lowvit.console import log
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.matching import completed, is_order_unknown, unknown_classes
from lowvit.errors import LowvitError, check_range, some
from lowvit.loading import is_quantized_by_lowvit, load_torch_model, open_with_weights
from lowvit.models.build import build, load_weights, rebuilt, replace_classifier
from lowvit.models.card import card_of, with_card
from lowvit.models.classes import name_classes
from lowvit.models.settings import ModelSettings, settled
from lowvit.quant.basis.float_basis import keep_float_basis
from lowvit.quant.basis.rotations import rotations_of
from lowvit.quant.convert import plan_of
from lowvit.quant.edits import apply_edits, edits_of
from lowvit.quant.entropy import block_weights, is_coded, mean_bits
from lowvit.quant.layers import EDGE_ROLES
from lowvit.quant.mixing import mixers
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import outside_quantizers
from lowvit.tasks.table import task_of


@dataclass(frozen=True)
class _Name:
    model: str
    """A timm name, a hub id, a timm or Hugging Face folder, a run, a lowvit file or a VVTQ checkpoint."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(ModelSettings, _Name):
    pretrained: bool = True
    """Load the published weights of a timm name."""
    finetune: str | None = None
    """Like --checkpoint, but if the file has no classifier that fits, the model keeps one to train."""
    num_classes: int | None = None
    """The size of the classifier in --finetune, or of a new one, if it is not the architecture's."""
    classifier_only: bool = False
    """Train the classifier alone."""
    act_layer: str | None = None
    """Replace the activation function with this timm one, such as relu."""
    drop: float | None = None
    """Dropout rate."""
    drop_path: float | None = None
    """Drop path rate of the last block. Default: 0 for a model that copies its float self, otherwise its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune and self.checkpoint:
            raise LowvitError("--finetune and --checkpoint are two sources of the same thing. Give one.")
        check_range(self, 0, 0.99, fields="drop drop_path")
        check_range(self, 1, fields="num_classes")
        try:
            get_act_layer(self.act_layer)
        except KeyError:
            raise LowvitError(
                f"timm has no activation {self.act_layer!r}. Try gelu, relu, silu or hard_swish."
            ) from None


def _opened(options: ModelOptions, is_taught: bool) -> tuple[nn.Module, bool]:
    """The model, and whether its classifier is untrained."""
    settings = ModelSettings(**{field.name: getattr(options, field.name) for field in fields(ModelSettings)})
    settings = replace(settings, multi_label=False)  # the model may be about to get its first classifier
    if source := options.finetune or options.checkpoint:
        # A teacher's classes may be the architecture's, and not those of a file that is only a start.
        may_resize = not (options.finetune and is_taught and not options.classes)
        model, has_classifier = open_with_weights(options.model, settings, source, options.num_classes, may_resize)
        return model, not has_classifier
    model = load_torch_model(
        options.model,
        replace(settings, classes=None, class_order=None) if options.num_classes else settings,
        options.pretrained,
    )
    if resized := options.num_classes not in (None, len(card_of(model).classes)):
        if plan_of(model):
            raise LowvitError(
                f"{options.model} is quantized, and its steps fit only its own weights. Give a float "
                "--model with --num-classes."
            )
        replace_classifier(model, name_classes(options.num_classes or 0, None)[0])
    with_card(model, settled(card_of(model), settings))
    return model, resized or not options.pretrained or not card_of(model).classes


def _give_new_classifier(model: nn.Module, images: ImageSet, options: ModelOptions) -> None:
    if len(images.classes) < 2:
        raise LowvitError(f"The images have only the class {images.classes[0]}. Check --data, and what it holds above.")
    log.warning("Training a new classifier for the %d classes in the data.", len(images.classes))
    replace_classifier(model, images.classes)
    if images.is_multi_label or options.multi_label:
        with_card(model, replace(card_of(model), task="labels"))


def open_source_model(
    options: ModelOptions, images: ImageSet, supervised: bool, is_taught: bool
) -> tuple[nn.Module, bool]:
    """The model before quantization, and whether its classifier is untrained."""
    model, untrained = _opened(options, is_taught)
    if options.act_layer:
        card = card_of(model)
        model = rebuilt(model, replace(card, args=card.args | {"act_layer": options.act_layer}))

    card = card_of(model)
    if untrained and card.classes and not (supervised or is_taught) and (options.pretrained or options.finetune):
        source = options.finetune or f"{options.model} with --num-classes {options.num_classes}"
        raise LowvitError(f"{source} has no classifier to learn from. Train in float first, without widths.")
    if supervised and not images.classes:
        raise LowvitError("Float training needs class folders or labels. Without them, give --teacher or --labels.")
    is_named = options.num_classes or options.classes
    if supervised and (
        not task_of(card).classifies
        or (untrained and not is_named)
        or (is_order_unknown(images, card) and not options.classes)
    ):
        _give_new_classifier(model, images, options)
        return model, True
    card = settled(card, ModelSettings(multi_label=options.multi_label))
    if not task_of(card).classifies:
        return model, False
    if (supervised or untrained) and images.is_multi_label:  # it is about to learn so
        card = replace(card, task="labels")
    card = completed(card, images)
    if not (unknown := unknown_classes(images, card)):
        return with_card(model, card), untrained
    if supervised and not options.classes:
        _give_new_classifier(model, images, options)
        return model, True
    raise LowvitError(
        f"The model lacks the classes {some(unknown)}. Tune it in float first, with `lowvit train --model MODEL --data "
        "DIR --out FLOAT` and no widths or teacher, then give --model FLOAT. If it has them under other names, give "
        "--classes FILE or --class-order imagenet. If they are not classes, pass --ignore-labels."
    )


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


def own_widths(model: nn.Module) -> QuantOptions:
    """The options under which a quantized model keeps its steps."""
    wbits, abits = nominal_widths(model)
    if is_coded(model):
        return QuantOptions(abits=abits, bits=max(round(mean_bits(block_weights(model).values()), 2), 1))
    return QuantOptions(wbits, abits)


def with_own_widths(name: str, quant: QuantOptions) -> QuantOptions:
    """With no width named, a quantized MODEL goes on at its own."""
    return quant if quant.active or not is_quantized_by_lowvit(name) else own_widths(load_torch_model(name))


def check_widths_given(model: nn.Module, quant: QuantOptions) -> None:
    if plan_of(model) and not quant.active:
        own = vars(own_widths(model))
        widths = " ".join(f"--{name} {own[name]:g}" for name in ("bits", "wbits", "abits") if own[name])
        raise LowvitError(f"The model is quantized. Give {widths} to train it further, or other widths for new steps.")


def without_quantizers(model: nn.Module) -> nn.Module:
    """A float model with the latent weights of ``model``."""
    plain = build(card_of(model))
    apply_edits(plain, edits_of(model))
    load_weights(plain, outside_quantizers(model.state_dict()), "the model")
    for name, mixer in mixers(model).items():
        layer: Any = plain.get_submodule(name)
        mixer.unfold(layer.weight, layer.bias)
    return keep_float_basis(plain, rotations_of(model))
