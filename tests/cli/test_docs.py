"""Run what the docs tell users to type, with tiny stand-ins for their model and photos."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, images

import lowvit
from lowvit.cli import demo
from lowvit.cli.main import run

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/training.md", "docs/python.md", "docs/export.md", "docs/analysis.md", "docs/resuming.md"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_snippets_run(page, tmp_path, monkeypatch, data, model_file, quantized_run, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "photos")
    shutil.copy(data / "val/red/2.png", "cat.jpg")
    if page in PAGES[3:]:
        shutil.copytree(quantized_run, "run")
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("lowvit ")]
    for command in commands:
        run([str(model_file) if word.startswith(("google/", "facebook/")) else word for word in command])
    assert capsys.readouterr().out or page == "docs/python.md"
    monkeypatch.setattr(lowvit, "compile", lambda model: model)  # tested on its own
    for snippet in blocks(page, "python"):
        exec(snippet.replace("google/vit-base-patch16-224", str(model_file)), {"batches": [images()]})
    if page == "docs/export.md":
        assert capsys.readouterr().out.strip() == "red"


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_demo_runs_from_end_to_end(tmp_path, monkeypatch, capsys):
    assert demo.SUBSET.stat().st_size < 5e6
    with np.load(demo.SUBSET) as subset:
        np.savez(tmp_path / "few.npz", **{key: subset[key][:64] for key in subset})
    monkeypatch.setattr(demo, "SUBSET", tmp_path / "few.npz")
    monkeypatch.setitem(demo._ARCHITECTURE, "depth", 1)
    cli("demo --out", tmp_path / "my demo")
    assert "calibrated" in capsys.readouterr().out
    assert all(
        (tmp_path / "my demo" / name).exists() for name in ("model.onnx", "model.safetensors", "w4a4/report.html")
    )
