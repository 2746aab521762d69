"""Time one AdamW step of a float model and of its W4A4 versions, taking turns in one process.

python benchmarks/step.py [--model deit_tiny_patch16_224] [--batch-size N] [VARIANT...]
"""

import argparse
import copy
import ctypes
import platform
import statistics
import threading
import time
from contextlib import nullcontext

import psutil
import torch
from rivals import with_brevitas, with_torchao

import lowvit
from lowvit import devices
from lowvit.quant.blocks import blocks_of
from lowvit.stepping.constraints import ConstraintOptions, Constraints

VARIANTS = (
    "float float-compiled float-onednn float-bf16 lowvit lowvit-exact lowvit-reg lowvit-token lowvit-eager "
    "brevitas brevitas-compiled torchao torchao-compiled"
)
DEVICE = devices.current()


def timed(work, *args):
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    work(*args)
    synchronize()
    return time.perf_counter() - start


class Variant:
    def __init__(self, name, stock, images, labels):
        self.name, self.images, self.labels, self.times, self.overheads = name, images, labels, [], []
        model, family = copy.deepcopy(stock), name.partition("-")[0]
        blocks = blocks_of(model).values()
        if family == "lowvit":
            steps = "token" if name == "lowvit-token" else "auto"
            lowvit.quantize(model, 4, 4, calibration=images[:4], calib="ranges", input_steps=steps)
        elif family != "float":
            {"brevitas": with_brevitas, "torchao": with_torchao}[family](model, 4, images[:4]).to(DEVICE)
        if family == "lowvit" and name != "lowvit-eager":
            lowvit.compile(model, exact_gradients=name == "lowvit-exact")
        elif name.endswith("-compiled"):
            for block in blocks:
                block.compile(dynamic=False)  # with graph breaks allowed
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        self.constraints = Constraints(model, ConstraintOptions(reg=True), steps=1) if name == "lowvit-reg" else None
        if self.constraints:
            self.constraints.begin(0)

    def loss(self):
        with torch.autocast(DEVICE.type, torch.bfloat16) if "bf16" in self.name else devices.mixed_precision(DEVICE):
            return torch.nn.functional.cross_entropy(self.model(self.images), self.labels)

    def step(self):
        # As in the commands. The others have torch's default.
        with devices.quick_float32() if "lowvit" in self.name or "onednn" in self.name else nullcontext():
            plain = timed(lambda: self.loss().backward())
        extra = timed(self.constraints.add_gradients) if self.constraints else 0
        plain += timed(self.optimizer.step) + timed(self.optimizer.zero_grad)
        if self.constraints:
            extra += timed(self.constraints.after_update)
            self.overheads.append(100 * extra / plain)
        return plain + extra

    def saved_mib(self):
        """Bytes kept for the backward pass, apart from parameters."""
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = self.loss()
        loss.backward()
        own = {p.untyped_storage().data_ptr() for p in self.model.parameters()}
        return sum(size for pointer, size in storages.items() if pointer not in own) / 2**20

    def peak_mib(self):
        """The most memory that a step adds to what the process holds between steps."""
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step()
            return (torch.cuda.max_memory_allocated() - before) / 2**20
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # or memory freed by earlier steps would hide the rise
        process, done = psutil.Process(), threading.Event()
        sizes = [process.memory_info().rss]

        def watch():
            while not done.wait(0.005):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch).start()
        self.step()
        done.set()
        return (max(sizes) - sizes[0]) / 2**20


def main(arguments=None):
    """Returns each variant's time over float's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS.split(), help=f"of: {VARIANTS}")
    parser.add_argument("--model", default="deit_tiny_patch16_224")
    parser.add_argument("--batch-size", type=int, default=32 if DEVICE.type == "cpu" else 128)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    stock = lowvit.load(args.model, pretrained=False).to(DEVICE)
    images = torch.randn(args.batch_size, 3, *stock.card.preprocessing.size, device=DEVICE)
    labels = torch.randint(1000, (args.batch_size,), device=DEVICE)
    variants = [Variant(name, stock, images, labels) for name in dict.fromkeys(["float", *args.variants])]
    first = [variant.step() for variant in variants]
    for _ in range(args.rounds):
        for variant in variants:
            variant.times.append(variant.step())
    print(
        f"{args.model}, batch {args.batch_size}, {DEVICE}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    print("| Variant | Median step (ms) | Over float | Range | First step (s) | Saved (MiB) | Peak (MiB) |")
    print("|---" * 7 + "|")
    medians = {}
    for variant, start in zip(variants, first, strict=True):
        ratios = [own / base for own, base in zip(variant.times, variants[0].times, strict=True)]
        medians[variant.name] = statistics.median(ratios)
        print(
            f"| {variant.name} | {1000 * statistics.median(variant.times):.0f} | {medians[variant.name]:.2f} "
            f"| {min(ratios):.2f}-{max(ratios):.2f} | {start:.0f} "
            f"| {variant.saved_mib():.0f} | {variant.peak_mib():.0f} |",
            flush=True,
        )
    for shares in (variant.overheads[1 : args.rounds + 1] for variant in variants if variant.constraints):
        spread = f"{min(shares):.1f}-{max(shares):.1f}"
        print(f"The regulariser and tracking add {statistics.median(shares):.1f}% ({spread}) to their own step.")
    return medians


if __name__ == "__main__":
    main()
