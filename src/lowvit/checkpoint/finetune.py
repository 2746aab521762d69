"""Start a model from the weights in someone else's file, and say what was left out."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowvit import files
from lowvit.checkpoint.vvtq import QUANTIZER_FIELDS, to_timm_keys, unwrap
from lowvit.console import log
from lowvit.errors import LowvitError, first_line, some
from lowvit.models.build import classifier_names, load_weights

_ENCODER = "backbone."


def _read(source: str) -> Any:
    if not source.startswith("https://"):
        if not Path(source).is_file():
            raise LowvitError(f"--finetune {source} is neither a file nor an https URL.")
        return files.load_tensors(Path(source))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights")
        try:
            torch.hub.download_url_to_file(source, str(path), progress=False)
        except (OSError, ValueError) as error:
            raise LowvitError(f"Could not download {source}: {first_line(error)}. Check the URL.") from error
        return files.load_tensors(path)


def load_start(model: nn.Module, source: str) -> bool:
    """Load every weight of the encoder, or fail. Returns whether the file's classifier fitted too."""
    weights = unwrap(_read(source), source)
    left_out: dict[str, list[str]] = {}
    if any(key.startswith(_ENCODER) for key in weights):  # self-supervised, with a projection head
        left_out["outside the encoder"] = [key for key in weights if not key.startswith(_ENCODER)]
        weights = {key.removeprefix(_ENCODER): t for key, t in weights.items() if key.startswith(_ENCODER)}
    weights, own = to_timm_keys(weights), model.state_dict()
    heads = tuple(f"{name}." for name in classifier_names(model)) or ("head.", "pooler.")
    head = {key: tensor for key, tensor in own.items() if key.startswith(heads)}
    left_out["quantizer values"] = [key for key in weights if key.rpartition(".")[2] in QUANTIZER_FIELDS]
    weights = {key: tensor for key, tensor in weights.items() if key.rpartition(".")[2] not in QUANTIZER_FIELDS}
    theirs = {key: tensor.shape for key, tensor in weights.items() if key.startswith(heads)}
    fits = theirs == {key: tensor.shape for key, tensor in head.items()}
    if not fits:
        left_out["a head that is not this model's classifier"] = list(theirs)
        weights = {key: tensor for key, tensor in weights.items() if key not in theirs} | head
    load_weights(model, weights, source)
    for reason, keys in left_out.items():
        if keys:
            log.warning("Left out of %s (%s): %s.", source, reason, some(keys, 3))
    return fits
