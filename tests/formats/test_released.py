"""Files written by each released format version. They must always open, and are never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, images, summary
from safetensors.torch import load_file

import lowvit
from lowvit import LowvitError
from lowvit.analysis.search import frontier
from lowvit.analysis.search.record import read_record
from lowvit.checkpoint.container import ModelFile, write_file
from lowvit.data.labels.migration import earlier_digest

V1, V2, V3 = (Path(__file__).parent / f"version{number}" for number in (1, 2, 3))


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


def test_an_unfinished_store_of_version_1_is_finished_as_one(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "moved"))
    model = lowvit.load("run/float.safetensors")
    digest = earlier_digest(model, Path("labels"))
    assert digest == "e1f8d672c5aca9afe8f997438593000923bca233772a7e4b2216a7382390ab1f"
    manifest = json.loads(Path("labels/store.json").read_text())
    Path("labels/store.json").write_text(json.dumps(manifest | {"teacher_digest": digest}))
    Path("labels/shard-000.npy").unlink()
    cli("label --teacher run/float.safetensors --data images --crops 2 --out labels")
    made, expected = np.load("labels/shard-000.npy"), np.load(V1 / "labels/shard-000.npy")
    assert made.dtype == expected.dtype and np.array_equal(made[["box", "flip"]], expected[["box", "flip"]])
    np.testing.assert_allclose(made["probabilities"], expected["probabilities"], atol=2e-3)


@pytest.mark.parametrize("name", ["run/best.safetensors", "packed.safetensors"])
def test_models_of_version_2_give_their_logits(name):
    expected = load_file(V2 / "expected.safetensors")["logits"]
    torch.testing.assert_close(lowvit.load(V2 / name)(images(4, 8)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", sorted(path.name for path in V2.glob("families/[!e]*")))
def test_edited_and_transformers_models_of_version_2_give_their_outputs(name):
    expected = {
        k.partition("/")[2]: t
        for k, t in load_file(V2 / "families/expected.safetensors").items()
        if k.startswith(f"{name}/")
    }
    torch.testing.assert_close(
        lowvit.outputs(lowvit.load(V2 / "families" / name), images(2, 32)), expected, atol=0.05, rtol=0
    )


@pytest.mark.parametrize("name", ["qdq.onnx", "qonnx.onnx"])
def test_the_static_onnx_formats_give_their_logits(name):
    model, expected = lowvit.load(V2 / "static" / name), load_file(V2 / "static/expected.safetensors")[name]
    torch.testing.assert_close(model(images(4, 8)), expected, atol=1e-3, rtol=0)
    assert model.card.classes == ("blue", "green", "red")


def test_a_run_and_a_store_of_version_2_go_on_without_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "moved"))
    shutil.copytree(V1 / "images", "images")
    shutil.copy(V1 / "run/float.safetensors", "teacher.safetensors")
    Path("images/train/red/5.png").unlink()
    cli("train --config run/config.yaml --resume must")  # which checks its teacher's digest
    assert summary(Path("run"))["step"] == 4
    written = Path("labels/shard-000.npy").stat().st_mtime_ns
    cli("label --teacher teacher.safetensors --data images --crops 2 --out labels")
    cli("train --model teacher.safetensors --data images --labels labels --epochs 1 --out new")
    assert Path("labels/shard-000.npy").stat().st_mtime_ns == written


def test_a_folder_of_c_builds_its_own_runtime_and_gives_its_logits(tmp_path):
    shutil.unpack_archive(V2 / "c.tar.xz", tmp_path, filter="data")
    model, expected = lowvit.load(tmp_path / "c", trust_code=True), load_file(V1 / "expected.safetensors")["logits"]
    torch.testing.assert_close(model(images(4, 8)), expected, atol=1e-3, rtol=0)
    assert model.card.classes == ("blue", "green", "red")


@pytest.mark.parametrize("name", ["run", "packed.safetensors", "c"])
def test_models_of_version_3_give_their_logits(name):
    expected = load_file(V3 / "expected.safetensors")["logits"]
    torch.testing.assert_close(lowvit.load(V3 / name)(images(4, 8)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["packed.safetensors", "c"])
def test_coded_models_of_version_3_give_their_logits(name):
    expected = load_file(V3 / "coded/expected.safetensors")["logits"]
    torch.testing.assert_close(lowvit.load(V3 / "coded" / name)(images(4)), expected, atol=0.02, rtol=0)


def test_a_searchs_record_of_version_2_gives_its_frontier():
    assert [row[0] for row in frontier.rows(read_record(V3 / "search"))[1] if row[-1] == "chosen"] == ["trial"]


def test_a_run_of_version_3_draws_its_rotation_again_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V3, tmp_path / "moved"))
    found = lowvit.load("run/float.safetensors").forward_features(images(4, 8))
    torch.testing.assert_close(found, load_file("expected.safetensors")["float_features"], atol=1e-4, rtol=0)
    cli("train --config run/config.yaml --resume must")
    assert summary(Path("run"))["step"] == 6 and lowvit.evaluate("c", "images")["images"] == 1


def test_an_earlier_run_is_not_scored_on_its_training_images(tmp_path):
    cli("export", V1 / "run", "--out", tmp_path / "packed.safetensors")
    for model in V1 / "run", tmp_path / "packed.safetensors":
        with pytest.raises(LowvitError, match="trained or calibrated on images"):
            lowvit.evaluate(model, V1 / "images/train")


def test_a_later_version_asks_for_an_upgrade(tmp_path):
    file = ModelFile.read(V1 / "packed.safetensors")
    write_file(tmp_path / "later", file.header | {"version": 4}, file.tensors)
    with pytest.raises(LowvitError, match="Upgrade lowvit"):
        lowvit.load(tmp_path / "later")


def test_a_searchs_record_gives_its_frontier():
    record = read_record(V2 / "search")
    assert record.candidates[0].kind == "int8" and record.exported.bytes == 16850
    assert ("refit", "0.017", "2.23", "0.00", "0.00", "chosen") in frontier.rows(record)[1]
