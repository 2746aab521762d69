"""File sizes, and ONNX Runtime's latency at batch 1 beside the float export and its dynamic int8 quantization.

python benchmarks/export.py deit_tiny_patch16_224    # random weights, quantized here
python benchmarks/export.py RUN                      # a quantized run
"""

import argparse
import copy
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peers import write_dynamic_int8

import lowvit
from lowvit.export.exporters import quiet_session
from lowvit.export.onnx.check import INTEGER_KERNELS, optimised_operators


def write_files(name, folder):
    is_run = Path(name).is_dir()
    stock = lowvit.load(Path(name, "float.safetensors")) if is_run else lowvit.load(name, pretrained=False)
    images = torch.randn(4, 3, *stock.card.preprocessing.size)
    lowvit.export_onnx(stock, folder / "float.onnx")
    write_dynamic_int8(folder / "float.onnx", folder / "dynamic-int8.onnx")
    for bits in [None] if is_run else [4, 2]:
        model = lowvit.quantize(copy.deepcopy(stock), bits, bits, calibration=images, calib="ranges") if bits else None
        stem = f"w{bits}a{bits}" if bits else "run"
        lowvit.export_onnx(model or lowvit.load(name), folder / f"{stem}.onnx")
        lowvit.save(model or lowvit.load(name), folder / f"{stem}.safetensors", packed=True)
    return images[:1].numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        image = write_files(args.model, folder)
        sessions = {path: quiet_session(path) for path in sorted(folder.glob("*.onnx"))}
        times = {path: [] for path in sessions}
        for _ in range(args.rounds):
            for path, session in sessions.items():
                start = time.perf_counter()
                session.run(None, {"images": image})
                times[path].append(time.perf_counter() - start)
        print("| File | MB | Median ms | Speed over float | Quartiles | Integer kernels |\n" + "|---" * 6 + "|")
        for path, own in times.items():
            low, middle, high = statistics.quantiles(
                a / b for a, b in zip(times[folder / "float.onnx"], own, strict=True)
            )
            operators = optimised_operators(path.read_bytes())
            kernels = sum(operators[name] for name in (*INTEGER_KERNELS, "DynamicQuantizeMatMul"))
            cells = f"{1e3 * statistics.median(own):.1f} | {middle:.2f} | {low:.2f}-{high:.2f} | {kernels}"
            print(f"| {path.name} | {path.stat().st_size / 1e6:.2f} | {cells} |")
        for path in sorted(folder.glob("*.safetensors")):
            print(f"| {path.name} | {path.stat().st_size / 1e6:.2f} | | | | |")


if __name__ == "__main__":
    main()
