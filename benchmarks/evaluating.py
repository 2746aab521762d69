"""Time evaluation in torch, not compiled: a float model, its W4A4 version and that one's packed file, taking turns.

python benchmarks/evaluating.py [--model deit_tiny_patch16_224] [--batch-size 32]
"""

import argparse
import copy
import statistics
import tempfile
from pathlib import Path

import torch
from step import DEVICE, timed

import lowvit


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="deit_tiny_patch16_224")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    models = {"float": lowvit.load(args.model, pretrained=False).to(DEVICE)}
    images = torch.randn(args.batch_size, *models["float"].card.preprocessing.shape, device=DEVICE)
    models["W4A4"] = lowvit.quantize(copy.deepcopy(models["float"]), 4, 4, calibration=images[:4], calib="ranges")
    with tempfile.TemporaryDirectory() as scratch:
        lowvit.save(models["W4A4"], path := Path(scratch, "packed.safetensors"), packed=True)
        models["packed"] = lowvit.load(path).to(DEVICE)
    with torch.no_grad():
        rounds = [{name: timed(model, images) for name, model in models.items()} for _ in range(args.rounds + 1)][1:]
    for name in models:
        low, middle, high = statistics.quantiles(times[name] / times["float"] for times in rounds)
        milliseconds = 1000 * statistics.median(times[name] for times in rounds)
        print(f"{name}: {milliseconds:.0f} ms, {middle:.2f} of float (quartiles {low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
