"""Score the exports of one model on validation photos, beside the float model and ONNX Runtime's dynamic int8.

python benchmarks/score_export.py swin FILE... --photos DIR [--rivals]

A FILE is an ONNX file, a folder of C or a run.
The model is vit, swin, dino or any MODEL. Its float outputs are cached. Choose nothing by these figures: use harm.py.
"""

import argparse
from pathlib import Path

import torch
from export import write_dynamic_int8
from harm import MODELS, compare, float_outputs, run

import lowvit
from lowvit.data.batches import centre_views
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.splits import open_validation
from lowvit.tasks.table import task_of


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--rivals", action="store_true", help="add the float model and its dynamic int8")
    parser.add_argument("--cache", type=Path, default=Path("runs/float-outputs"))
    args = parser.parse_intermixed_args()
    name, data = MODELS.get(args.model, args.model), DataOptions(args.photos)
    model, photos = lowvit.load(name), open_validation(data)
    task = task_of(model.card)
    images, labels = centre_views(relabel(photos, model.card), model.card.preprocessing, data, torch.device("cpu"))
    wanted = float_outputs(model, name, images, args.cache)

    def show(title, found):
        score = task.score(task.measure(found, wanted, labels), model.card)
        others = "".join(f", {key} {score[key]:.3f}" for key in ("top1", "recall10") if key in score)
        print(f"{title}: {compare(task, found, wanted)}{others}", flush=True)

    if args.rivals:
        show("float", wanted)
        stem = args.cache / name.replace("/", "-")
        lowvit.export_onnx(model, stem.with_suffix(".onnx"))
        args.files.insert(0, write_dynamic_int8(stem.with_suffix(".onnx"), stem.with_suffix(".int8.onnx")))
    for path in args.files:
        size = f", {path.stat().st_size / 1e6:.1f} MB" if path.is_file() else ""
        show(path.name + size, run(lowvit.load(path), images))


if __name__ == "__main__":
    main()
