"""Find the weights in a checkpoint from someone else's training script."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvit import files
from lowvit.console import log
from lowvit.errors import LowvitError, first_line, some
from lowvit.models.classes import in_class_order

_USUAL = ("state_dict", "model", "model_state_dict")
_WRAPPERS = ("module.", "model.", "net.")  # of DDP, and of Lightning modules
_CLASS_KEYS = ("class_to_idx", "classes", "class_names", "label_names", "id2label")
_DEPTH = 3


class Checkpoint(NamedTuple):
    source: str
    weights: dict[str, Tensor]
    classes: list[str]  # if it names them
    use_ema: bool | None  # None once the choice is made


def _is_averaged(name: str) -> bool:
    return bool(re.search(r"(?<![a-z])(ema|swa|teacher|momentum)(?![a-z])", name.lower()))


def choose_copy(names: Sequence[str], use_ema: bool | None, source: str) -> str:
    """One of the copies of a model that a checkpoint holds under ``names``."""
    if use_ema and not any(map(_is_averaged, names)):
        raise LowvitError(f"{source} holds no averaged weights. Leave --use-ema out.")
    wanted = any("teacher" in name for name in names) and any("student" in name for name in names)
    wanted = wanted if use_ema is None else use_ema
    chosen, *others = sorted(names, key=lambda name: (_is_averaged(name) != wanted, name not in _USUAL, len(name)))
    if others:
        switches = any(_is_averaged(other) != _is_averaged(chosen) for other in others)
        how = f" {'--no-use-ema' if wanted else '--use-ema'} takes the other." * switches
        if use_ema is None or not switches:
            log.warning(
                "%s holds several models. As a guess, taking %r and not %s.%s",
                source,
                chosen,
                some(map(repr, others)),
                how,
            )
    return chosen


def _state_dicts(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if isinstance(content, dict) and len(path) <= _DEPTH and not any("optim" in key for key in path):
        if tensors := {k: t for k, t in content.items() if isinstance(k, str) and isinstance(t, Tensor)}:
            yield ".".join(path), tensors
        for key, inner in content.items():
            yield from _state_dicts(inner, (*path, str(key)))


def _unwrapped(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    weights = {key.replace("_orig_mod.", ""): tensor for key, tensor in weights.items()}  # torch.compile's
    while wrapper := next((w for w in _WRAPPERS if all(key.startswith(w) for key in weights)), None):
        weights = {key.removeprefix(wrapper): tensor for key, tensor in weights.items()}
    return weights


def _content(source: str) -> Any:
    if not source.startswith("https://"):
        if not (path := Path(source).expanduser()).is_file():
            raise LowvitError(f"The checkpoint {source} is neither a file nor an https URL.")
        return files.load_tensors(path)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights")
        try:
            torch.hub.download_url_to_file(source, str(path), progress=False)
        except (OSError, ValueError) as error:
            raise LowvitError(f"Could not download {source}: {first_line(error)}. Check the URL.") from error
        return files.load_tensors(path)


def read_checkpoint(source: str, use_ema: bool | None = None) -> Checkpoint:
    content = _content(source)
    found = dict(_state_dicts(content))
    if not found:
        raise LowvitError(f"{source} holds no weights. Give a file with a model's state dict.")
    sizes = {name: sum(tensor.numel() for tensor in weights.values()) for name, weights in found.items()}
    copies = [name for name in found if 2 * sizes[name] > max(sizes.values()) or name in _USUAL] or list(found)
    chosen = copies[0]
    if len(copies) > 1 or _is_averaged(chosen):
        chosen, use_ema = choose_copy(copies, use_ema, source), None
    classes: Any = next((content[key] for key in _CLASS_KEYS if isinstance(content.get(key), list | tuple | dict)), [])
    return Checkpoint(source, _unwrapped(found[chosen]), in_class_order(classes), use_ema)
