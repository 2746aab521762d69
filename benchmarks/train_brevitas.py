"""Train a Brevitas model on what `lowvit train` gets by default: its batches, teacher, loss and schedule.

python benchmarks/train_brevitas.py --model MODEL --data DIR --bits 4 --epochs 1 --lr 1e-4 --out RUN
"""

import argparse
import copy
import math
import time
from pathlib import Path

import torch
from rivals import with_brevitas

import lowvit
from lowvit import devices, files
from lowvit.calibration.pipeline import CalibrationOptions
from lowvit.data.batches import Reader, TrainingBatches, centre_batches
from lowvit.data.crops import CropOptions
from lowvit.data.order import Order
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.splits import open_splits
from lowvit.devices import keep_freed_memory
from lowvit.quant.options import QuantOptions
from lowvit.stepping.constraints import ConstraintOptions, Constraints
from lowvit.stepping.objective import Objective
from lowvit.stepping.optimizer import OptimizerOptions, build_optimizer, parameter_groups
from lowvit.stepping.schedule import Schedule, ScheduleOptions, epoch_steps
from lowvit.stepping.stepper import Stepper
from lowvit.tasks.classes import Classes
from lowvit.training import defaults
from lowvit.training.evaluation import evaluate

CPU = torch.device("cpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"model": str, "data": Path, "bits": int, "epochs": int, "lr": float, "out": Path}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    keep_freed_memory()
    teacher, data = lowvit.load(args.model).to(devices.current()), DataOptions(args.data)
    preprocessing, batch = teacher.card.preprocessing, defaults.batch_size(teacher, 1)
    training, validation = (relabel(images, teacher.card) for images in open_splits(data))
    count = CalibrationOptions().images(QuantOptions(args.bits, args.bits), Classes(), math.prod(preprocessing.size))
    sample = torch.cat([x for x, _ in centre_batches(training.sample(count, args.seed), preprocessing, data, CPU)])
    student = with_brevitas(copy.deepcopy(teacher), args.bits, sample)
    scores = {"reference": evaluate(teacher, validation, data, CPU), "start": evaluate(student, validation, data, CPU)}

    schedule = Schedule(ScheduleOptions(args.epochs), args.lr, epoch_steps(len(training), batch), args.seed)
    options = OptimizerOptions(lr=args.lr)
    optimizer = build_optimizer(parameter_groups(student, options, []), options)
    objective = Objective(student.train(), teacher, teacher, Classes(), 1.0, 1.0).to(devices.current())
    idle = Constraints(student, ConstraintOptions(), schedule.steps)  # it finds no lowvit quantizer to act on
    stepper = Stepper(objective, optimizer, schedule, idle, None, None, 1, args.seed)
    order = Order(len(training), batch, args.seed)
    batches = TrainingBatches(
        Reader(training, data), order, CropOptions().for_images(training, preprocessing.size), preprocessing
    )
    start = time.perf_counter()
    for step in range(schedule.steps):
        stepper(step, batches(step))
    summary = {"step": schedule.steps, "steps": schedule.steps, "seconds": time.perf_counter() - start}
    scores["last"] = evaluate(student, validation, data, CPU)
    files.write_json(args.out / "summary.json", summary | {"scores": scores})


if __name__ == "__main__":
    main()
