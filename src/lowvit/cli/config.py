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
_INPUTS = ("data", "val_data", "image_root", "labels", "teacher", "model", "finetune", "checkpoint", "classes")
_NUMBER_LISTS = (
    "--decay-milestones --decay-factors --lr-noise --opt-betas --cutmix-minmax --mean --std --img-size".split()
)
_TEACHING = ("--bits", "--wbits", "--abits", "--teacher", "--labels")
_LITERALS = {"true": "True", "false": "False", "null": "None"}
_TIMM_NAMES = {"data_dir": "data", "output": "out", "initial_checkpoint": "checkpoint", "class_map": "classes"}

GENERAL = Group("General", sort_key=99)
MODEL, OUTPUT = Parameter(group=Group("Model", sort_key=0)), Parameter(group=Group("Output", sort_key=2))
TrustCode = Annotated[
    bool,
    MODEL,
    Parameter(negative=(), help="Open a C export of an earlier release, which runs the code in its folder."),
]
Config = Annotated[
    Path | None, Parameter(group=GENERAL, help="A YAML file of options, such as 'lr: 5e-4'. Flags win over it.")
]


def section(title: str, order: int) -> Parameter:
    """Show a dataclass's fields as flat flags under one heading."""
    return Parameter(name="*", group=Group(title, sort_key=order))


SETTINGS = section("What the model's files do not say", 1)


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
    return content


def _flat(path: str, key: str, value: Any) -> str | list[str]:
    """Aliases can make nested lists endless."""
    if flag(key) == "--model-kwargs" and isinstance(value, dict):
        pairs = ((name, _flat(path, name, item)) for name, item in value.items())
        return [f"{name}={_LITERALS.get(v, v) if isinstance(v, str) else '[' + ','.join(v) + ']'}" for name, v in pairs]
    if not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
        raise LowvitError(f"{path} nests lists or mappings under {key!r}. Give one value, or one list of values.")
    return value


def _idle_in_timm_file(content: dict[str, Any], has_teacher: bool) -> list[str]:
    """timm writes every option, also those that the others leave nothing to do."""
    from lowvit.training.idle_options import refused_options  # which imports torch

    texts = {key: value for key, value in content.items() if isinstance(value, str)}
    given = {key: text for key, text in texts.items() if text.lower() not in ("", "null", "0", "0.0", "false")}
    refused = refused_options(given | dict.fromkeys(["teacher"] * has_teacher))
    return [key for key in content if key in refused and content[key] not in ("", "null")]


def _check_keys(path: str, content: dict[str, Any], known: list[str], command: str, has_teacher: bool) -> None:
    unknown = [key for key in content if flag(key.lstrip("-")) not in known]
    if len(unknown) == 1:
        hint = suggestion(unknown[0], [other[2:].replace("-", "_") for other in known])
        raise LowvitError(f"{path} sets {unknown[0]!r}, which is no option of `lowvit {command}`.{hint}")
    if unknown:
        renamed = [f"{key} to {_TIMM_NAMES[key]}" for key in unknown if key in _TIMM_NAMES]
        idle = _idle_in_timm_file(content, has_teacher) if renamed else []
        raise LowvitError(
            f"{path} sets options that `lowvit {command}` lacks. "
            + (f"Rename {', '.join(renamed)}. " if renamed else "")
            + f"Remove {', '.join(key for key in unknown if key not in _TIMM_NAMES) or 'nothing else'}."
            + (f" Also remove {', '.join(idle)}, which would do nothing here." if idle else "")
        )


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
    content = _read(Path(paths[-1]))
    has_teacher = any(a.tokens for a in arguments if a.name in _TEACHING)
    _check_keys(paths[-1], content, known, commands[0], has_teacher)
    for key, given in content.items():
        name, value = flag(key.lstrip("-")), _flat(paths[-1], key, given)
        if value not in ("", "null", "~", []):
            values[name[2:]] = (
                value.replace(",", " ").split() if name in _NUMBER_LISTS and isinstance(value, str) else value
            )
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
