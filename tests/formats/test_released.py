"""Files written by each released format version. They must always open, and are never written again."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import cli, images, summary
from safetensors.torch import load_file

import lowvit
from lowvit import LowvitError
from lowvit.formats.checkpoint import ModelFile, write_file

V1 = Path(__file__).parent / "version1"


@pytest.mark.parametrize("name", ["run/best.safetensors", "packed.safetensors", "model.onnx"])
def test_models_give_their_logits(name):
    model = lowvit.load(V1 / name)
    torch.testing.assert_close(model(images(4, 8)), load_file(V1 / "expected.safetensors")["logits"], atol=1e-3, rtol=0)
    assert model.card.classes == ("blue", "green", "red")


def test_steps_for_each_token_give_their_logits():
    model, expected = lowvit.load(V1 / "by-token.safetensors"), load_file(V1 / "by-token-expected.safetensors")
    torch.testing.assert_close(model(images(4, 8)), expected["logits"], atol=1e-3, rtol=0)


def test_a_run_resumes_on_its_label_store_and_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "moved"))
    assert summary(Path("run"))["step"] == 2
    cli("train --config run/config.yaml --data images --labels labels --out run --resume must")
    assert summary(Path("run"))["step"] == 4
    cli("report run")
    assert "Each kind quantized alone" in Path("run/report.html").read_text()


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    file = ModelFile.read(V1 / "packed.safetensors")
    write_file(tmp_path / "later", file.header | {"version": 3}, file.tensors)
    with pytest.raises(LowvitError, match="Upgrade lowvit"):
        lowvit.load(tmp_path / "later")
