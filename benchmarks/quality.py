"""Size, speed and quality, all from one file, for lowvit's exports and for each peer.

python benchmarks/quality.py dino FILE... --photos DIR [--peers int8 nncf ...] [--rounds 20]

The model is vit, swin, dino, detr or any MODEL. A FILE is a folder of C or an ONNX file. The peers' files, the float
outputs and the scores are kept in --cache, where plot.py finds them. Choose nothing by these figures: use harm.py.
"""

import argparse
import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import peers
import torch
from harm import MODELS, compare, float_outputs

import lowvit
from lowvit.data.batches import centre_views
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.tasks.table import task_of

PEERS = {
    "float": "ONNX Runtime, float",
    "int8": "ONNX Runtime, int8 per channel",
    "int7": "the same with reduce_range",
    "static": "ONNX Runtime, static int8",
    "nbits": "ONNX Runtime, MatMulNBits",
    "nncf": "OpenVINO, NNCF int8",
}
SHOWN = "top1", "recall10", "abs_rel", "delta1", "miou", "box_ap", "boxes_found", "boxes", "false_boxes"


def peer_file(name, folder, model, calibration):
    path = folder / f"{name}.{'xml' if name == 'nncf' else 'onnx'}"
    if not (source := folder / "float.onnx").exists():
        lowvit.export_onnx(model, source)
    if not path.exists():
        writers = {
            "int8": partial(peers.write_dynamic_int8, reduce_range=False),
            "int7": partial(peers.write_dynamic_int8, reduce_range=True),
            "static": lambda *paths: peers.write_static_int8(*paths, calibration()),
            "nbits": peers.write_nbits,
            "nncf": lambda *paths: peers.write_nncf(*paths, calibration()),
        }
        writers[name](source, path)
    return path


def opened(path, threads):
    """A function from a batch of one image to its outputs, and the file that holds the weights."""
    if path.suffix == ".xml":
        return peers.in_openvino(path, threads), path.with_suffix(".bin")
    if path.suffix == ".onnx":
        return peers.in_onnx_runtime(path, threads), path
    compiled = lowvit.load(path).compiled
    return lambda x: {name: each[None] for name, each in compiled(x[0], threads).items()}, path / "weights.bin"


def score(path, model, images, labels, wanted):
    task, (runner, weights) = task_of(model.card), opened(path, torch.get_num_threads())
    each = [runner(image[None].numpy()) for image in images] if path.stem != "float" else []
    found = {name: torch.from_numpy(np.concatenate([one[name] for one in each])) for name in wanted} if each else wanted
    scores = task.score(task.measure(found, wanted, labels if task.classifies else None), model.card)
    scores = {name: value for name, value in scores.items() if not isinstance(value, list)}
    return scores | {"bytes": weights.stat().st_size, "words": compare(task, found, wanted)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[peer for peer in PEERS if peer != "static"])
    parser.add_argument("--images", type=int, default=300, help="that the static peers calibrate on")
    parser.add_argument("--rounds", type=int, default=20, help="of timing on one thread, or 0")
    parser.add_argument("--cache", type=Path, default=Path("runs/quality"))
    args = parser.parse_intermixed_args()
    name, data = MODELS.get(args.model, args.model), DataOptions(args.photos)
    (folder := args.cache / name.replace("/", "-")).mkdir(parents=True, exist_ok=True)
    model, (training, validation) = lowvit.load(name), open_splits(data)

    def views(photos):
        return centre_views(relabel(photos, model.card), model.card.preprocessing, data, torch.device("cpu"))

    paths = {
        PEERS[p]: peer_file(p, folder, model, lambda: views(training.sample(args.images, 0))[0]) for p in args.peers
    }
    paths |= {str(path): path for path in args.files}
    images, labels = views(validation)
    wanted, kept = float_outputs(model, name, images, folder), folder / "scores.json"
    scores = json.loads(kept.read_text()) if kept.exists() else {}
    for title, path in paths.items():
        stamp = [validation.fingerprint(), (path / "weights.bin" if path.is_dir() else path).stat().st_mtime]
        if scores.get(title, {}).get("stamp") != stamp:
            scores[title] = score(path, model, images, labels, wanted) | {"stamp": stamp}
            kept.write_text(json.dumps(scores, indent=1))
    calls = {title: partial(opened(path, 1)[0], images[:1].numpy()) for title, path in paths.items() if args.rounds}
    times = peers.take_turns(calls, args.rounds)
    print("| File | MB | Quality | ms on one thread (quartiles) |\n" + "|---" * 4 + "|")
    for title in paths:
        own = scores[title]
        quality = ", ".join(filter(None, [own["words"], *(f"{key} {own[key]:.4g}" for key in SHOWN if key in own)]))
        ms = "{1:.1f} ({0:.1f}-{2:.1f})".format(*statistics.quantiles(times[title])) if times else ""
        print(f"| {title} | {own['bytes'] / 1e6:.2f} | {quality} | {ms} |")


if __name__ == "__main__":
    main()
