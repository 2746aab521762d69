"""What the arguments of timm's train.py say about the weights that it saved."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.data import resolve_data_config

from lowvit.checkpoint.foreign import Checkpoint
from lowvit.errors import LowvitError, first_line
from lowvit.models.settings import VIEW, ModelSettings


def _said_in(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    args = checkpoint.timm_args
    trained = args["model"] if timm.is_model(args["model"]) else name
    if trained.partition(".")[0] != name.partition(".")[0] and timm.is_model(name):
        raise LowvitError(f"timm trained {checkpoint.source} as {trained}. Give that as the model.")
    said: dict[str, Any] = {}
    if timm.is_model(trained) and (usual := timm.get_pretrained_cfg(trained)):
        config = resolve_data_config(args, usual.to_dict())
        said = {key: config[key] for key in VIEW}
        said["img_size"] = tuple(config["input_size"][1:]) if args.get("input_size") or args.get("img_size") else None
    kwargs = (args.get("model_kwargs") or {}) | ({"global_pool": args["gp"]} if args.get("gp") else {})
    said["model_kwargs"] = tuple(f"{key}={value!r}" for key, value in kwargs.items())
    # timm numbers the classes of a folder in natural order. Its other readers, and a class map, have their own.
    if args.get("class_map"):
        places = Path(checkpoint.source).expanduser().with_name(Path(args["class_map"]).name), Path(args["class_map"])
        said["classes"] = next((path for path in places if path.suffix == ".txt" and path.is_file()), None)
    elif not checkpoint.classes and args.get("dataset") in (None, "", "folder"):
        said["class_order"] = "natural"
    return said


def with_timm_args(settings: ModelSettings, checkpoint: Checkpoint, name: str) -> ModelSettings:
    """The user's own settings win."""
    if not checkpoint.timm_args:
        return settings
    try:
        said = _said_in(checkpoint, name)
        kwargs = said.pop("model_kwargs") + settings.model_kwargs
        given = {key for key in said if getattr(settings, key)}
        given |= {"classes", "class_order"} if settings.classes or settings.class_order else set()
        return replace(settings, model_kwargs=kwargs, **{key: said[key] for key in said.keys() - given})
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise LowvitError(
            f"timm's arguments for {checkpoint.source} are not valid: {first_line(error)}. Check its args.yaml."
        ) from error
