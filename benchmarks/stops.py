"""Stop runs at random times, resume them, and compare each with an unbroken run.

python benchmarks/stops.py SCRATCH_FOLDER [--tries 40] -- TRAIN_FLAGS...

Each try sends SIGTERM, SIGINT or SIGHUP to every process of a job, as Slurm does, with 0 or 2 workers and 1 or 2 ranks.
One try in five aims at start-up and calibration, and the rest at training, validation and saving.
"""

import argparse
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lowvit.checkpoint.container import ModelFile
from lowvit.training.run.metrics import read_metrics

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def start(out, ranks, workers, flags):
    options = f"--resume auto --log-every 1 --nproc {ranks} --workers {workers}".split()
    command = [sys.executable, "-m", "lowvit", "train", *flags, *options, "--out", out]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment)


def finish(out, ranks, flags):
    job = start(out, ranks, 0, flags)
    errors = job.communicate()[1]
    if job.returncode:
        sys.exit(errors)
    return ModelFile.read(out / "last.safetensors").tensors


def logged_step(out):
    return max((row["step"] for row in read_metrics(out)), default=0)


def saved_step(out):
    return ModelFile.read(out / "last.safetensors").state()["step"] if (out / "last.safetensors").exists() else 0


def stop(out, ranks, workers, number, early, flags):
    """Returns what went wrong, if anything, and the seconds that stopping took."""
    target, job = saved_step(out) + random.randint(1, 25), start(out, ranks, workers, flags)
    if early:
        time.sleep(random.uniform(0.5, 7 * ranks))
    else:
        while job.poll() is None and logged_step(out) < target:
            time.sleep(0.02)
        time.sleep(random.uniform(0, 0.5))
    if job.poll() is not None:
        sys.exit(f"The run ended before all tries. Give it more epochs.\n{job.stderr.read()}")
    done, processes = logged_step(out), [job, *job.children(recursive=True)]
    sent = time.perf_counter()
    for process in random.sample(processes, len(processes)):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    errors = job.communicate()[1]
    seconds, claimed = time.perf_counter() - sent, re.search(r"saved at step (\d+)", errors)
    faults = {
        f"exit status {job.returncode}": job.returncode not in (128 + number, -number),
        "a traceback": "Traceback" in errors,
        "an error": "error" in errors,
        "lost steps": saved_step(out) < done,
        "a wrong message": not early and (not claimed or int(claimed[1]) != saved_step(out)),
        "processes left": bool(psutil.wait_procs(processes[1:], 2)[1]),
    }
    found = [fault for fault, happened in faults.items() if happened]
    print(f"{number.name}, {ranks} rank(s), {workers} workers: step {done} logged, {saved_step(out)} saved", *found)
    if found:
        print(errors, flush=True)
    return found, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--tries", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("flags", nargs="+")
    args = parser.parse_args()
    random.seed(args.seed)
    results, identical = [], []
    for ranks in 1, 2:
        broken, kinds = args.scratch / f"broken-{ranks}", itertools.cycle(itertools.product(SIGNALS, (0, 2)))
        for attempt, (number, workers) in zip(range(args.tries // 2), kinds, strict=False):
            results.append(stop(broken, ranks, workers, number, attempt % 5 == 0, args.flags))
        a, b = finish(broken, ranks, args.flags), finish(args.scratch / f"whole-{ranks}", ranks, args.flags)
        identical.append(a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a))
        print(f"{ranks} rank(s): all {len(a)} tensors identical to an unbroken run's: {identical[-1]}", flush=True)
    clean, seconds = sum(not found for found, _ in results), sorted(seconds for _, seconds in results)
    median = seconds[len(seconds) // 2]
    print(f"{clean} of {len(results)} stops were clean. Half took under {median:.1f} s, and all {seconds[-1]:.1f} s.")
    sys.exit(clean < len(results) or not all(identical))


if __name__ == "__main__":
    main()
