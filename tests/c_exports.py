"""Export tiny models to C, and build them for every set of kernels that can be run or emulated here."""

import dataclasses
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from lowvit.export.c.folder import write_folder
from lowvit.models.card import with_card
from lowvit.torch_private import HAS_VNNI

NAMES = ('"); system("x"); /* \\', "??/ %s%n */\n\x1b[2J\x9b", "猫 é\\0")
SANITIZED = "CFLAGS=-O1 -Werror -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
_STAND_IN = [  # for a processor without AVX-512 VNNI
    f"FOR_avx512=-mavx2 -Wno-psabi -isystem {Path(__file__).parent / 'runtime' / 'simde'}",
    "FOR_kernels='-D__builtin_cpu_supports(feature)=1'",
]


def _emulated(machine, emulator, processors, flags=""):
    commands = {name: [f"qemu-{emulator}", "-cpu", cpu, "./run"] for name, cpu in processors.items()}
    settings = [f"CC={machine}-gcc", f"CFLAGS=-Werror {flags}", "LDFLAGS=-static"]
    return settings, [f"{machine}-gcc", f"qemu-{emulator}"], commands


# Each has settings for make, the programs and files that it needs, and how each set of kernels is started.
BUILDS = {
    "sanitized": (
        [SANITIZED] if HAS_VNNI else [SANITIZED, *_STAND_IN],
        [] if HAS_VNNI else ["/usr/include/simde"],
        {name: ["./run", "-k", name] for name in ("plain", "portable", "avx2", "avx512-vnni")},
    ),
    "arm": _emulated(
        "aarch64-linux-gnu", "aarch64", {"neon": "cortex-a53", "neon-dot": "cortex-a76", "neon-i8mm": "max"}
    ),
    "arm32": _emulated("arm-linux-gnueabihf", "arm", {"portable": "cortex-a7"}, "-mfpu=neon"),
    "risc-v": _emulated("riscv64-linux-gnu", "riscv64", {"portable": "rv64"}),
}


def with_preprocessing(model, **changes):
    how = dataclasses.replace(model.card.preprocessing, **changes)
    return with_card(model, dataclasses.replace(model.card, preprocessing=how))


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
        shutil.copytree(kept, folder / "runtime", copy_function=shutil.copyfile, dirs_exist_ok=True)
        make(folder, "-j2", "run", *settings)
        shutil.copytree(folder / "runtime", kept, ignore=shutil.ignore_patterns("*.[ch]"), dirs_exist_ok=True)
    return commands


def write_ppm(path, size, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, "PPM")
    return pixels


def start(folder, *words):
    return subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True, timeout=300)


def floats_from(folder, kernels, command, *words):
    done = start(folder, *command, *words, "-o", "floats", "image.ppm")
    assert done.returncode == 0 and f"with the {kernels} kernels" in done.stderr, done.stderr
    return np.fromfile(folder / "floats", np.float32)
