"""Where a C export spends its time, by kind of step, on one thread.

python benchmarks/profile_c.py RUN... [--rounds 20] [--kernels avx2]
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import lowvit
from lowvit.export.c import building
from lowvit.export.c.check import Stepper
from lowvit.export.c.folder import contents_of, write_contents
from lowvit.export.c.fusing import fuse
from lowvit.export.c.memory import Memory
from lowvit.export.c.sources.model import Model
from lowvit.export.c.steps import Attention, Linear
from lowvit.export.c.tracing import trace_steps
from lowvit.models.describing import probe


def multiply_adds(step):
    if isinstance(step, Attention):
        return 2 * len(step.q.table) * len(step.k.table) // step.windows * step.target.width
    return step.rows * step.codes.numel() if isinstance(step, Linear) else 0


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
    args = parser.parse_args()
    for run in args.runs:
        model = lowvit.load(run)
        program = fuse(trace_steps(model, model.card.preprocessing.shape))
        with tempfile.TemporaryDirectory() as scratch:
            write_contents(contents_of(program, model.card, Memory(program)), folder := Path(scratch))
            compiled = Model(folder, building.runtime(), args.kernels)
        times = shortest_times(Stepper(compiled, probe(model.card, 1)[0]), len(program.steps), args.rounds)
        seconds, work = Counter(), Counter()
        for step, own in zip(program.steps, times, strict=True):
            kind = type(step).__name__, re.sub(r"\d+\.", "*.", step.name)
            seconds[kind] += own
            work[kind] += multiply_adds(step)
        print(f"{run}: {1e3 * times.sum():.2f} ms in {len(times)} steps, with the {compiled.kernels} kernels")
        for kind, own in seconds.most_common():
            rate = f"{work[kind] / own / 1e9:5.0f} G multiply-adds a second" * bool(work[kind])
            print(f"{1e3 * own:8.2f} ms  {kind[0]:9} {kind[1]:60} {rate}")


if __name__ == "__main__":
    main()
