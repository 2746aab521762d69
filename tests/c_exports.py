"""Export tiny models to C, and build them for every set of kernels that can be run or emulated here."""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from lowvit.export.c.folder import write_folder
from lowvit.torch_private import HAS_VNNI

SANITIZED = "CFLAGS=-O1 -Werror -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
_STAND_IN = [  # for a processor without AVX-512 VNNI
    f"FOR_avx512=-mavx2 -mfma -Wno-psabi -isystem {Path(__file__).parent / 'export' / 'simde'}",
    "FOR_lowvit='-D__builtin_cpu_supports(feature)=1'",
]
# Each has settings for make, the programs and files that it needs, and how each set of kernels is started.
BUILDS = {
    "sanitized": (
        [SANITIZED] if HAS_VNNI else [SANITIZED, *_STAND_IN],
        [] if HAS_VNNI else ["/usr/include/simde"],
        {name: ["./run", "-k", name] for name in ("plain", "avx2", "avx512-vnni")},
    ),
    "arm": (
        ["CC=aarch64-linux-gnu-gcc", "CFLAGS=-O2 -Werror", "LDFLAGS=-static"],
        ["aarch64-linux-gnu-gcc", "qemu-aarch64"],
        {
            name: ["qemu-aarch64", "-cpu", cpu, "./run"]
            for name, cpu in (("neon", "cortex-a53"), ("neon-dot", "cortex-a76"))
        },
    ),
}


def export_c(model, folder):
    return write_folder(model, model.card, folder)


def make(folder, *settings):
    done = subprocess.run(["make", *settings], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr


def build(name, folder, shared):
    """Build ./run in ``folder``, with kernels that are compiled once into ``shared``. Returns its commands."""
    settings, needs, commands = BUILDS[name]
    if platform.machine() != "x86_64" or not all(Path(need).exists() or shutil.which(need) for need in needs):
        pytest.skip(f"needs x86-64 and {', '.join(needs)}")
    with FileLock(shared / f"{name}.lock"):
        (kept := shared / name).mkdir(exist_ok=True)
        for compiled in kept.iterdir():
            shutil.copyfile(compiled, folder / "runtime" / compiled.name)
        make(folder, "run", *settings)
        for compiled in folder.glob("runtime/*.o"):
            shutil.copyfile(compiled, kept / compiled.name)
    return commands


def write_ppm(path, size, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, "PPM")
    return pixels


def start(folder, *words):
    return subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True, timeout=60)


def floats_from(folder, kernels, command, *words):
    done = start(folder, *command, *words, "-o", "floats", "image.ppm")
    assert done.returncode == 0 and f"with the {kernels} kernels" in done.stderr, done.stderr
    return np.fromfile(folder / "floats", np.float32)
