"""``--help`` lists the flags that most people need, and ``--help-all`` every one."""

from typing import Any

from cyclopts.help import DefaultFormatter, HelpEntry, HelpPanel
from rich.console import Console, ConsoleOptions
from rich.text import Text

ALL = "--help-all"
# Beside those that are required. A command that is not here lists all of its flags.
_COMMON = {
    "quantize": "--bits --format --wbits --abits --exclude --img-size --val-data --config",
    "train": "--epochs --batch-size --resume --wbits --abits --val-data --labels --config",
    "label": "--teacher --crops --label-type --config",
    "search": "--max-drop --min-cosine --format --val-data --img-size --config",
    "eval": "--reference --val-data --ignore-labels --json --show-widths",
    "export": "--format --batch-size",
    "predict": "--out --top --json --skip-unreadable",
    "analyze": "--images --size-budget --write-config",
}


def _tidied(entry: HelpEntry) -> HelpEntry:
    """cyclopts keeps a docstring's line breaks, and shows an empty tuple as a default."""
    words = " ".join(entry.description.primary_renderable.plain.split()) if entry.description else ""
    return entry.copy(description=Text(words), default=None if entry.default == "()" else entry.default)


class _Formatter(DefaultFormatter):
    def __init__(self, shown: list[str] | None) -> None:
        super().__init__()
        self.shown = shown  # None for all

    def __call__(self, console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
        entries = [
            _tidied(entry)
            for entry in panel.entries
            if self.shown is None or entry.required or entry.positional_label or set(entry.names) & set(self.shown)
        ]
        if entries:
            super().__call__(console, options, panel.copy(entries=entries))


def help_settings(command: str | None, shows_all: bool) -> dict[str, Any]:
    """For cyclopts' App."""
    shown = _COMMON[command].split() if command in _COMMON and not shows_all else None
    epilogue = f"`lowvit {command} {ALL}` lists every option." if shown else None
    return {"help_flags": ["--help", "-h", ALL], "help_formatter": _Formatter(shown), "help_epilogue": epilogue}
