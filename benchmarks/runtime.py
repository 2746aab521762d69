"""The C export's time and memory at batch 1, beside ONNX Runtime's float and dynamic int8 and OpenVINO's NNCF int8.

python benchmarks/runtime.py RUN... deit_tiny_patch16_224:4:4 [--threads 1 2] [--rounds 30]

A timm name with two widths gets random weights and default calibration. All take turns in one process. Their files are
kept in --cache, and --rounds 0 only makes them.
"""

import argparse
import hashlib
import os
import re
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # which turn their telemetry off

import nncf
import onnxruntime as ort
import openvino as ov
import torch
from export import write_dynamic_int8
from PIL import Image

import lowvit
from lowvit.export.c.folder import write_folder
from lowvit.export.onnx.model import open_session
from lowvit.models.build import build
from lowvit.models.describing import probe

CORE = ov.Core()  # cores that end out of order leave signals a freed stack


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
    images, graph = probe(stock.card, 2).numpy()[:, None], CORE.read_model(folder / "float.onnx")
    graph.reshape(list(images[0].shape))
    graph = nncf.quantize(graph, nncf.Dataset(list(images)), model_type=nncf.ModelType.TRANSFORMER, subset_size=2)
    ov.save_model(graph, folder / "nncf.xml", compress_to_fp16=False)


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


def in_onnx_runtime(path, image, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whichever runs next
    return partial(open_session(path, options).run, None, {"images": image})


def in_openvino(path, image, threads):
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    return partial(CORE.compile_model(path, "CPU", settings).create_infer_request().infer, image)


def take_turns(calls, rounds):
    """Each is timed on its second call in a row, with warm caches and woken threads."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
    return times


def peak_mebibytes(folder, size):
    """Of ./run. A child's own count of its peak would start from this process's."""
    subprocess.run(["make", "-j2", "run"], cwd=folder, check=True, capture_output=True)
    Image.new("RGB", size[::-1]).save(folder / "black.ppm")
    with subprocess.Popen(["./run", "-n", "100000", "black.ppm"], cwd=folder) as child:
        time.sleep(1)
        status = Path(f"/proc/{child.pid}/status").read_text()
        child.kill()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def speedup(slower, faster):
    low, middle, high = statistics.quantiles(a / b for a, b in zip(slower, faster, strict=True))
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def compare(name, own, peers, thread_counts, rounds):
    model, calls = lowvit.load(own), {}
    image = probe(model.card, 1).numpy()
    for threads in thread_counts:
        calls[threads, "float"] = in_onnx_runtime(peers / "float.onnx", image, threads)
        calls[threads, "int8"] = in_onnx_runtime(peers / "int8.onnx", image, threads)
        calls[threads, "nncf"] = in_openvino(peers / "nncf.xml", image, threads)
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
