"""``lowvit train`` and ``lowvit eval`` as functions, which also take a model in memory and a torch ``Dataset``."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from lowvit import devices, distributed
from lowvit.checkpoint.container import write_checkpoint
from lowvit.data.sources.options import FROM_PYTHON, DataOptions
from lowvit.errors import LowvitError
from lowvit.loading import open_model
from lowvit.models.card import Card, card_of, with_card
from lowvit.models.describing import current_card
from lowvit.models.settings import VIEW, ModelSettings, check_fit_for_memory, check_known, settled
from lowvit.options import options_from
from lowvit.quant.options import QuantOptions
from lowvit.quant.running import evaluating
from lowvit.training import scoring
from lowvit.training import train as training
from lowvit.training.job import Job
from lowvit.training.run import run_folder
from lowvit.training.source_model import own_widths, with_own_widths

Model = str | os.PathLike | nn.Module
_START = ".start.safetensors"  # hidden, so that the run's folder still counts as empty


def _path_and_dataset(data: Any) -> tuple[Any, Any]:
    return (data, None) if data is None or isinstance(data, str | os.PathLike) else (FROM_PYTHON, data)


def _card_for(model: nn.Module, settings: ModelSettings, must_rebuild: bool) -> Card:
    card = vars(model)["card"] if "card" in vars(model) and not must_rebuild else current_card(model, must_rebuild)
    if card is None:
        raise LowvitError("Only a timm or transformers model can be given here. Use lowvit.quantize and your own loop.")
    check_known(
        settled(card, replace(ModelSettings(), **{name: getattr(settings, name) for name in VIEW})), "The model"
    )
    return card


@contextmanager
def with_settings(model: nn.Module, settings: ModelSettings, function: str) -> Iterator[nn.Module]:
    """Afterwards, the model is described as it was before."""
    check_fit_for_memory(settings, function)
    before = vars(model).get("card")
    try:
        yield with_card(model, settled(_card_for(model, settings, must_rebuild=False), settings))
    finally:
        vars(model).pop("card", None)
        vars(model).update({"card": before} if before else {})


def train(
    model: Model,
    data: Any,
    *,
    out: str | os.PathLike,
    val_data: Any = None,
    wbits: int | None = None,
    abits: int | None = None,
    epochs: int | None = None,
    **options: Any,
) -> dict[str, dict[str, Any]]:
    """Run ``lowvit train``, whose other flags are ``options``. ``lowvit.load(out)`` opens the result.

    ``model`` is a MODEL, or a timm or transformers model, which is left as it is. ``data`` and ``val_data`` are paths
    or map-style data sets. Returns the scores of the ``reference``, the ``start``, the ``last`` and the ``best`` model.
    """
    (path, dataset), (val_path, val_dataset) = map(_path_and_dataset, (data, val_data))
    name = Path(out, _START) if isinstance(model, nn.Module) else model
    named = {"model": name, "data": path, "val_data": val_path, "out": out, "wbits": wbits, "abits": abits}
    if not (wbits or abits or options.get("bits")):
        is_in_memory = isinstance(model, nn.Module)
        own = own_widths(model) if is_in_memory else with_own_widths(str(name), QuantOptions())  # type: ignore[arg-type]
        options, named = options | {"bits": own.bits}, named | {"wbits": own.wbits, "abits": own.abits}
    job = Job.of(options | named | {"epochs": epochs})

    def write_start() -> None:
        if isinstance(model, nn.Module) and not run_folder.has_checkpoint(job.run.out, job.run.resume):
            write_checkpoint(Path(name), model, _card_for(model, job.model, must_rebuild=True))

    distributed.on_first(write_start)
    return training.train(job, devices.current(), datasets=(dataset, val_dataset))["scores"]


def evaluate(
    model: Model, data: Any, *, reference: Model | None = None, trust_code: bool = False, **options: Any
) -> dict[str, Any]:
    """The scores of ``lowvit eval --json``, whose other flags are ``options``. A model in memory stays on its device.

    ``data`` is a path or a map-style data set. ``reference`` is the float model to compare with.
    """
    path, dataset = _path_and_dataset(data)
    images, settings = options_from("evaluate", options | {"data": path}, DataOptions, ModelSettings)
    if isinstance(model, nn.Module):
        name, device = "The model", next((p.device for p in model.parameters()), devices.current())
    else:
        name, device, model = os.fspath(model), devices.current(), open_model(model, settings, trust_code=trust_code)
        settings = ModelSettings()
    with ExitStack() as stack:
        stack.enter_context(with_settings(model, settings, "evaluate"))
        if isinstance(reference, nn.Module):
            if "card" not in vars(reference):  # it is taken to be the same model in float
                stack.callback(vars(with_card(reference, card_of(model))).pop, "card")
            stack.enter_context(evaluating(reference))
            stack.callback(reference.to, next((p.device for p in reference.parameters()), device))
        named = os.fspath(reference) if isinstance(reference, os.PathLike) else reference
        judge = scoring.judge_of(name, model, named, trust_code)
        return scoring.score(model, judge, images, device, dataset)
