"""The exported folder, as its users meet it."""

import ctypes
import dataclasses
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from c_exports import build, export_c, make, start, write_ppm
from helpers import SIDE, cli, images, quantized, tiny

import lowvit
from lowvit import LowvitError
from lowvit.export.c.sources.model import pixels_of, pointer
from lowvit.models.card import Normalize, with_card
from lowvit.models.pixels import centre

NAMES = ('"); system("x"); /* \\', "??/ %s%n */\n\x1b[2J\x9b", "猫 é\\0")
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
    (out / "card.json").write_text("{}")
    for taken in out, out / "image.ppm", tmp_path:
        with pytest.raises(LowvitError, match="is not a C export"):
            cli("export --format c", quantized_run, "--out", taken)
    with pytest.raises(LowvitError, match="a folder with --format c"):
        cli("export", quantized_run, "--out", tmp_path / "new")


def test_without_a_compiler_it_is_written_unchecked(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    export_c(quantized(), tmp_path)
    assert "is unchecked: no-such-compiler was not found" in caplog.text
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


@pytest.mark.parametrize(("mode", "size"), [("center", (41, 29)), ("center", (30, 77)), ("squash", (41, 29))])
def test_model_py_crops_as_lowvit_does(mode, size, tmp_path):
    how = dataclasses.replace(tiny().card.preprocessing, crop_pct=0.8, crop_mode=mode, interpolation="bicubic")
    (tmp_path / "card.json").write_text(json.dumps({"preprocessing": dataclasses.asdict(how)}))
    pixels = write_ppm(tmp_path / "photo.ppm", size)
    assert abs(pixels_of(tmp_path / "photo.ppm", tmp_path) - centre(pixels, how).astype(int)).mean() < 0.5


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
    (example,) = re.findall(r"```c\n(.*?)```", (Path(__file__).parents[2] / "docs/c.md").read_text(), re.S)
    folder = shutil.copytree(exported, tmp_path / "c")
    (folder / "model.c").write_text((folder / "model.c").read_text() + example)
    compiled, logits = lowvit.load(folder).compiled, np.zeros(3, np.float32)
    pixels, weights = write_ppm(folder / "image.ppm", (SIDE, SIDE)), compiled.weights
    assert not compiled.library.classify(
        pointer(weights), ctypes.c_size_t(len(weights)), pointer(pixels), pointer(logits)
    )
    np.testing.assert_array_equal(logits, compiled(pixels)["logits"])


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
        ("model.c", "static", "did not compile"),
        ("model.c", "", "model_network"),
        ("model.h", None, "model.h"),
        ("weights.bin", None, "weights.bin"),
        ("card.json", '{"lowvit_c_version": 2}', "Upgrade lowvit"),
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
    assert "NULL" in message(start=None) and "not opened" in message((ctypes.c_void_p * 3)())
    assert "1 to 64" in message(threads=0) and not floats.any()
    assert message(start=1, short=1, threads=1) == "No error." and np.array_equal(floats, model(images(1))[0])
    for wrong, cause in (images(1, 8), "shape"), (images(1)[0], "batch"), (images(1) / 0, "not finite"):
        with pytest.raises(LowvitError, match=cause):
            model(wrong)
