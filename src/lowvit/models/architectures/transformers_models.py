"""Models whose code is transformers' own: building them from a card, and describing them in one.

transformers is imported only where it is used, because that takes seconds.
"""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lowvit.errors import LowvitError
from lowvit.models.card import TRANSFORMERS, Card, Preprocessing
from lowvit.models.classes import name_classes

# timm's names for what a run may change, and those of transformers' configs.
_SETTINGS = {
    "drop_rate": ("hidden_dropout_prob", "dropout"),
    "drop_path_rate": ("drop_path_rate",),
    "act_layer": ("hidden_act", "activation_function"),
}
_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh", "hard_swish": "hardswish"}
# These would have transformers fetch code or weights, or tell where the model was.
_NOT_KEPT = ("auto_map", "_name_or_path", "use_pretrained_backbone", "_implementation", "_implementation_internal")


def is_transformers_model(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


@contextmanager
def quietly() -> Iterator[None]:
    """lowvit reports what matters of transformers' notices itself."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def local_only(settings: Any) -> Any:
    """A config's JSON without what would reach the network."""
    if not isinstance(settings, dict):
        return settings
    if isinstance(backbone := settings.get("backbone"), str) and ":" in backbone:
        raise LowvitError(f"The model's backbone {backbone!r} is not a plain timm name. Check its configuration.")
    is_resolved = bool(settings.get("backbone_config"))
    return {
        key: local_only(value)
        for key, value in settings.items()
        if not (key.endswith(_NOT_KEPT) or (key == "backbone" and is_resolved))
    }


def model_class(name: str) -> Any:
    import transformers

    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) and found.config_class):
        raise LowvitError(
            f"transformers {transformers.__version__} has no model {name!r}, and lowvit runs no code from a model's "
            "folder. Upgrade transformers, or use lowvit.quantize from Python."
        )
    return found


def renamed_modules(model: Any) -> dict[str, str]:
    """Today's names, by those that the model's checkpoint has."""
    from transformers.core_model_loading import revert_weight_conversion

    weights = {key: tensor for key, tensor in model.state_dict().items() if key.endswith(".weight")}
    names = {tensor.data_ptr(): key.removesuffix(".weight") for key, tensor in weights.items()}
    stored = revert_weight_conversion(model, weights)
    return {key.removesuffix(".weight"): names[t.data_ptr()] for key, t in stored.items() if t.data_ptr() in names}


def task_name(model: Any) -> str:
    """What a card says. Other tasks claim their own among the features."""
    kind = type(model).__name__
    if kind in ("DetrForObjectDetection", "YolosForObjectDetection", "TableTransformerForObjectDetection"):
        return "boxes"
    if "ForImageClassification" not in kind or not model.config.num_labels:
        return "features"
    if model.config.problem_type == "multi_label_classification":
        return "labels"
    return "values" if model.config.problem_type == "regression" or model.config.num_labels == 1 else "classes"


def class_names(model: Any) -> tuple[tuple[str, ...], ...]:
    """Names and WordNet ids."""
    has_classes = re.search("For(ImageClassification|ObjectDetection|SemanticSegmentation)", type(model).__name__)
    count = model.config.num_labels if has_classes else 0
    return name_classes(count, [model.config.id2label.get(index, f"LABEL_{index}") for index in range(count)])


def describe(model: Any, preprocessing: Preprocessing) -> Card:
    settings = local_only(json.loads(model.config.to_json_string(use_diff=False)))
    configs = {"": model.config} | {name: getattr(model.config, name, None) for name in model.config.sub_configs}
    eager = [name for name, config in configs.items() if config and config._attn_implementation == "eager"]
    args = {"config": settings, "eager": eager}  # the names of the configs whose attention is written out
    classes, ids = class_names(model)
    return Card(TRANSFORMERS + type(model).__name__, preprocessing, classes, ids, args, task_name(model))


def _logits_alone(model: nn.Module, args: tuple, output: Any) -> Tensor:
    return output.logits


def _at_any_size(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    own, images = getattr(model.config, "image_size", None), args[0] if args else kwargs["pixel_values"]
    is_own = own is None or list(images.shape[2:]) == (list(own) if isinstance(own, list | tuple) else [own, own])
    return args, kwargs if is_own else kwargs | {"interpolate_pos_encoding": True}


def as_lowvit_model(model: Any) -> nn.Module:
    """Have a classifier give bare logits, as every other MODEL does, and any model take the size that its card has."""
    if task_name(model) in ("classes", "labels", "values"):
        model.register_forward_hook(_logits_alone)
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    return model


def construct(name: str, config: dict[str, Any], eager: list[str], **changes: Any) -> nn.Module:
    """With random weights. ``changes`` have timm's names."""
    kind, settings = model_class(name), local_only(config)
    for change, value in changes.items():
        if not (key := next((key for key in _SETTINGS[change] if key in settings), None)):
            raise LowvitError(f"{name} has no setting for {change}. Leave that option out.")
        settings[key] = _ACTIVATIONS.get(value, value)
    with quietly():
        built = kind.config_class.from_dict(settings, attn_implementation=dict.fromkeys(eager, "eager"))
        return as_lowvit_model(kind(built))


def reset_classifier(model: Any, classes: tuple[str, ...]) -> None:
    heads = [model.get_submodule(name) for name in classifier_names(model)]
    if task_name(model) in ("features", "boxes") or len(heads) != 1:
        raise LowvitError(
            f"lowvit cannot give {type(model).__name__} a classifier. Save it from transformers' "
            "AutoModelForImageClassification first, or give it as it is to `lowvit quantize`."
        )
    model.classifier = nn.Linear(heads[0].in_features, len(classes))
    model.config.id2label, model.config.problem_type = dict(enumerate(classes)), None
    model.config.label2id = {name: index for index, name in enumerate(classes)}


def classifier_names(model: nn.Module) -> list[str]:
    return [name for name, child in model.named_children() if name == "classifier" and isinstance(child, nn.Linear)]
