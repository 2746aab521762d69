"""A C export is data: opening it runs nothing of its own, and no content can make the runtime misbehave."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from c_exports import export_c
from helpers import cli, images, quantized, tiny

import lowvit
from lowvit import LowvitError
from lowvit.export.c.weights import fletcher
from lowvit.runtime import building

FORMATS = Path(__file__).parents[1] / "formats"


def plant(folder, witness):
    (folder / "Makefile").write_text(f"$(shell touch {witness})\n%:\n\ttouch {witness}\n")
    (folder / "model.py").write_text(f"open({str(witness)!r}, 'w')")
    for name in "model.c", "model.h", "runtime/lowvit.c", "libmodel.so":
        (folder / name).write_text("#error\n")


def test_nothing_in_the_folder_runs(tmp_path, data, monkeypatch):
    compiled = export_c(quantized(), folder := tmp_path / "c")
    plant(folder, tmp_path / "ran")
    monkeypatch.chdir(folder)
    np.testing.assert_array_equal(lowvit.load(".")(images(1))[0], compiled(images(1)[0].numpy())["logits"])
    cli("eval . --trust-code --data", data)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line",
    ["predict C image.png", "eval C --data DATA", "label --teacher C --data DATA --out L", "export C --out m.onnx"]
    + [f"train --model {models} --data DATA --out R" for models in ("C", "MODEL --teacher C")]
    + ["eval MODEL --reference C --data DATA"],
)
def test_a_folder_of_version_1_needs_trust(line, tmp_path, data, model_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(FORMATS / "version2/c.tar.xz", filter="data")
    plant(Path("c"), tmp_path / "ran")
    Path("c/config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(LowvitError, match="--trust-code"):
        cli(*({"C": "c", "DATA": data, "MODEL": model_file}.get(word, word) for word in line.split()))
    assert not Path("ran").exists()


def test_the_git_settings_of_a_working_folder_run_nothing(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("1")
    for line in "init", "add file", "-c user.name=a -c user.email=a@example.org commit -m first":
        subprocess.run(["git", *line.split()], check=True, capture_output=True)
    for name in "core.fsmonitor", "filter.own.clean":
        subprocess.run(["git", "config", name, "touch ran; cat"], check=True)
    Path(".gitattributes").write_text("* filter=own")
    Path("file").write_text("2")
    recorded = json.loads((train("--epochs 0") / "environment.json").read_text())
    assert recorded["git"]["working folder"]["changed"] == [" M file"] and not Path("ran").exists()


def test_one_library_serves_all_models_whatever_the_environment(tmp_path, monkeypatch):
    library, commands = building.runtime(), []
    for name, value in {"CFLAGS": "-O0 -ffast-math", "MAKEFLAGS": "CFLAGS=-O0", "THREADS": "0"}.items():
        monkeypatch.setenv(name, value)
    assert export_c(quantized(model=tiny(depth=1)), tmp_path / "c").library._name == str(library)

    def dry_run(words, real=subprocess.run, **settings):
        commands.extend(real([*words, "-n"], **settings).stdout.splitlines())
        return subprocess.CompletedProcess(words, 1, "", "")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", dry_run)
    with pytest.raises(LowvitError, match="did not compile"):
        building.runtime()
    assert {flag for line in commands for flag in re.findall(r"-O\w+|-ffast-math|-pthread", line)} == {
        "-O2",
        "-pthread",
    }


def test_a_forged_file_is_refused(tmp_path):
    export_c(quantized(), tmp_path)
    words = np.fromfile(tmp_path / "weights.bin", "<u4")
    words[21] -= 128  # the bytes that the steps share
    words[12:16] = np.frombuffer(fletcher(words[16:].tobytes()), "<u4")
    words.tofile(tmp_path / "weights.bin")
    with pytest.raises(LowvitError, match="cannot run safely"):
        lowvit.load(tmp_path)
