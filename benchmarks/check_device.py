"""Check lowvit from end to end on this machine's GPU, or on its CPU if it has none.

python benchmarks/check_device.py [--keep FOLDER] [CHECK...]

It needs no network, and runs from a clone without installing lowvit. Every check runs even if an earlier one fails.
"""

import argparse
import copy
import io
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import step
import torch

import lowvit
from lowvit import devices, signals
from lowvit.cli.commands import demo
from lowvit.cli.main import run
from lowvit.compiling import blocks as compiling
from lowvit.console import log
from lowvit.data.batches import centre_batches
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.quant.blocks import blocks_of
from lowvit.stepping.stepper import Stepper
from lowvit.training.run.metrics import read_metrics
from lowvit.training.run.run_folder import read_summary

BATCH, FLOAT_EPOCHS = 64, 4
# Two bits and bare ranges leave a poor start, so that a run with wrong gradients cannot pass for one that learns.
QUANTIZED = "--wbits 2 --abits 2 --calib ranges --epochs 2 --lr 1e-3 --reg --drop-path 0.1 --compile --workers 2"
STEP_BENCHMARK = "lowvit lowvit-eager --rounds 5"
LEAST_GAIN, MOST_DIFFERENCE = 5, 2  # points of top-1


def cli(line, *paths):
    with redirect_stdout(io.StringIO()) as output:
        run([*line.split(), *map(str, paths)])
    return output.getvalue()


def distance(found, expected):
    return ((found.float().cpu() - expected.float().cpu()).norm() / expected.float().norm().cpu()).item()


@contextmanager
def notices():
    handler = logging.StreamHandler(text := io.StringIO())
    log.addHandler(handler)
    try:
        yield text
    finally:
        log.removeHandler(handler)


class Checks:
    """Each check returns what it measured, or fails an assertion."""

    def __init__(self, folder):
        self.folder, self.data, self.device = folder, folder / "images", devices.current()

    def train(self, options, model, out):
        cli(f"train {options} --batch-size {BATCH} --model", model, "--data", self.data, "--out", self.folder / out)
        return self.folder / out

    @cached_property
    def float_run(self):
        demo.write_inputs(self.folder)
        return self.train(f"--epochs {FLOAT_EPOCHS} --lr 1e-3 --warmup-epochs 1", self.folder / demo.START, "float")

    @cached_property
    def images(self):
        preprocessing, data = lowvit.load(self.float_run).card.preprocessing, DataOptions(self.data, workers=0)
        batches = centre_batches(open_splits(data)[0].sample(512, seed=0), preprocessing, data, devices.current())
        return torch.cat([images for images, _ in batches]).cpu()

    @cached_property
    def quantized_run(self):
        real = Stepper.__call__

        def never_waiting(stepper, number, batch):
            if (
                self.device.type != "cuda"
                or stepper.captured.graph is None
                or stepper.constraints.begin(number) != stepper.captured.phase[0]
            ):
                return real(stepper, number, batch)
            torch.cuda.set_sync_debug_mode("error")
            try:
                return real(stepper, number, batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        teacher = self.float_run
        with patch.object(Stepper, "__call__", never_waiting):
            return self.train(QUANTIZED, teacher, "whole")

    def gradients(self):
        """Eager on the device against the CPU, then compiled against eager, in float32 and in training's precision."""
        assert not (reason := compiling.obstacle(self.device)), reason
        on_cpu = lowvit.quantize(lowvit.load(self.float_run), 4, 4, calibration=self.images, calib="ranges").train()
        eager = copy.deepcopy(on_cpu).to(self.device)
        compiled = lowvit.compile(copy.deepcopy(eager))  # whose first step checks each parameter of a block
        x = torch.randn(BATCH, *on_cpu.pos_embed.shape[1:], generator=torch.Generator().manual_seed(0))

        def of_matrices(model):
            block = next(iter(blocks_of(model).values()))
            output = block(x.to(next(block.parameters()).device, copy=True).requires_grad_())
            return torch.autograd.grad(output.float().square().sum(), [p for p in block.parameters() if p.ndim > 1])

        with devices.true_float32():
            worst = {"device against CPU": max(map(distance, of_matrices(eager), of_matrices(on_cpu)))}
        with devices.mixed_precision(self.device):
            worst["compiled against eager"] = max(map(distance, of_matrices(compiled), of_matrices(eager)))
        assert max(worst.values()) < 0.2, worst
        return ", ".join(f"{name} {value:.1e}" for name, value in worst.items())

    def calibration(self):
        """It rotates, and leaves no more error on the device than on the CPU."""
        calibration, held_out = self.images.chunk(2)
        expected, errors = lowvit.load(self.float_run)(held_out).detach(), []
        for device in torch.device("cpu"), self.device:
            with notices() as said:
                model = lowvit.quantize(lowvit.load(self.float_run).to(device), 4, 4, calibration=calibration)
            assert "Not rotating" not in said.getvalue(), said.getvalue()
            errors.append(distance(model(held_out.to(device)).detach(), expected))
        assert errors[1] < min(1.25 * errors[0], 0.2), errors
        return f"W4A4 logits are off by {errors[1]:.1%}, and by {errors[0]:.1%} on the CPU"

    def learning(self):
        """A compiled run gains on its start. On a GPU, no step waits for the device."""
        scores = read_summary(self.quantized_run)["scores"]
        start, last = scores["start"]["top1"], scores["last"]["top1"]
        assert "gives the output and gradients of eager" in (self.quantized_run / "log-rank0.txt").read_text()
        assert self.device.type != "cuda" or "Captured the step" in (self.quantized_run / "log-rank0.txt").read_text()
        assert last > start + LEAST_GAIN, (start, last)
        return f"W2A2 top-1 rose from {start:.1f} to {last:.1f}; float has {scores['reference']['top1']:.1f}"

    def resume(self):
        """SIGTERM to a run and its workers saves it, and it ends as the unbroken run did."""
        whole, out, ended = self.quantized_run, self.folder / "broken", threading.Event()

        def signal_in_training():
            while not ended.wait(0.002):
                if len(read_metrics(out)) > 2:
                    for pid in *(child.pid for child in multiprocessing.active_children()), os.getpid():
                        os.kill(pid, signal.SIGTERM)
                    return

        threading.Thread(target=signal_in_training).start()
        try:
            self.train(f"{QUANTIZED} --log-every 1", self.float_run, out.name)
            raise AssertionError("the run did not stop")
        except signals.Stopped as stop:
            stopped = str(stop).partition(".")[0]
        finally:
            ended.set()
        cli("train --resume must --config", out / "config.yaml")
        a, b = (lowvit.load(folder / "last.safetensors").state_dict() for folder in (whole, out))
        top1 = [read_summary(folder)["scores"]["last"]["top1"] for folder in (whole, out)]
        identical = all(torch.equal(a[key], b[key]) for key in a)
        # Some of a GPU's kernels add in no fixed order.
        assert identical or (self.device.type != "cpu" and abs(top1[0] - top1[1]) < MOST_DIFFERENCE), top1
        return f"{stopped}; ended {'bit-identical' if identical else f'at {top1[1]:.1f} against {top1[0]:.1f}'}"

    def export(self):
        """Both files pass their own checks, and score as the run does."""
        scores = {"run": read_summary(self.quantized_run)["scores"]["best"]["top1"]}
        for name in "model.onnx", "model.safetensors":
            cli("export", self.quantized_run, "--out", self.folder / name)
            scores[name] = json.loads(cli("eval --json", self.folder / name, "--data", self.data))["top1"]
        assert max(scores.values()) - min(scores.values()) < MOST_DIFFERENCE, scores
        return ", ".join(f"{name} {top1:.1f}" for name, top1 in scores.items())

    def speed(self):
        """The step benchmark, whose table is printed."""
        ratios = step.main(STEP_BENCHMARK.split())
        return ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items()) + " of float's time"


NAMES = ("gradients", "calibration", "learning", "resume", "export", "speed")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=NAMES, help=f"of: {' '.join(NAMES)}")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, which are otherwise deleted")
    args, rows = parser.parse_args(arguments), []
    if unknown := set(args.checks) - set(NAMES):
        parser.error(f"there is no check {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(args.keep or Path(scratch))
        for name in args.checks:
            start = time.perf_counter()
            try:
                verdict, found = "passed", getattr(checks, name)()
            except Exception as error:
                traceback.print_exc()
                verdict, found = "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            rows.append((name, verdict, f"{time.perf_counter() - start:.0f}", found))
            print(f"{name} {verdict}: {found}", flush=True)
    precision = "bf16" if devices.trains_in_bf16(checks.device) else "float32"
    print(f"\n{checks.device} ({devices.name(checks.device)}), {precision}, torch {torch.__version__}")
    print("| Check | Result | Seconds | Measured |\n" + "|---" * 4 + "|")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return int(any(verdict != "passed" for _, verdict, _, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
