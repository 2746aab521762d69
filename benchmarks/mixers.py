"""What mixers add to the time of an ONNX file at W4A4, on one image. Both files have a step for each token.

python benchmarks/mixers.py MODEL [--rounds 40]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import lowvit
from lowvit.export.exporters import quiet_session


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=40)
    args, sessions = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for mix in True, False:
            model, path = lowvit.load(args.model), Path(scratch, f"{mix}.onnx")
            images = torch.randn(2, *model.card.preprocessing.shape)
            lowvit.quantize(model, 4, 4, calibration=images, calib="ranges", mix=mix, input_steps="token")
            lowvit.export_onnx(model, path)
            sessions.append(quiet_session(path))

    def seconds(session):
        start = time.perf_counter()
        session.run(None, {"images": images[:1].numpy()})
        return time.perf_counter() - start

    print("Timing.", flush=True)
    ratios = [seconds(sessions[0]) / seconds(sessions[1]) for _ in range(args.rounds + 5)][5:]
    low, middle, high = statistics.quantiles(ratios)
    print(f"With mixers over without: {middle:.2f} (quartiles {low:.2f}-{high:.2f})")


if __name__ == "__main__":
    main()
