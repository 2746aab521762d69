"""The end-to-end check of a device, made small. benchmarks/check_device.py itself takes minutes."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lowvit.cli.commands import demo
from lowvit.compiling import blocks as compiling


@pytest.fixture
def check_device(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import check_device

    with np.load(demo.SUBSET) as subset:
        np.savez(tmp_path / "few.npz", **{key: subset[key][: 1024 if "train" in key else 400] for key in subset})
    monkeypatch.setattr(demo, "SUBSET", tmp_path / "few.npz")
    monkeypatch.setitem(demo._ARCHITECTURE, "depth", 1)
    monkeypatch.setattr(compiling, "_inductor", "eager")
    monkeypatch.setattr(check_device, "STEP_BENCHMARK", "lowvit-eager --rounds 1 --model test_vit --batch-size 2")
    torch._dynamo.reset()
    return check_device


@pytest.mark.long
def test_every_check_passes_here(check_device, capsys):
    assert check_device.main([]) == 0
    assert capsys.readouterr().out.count("| passed |") == 6


def test_a_failure_is_reported_and_the_rest_still_run(check_device, monkeypatch, capsys):
    monkeypatch.setattr(compiling, "obstacle", lambda device: "no compiler")
    assert check_device.main(["gradients", "speed"]) == 1
    output = capsys.readouterr().out
    assert "| gradients | FAILED |" in output and "no compiler" in output and "| speed | passed |" in output
