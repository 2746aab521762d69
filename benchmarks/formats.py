"""The three ONNX formats in the runtimes that they are for.

python benchmarks/formats.py score RUN... --data DIR       each format that holds a classifier's run, beside the run
python benchmarks/formats.py speed RUN... NAME:4:4         the QDQ file in OpenVINO, beside NNCF's int8

A timm name with two widths gets random weights, calibrated with --target qdq. Files are kept in --cache.
"""

import argparse
import os
import statistics
from functools import partial
from pathlib import Path

import runtime
import torch
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

import lowvit
from lowvit.data.batches import centre_views
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_validation
from lowvit.export.onnx import openvino
from lowvit.models.describing import probe
from lowvit.quant.convert import plan_of
from lowvit.quant.targets import unsupported

IN_QONNX, BATCH = 200, 25  # images. qonnx takes seconds for a batch of any size.
os.environ["SANITIZE_QUANT_TENSORS"] = "0"  # a search for annotations that these files lack


def in_openvino(path):
    compiled = openvino.compiled(path.read_bytes())
    return lambda images: torch.from_numpy(compiled(images.numpy())[0])


def in_qonnx(path):
    graph = ModelWrapper(str(path))
    return lambda images: torch.from_numpy(execute_onnx(graph, {"images": images.numpy()})["logits"])


RUNTIMES = {
    "onnx": {"ONNX Runtime": lowvit.load, "OpenVINO": in_openvino},
    "qdq": {"ONNX Runtime": lowvit.load, "OpenVINO": in_openvino},
    "qonnx": {"lowvit": lowvit.load, "qonnx": in_qonnx},
}


@torch.no_grad()
def score(name, args):
    model, data = lowvit.load(name), DataOptions(args.data)
    photos = relabel(open_validation(data), model.card)
    images, labels = centre_views(photos, model.card.preprocessing, data, torch.device("cpu"))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    images, labels = images[order], labels[order]

    def classes(runner, count):
        return torch.cat([runner(batch).argmax(1) for batch in images[:count].split(BATCH)])

    own = classes(model, len(images))
    for format in args.formats:
        if format != "onnx" and unsupported(plan_of(model), format):
            continue
        path = args.cache / f"{format}.onnx"
        lowvit.export_onnx(model, path, format=format, batch_size=BATCH if format == "qonnx" else None)
        for runner, opener in RUNTIMES[format].items():
            found = classes(opener(path), IN_QONNX if runner == "qonnx" else len(images))
            pairs = (own, labels), (found, labels), (found, own)
            shares = [f"{100 * (a[: len(found)] == b[: len(found)]).float().mean():.2f}" for a, b in pairs]
            print("|", " | ".join([name, format, runner, str(len(found)), *shares]), "|", flush=True)


def speed(name, args):
    own = runtime.folder_for(name, args.cache)
    model = runtime.quantized(name, own.with_suffix(".qdq.safetensors"), target="qdq")
    if not (path := own.with_suffix(".qdq.onnx")).exists():
        lowvit.export_onnx(model, path, format="qdq", batch_size=1)
    image, peers = probe(model.card, 1).numpy(), runtime.peers_of(model.card, args.cache)
    paths = {"qdq": path, "nncf": peers / "nncf.xml"}
    calls = {kind: partial(runtime.in_openvino(file, 1), image) for kind, file in paths.items()}
    times = runtime.take_turns(calls, args.rounds)
    cells = [name, openvino.float_layers(openvino.compiled(path.read_bytes()))]
    cells += [*(f"{statistics.median(each):.1f}" for each in times.values()), runtime.speedup(*times.values())]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


COLUMNS = {
    score: ["Run", "Format", "Runtime", "Images", "Top-1: run", "File", "Same class (%)"],
    speed: ["Model", "Layers in float", "QDQ ms", "NNCF ms", "Time over NNCF's (quartiles)"],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["score", "speed"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--formats", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--cache", type=Path, default=Path("runs/runtime"))
    args = parser.parse_args()
    measure = score if args.measure == "score" else speed
    print("|", " | ".join(COLUMNS[measure]), "|\n" + "|---" * len(COLUMNS[measure]) + "|")
    for name in args.models:
        measure(name, args)


if __name__ == "__main__":
    main()
