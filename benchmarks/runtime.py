"""The C export's time and memory at batch 1, beside the int8 of ONNX Runtime, OpenVINO and LiteRT.

python benchmarks/runtime.py RUN... deit_tiny_patch16_224:4:4 [--threads 1 2] [--rounds 30] [--peers dynamic nncf]

A timm name with two widths gets random weights and default calibration. All take turns in one process. Their files are
kept in --cache, and --rounds 0 only makes them. The peer litert needs `pip install litert-torch`.
"""

import argparse
import hashlib
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import peers
import torch
from PIL import Image

import lowvit
from lowvit.export.c.folder import write_folder
from lowvit.models.build import build
from lowvit.models.describing import probe
from lowvit.quant.running import outputs

# Each one's file, and what runs it.
PEERS = {
    "float": ("float.onnx", peers.in_onnx_runtime),
    "dynamic": ("int8.onnx", peers.in_onnx_runtime),
    "static": ("static.onnx", peers.in_onnx_runtime),
    "nncf": ("nncf.xml", peers.in_openvino),
    "litert": ("int8.tflite", peers.in_litert),
}
# What a session adds to a process that has already imported ONNX Runtime.
_PEAK = """
import re, sys, numpy, onnxruntime
kilobytes = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before, options = kilobytes("VmRSS"), onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
session.run(None, {"images": numpy.zeros([1, *session.get_inputs()[0].shape[1:]], "float32")})
print((kilobytes("VmHWM") - before) / 1024)
"""


def quantized(name, kept, **options):
    if Path(name).exists():
        return lowvit.load(name)
    if not kept.exists():
        architecture, *widths = name.split(":")
        torch.manual_seed(0)
        model = lowvit.load(architecture, pretrained=False)
        lowvit.save(lowvit.quantize(model, *map(int, widths), calibration=probe(model.card, 4), **options), kept)
    return lowvit.load(kept)


class Plain(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return tuple(outputs(self.model, images).values())


def write_peer(name, card, folder):
    """From the architecture as published, without the layers that rotations add. Its weights are random."""
    source, target, images = folder / PEERS["float"][0], folder / PEERS[name][0], probe(card, 2)
    writers = {
        "float": lambda: lowvit.export_onnx(build(card).eval(), target),
        "dynamic": lambda: peers.write_dynamic_int8(source, target),
        "static": lambda: peers.write_static_int8(source, target, images),
        "nncf": lambda: peers.write_nncf(source, target, images),
        "litert": lambda: peers.write_litert(Plain(build(card)).eval(), target, images),
    }
    if not target.exists():
        writers[name]()


def folder_for(name, cache):
    return cache / re.sub(r"\W", "-", name)


def peers_of(card, cache, names=("dynamic",)):
    folder = cache / hashlib.sha256(repr(card).encode()).hexdigest()[:12]
    for name in "float", *names:
        write_peer(name, card, folder)
    return folder


def prepare(name, cache, names):
    """The folders of the C export and of its peers."""
    own = folder_for(name, cache)
    model = quantized(name, own.with_suffix(".safetensors"))
    write_folder(model, model.card, own)
    return own, peers_of(model.card, cache, names)


def peak_mebibytes(folder, size):
    """Of ./run. A child's own count of its peak would start from this process's."""
    subprocess.run(["make", "-j2", "run"], cwd=folder, check=True, capture_output=True)
    Image.new("RGB", size[::-1]).save(folder / "black.ppm")
    with subprocess.Popen(["./run", "-n", "100000", "black.ppm"], cwd=folder) as child:
        time.sleep(3)
        status = Path(f"/proc/{child.pid}/status").read_text()
        child.kill()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def compare(name, own, folder, args):
    model, calls = lowvit.load(own), {}
    image, paths = probe(model.card, 1).numpy(), {peer: folder / PEERS[peer][0] for peer in args.peers}
    for threads in args.threads:
        calls |= {(threads, peer): partial(PEERS[peer][1](path, threads), image) for peer, path in paths.items()}
        calls[threads, "c"] = partial(model.compiled, image[0], threads)
    times = peers.take_turns(calls, args.rounds)
    in_ort = [path for path in paths.values() if path.suffix == ".onnx"]
    theirs = min(float(subprocess.check_output([sys.executable, "-c", _PEAK, path])) for path in in_ort)
    sizes = min(path.stat().st_size for path in in_ort) / 1e6, (own / "weights.bin").stat().st_size / 1e6
    peaks = theirs, peak_mebibytes(own, model.card.preprocessing.size)
    for threads in args.threads:
        medians = {kind: statistics.median(each) for (count, kind), each in times.items() if count == threads}
        best = times[threads, min(set(args.peers) - {"float"}, key=medians.get)]
        cells = [f"{name}, {model.compiled.kernels}", threads, *(f"{ms:.1f}" for ms in medians.values())]
        cells += [
            peers.speedup(best, times[threads, "c"]),
            *("{:.1f}, {:.1f}".format(*pair) for pair in (sizes, peaks)),
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--cache", type=Path, default=Path("runs/runtime"))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["float", "dynamic", "static", "nncf"])
    args = parser.parse_args()
    prepared = {name: prepare(name, args.cache, args.peers) for name in args.models}
    columns = [
        "Model",
        "Threads",
        *(f"{peer} (ms)" for peer in args.peers),
        "C",
        "Speed over the best int8 (quartiles)",
    ]
    columns += ["MB: ONNX Runtime, C", "Peak MiB: ONNX Runtime, run"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, folders in prepared.items() if args.rounds else ():
        compare(name, *folders, args)


if __name__ == "__main__":
    main()
