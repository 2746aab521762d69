"""Translate the original's flags to ``lowvit train`` and ``lowvit eval``."""

import argparse
import logging
import os
import shlex
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from lowvit import files
from lowvit.cli.launch import launch, on_ranks
from lowvit.cli.main import run
from lowvit.cli.vvtq_flags import MODELS, parse
from lowvit.console import log
from lowvit.errors import LowvitError, flag
from lowvit.formats.resolve import load_torch_model
from lowvit.models.card import card_of
from lowvit.paths import LAST
from lowvit.quant.options import SIDE_OPTIONS
from lowvit.training.schedule import unused_options
from lowvit.training.start import nominal_widths


def _tokens(options: dict[str, Any]) -> list[str]:
    tokens = []
    for name, value in options.items():
        if isinstance(value, bool):
            tokens += [flag(name)] * value
        elif value is not None:
            tokens += [flag(name), ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return tokens


def _widths(args: argparse.Namespace) -> tuple[int | None, int | None]:
    return None if args.wbits == -1 else args.wbits, None if args.abits == -1 else args.abits


def _check_resumed(args: argparse.Namespace) -> None:
    model = load_torch_model(args.resume)
    if (card_of(model).architecture, nominal_widths(model)) != (MODELS[args.model], _widths(args)):
        wbits, abits = (bits or -1 for bits in nominal_widths(model))
        raise LowvitError(
            f"{args.resume} holds {card_of(model).architecture} at --wbits {wbits} --abits {abits}. Give those, or "
            "start other widths from its weights with --finetune."
        )


def _quantizers(args: argparse.Namespace) -> dict[str, Any]:
    """The original's layout. Its start values are replaced by a search for ranges."""
    steps = "head" if args.head_wise else "tensor"
    options = {
        "weight_steps": steps,
        "attention_steps": steps,
        "input_steps": "tensor",
        "offsets": "all" if args.use_offset else "gelu",
        "softmax": "plain",
        "act_unsigned": args.act_unsigned,
        "learn_widths": ("head" if args.head_wise else "layer") if args.mixpre else None,
        "bitops_scaler": args.bitops_scaler if args.mixpre or args.bitops_scaler else None,
        "calib": "ranges",
        "no_rotate": True,
    }
    unused = [name for side, bits in zip("wa", _widths(args), strict=True) if not bits for name in SIDE_OPTIONS[side]]
    return {name: value for name, value in options.items() if name not in unused}


def _schedule(args: argparse.Namespace) -> dict[str, Any]:
    sched = "cosine" if args.cos else args.sched
    same = "epochs warmup_epochs min_lr cooldown_epochs decay_epochs decay_rate patience_epochs lr_noise"
    options = {name: getattr(args, name) for name in same.split()} | {"decay_milestones": args.schedule}
    if args.warmup_epochs:
        options["warmup_lr"] = args.warmup_lr
    if args.lr_noise:
        options |= {"lr_noise_pct": args.lr_noise_pct, "lr_noise_std": args.lr_noise_std}
    kept = {name: value for name, value in options.items() if name not in unused_options(sched)}
    return {"sched": sched, "no_sched_on_updates": True, **kept}


def _start(args: argparse.Namespace) -> dict[str, Any]:
    """The options that say which weights and quantizers training starts from."""
    resumed = Path(args.resume or "")
    run_folder = resumed if resumed.is_dir() else resumed.parent
    if args.resume and not (resumed.is_dir() or resumed.name == LAST):
        _check_resumed(args)
        epoch = 0 if files.is_safetensors(resumed) else files.load_torch(resumed).get("epoch", 0)
        log.warning("Continuing from the weights and steps in %s, with a new optimizer state.", resumed)
        return {"model": args.resume, "start_epoch": args.start_epoch or epoch, "resume": "auto"}
    start = {
        "model": MODELS[args.model],
        "finetune": args.finetune,
        "no_pretrained": not (args.finetune or args.pretrained),
        "start_epoch": args.start_epoch or None,
    }
    if args.resume:
        start |= {"resume": "must", "out": run_folder}
    return start | (_quantizers(args) if any(_widths(args)) else {})


def translate(args: argparse.Namespace, processes: int) -> list[str]:
    """The arguments of the equivalent lowvit command."""
    common = {
        "data": args.data,
        "workers": min(args.workers, os.cpu_count() or 1) // processes,
        "show_widths": args.show_bit_state,
    }
    if args.evaluate:
        if not (args.resume or args.finetune or args.pretrained):
            raise LowvitError("--evaluate needs weights. Give --resume CHECKPOINT.")
        if args.resume:
            _check_resumed(args)
        elif any(_widths(args)):
            raise LowvitError("--evaluate with widths needs a quantized checkpoint. Give it with --resume.")
        return ["eval", args.resume or args.finetune or MODELS[args.model], *_tokens(common)]
    wbits, abits = _widths(args)
    batch = args.batch_size * args.world_size
    options = {"out": args.save_checkpoint_path, **_start(args), **common, "wbits": wbits, "abits": abits}
    if not options["out"]:
        raise LowvitError("--save_checkpoint_path is missing. Give a folder for the run.")
    if args.softlabel_path:
        options |= {"labels": args.softlabel_path, "label_type": args.soft_label_type}
    if wbits or abits:
        options |= {"step_lr": None if args.fixed_scale else 20 * args.lr, "scale_step_grads": not args.fixed_scale}
    options |= {
        "num_classes": args.num_classes,
        "num_crops": args.num_crops,
        "drop": args.drop or None,
        "drop_path": args.drop_path,
        "act_layer": None if args.act_layer == "gelu" else args.act_layer,
        "fixed_steps": args.fixed_scale,
        "reg": args.reg,
        "opt": args.opt,
        "lr": args.lr,
        "weight_decay": args.wd,
        "momentum": args.momentum,
        "opt_eps": None if args.opt in ("sgd", "nesterov", "momentum") else args.opt_eps,
        "opt_betas": args.opt_betas,
        "clip_grad": args.clip_grad,
        "batch_size": batch,
        "log_every": args.print_freq * batch,
        "seed": args.seed,
    }
    return ["train", *_tokens(options | _schedule(args))]


def _address(url: str) -> tuple[str, int]:
    if url == "env://":
        url = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', 29500)}"
    parts = urlsplit(url)
    if parts.scheme != "tcp" or not parts.hostname or not parts.netloc.rpartition(":")[2].isdigit():
        raise LowvitError(f"--dist-url {url} must look like tcp://127.0.0.1:10001, or be env://.")
    return parts.hostname, parts.port or 0


def command(*arguments: str) -> None:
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
        return
    with ExitStack() as stack:
        if args.log and os.environ.get("RANK", "0") == "0":
            path = Path(args.log, "log.txt") if Path(args.log).is_dir() else Path(args.log)
            path.parent.mkdir(parents=True, exist_ok=True)
            handler = stack.enter_context(closing(logging.FileHandler(path, encoding="utf-8")))
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.INFO)
        translated = translate(args, processes)
        shown = [*translated, *(["--nproc", str(processes)] if processes > 1 else [])]
        log.warning(
            "The same in lowvit's own flags%s:\n  lowvit %s", f" ({args.arch})" if args.arch else "", shlex.join(shown)
        )
        on_ranks(1, lambda: run(translated), args.dist_backend)
