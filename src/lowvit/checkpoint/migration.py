"""Headers and cards of earlier format versions, in today's terms."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors

from lowvit.paths import BEST, LAST


def migrated_card(card: Any) -> Any:
    """Version 1 let numbers name classes."""
    if isinstance(card, dict) and isinstance(card.get("classes"), list):
        return card | {"classes": [str(name) if type(name) is int else name for name in card["classes"]]}
    return card


def _seen(last: Path) -> dict[str, Any]:
    """Before version 3, only a run's last checkpoint knew its training images."""
    with suppress(OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):  # the model is sound without
        with safetensors.safe_open(last, "pt") as file:
            state = dict(json.loads(file.metadata()["lowvit"])["state"]["items"])
        return {"seen": {"sets": [str(state["fingerprint"])]}}
    return {}


def migrated(header: dict[str, Any], path: Path) -> dict[str, Any]:
    """Of the checkpoint or packed file at ``path``."""
    if header["version"] > 2:
        return header
    card = migrated_card(header["card"])
    if card and path.name in (BEST, LAST):
        card = card | _seen(path.with_name(LAST))
    return {"edits": {}, "rotations": {}} | header | {"card": card}
