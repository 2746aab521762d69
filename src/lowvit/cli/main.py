"""The entry point. A command's module, and with it torch, is imported only when that command is used."""

import logging
import multiprocessing
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from lowvit import __version__, signals
from lowvit.cli.config import apply_config, split_lists
from lowvit.cli.help import ALL, help_settings
from lowvit.console import StderrHandler, Unfailing, log, silence
from lowvit.errors import FELL_SHORT, FellShort, LowvitError, printable

_COMMANDS = {
    "demo": "See every step on a small model, in a few minutes and with no network.",
    "quantize": "Make a model as good as int8, in the fewest bits.",
    "label": "Store a teacher's predictions for random crops of your images.",
    "train": "Quantize a model and train it, or tune one in float.",
    "search": "Find the smallest model that keeps the accuracy you ask for.",
    "eval": "Score a model on validation images.",
    "export": "Write an ONNX model, a packed file or a folder of C, and check it.",
    "predict": "Give each photo's classes, embedding, depth, mask or boxes.",
    "analyze": "Find where quantization hurts, and spend a budget of bits there.",
    "report": "Write an HTML page about one or more runs.",
    "vvtq": "Run with the flags of VVTQ's train_VVTQ.py.",
}
_ABOUT = """Take a vision transformer to a few bits, and ship it as an integer model.

Example: lowvit quantize facebook/dinov2-small --data photos --out run"""


def _app(arguments: Sequence[str]) -> App:
    invoked = next(iter(arguments), None)
    app = App(
        name="lowvit",
        help=_ABOUT,
        help_format="plaintext",
        version=__version__,
        config=apply_config,
        default_parameter=Parameter(negative_iterable=(), consume_multiple=True),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
        **help_settings(invoked, ALL in arguments),
    )
    for order, (name, summary) in enumerate(_COMMANDS.items()):
        # The summary spares the list of commands an import. The invoked one shows its own docstring.
        texts: dict[str, Any] = {} if name == invoked else {"help": summary}
        app.command(f"lowvit.cli.commands.{name}:command", name=name, sort_key=order, **texts)
    return app


@signals.handling()
def run(arguments: Sequence[str]) -> int | None:
    """Run one command, and return any status. ``LowvitError`` and ``Stopped`` are left to the caller."""
    if arguments and arguments[0] == "vvtq":  # its flags follow argparse's rules, as the original's do
        from lowvit.cli.commands.vvtq import command

        return command(*arguments[1:])
    try:
        return _app(arguments)(split_lists(arguments), exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise LowvitError(" ".join(str(error).split())) from error


def _exit_status(arguments: Sequence[str]) -> int:
    """Run one command, and say how it ended."""
    try:
        with signals.explaining_crashes():
            status = run(arguments)
        sys.stdout.flush()
    except signals.Stopped as stop:
        signals.ignore()
        print(f"lowvit: {stop}", file=sys.stderr)
        return 128 + stop.number
    except BrokenPipeError:  # whatever read the results has had enough
        silence(sys.stdout)
        return 141
    except (LowvitError, OSError) as error:
        print(printable(f"lowvit: error: {error}"), file=sys.stderr)
        return FELL_SHORT if isinstance(error, FellShort) else 1
    except Exception:
        traceback.print_exc()
        return 1
    return status or 0


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    if arguments is not None:
        sys.argv[1:] = arguments  # the launcher starts each rank with these
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    handler = StderrHandler(logging.WARNING if is_first else logging.ERROR)
    log.addHandler(handler)
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: record.levelno > logging.WARNING)  # on CUDA
    logging.raiseExceptions = False  # a log on a full disk would print a traceback for each line
    try:
        with redirect_stderr(Unfailing(sys.stderr)), signals.handling():
            status = _exit_status(sys.argv[1:])
    finally:
        log.removeHandler(handler)
    if status and "TORCHELASTIC_RUN_ID" in os.environ:
        # Leaving the process group in good order can wait for ever, for ranks that are waiting for this one.
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(status)
    if status:
        sys.exit(status)
