"""Where a C export spends its time, by kind of step, on one thread.

python benchmarks/profile_c.py RUN... [--rounds 20] [--kernels avx2] [--peak 205]
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import lowvit
from lowvit.export.c.check import Stepper
from lowvit.export.c.folder import contents_of, write_contents
from lowvit.export.c.memory import Memory
from lowvit.export.c.operators.attention import Attention
from lowvit.export.c.operators.linear import Linear
from lowvit.export.c.program import program_of
from lowvit.models.describing import probe
from lowvit.quant.running import evaluating
from lowvit.runtime import building
from lowvit.runtime.model import Model


def multiply_adds(step):
    if isinstance(step, Attention):
        return len(step.q.table) * len(step.k.table) // step.windows * (step.k.width + step.v.width)
    return step.rows * step.weights.numel() if isinstance(step, Linear) else 0


def shortest_times(stepper, count, rounds):
    times = np.zeros((rounds, count))
    for row in times:
        for index in range(count):
            start = time.perf_counter()
            stepper.run(index)
            row[index] = time.perf_counter() - start
    return times.min(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--kernels")
    parser.add_argument("--peak", type=float, help="the processor's G multiply-adds a second, to give shares of")
    args = parser.parse_args()
    for run in args.runs:
        model = lowvit.load(run)
        with evaluating(model):
            program = program_of(model, model.card.preprocessing)
        with tempfile.TemporaryDirectory() as scratch:
            write_contents(contents_of(program, model.card, Memory(program)), folder := Path(scratch))
            compiled = Model(folder, building.runtime(), args.kernels)
        times = shortest_times(Stepper(compiled, probe(model.card, 1)[0]), len(program.steps), args.rounds)
        seconds, work = Counter(), Counter()
        for step, own in zip(program.steps, times, strict=True):
            kind = step.OPERATOR, re.sub(r"\d+\.", "*.", step.name)
            seconds[kind] += own
            work[kind] += multiply_adds(step)
        print(f"{run}: {1e3 * times.sum():.2f} ms in {len(times)} steps, with the {compiled.kernels} kernels")
        for kind, own in seconds.most_common():
            rate = work[kind] / own / 1e9
            speed = f"{rate:5.0f} G multiply-adds a second" + (f", {rate / args.peak:.0%}" if args.peak else "")
            print(f"{1e3 * own:8.2f} ms  {kind[0]:11} {kind[1]:60} {speed if rate else ''}")


if __name__ == "__main__":
    main()
