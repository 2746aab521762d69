"""Run ``lowvit train`` or ``lowvit eval`` with the original's flags."""

import argparse
import logging
import os
import shlex
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import torch

from lowvit.cli.commands.eval import score_and_print
from lowvit.cli.commands.train import train_and_print
from lowvit.cli.launch import launch, on_ranks
from lowvit.compat.flags import parse
from lowvit.compat.options import as_words, data_options, evaluated_model, settings_of, training_options
from lowvit.console import log
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError
from lowvit.models.settings import ModelSettings
from lowvit.options import options_from
from lowvit.training.job import Job


def _run(args: argparse.Namespace, processes: int) -> int | None:
    def announce(*words: str) -> None:
        rest = data | {"show_widths": args.show_bit_state, "nproc": processes if processes > 1 else None}
        line = shlex.join([*words, *as_words(rest)])
        log.warning("The same in lowvit's own flags%s:\n  lowvit %s", f" ({args.arch})" if args.arch else "", line)

    data = data_options(args, processes)
    if args.evaluate:
        model, settings = evaluated_model(args), settings_of(args, args.resume or args.finetune)
        announce("eval", model, *as_words(settings))
        images, said = options_from("eval", data | settings, DataOptions, ModelSettings)
        score_and_print(model, images, said, show_widths=args.show_bit_state)
        return None
    announce("train", *as_words(options := training_options(args)))
    return train_and_print(Job.of(options | data), args.show_bit_state)


def _address(url: str) -> tuple[str, int]:
    if url == "env://":
        url = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', 29500)}"
    parts = urlsplit(url)
    if parts.scheme != "tcp" or not parts.hostname or not parts.netloc.rpartition(":")[2].isdigit():
        raise LowvitError(f"--dist-url {url} must look like tcp://127.0.0.1:10001, or be env://.")
    return parts.hostname, parts.port or 0


def command(*arguments: str) -> int | None:
    args = parse(list(arguments))
    if args.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(args.gpu)
        if not torch.cuda.is_available():
            raise LowvitError(f"There is no GPU {args.gpu}. Leave --gpu out to run on the CPU.")
    processes = max(torch.cuda.device_count(), 1) if args.multiprocessing_distributed else 1
    if (args.multiprocessing_distributed or args.world_size > 1) and "RANK" not in os.environ:
        if args.dist_backend not in ("gloo", "nccl" if torch.cuda.is_available() else "gloo"):
            raise LowvitError(f"--dist-backend {args.dist_backend} cannot run here. Use gloo, or nccl with a GPU.")
        launch(processes, args.world_size, args.rank, _address(args.dist_url))
        return None
    with ExitStack() as stack:
        if args.log and os.environ.get("RANK", "0") == "0":
            path = Path(args.log, "log.txt") if Path(args.log).is_dir() else Path(args.log)
            path.parent.mkdir(parents=True, exist_ok=True)
            handler = stack.enter_context(closing(logging.FileHandler(path, encoding="utf-8")))
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
        return on_ranks(1, lambda: _run(args, processes), args.dist_backend)
