"""``--config FILE``, and the comma-separated lists that flags and YAML both allow."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import yaml
from cyclopts import App, ArgumentCollection, Group, Parameter
from cyclopts.config import Dict

from lowvit.errors import LowvitError, flag, suggestion
from lowvit.paths import CONFIG, is_run, moved_along

MAX_BYTES = 2**18
_INPUTS = ("data", "labels", "teacher", "model", "finetune")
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
        for key, count in Counter(key.value for key, _ in node.value if isinstance(key.value, str)).items():
            if count > 1:
                raise yaml.YAMLError(f"{key} is set twice")
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise LowvitError(f"--config {path} is larger than {MAX_BYTES // 1024} KiB. Give a YAML file of options.")
        content = yaml.load(text, _Loader) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise LowvitError(f"Could not read --config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise LowvitError(f"--config {path} must hold lines of the form 'option: value'.")
    for key, value in content.items():  # aliases can make nested lists endless
        if not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
            raise LowvitError(f"{path} nests lists or mappings under {key!r}. Give one value, or one list of values.")
    return content


def _follow_run(values: dict[str, Any], run: Path, resumes: bool) -> None:
    """Mend the paths in a run's own config, in case the run was copied or moved, alone or with its inputs."""
    for name in _INPUTS:
        if isinstance(path := values.get(name), str) and Path(path).is_absolute() and not Path(path).exists():
            moved = moved_along(path, values["out"], run)
            values[name] = str(moved) if moved.exists() else path
    if resumes:
        values["out"] = str(run)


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
    source = Path(paths[-1]).resolve()
    if (
        commands[0] == "train"
        and source.name == CONFIG
        and is_run(source.parent)
        and isinstance(values.get("out"), str)
    ):
        resumes = "resume" in values or any(argument.name == "--resume" and argument.tokens for argument in arguments)
        _follow_run(values, source.parent, resumes)
    Dict(values, use_commands_as_keys=False, source=paths[-1])(app, commands, arguments)
