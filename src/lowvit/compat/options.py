"""What the original's flags mean, as options of ``lowvit train`` and ``lowvit eval``."""

import argparse
import os
from pathlib import Path
from typing import Any

import timm

from lowvit import files
from lowvit.compat.flags import MODELS
from lowvit.console import log
from lowvit.errors import LowvitError, flag
from lowvit.loading import load
from lowvit.models.card import card_of
from lowvit.paths import LAST
from lowvit.training.idle_options import refused_options
from lowvit.training.run.state import read_state
from lowvit.training.source_model import nominal_widths

_ON_BY_DEFAULT = ("rotate", "pretrained", "sched_on_updates")


def as_words(options: dict[str, Any]) -> list[str]:
    """The same options, as they are typed."""
    words = []
    for name, value in options.items():
        if name in _ON_BY_DEFAULT:
            words += [flag(f"no_{name}")] * (not value)
        elif isinstance(value, bool):
            words += [flag(name)] * value
        elif value is not None:
            words += [flag(name), ",".join(map(str, value)) if isinstance(value, list) else str(value)]
    return words


def _widths(args: argparse.Namespace) -> tuple[int | None, int | None]:
    return None if args.wbits == -1 else args.wbits, None if args.abits == -1 else args.abits


def _check_resumed(args: argparse.Namespace) -> None:
    model = load(args.resume)
    is_original = Path(args.resume).is_file() and not files.is_safetensors(Path(args.resume))
    if is_original and (args.act_unsigned or args.act_layer != "gelu"):
        raise LowvitError(
            f"{args.resume} can only be read as signed and with GELU. To train from its weights with --act-unsigned "
            "or --act-layer, give it as --finetune."
        )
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
        "rotate": False,
    }
    widths = {f"{side}bits": bits for side, bits in zip("wa", _widths(args), strict=True) if bits}
    refused = refused_options(widths | {"learn_widths": True})  # the job says if --mixpre is missing
    return {name: value for name, value in options.items() if name not in refused}


def _schedule(args: argparse.Namespace) -> dict[str, Any]:
    sched = "cosine" if args.cos else args.sched
    same = "epochs warmup_epochs min_lr cooldown_epochs decay_epochs decay_rate patience_epochs lr_noise"
    options = {name: getattr(args, name) for name in same.split()} | {"decay_milestones": args.schedule}
    options |= {name: getattr(args, name) for name in ("warmup_lr", "lr_noise_pct", "lr_noise_std")}
    refused = refused_options({"sched": sched} | {name: value for name, value in options.items() if value})
    kept = {name: value for name, value in options.items() if name not in refused}
    return {"sched": sched, "sched_on_updates": False, **kept}


def settings_of(args: argparse.Namespace, weights: str | None) -> dict[str, Any]:
    """What the original takes for granted about its weights. A file that it quantized says so itself."""
    if not weights or (weights == args.resume and not card_of(load(weights)).unknown):
        return {}
    order = "imagenet" if args.num_classes == 1000 else "sorted"
    usual: Any = timm.get_pretrained_cfg(MODELS[args.model])
    return {
        "mean": list(usual.mean),
        "std": list(usual.std),
        "crop_pct": 0.875 if args.evaluate else usual.crop_pct,
        "class_order": order,
    }


def _start(args: argparse.Namespace) -> dict[str, Any]:
    """The options that say which weights and quantizers training starts from."""
    resumed = Path(args.resume or "")
    run_folder = resumed if resumed.is_dir() else resumed.parent
    if args.resume and not (resumed.is_dir() or resumed.name == LAST):
        _check_resumed(args)
        epoch = 0 if files.is_safetensors(resumed) else files.load_torch(resumed).get("epoch", 0)
        log.warning("Continuing from the weights and steps in %s, with a new optimizer state.", resumed)
        return {"model": args.resume, "start_epoch": args.start_epoch or epoch, "resume": "auto"} | settings_of(
            args, args.resume
        )
    start = {
        "model": MODELS[args.model],
        "finetune": args.finetune,
        "pretrained": bool(args.finetune or args.pretrained),
        "start_epoch": args.start_epoch or None,
    } | settings_of(args, args.finetune)
    if args.resume:
        if (run_folder / LAST).exists():  # it keeps the settings that it began with
            stored = read_state(run_folder).options
            start |= {name: stored.get(name) or None for name in settings_of(args, args.finetune)}
        start |= {"resume": "must", "out": run_folder}
    return start | (_quantizers(args) if any(_widths(args)) else {})


def data_options(args: argparse.Namespace, processes: int) -> dict[str, Any]:
    return {"data": args.data, "workers": min(args.workers, os.cpu_count() or 1) // processes}


def evaluated_model(args: argparse.Namespace) -> str:
    if not (args.resume or args.finetune or args.pretrained):
        raise LowvitError("--evaluate needs weights. Give --resume CHECKPOINT.")
    if args.resume:
        _check_resumed(args)
    elif any(_widths(args)):
        raise LowvitError("--evaluate with widths needs a quantized checkpoint. Give it with --resume.")
    return args.resume or args.finetune or MODELS[args.model]


def training_options(args: argparse.Namespace) -> dict[str, Any]:
    """All but those of the data."""
    wbits, abits = _widths(args)
    batch = args.batch_size * args.world_size
    options = {"out": args.save_checkpoint_path, **_start(args), "wbits": wbits, "abits": abits}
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
    return options | _schedule(args)
