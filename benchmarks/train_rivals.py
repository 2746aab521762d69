"""Train a Brevitas or torchao model for a given time, on the batches, teacher, loss and schedule of `lowvit train`.

python benchmarks/train_rivals.py brevitas RUN --model MODEL --data DIR --val-data DIR --lr 1e-5 --minutes 30

RUN is lowvit's, from MODEL and with equal widths for weights and activations. It gives those, and the image size.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
from rivals import with_brevitas, with_torchao

import lowvit
from lowvit import devices
from lowvit.data.batches import Reader, TrainingBatches, centre_views
from lowvit.data.crops import CropOptions
from lowvit.data.order import Order
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.stepping.constraints import ConstraintOptions, Constraints
from lowvit.stepping.objective import Objective
from lowvit.stepping.optimizer import OptimizerOptions, build_optimizer, parameter_groups
from lowvit.stepping.schedule import Schedule, ScheduleOptions
from lowvit.stepping.stepper import Stepper
from lowvit.tasks.table import task_of
from lowvit.training import defaults
from lowvit.training.evaluation import evaluate
from lowvit.training.source_model import nominal_widths

TOOLS = {"brevitas": with_brevitas, "torchao": with_torchao}
CALIBRATION_IMAGES = 64
CPU = torch.device("cpu")


class ByTheClock(Schedule):
    """The rate follows the share of the time that has passed."""

    def __init__(self, lr, seconds):
        super().__init__(ScheduleOptions(epochs=1), lr, 1000, 0)
        self.start, self.seconds = time.perf_counter(), seconds

    def passed(self):
        return (time.perf_counter() - self.start) / self.seconds

    def rate(self, step):
        return super().rate(int(self.steps * self.passed()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tool", choices=TOOLS)
    parser.add_argument("run", type=Path)
    for name, kind in {"model": str, "data": Path, "val-data": Path, "lr": float, "minutes": float}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()
    devices.keep_freed_memory()
    ours, data = lowvit.load(args.run), DataOptions(args.data, val_data=args.val_data, workers=0)
    view, task = ours.card.preprocessing, task_of(ours.card)
    teacher = lowvit.load(args.model, img_size=view.size).eval()  # lowvit's rotations are not the rival's
    training, validation = (relabel(images, teacher.card) for images in open_splits(data))
    sample = centre_views(training.sample(CALIBRATION_IMAGES, 0), view, data, CPU)[0]
    student = TOOLS[args.tool](copy.deepcopy(teacher), nominal_widths(ours)[0], sample)

    def report(title):
        print(f"{args.tool}, {title}: {task.in_words(evaluate(student, validation, data, CPU, teacher, task))}")

    report("calibrated")
    options, batch = OptimizerOptions(lr=args.lr), defaults.batch_size(teacher, 1, CPU)
    optimizer = build_optimizer(parameter_groups(student, options, []), options)
    objective = Objective(student.train(), teacher, teacher, task, 1.0, float(task.classifies))
    cropper = CropOptions().for_images(training, view.size, keeps_detail=True)
    batches = TrainingBatches(Reader(training, data), Order(len(training), batch, 0), cropper, view)
    schedule, step = ByTheClock(args.lr, 60 * args.minutes), 0
    stepper = Stepper(objective, optimizer, schedule, Constraints(student, ConstraintOptions(), 0), 0)
    while schedule.passed() < 1:
        stepper(step, batches(step))
        step += 1
    report(f"after {step * batch} images at {args.lr}")


if __name__ == "__main__":
    main()
