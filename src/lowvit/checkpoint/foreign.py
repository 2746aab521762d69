"""Find the weights in a checkpoint from someone else's training script."""

import argparse
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from lowvit import files
from lowvit.errors import LowvitError, first_line, some
from lowvit.models.classes import in_class_order

_USUAL = ("state_dict", "model", "model_state_dict")
_WRAPPERS = ("module.", "model.", "net.")  # of DDP, and of Lightning modules
_CLASS_KEYS = ("class_to_idx", "classes", "class_names", "label_names", "id2label")
_OF_TIMM = {"model", "mean", "std", "crop_pct"}  # among the arguments of its train.py
_DEPTH = 3


class Choice(NamedTuple):
    """Which of a checkpoint's models the user asks for."""

    use_ema: bool | None = None
    key: str | None = None


class Checkpoint(NamedTuple):
    source: str
    weights: dict[str, Tensor]
    classes: list[str]  # if it names them
    choice: Choice  # what is left of it, for copies that only the architecture tells apart
    timm_args: dict[str, Any]  # if timm's train.py wrote it


def _is_averaged(name: str) -> bool:
    return bool(re.search(r"(?<![a-z])(ema|swa|teacher|momentum)(?![a-z])", name.lower()))


def choose_copy(names: Sequence[str], choice: Choice, source: str) -> str:
    """One of the copies of a model that a checkpoint holds under ``names``."""
    if choice.use_ema and not any(map(_is_averaged, names)):
        raise LowvitError(f"{source} holds no averaged weights. Leave --use-ema out.")
    keys = {name: name.rstrip(".") or "." for name in names}
    fitting = [n for n in names if choice.key in (None, keys[n]) and choice.use_ema in (None, _is_averaged(n))]
    if len(fitting) == 1:
        return fitting[0]
    averaged = [keys[name] for name in names if _is_averaged(name)]
    other = (
        f"--use-ema for {averaged[0]}, --no-use-ema for the other, or " if (len(averaged), len(names)) == (1, 2) else ""
    )
    raise LowvitError(
        f"{source} holds models under {some(map(repr, keys.values()), 8)}. Say which: give {other}--checkpoint-key KEY."
    )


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


def _timm_args(content: dict[str, Any], source: str) -> dict[str, Any]:
    """From the checkpoint itself, or from the args.yaml beside it."""
    args = vars(content["args"]) if isinstance(content.get("args"), argparse.Namespace) else {}
    if not args.keys() >= _OF_TIMM and (path := Path(source).expanduser().with_name("args.yaml")).is_file():
        with files.reading(path, yaml.YAMLError):
            if b"crop_pct" in (text := path.read_bytes()):  # other scripts write a file of this name too
                args = files.typed(path, yaml.safe_load(text), dict[str, Any])
    return args if args.keys() >= _OF_TIMM else {}


def read_checkpoint(source: str, choice: Choice) -> Checkpoint:
    content = _content(source)
    found = dict(_state_dicts(content))
    if not found:
        raise LowvitError(f"{source} holds no weights. Give a file with a model's state dict.")
    sizes = {name: sum(tensor.numel() for tensor in weights.values()) for name, weights in found.items()}
    copies = [name for name in found if 2 * sizes[name] > max(sizes.values()) or name in (*_USUAL, choice.key)]
    copies, args = copies or list(found), _timm_args(content, source)
    if args and "state_dict_ema" in copies and choice == Choice():  # timm scored these, and loads them itself
        choice = Choice(use_ema=True)
    chosen = copies[0]
    if len(copies) > 1 or _is_averaged(chosen) or chosen == choice.key:
        is_inner = choice.key not in copies and choice.use_ema is not None
        chosen = choose_copy(copies, choice._replace(key=None) if is_inner else choice, source)
        choice = Choice(key=choice.key if is_inner else None)
    classes: Any = next((content[key] for key in _CLASS_KEYS if isinstance(content.get(key), list | tuple | dict)), [])
    return Checkpoint(source, _unwrapped(found[chosen]), in_class_order(classes), choice, args)
