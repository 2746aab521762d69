"""The flags of VVTQ's train_VVTQ.py, with its defaults."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from lowvit.errors import LowvitError, suggestion

MODELS = {
    **{f"deit_{size}_patch16_224_quant": f"deit_{size}_patch16_224" for size in ("tiny", "small", "base")},
    "swin_tiny_patch4_window7_224_quant": "swin_tiny_patch4_window7_224",
    **{f"SReT_{size}_quant": f"sret_{size.lower()}" for size in ("T", "LT", "S")},
}
# By group: each flag's names, its default (or its type, if it has none), and its help.
_FLAGS: dict[str, list[tuple[str, Any, str]]] = {
    "data": [
        ("--data", str, "folder with train and val"),
        ("-j --workers", 16, "loader processes on each node, up to its cores"),
        ("--num_classes", 1000, "classes of the model"),
        ("--num_crops", 4, "stored crops from each decoded image"),
        ("--softlabel_path", str, "FKD label folder, or lowvit label store"),
        ("--soft_label_type", "marginal_smoothing_k5", "type of the labels"),
    ],
    "model": [
        ("--model", "deit_base_patch16_224_quant", ", ".join(MODELS)),
        ("--finetune", str, "file or https URL with float weights"),
        ("--pretrained", False, "start from timm's published weights"),
        ("--drop", 0.0, "dropout rate"),
        ("--drop-path", 0.1, "drop path rate"),
        ("--act-layer", "gelu", "activation function"),
        ("-a --arch", str, "a label for the log"),
    ],
    "quantizers": [
        ("--wbits", -1, "bits for weights; -1 is float"),
        ("--abits", -1, "bits for activations; -1 is float"),
        ("--act-unsigned", False, "unsigned activation codes"),
        ("--use-offset", False, "learn offsets for all activations"),
        ("--fixed-scale", False, "keep the calibrated steps"),
        ("--head-wise", False, "a step for each head"),
        ("--mixpre", False, "learn widths, within the BitOps of --wbits and --abits"),
        ("--bitops-scaler", 0.0, "weight of the squared excess of BitOps"),
        ("--show-bit-state", False, "print each layer's widths and BitOps"),
        ("--reg", False, "add the bin regulariser"),
    ],
    "optimizer": [
        ("--opt", "adamw", "a timm optimizer"),
        ("--lr --learning-rate", 2e-3, "peak learning rate"),
        ("--wd --weight-decay", 1e-4, "weight decay"),
        ("--momentum", 0.9, "momentum of SGD"),
        ("--opt-eps", 1e-8, "epsilon of the optimizer"),
        ("--opt-betas", [float], "betas of the optimizer"),
        ("--clip-grad", float, "clip the gradient norm to this"),
    ],
    "schedule": [
        ("--epochs", 150, "epochs before cooldown"),
        ("--start-epoch", 0, "epoch to begin at"),
        ("-b --batch-size", 256, "crops in a step, on each node"),
        ("--sched", "cosine", "a timm schedule"),
        ("--cos", False, "use the cosine schedule, whatever --sched says"),
        ("--schedule", [120, 160], "epochs at which --sched multistep decays"),
        ("--warmup-epochs", 5, "epochs of warm-up"),
        ("--warmup-lr", 1e-6, "rate at the start of warm-up"),
        ("--min-lr", 1e-5, "lowest rate"),
        ("--cooldown-epochs", 10, "extra epochs at --min-lr"),
        ("--decay-epochs", 30.0, "epochs between decays of --sched step"),
        ("--decay-rate --dr", 0.1, "factor of each decay"),
        ("--patience-epochs", 10, "patience of --sched plateau"),
        ("--lr-noise", [float], "shares of training between which the rate is noisy"),
        ("--lr-noise-pct", 0.67, "limit of that noise"),
        ("--lr-noise-std", 1.0, "its standard deviation"),
    ],
    "run": [
        ("--save_checkpoint_path", str, "the run's folder"),
        ("--log", str, "file, or existing folder, for a copy of the log"),
        ("--resume", str, "a VVTQ checkpoint, or a lowvit run"),
        ("-e --evaluate", False, "only evaluate"),
        ("-p --print-freq", 10, "steps between logs"),
        ("--seed", int, "random seed"),
    ],
    "processes": [
        ("--gpu", int, "use this GPU alone"),
        ("--multiprocessing-distributed", False, "start a process for each GPU, or one on a CPU"),
        ("--world-size", 1, "number of nodes"),
        ("--rank", 0, "number of this node"),
        ("--dist-url", "tcp://127.0.0.1:29500", "address of node 0, or env://"),
        ("--dist-backend", "nccl", "nccl or gloo"),
    ],
}
_COMMON = "--data --model --wbits --abits --softlabel_path --epochs --batch-size --resume --evaluate".split()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LowvitError(f"{message}. See `lowvit vvtq --help-all`.")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="lowvit vvtq",
        usage="lowvit vvtq [OPTIONS]",
        description="Run with the flags of train_VVTQ.py. Example: lowvit vvtq --model deit_tiny_patch16_224_quant "
        "--wbits 4 --abits 4 --resume checkpoint.pth.tar --evaluate --data imagenet",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        epilog="`lowvit vvtq --help-all` lists every option.",
    )
    parser.add_argument("--help-all", action="help", help="show every option")
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for names, default, text in flags:
            sample = default[0] if isinstance(default, list) else default
            settings: dict[str, Any] = (
                {"type": sample} if isinstance(sample, type) else {"type": type(sample), "default": default}
            )
            if isinstance(default, list):
                settings["nargs"] = "+"
            shown = text if "--help-all" in arguments or names.split()[-1] in _COMMON else argparse.SUPPRESS
            group.add_argument(
                *names.split(), help=shown, **({"action": "store_true"} if default is False else settings)
            )
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        known = [name for flags in _FLAGS.values() for names, _, _ in flags for name in names.split()]
        raise LowvitError(f"Unknown option {unknown[0]}.{suggestion(unknown[0], known)}")
    if args.model not in MODELS:
        raise LowvitError(f"VVTQ has no model {args.model}.{suggestion(args.model, MODELS)}")
    if not args.data:
        raise LowvitError("--data is missing. Give the folder that holds train and val.")
    if args.resume and not Path(args.resume).exists():
        raise LowvitError(f"--resume {args.resume} does not exist. Give a checkpoint or a run.")
    return args
