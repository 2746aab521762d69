"""The C export's time and memory at batch 1, beside ONNX Runtime's float and dynamic int8 and OpenVINO's NNCF int8.

python benchmarks/runtime.py RUN... deit_tiny_patch16_224:4:4 [--threads 1 2] [--rounds 30]

A timm name with two widths gets random weights and default calibration. All take turns in one process. Their files are
kept in --cache, and --rounds 0 only makes them.
"""

import argparse
import hashlib
import re
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import torch
from peers import in_onnx_runtime, in_openvino, speedup, take_turns, write_dynamic_int8, write_nncf
from PIL import Image

import lowvit
from lowvit.export.c.folder import write_folder
from lowvit.models.build import build
from lowvit.models.describing import probe


def quantized(name, kept, **options):
    if Path(name).exists():
        return lowvit.load(name)
    if not kept.exists():
        architecture, *widths = name.split(":")
        torch.manual_seed(0)
        model = lowvit.load(architecture, pretrained=False)
        lowvit.save(lowvit.quantize(model, *map(int, widths), calibration=probe(model.card, 4), **options), kept)
    return lowvit.load(kept)


def write_peers(card, folder):
    """From the architecture as published, without the layers that rotations add. Its weights are random."""
    stock = build(card).eval()
    lowvit.export_onnx(stock, folder / "float.onnx")
    write_dynamic_int8(folder / "float.onnx", folder / "int8.onnx")
    write_nncf(folder / "float.onnx", folder / "nncf.xml", probe(stock.card, 2))


def folder_for(name, cache):
    return cache / re.sub(r"\W", "-", name)


def peers_of(card, cache):
    folder = cache / hashlib.sha256(repr(card).encode()).hexdigest()[:12]
    if not (folder / "nncf.xml").exists():
        write_peers(card, folder)
    return folder


def prepare(name, cache):
    """The folders of the C export and of its peers."""
    own = folder_for(name, cache)
    model = quantized(name, own.with_suffix(".safetensors"))
    write_folder(model, model.card, own)
    return own, peers_of(model.card, cache)


def peak_mebibytes(folder, size):
    """Of ./run. A child's own count of its peak would start from this process's."""
    subprocess.run(["make", "-j2", "run"], cwd=folder, check=True, capture_output=True)
    Image.new("RGB", size[::-1]).save(folder / "black.ppm")
    with subprocess.Popen(["./run", "-n", "100000", "black.ppm"], cwd=folder) as child:
        time.sleep(3)
        status = Path(f"/proc/{child.pid}/status").read_text()
        child.kill()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def compare(name, own, peers, thread_counts, rounds):
    model, calls = lowvit.load(own), {}
    image = probe(model.card, 1).numpy()
    for threads in thread_counts:
        calls[threads, "float"] = partial(in_onnx_runtime(peers / "float.onnx", threads), image)
        calls[threads, "int8"] = partial(in_onnx_runtime(peers / "int8.onnx", threads), image)
        calls[threads, "nncf"] = partial(in_openvino(peers / "nncf.xml", threads), image)
        calls[threads, "c"] = partial(model.compiled, image[0], threads)
    times = take_turns(calls, rounds)
    sizes = [path.stat().st_size / 1e6 for path in (peers / "float.onnx", peers / "int8.onnx", own / "weights.bin")]
    peak = peak_mebibytes(own, model.card.preprocessing.size)
    for threads in thread_counts:
        medians = {kind: statistics.median(each) for (count, kind), each in times.items() if count == threads}
        best = times[threads, min("int8", "nncf", key=medians.get)]
        cells = [f"{name}, {model.compiled.kernels}", threads, *(f"{ms:.1f}" for ms in medians.values())]
        cells += [speedup(other, times[threads, "c"]) for other in (best, times[thread_counts[0], "c"])]
        cells += [", ".join(f"{size:.1f}" for size in sizes), f"{peak:.1f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--cache", type=Path, default=Path("runs/runtime"))
    args = parser.parse_args()
    prepared = {name: prepare(name, args.cache) for name in args.models}
    columns = ["Model", "Threads", "Float ms", "Dynamic int8", "NNCF int8", "C", "Speed over the best int8 (quartiles)"]
    columns += ["Over C's first row", "MB: float, int8, C", "Peak MiB of run"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, folders in prepared.items() if args.rounds else ():
        compare(name, *folders, args.threads, args.rounds)


if __name__ == "__main__":
    main()
