"""The card to save with a model that a user may have built, or changed, in Python."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.models import build
from lowvit.models.architectures import transformers_models
from lowvit.models.card import Card, remembered_input_size
from lowvit.models.folders.hub import folder_of
from lowvit.models.folders.processors import preprocessing_in, reduces_labels
from lowvit.models.settings import OF_TRAINING
from lowvit.quant.edits import apply_edits, edits_of
from lowvit.quant.quantizer import outside_quantizers
from lowvit.quant.running import Outputs, evaluating, on_cpu, outputs


def probe(card: Card, count: int) -> Tensor:
    return torch.randn(count, *card.preprocessing.shape, generator=torch.Generator().manual_seed(0))


def sized(card: Card, size: tuple[int, ...]) -> Card:
    return replace(card, preprocessing=replace(card.preprocessing, size=(size[0], size[1])))


def same_outputs(a: Outputs, b: Outputs) -> bool:
    return a.keys() == b.keys() and all(
        a[name].shape == b[name].shape and a[name].double().allclose(b[name].double(), atol=1e-4, equal_nan=True)
        for name in a
    )


def _described(model: nn.Module) -> Card:
    if card := vars(model).get("card"):
        return card
    if not transformers_models.is_transformers_model(model):
        return replace(build.describe(model), unknown=OF_TRAINING if build.has_own_head(model) else ())
    size = remembered_input_size(model)
    with transformers_models.quietly():
        preprocessing, unknown = preprocessing_in(folder_of(model), model, None, size)
    card = replace(transformers_models.describe(model, preprocessing), unknown=unknown)
    card = replace(card, reduces_labels=reduces_labels(folder_of(model)))
    return sized(card, size) if size else card


def _float_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in outside_quantizers(model.state_dict()).items()}


def _swapped_activations(model: nn.Module, fresh: nn.Module) -> dict[str, str]:
    stock = dict(fresh.named_modules(remove_duplicate=False))
    return {
        name: type(module).__name__
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module) in build.ACTIVATIONS.values() and type(stock.get(name, module)) is not type(module)
    }


@torch.no_grad()
def _rebuilds(model: nn.Module, card: Card) -> bool:
    model, images = on_cpu(model), probe(card, 1)
    with evaluating(model), torch.autocast("cpu", enabled=False):
        return same_outputs(outputs(build.rebuilt(model, card), images), outputs(model, images))


def current_card(model: nn.Module, must_rebuild: bool = True) -> Card | None:
    """None, with a notice, if no card describes the model. An ONNX file needs only its shapes to agree."""
    with suppress(LowvitError, AttributeError, ValueError), torch.random.fork_rng(devices=[]):
        card = _described(model)
        apply_edits(fresh := build.build(card), edits_of(model))
        card = replace(card, activations=card.activations | _swapped_activations(model, fresh))
        can_run = all(p.dtype == torch.float32 and p.isfinite().all() for p in model.parameters())
        if _float_shapes(fresh) == _float_shapes(model) and (not (must_rebuild and can_run) or _rebuilds(model, card)):
            return card
    log.warning(
        "Neither timm nor transformers can rebuild this model, so the file has no architecture, preprocessing or "
        "classes.%s",
        " Open it with lowvit.load(path, into=float_model)." * must_rebuild,
    )
    return None
