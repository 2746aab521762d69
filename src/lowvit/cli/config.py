"""``--config FILE``, and the comma-separated lists that flags and YAML both allow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import yaml
from cyclopts import App, ArgumentCollection, Group, Parameter
from cyclopts.config import Dict

from lowvit.errors import LowvitError, flag, suggestion

_NUMBER_LISTS = ("--decay-milestones", "--decay-factors", "--lr-noise", "--opt-betas")

GENERAL = Group("General", sort_key=99)
MODEL, OUTPUT = Parameter(group=Group("Model", sort_key=0)), Parameter(group=Group("Output", sort_key=2))
Config = Annotated[
    Path | None, Parameter(group=GENERAL, help="A YAML file of options, such as 'lr: 5e-4'. Flags win over it.")
]


def section(title: str, order: int) -> Parameter:
    """Show a dataclass's fields as flat flags under one heading."""
    return Parameter(name="*", group=Group(title, sort_key=order))


def split_lists(arguments: Sequence[str]) -> list[str]:
    tokens: list[str] = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and name in _NUMBER_LISTS:
            tokens += [name, *value.split(",")]
        else:
            tokens += argument.split(",") if tokens and tokens[-1] in _NUMBER_LISTS else [argument]
    return tokens


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, to be converted as its flag would be: YAML's own guesses make ``out: 010`` an 8."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"{key} is set twice")
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise LowvitError(f"Could not read --config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise LowvitError(f"--config {path} must hold lines of the form 'option: value'.")
    return content


def apply_config(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    paths = [token.value for argument in arguments if argument.name == "--config" for token in argument.tokens]
    if not paths:
        return
    known = [
        argument.names[-1] if argument.name[0] != "-" else argument.name for argument in arguments if argument.names
    ]
    known = [name for name in known if name.startswith("--") and name != "--config"]
    values = {}
    for key, value in _read(Path(paths[-1])).items():
        name = flag(key.lstrip("-"))
        if name not in known:
            hint = suggestion(key, [other[2:].replace("-", "_") for other in known])
            raise LowvitError(f"{paths[-1]} sets {key!r}, which is no option of `lowvit {commands[0]}`.{hint}")
        if value not in ("", "null", "~", []):
            is_list = name in _NUMBER_LISTS and isinstance(value, str)
            values[name[2:]] = value.replace(",", " ").split() if is_list else value
    Dict(values, use_commands_as_keys=False, source=paths[-1])(app, commands, arguments)
