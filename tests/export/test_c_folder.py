"""The exported folder, as its users meet it."""

import ctypes
import dataclasses
import json
import os
import re
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from c_exports import NAMES, build, export_c, make, start, write_ppm
from helpers import SIDE, cli, images, quantized, tiny
from PIL import Image

import lowvit
from lowvit import LowvitError
from lowvit.data.decode import decode
from lowvit.errors import FellShort
from lowvit.models.card import Normalize, with_card
from lowvit.models.pixels import centre
from lowvit.runtime import building
from lowvit.runtime.model import pointer

HEADER, PIXELS = f"P6\n{SIDE} {SIDE}\n255\n".encode(), bytes(range(256)) * 3


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c") / "a folder's $name"
    export_c(quantized(model=tiny(classes=NAMES)), folder)
    (folder / "image.ppm").write_bytes(HEADER + PIXELS)
    return folder


@pytest.fixture(scope="module")
def built(exported, shared, tmp_path_factory):
    folder = shutil.copytree(exported, tmp_path_factory.mktemp("built") / "c")
    build("sanitized", folder, shared)
    return folder


def run(folder, *words):
    return start(folder, "./run", "-k", "avx2", *words)


def test_the_commands_take_the_folder(quantized_run, data, tmp_path, capsys):
    cli("export --format c", quantized_run, "--out", tmp_path / "c")
    assert not list(tmp_path.rglob("*.*o")), "it must build afresh on another machine"
    found = []
    for model in quantized_run, tmp_path / "c":
        capsys.readouterr()
        cli("eval --json", model, "--data", data)
        cli("predict --json --top 1", model, data / "val/red/2.png")
        score, (answer,) = map(json.loads, capsys.readouterr().out.splitlines())
        found.append((score["top1"], answer["predictions"][0]["class"]))
    assert found[0] == found[1]
    cli("label --crops 1 --teacher", tmp_path / "c", "--data", data, "--out", tmp_path / "labels")
    with pytest.raises(LowvitError, match="is a C export, which can only be run"):
        cli("export", tmp_path / "c", "--out", tmp_path / "model.onnx")


def test_only_an_earlier_export_is_replaced_and_other_files_stay(quantized_run, exported, tmp_path):
    out = shutil.copytree(exported, tmp_path / "c")
    assert lowvit.load(out).card.classes == NAMES
    cli("export --format c", quantized_run, "--out", out)
    assert (out / "image.ppm").exists() and lowvit.load(out)(images(2)).shape == (2, 3)
    for name in "run.c", "Makefile", "model.py", "runtime/operators/rows.h", "weights.bin", "card.json":
        (out / name).write_bytes(edited := (exported / name).read_bytes() + b"\n")
        with pytest.raises(LowvitError, match=f"{name} was changed after lowvit wrote it"):
            cli("export --format c", quantized_run, "--out", out)
        assert (out / name).read_bytes() == edited
        shutil.copy(exported / name, out / name)
    (out / "card.json").write_text("{}")
    for taken in out, out / "image.ppm", tmp_path:
        with pytest.raises(LowvitError, match="is not a C export"):
            cli("export --format c", quantized_run, "--out", taken)
    with pytest.raises(LowvitError, match="a folder with --format c"):
        cli("export", quantized_run, "--out", tmp_path / "new")


def test_without_a_compiler_it_is_written_unchecked(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(FellShort, match="unchecked: no-such-compiler was not found"):
        export_c(quantized(), tmp_path)
    with pytest.raises(LowvitError, match="needs no-such-compiler"):
        lowvit.load(tmp_path)
    monkeypatch.delenv("CC")
    assert lowvit.load(tmp_path)(images(1)).shape == (1, 3)


def test_make_and_model_py_need_no_lowvit(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / exported.name)
    pixels = write_ppm(folder / "photo.ppm", (SIDE, SIDE))
    best = NAMES[lowvit.load(folder).compiled(pixels)["logits"].argmax()]
    make(folder, "THREADS=0", "CFLAGS=-O0")
    without = (
        "import runpy, sys; sys.modules.update(torch=None, lowvit=None); runpy.run_path('model.py', None, '__main__')"
    )
    assert start(folder, sys.executable, "-c", without, "photo.ppm").stdout == f"{best!r}\n"
    assert start(tmp_path, folder / "run", folder / "photo.ppm").returncode == 0
    assert "1 if built without threads" in start(folder, "./run", "-t", 2, "photo.ppm").stderr


@pytest.mark.parametrize("crop_pct", [0.8, 1.15, 1.5])
@pytest.mark.parametrize(("mode", "size"), [("center", (41, 29)), ("center", (30, 77)), ("squash", (41, 29))])
def test_model_py_gives_lowvits_pixels(mode, size, crop_pct, exported, tmp_path):
    how = dataclasses.replace(tiny().card.preprocessing, crop_pct=crop_pct, crop_mode=mode, interpolation="bicubic")
    (tmp_path / "card.json").write_text(json.dumps({"preprocessing": dataclasses.asdict(how)}))
    pixels_of, rng = runpy.run_path(exported / "model.py")["pixels_of"], np.random.default_rng(0)
    for pixels in (
        rng.integers(0, 2**16, size, np.uint16),
        *(rng.integers(0, 256, (*size, n), np.uint8) for n in (2, 3, 4)),
    ):
        Image.fromarray(pixels).save(path := tmp_path / "photo.png")
        assert abs(pixels_of(path, tmp_path) - centre(decode(path), how).astype(int)).max() <= 1


def test_model_py_replaces_only_its_own_ppm(exported, tmp_path):
    own = runpy.run_path(exported / "model.py")["write_ppm"]
    pixels = write_ppm(photo := tmp_path / "photo.ppm", (SIDE, SIDE))
    for written in ~pixels, pixels:
        own(out := tmp_path / "out.ppm", written)
        np.testing.assert_array_equal(decode(out), written)
    out.write_bytes(out.read_bytes()[:-1] + b"?")
    for path in photo, out:
        with pytest.raises(ValueError, match="not replaced"):
            own(path, pixels)


def test_run_finds_its_weights_through_path_and_links(built, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/linked").symlink_to(built / "run")
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), str(built), os.environ["PATH"]]))
    for name in "run", "linked", "bin/linked":
        assert start(tmp_path, name, "-k", "avx2", built / "image.ppm").stdout == run(built, "image.ppm").stdout != ""


def test_flags_from_the_environment_neither_slow_it_nor_change_its_bits(exported, tmp_path, monkeypatch):
    folder = shutil.copytree(exported, tmp_path / "c")
    monkeypatch.setenv("CFLAGS", "-I/opt/include")
    assert all(" -O2 -I/opt/include " in line for line in start(folder, "make", "-n").stdout.splitlines())
    for flag in "-ffast-math", "-Ofast", "-ffinite-math-only":
        assert "without -ffast-math" in start(folder, "make", f"CFLAGS={flag}", "runtime/kernels/avx2.o").stderr
    assert (
        "without -ffast-math"
        in start(folder, "cc", "-funsafe-math-optimizations", "-c", "runtime/kernels/plain.c").stderr
    )


def test_the_headers_of_two_models_clash(exported, tmp_path):
    export_c(quantized(model=tiny(seed=1)), tmp_path / "other")
    for second, clashes in (exported, False), (tmp_path / "other", True):
        (tmp_path / "both.c").write_text(f'#include "{exported}/model.h"\n#include "{second}/model.h"\n')
        assert ("MODEL_HEIGHT" in start(tmp_path, "cc", "-c", "both.c").stderr) == clashes


@pytest.mark.skipif(not shutil.which("x86_64-w64-mingw32-gcc"), reason="needs MinGW")
def test_with_mingw_no_vector_needs_an_aligned_stack(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "c")
    make(folder, "CC=x86_64-w64-mingw32-gcc", "runtime/kernels/avx2.o")
    moves = re.findall(
        r"vmov(a|u|dqa|dqu)\w* +%ymm\d+,\S*\(%r[sb]p", start(folder, "objdump", "-d", "runtime/kernels/avx2.o").stdout
    )
    assert set(moves) == {"u", "dqu"}
    assert "UNALIGNED_MOVES" in start(folder, "x86_64-w64-mingw32-gcc", "-mavx2", "-E", "runtime/kernels/avx2.c").stderr


def test_pixels_give_the_same_as_their_floats_on_a_wide_image(tmp_path):
    model = tiny(img_size=(8, 16))
    how = dataclasses.replace(model.card.preprocessing, size=(8, 16), mean=(0.1, 0.5, 0.8), std=(0.2, 0.3, 0.4))
    pixels = torch.from_numpy(write_ppm(tmp_path / "image.ppm", (8, 16)))[None]
    floats = Normalize(how)(pixels)
    lowvit.quantize(
        with_card(model, dataclasses.replace(model.card, preprocessing=how)),
        4,
        4,
        calibration=floats.expand(4, -1, -1, -1),
        calib="ranges",
    )
    compiled = export_c(model, tmp_path / "c")
    np.testing.assert_array_equal(compiled(pixels[0].numpy())["logits"], compiled(floats[0].numpy())["logits"])


def test_the_manuals_example_gives_the_logits(exported, tmp_path):
    example, _ = re.findall(r"```c\n(.*?)```", (Path(__file__).parents[2] / "docs/c.md").read_text(), re.S)
    folder = shutil.copytree(exported, tmp_path / "c")
    (folder / "example.c").write_text(example)
    assert not start(
        folder, "cc", "-shared", "-fPIC", "example.c", "model.c", building.runtime(), "-o", "own.so"
    ).stderr
    compiled, logits = lowvit.load(folder).compiled, np.zeros(3, np.float32)
    pixels, weights = write_ppm(folder / "image.ppm", (31, 40)), compiled.weights
    assert not ctypes.CDLL(str(folder / "own.so")).classify(
        pointer(weights), ctypes.c_size_t(len(weights)), pointer(pixels), 40, 31, pointer(logits)
    )
    np.testing.assert_array_equal(logits, compiled.photo(pixels)["logits"])


def test_calls_run_at_once(exported):
    compiled, batch = lowvit.load(exported).compiled, images(64).numpy()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda image: compiled(image, 2), batch))
    np.testing.assert_equal(together, [compiled(image) for image in batch])


def test_names_stay_text(built):
    shown = {line.split("%  ", 1)[1] for line in run(built, "image.ppm").stdout.splitlines()}
    assert shown == {NAMES[0], "??/ %s%n */\\x0a\\x1b[2J\\x9b", NAMES[2]}


@pytest.mark.parametrize("task", ["classes", "labels"])
def test_run_prints_the_probabilities_of_the_task(task, tmp_path, shared):
    model = quantized()
    compiled = export_c(with_card(model, dataclasses.replace(model.card, task=task)), tmp_path)
    logits = torch.from_numpy(compiled(write_ppm(tmp_path / "image.ppm", (SIDE, SIDE)))["logits"])
    build("sanitized", tmp_path, shared)
    shares = (logits.softmax(0) if task == "classes" else logits.sigmoid()).tolist()
    expected = [f"{share:6.1%}  {name}" for share, name in sorted(zip(shares, model.card.classes, strict=True))]
    assert run(tmp_path, "image.ppm").stdout.splitlines() == expected[::-1]


def test_a_ppm_may_have_comments_and_any_spaces(built):
    (built / "spaced.ppm").write_bytes(f"P6 # by GIMP\r\n#\n{SIDE}\t\t{SIDE}\n# 1 2\n255\n".encode() + PIXELS + b"\n")
    assert run(built, "spaced.ppm").stdout == run(built, "image.ppm").stdout != ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a binary PPM"),
        (b"P3\n16 16\n255\n0 0 0", "not a binary PPM"),
        (b"P6\n16 16\n65535\n" + 2 * PIXELS, "8-bit colours"),
        (b"P6\n-16 16\n255\n" + PIXELS, "not a binary PPM"),
        (b"P6\n99999999999999999999999 16\n255\n", "not a binary PPM"),
        (b"P6\n#", "not a binary PPM"),
        (b"P6\n8 32\n255\n" + PIXELS, "is 8 x 32 pixels, and the model takes 16 x 16"),
        (HEADER + PIXELS[1:], "cut short"),
    ],
    ids=range(8),
)
def test_a_bad_ppm_gives_one_line(content, message, built):
    (built / "bad.ppm").write_bytes(content)
    done = run(built, "bad.ppm")
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Usage"),
        ("image.ppm -t", "Usage"),
        ("image.ppm image.ppm", "Usage"),
        ("-t 0 image.ppm", "whole number"),
        ("-t 65 image.ppm", "1 to 64 threads"),
        ("-k neon image.ppm", "no kernels of that name"),
        ("-w runtime image.ppm", "not a file"),
        ("-w absent image.ppm", "Could not read absent"),
        ("-o runtime image.ppm", "Could not write runtime"),
        ("-o weights.bin image.ppm", "not replaced"),
        ("absent.ppm", "Could not read absent.ppm"),
    ],
)
def test_bad_arguments(words, message, built):
    done = run(built, *words.split())
    assert done.returncode == 1 and message in done.stderr and not done.stdout


def test_wrong_cut_and_damaged_weights(built, tmp_path):
    export_c(quantized(model=tiny(seed=1)), other := tmp_path / "other")
    good, theirs = (built / "weights.bin").read_bytes(), (other / "weights.bin").read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 128]) + good[at + 1 :] for at in (0, len(good) // 2, len(good) - 1)]
    for content in theirs, good[:-1], good + b"\0", good[64:128] + good[:64] + good[128:], *flipped:
        (built / "bad.bin").write_bytes(content)
        done = run(built, "-w", "bad.bin", "image.ppm")
        assert done.returncode == 1 and "belong to another model" in done.stderr
    (other / "weights.bin").write_bytes(good)
    with pytest.raises(LowvitError, match="belong to another model"):
        lowvit.load(other)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weights.bin", "", "cut short"),
        ("weights.bin", None, "weights.bin"),
        ("card.json", '{"lowvit_c_version": 3}', "Upgrade lowvit"),
        ("card.json", '{"lowvit_c_version": 1, "arch', "Could not read"),
    ],
)
def test_a_damaged_folder_is_named(name, content, message, exported, tmp_path):
    path = shutil.copytree(exported, tmp_path / "c") / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(LowvitError, match=message):
        lowvit.load(tmp_path / "c")


def test_bad_calls_give_a_status(exported):
    model = lowvit.load(exported)
    compiled, image, floats = model.compiled, images(1).numpy(), np.zeros(3, np.float32)
    c, workspace = compiled.library, compiled.workspace(2)

    def message(handle=compiled.handle, start=0, short=0, threads=2):
        size = ctypes.c_size_t(len(workspace) - short)
        arrays = pointer(image), pointer(floats), None if start is None else pointer(workspace[start:])
        return c.lowvit_message(c.lowvit_run_floats(handle, *arrays, size, threads)).decode()

    assert "too short" in message(short=1) and "too short" in message(threads=3)
    assert "NULL" in message(start=None) and "not opened" in message((ctypes.c_void_p * 4)())
    assert "1 to 64" in message(threads=0) and not floats.any()
    for bad in np.nan, -np.inf:
        image[0, 2, -1, -1] = bad
        assert "not finite" in message() and not floats.any()
    image[:] = images(1)
    assert message(start=1, short=1, threads=1) == "No error." and np.array_equal(floats, model(images(1))[0])
    for wrong, cause in (images(1, 8), "shape"), (images(1)[0], "batch"), (images(1) / 0, "not finite"):
        with pytest.raises(LowvitError, match=cause):
            model(wrong)
