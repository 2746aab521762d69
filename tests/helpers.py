"""Tiny models and folders, so that tests need no network and run in moments."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image

import lowvit
from lowvit.calibration.pipeline import CalibrationOptions, calibrate
from lowvit.cli.main import run
from lowvit.models.build import build
from lowvit.models.card import Card, Preprocessing
from lowvit.quant.options import QuantOptions

CLASSES = ("blue", "green", "red")
SIDE = 16


def tiny(architecture="vit_tiny_patch16_224", side=SIDE, classes=CLASSES, seed=0, **args):
    """A model whose weights are large enough for each part to matter."""
    if architecture.startswith(("vit", "deit")):
        args = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2} | args
    elif architecture.startswith("swin"):
        args = {"patch_size": 2, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4} | args
    torch.manual_seed(seed)
    preprocessing = Preprocessing((side, side), (0.5,) * 3, (0.25,) * 3)
    model = build(
        Card(architecture, preprocessing, classes, args={"img_size": side, "num_classes": len(classes)} | args)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(
                torch.randn_like(parameter) * (parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2) / 2
            )
    return model


def cases(names, long):
    """For parametrize. Those in ``long`` run only with `pytest -m long`."""
    assert set(long.split()) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.long] * (name in long.split())) for name in names]


def images(count=16, side=SIDE, seed=1):
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(seed))


def quantized(wbits=4, abits=4, model=None, **options):
    model = tiny() if model is None else model
    batch = images(8, model.card.preprocessing.size[0])
    return lowvit.quantize(model, wbits, abits, calibration=batch, **{"calib": "ranges"} | options)


def coded(bits=4, model=None, **options):
    model = tiny() if model is None else model
    return lowvit.quantize(model, bits=bits, calibration=images(32, model.card.preprocessing.size[0]), **options)


def rotated(model, x):
    """The float model after every transform that folds into its weights."""
    return calibrate(copy.deepcopy(model), x, QuantOptions(wbits=8), CalibrationOptions()).reference


def write_images(folder, count, classes=CLASSES, seed=0):
    """Noisy pictures in which one colour channel, the class, is brighter."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(0, 160, (20, 24, 3), dtype=np.uint8)
        pixels[..., 2 - number % 3] += 90
        path = folder / (classes[number % 3] if classes else "") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def cli(*words):
    """Run a command. Strings are split at spaces, and anything else is one argument. Returns its status."""
    return run([part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])])


def weights(path):
    return lowvit.load(path).state_dict()


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def summary(run_folder):
    return json.loads((run_folder / "summary.json").read_text())
