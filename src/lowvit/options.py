"""Keywords from Python as groups of options."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, get_origin, get_type_hints

import msgspec

from lowvit.errors import LowvitError, suggestion


def _plain(value: Any, hint: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return [f"{key}={item!r}" for key, item in value.items()]
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if get_origin(hint) is tuple and not isinstance(value, list | tuple) else value


def options_from(function: str, keywords: Mapping[str, Any], *groups: type) -> list[Any]:
    """One instance of each dataclass in ``groups``. A keyword that is None takes its default."""
    known = {field.name for group in groups for field in fields(group)}
    for key in keywords.keys() - known:
        raise LowvitError(f"{function} has no option {key!r}.{suggestion(key, known)}")
    made = []
    for group in groups:
        hints = get_type_hints(group)
        own = {key: _plain(value, hints[key]) for key, value in keywords.items() if key in hints and value is not None}
        try:
            found: Any = msgspec.convert(own, group, dec_hook=lambda kind, value: kind(value))
        except msgspec.ValidationError as error:
            raise LowvitError(f"An option has a value that does not fit: {error}.") from error
        made.append(replace(found))  # msgspec leaves the defaults out of the instance's vars
    return made
