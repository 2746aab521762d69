"""How far calibration leaves a model from float, on training photos that it never saw, and which operands do the harm.

python benchmarks/harm.py swin 4 4 --photos DIR [--images 64] [--operands] [calib=thorough ...]

The model is vit, swin, dino, detr or any MODEL. KEY=VALUE are options of lowvit.quantize. Float outputs are cached.
"""

import argparse
import copy
import hashlib
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import lowvit
from lowvit.calibration.pipeline import CalibrationOptions, calibrate
from lowvit.data.batches import centre_views
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.quant.convert import convert_like
from lowvit.quant.layers import quantized_layers
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import set_enabled
from lowvit.tasks.table import task_of

MODELS = {
    "vit": "google/vit-base-patch16-224",
    "swin": "microsoft/swin-tiny-patch4-window7-224",
    "dino": "facebook/dinov2-small",
    "detr": "facebook/detr-resnet-50",
}
HELD_OUT = 64


@torch.no_grad()
def run(model, images):
    parts = [lowvit.outputs(model, chunk) for chunk in images.split(4)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def float_outputs(model, name, images, cache):
    path = cache / f"{hashlib.sha256(name.encode() + images.numpy().tobytes()).hexdigest()[:16]}.safetensors"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        save_file(run(model, images), path)
    return load_file(path)


def compare(task, found, wanted):
    """Means with their standard errors. The logits' cosine is far steadier than KL, which a few photos decide."""
    measures = task.measure(found, wanted, None)
    if "kl" in measures:
        centred = [each["logits"] - each["logits"].mean(1, keepdim=True) for each in (found, wanted)]
        measures["logit_cosine"] = F.cosine_similarity(*centred)
    if "counts" in measures:
        measures["detection_error"] = measures["loss"]
    return ", ".join(
        f"{name} {values.mean():.4f} ± {values.std() / len(values) ** 0.5:.4f}"
        for name in ("kl", "logit_cosine", "cosine", "patch_cosine", "detection_error")
        if (values := measures.get(name)) is not None
    )


def operand_kinds(model):
    kinds = {}
    for name, layer in quantized_layers(model).items():
        role = layer.plan.role
        if role == "mlp":
            role = "fc2" if layer.in_features > layer.out_features else "fc1"
        for operand in layer.plan.specs:
            kind = {"weight": "weights", "input": f"input of {role}"}.get(operand, operand)
            is_edge = role in ("stem", "between", "classifier", "basis") and operand == "input"
            kinds.setdefault("8-bit inputs" if is_edge else kind, []).append(f"{name}.{operand}_quantizer")
    return kinds


def each_kind_alone(model, reference):
    """Models in which one kind of operand is quantized. Refitted weights would make up for the activations."""
    plain = copy.deepcopy(reference)
    convert_like(plain, model)
    plain.load_state_dict({key: value for key, value in model.state_dict().items() if "_quantizer." in key}, False)
    for kind, names in operand_kinds(model).items():
        chosen = model if kind == "weights" else plain
        set_enabled(chosen, False)
        for name in names:
            chosen.get_submodule(name).enabled = True
        yield kind, chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("bits", type=int, nargs=2)
    parser.add_argument("options", nargs="*")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--images", type=int, help="to calibrate on; default: all that are not held out")
    parser.add_argument("--operands", action="store_true", help="also quantize each kind of operand alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path("runs/float-outputs"))
    parser.add_argument("--save", type=Path, help="a file for the calibrated model")
    args = parser.parse_intermixed_args()
    given = {key: yaml.safe_load(value) for key, _, value in (option.partition("=") for option in args.options)}
    of_quant = {field.name for field in fields(QuantOptions)} & given.keys()
    quant = QuantOptions(*args.bits, **{key: given.pop(key) for key in of_quant})

    name, data = MODELS.get(args.model, args.model), DataOptions(args.photos)
    model, photos = lowvit.load(name), open_splits(data)[0]
    task, order = task_of(model.card), np.random.default_rng(0).permutation(len(photos))
    held_out, images = (
        centre_views(photos.subset(picked), model.card.preprocessing, data, torch.device("cpu"))[0]
        for picked in (order[:HELD_OUT], order[HELD_OUT:][: args.images])
    )
    wanted, start = float_outputs(model, name, held_out, args.cache), time.perf_counter()
    reference = calibrate(model, images, quant, CalibrationOptions(**given), args.seed).reference
    label = f"{args.model} W{args.bits[0]}A{args.bits[1]} {args.options} on {len(images)} photos"
    print(f"{label}, {time.perf_counter() - start:.0f} s: {compare(task, run(model, held_out), wanted)}", flush=True)
    if args.save:
        lowvit.save(reference, args.save.with_suffix(".float.safetensors"))
        lowvit.save(model, args.save)
    for kind, alone in each_kind_alone(model, reference) if args.operands else ():
        print(f"  {kind}: {compare(task, run(alone, held_out), wanted)}", flush=True)


if __name__ == "__main__":
    main()
