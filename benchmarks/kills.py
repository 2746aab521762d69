"""Kill a run with SIGKILL twenty times, half of them inside a save, and compare it with an unbroken run.

python benchmarks/kills.py SCRATCH_FOLDER TRAIN_FLAGS...
"""

import multiprocessing
import random
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # imported here, like the command, so that each forked attempt starts at once

import lowvit.cli.commands.train  # noqa: F401
from lowvit.checkpoint.container import ModelFile
from lowvit.cli.main import run

KILLS = 20


def start(out):
    process = multiprocessing.get_context("fork").Process(
        target=run, args=[["train", *sys.argv[2:], "--resume", "auto", "--out", str(out)]]
    )
    process.start()
    return process


def saved_at(out):
    return (out / "last.safetensors").stat().st_mtime_ns if (out / "last.safetensors").exists() else 0


def is_saving(out):
    return any(out.glob(".last.safetensors.*.partial"))


if __name__ == "__main__":
    whole, broken = Path(sys.argv[1], "whole"), Path(sys.argv[1], "broken")
    start(whole).join()
    random.seed(0)
    inside = 0
    for kill in range(KILLS):
        before, process = saved_at(broken), start(broken)
        while kill and saved_at(broken) == before and process.is_alive():  # let it make some progress
            time.sleep(0.001)
        time.sleep(random.uniform(0, 0.3))
        while kill % 2 and not is_saving(broken) and process.is_alive():
            pass
        if not process.is_alive():
            sys.exit("The run ended before all kills. Give it more epochs.")
        process.kill()
        process.join()
        inside += is_saving(broken)
    start(broken).join()
    a, b = (ModelFile.read(out / "last.safetensors").tensors for out in (whole, broken))
    identical = a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
    print(f"{KILLS} kills, {inside} inside a save. All {len(a)} tensors identical: {identical}")
    sys.exit(not identical)
