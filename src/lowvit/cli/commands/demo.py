from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image

from lowvit import files
from lowvit.checkpoint.container import write_checkpoint
from lowvit.cli.config import OUTPUT, Config
from lowvit.cli.demo_gains import print_accuracy, print_speed
from lowvit.cli.main import run
from lowvit.cli.next_command import print_next
from lowvit.console import as_argument, command_line
from lowvit.errors import FellShort, LowvitError, printable
from lowvit.models.build import build
from lowvit.models.card import Card, Preprocessing

SUBSET = Path(__file__).parents[1] / "fashion" / "subset.npz"
START = "start.safetensors"
_ARCHITECTURE = {"img_size": 28, "patch_size": 7, "embed_dim": 96, "depth": 4, "num_heads": 3, "num_classes": 10}
_STEPS = {
    "Train a small float ViT. Its weights are random, so it starts near chance": f"train --model @{START} "
    "--data @images --out @float --epochs 4 --lr 1e-3 --warmup-epochs 1",
    "Quantize it, to the fewest bits that are as good as int8": "quantize @float --data @images --val-images 2000 "
    "--out @quantized",
    "Export C": "export @quantized --format c --out @c",
    "Store the float model's predictions": "label --teacher @float --data @images --crops 2 --out @labels",
    "Go down to 2-bit weights and 1-bit activations, and train on those predictions": "train --model @float "
    "--data @images --labels @labels --wbits 2 --abits 1 --epochs 2 --out @w2a1",
    "Find where the bits hurt": "analyze @w2a1 --data @images --images 64",
    "Write the report": "report @w2a1",
    "Export a packed file": "export @w2a1 --out @model.safetensors",
    "Export an ONNX model": "export @w2a1 --out @model.onnx",
    "Score the ONNX model": "eval @model.onnx --data @images --reference @float",
}


def write_inputs(out: Path) -> None:
    with np.load(SUBSET) as subset:
        classes = tuple(subset["classes"].tolist())
        for split in "train", "val":
            for number, (image, label) in enumerate(zip(subset[split], subset[f"{split}_labels"], strict=True)):
                folder = out / "images" / split / classes[label]
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{number}.png")
    torch.manual_seed(0)
    card = Card("vit_tiny_patch16_224", Preprocessing((28, 28), (0.5,) * 3, (0.5,) * 3), classes, args=_ARCHITECTURE)
    write_checkpoint(out / START, build(card), card)


def command(*, out: Annotated[Path, OUTPUT] = Path("lowvit-demo"), config: Config = None) -> None:
    """Train, quantize and export a small ViT on Fashion-MNIST, showing each command and what was gained.

    Example: lowvit demo --out demo

    Args:
        out: A new folder for the images, runs and exports.
    """
    if not files.is_vacant(out):
        raise LowvitError(f"{out} already holds files. Choose a new or empty folder for --out.")
    print("The images are part of Fashion-MNIST (Zalando Research, MIT licence).")
    write_inputs(out)
    for title, line in _STEPS.items():
        words = [out / word[1:] if word.startswith("@") else word for word in line.split()]
        print(f"\n# {title}\n$ {command_line(*words)}", flush=True)
        try:
            run([as_argument(word) for word in words])
        except FellShort as shortfall:  # without a C compiler, the other steps are still worth seeing
            print(printable(str(shortfall)))
    print("\n# What was gained")
    print_accuracy(out / "quantized", out / "w2a1")
    print()
    print_speed(out / "float", out / "c")
    print(printable(f"\nOpen {out / 'w2a1' / 'report.html'} in a browser."))
    print_next("quantize", "MODEL", "--data", "DIR", "--out", "RUN")
