import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from families import save_family
from helpers import cases, cli, images, same, summary, tiny, weights
from onnxruntime.quantization import QuantType, quantize_dynamic

import lowvit
from lowvit import LowvitError, console, signals
from lowvit.analysis.size import megabytes
from lowvit.calibration.bits.int8 import Int8, Int8Judge
from lowvit.calibration.rounding import curvature
from lowvit.export.onnx.model import open_session
from lowvit.quant.entropy import block_weights, mean_bits
from lowvit.training import new_run


@pytest.fixture(scope="module")
def chosen(tmp_path_factory, model_file, data):
    cli("quantize", model_file, "--data", data, "--out", out := tmp_path_factory.mktemp("quantize"))
    return out


@pytest.fixture
def quantize(tmp_path, model_file, data, capsys):
    def quantize(options="", model=model_file, data=data, status=None):
        capsys.readouterr()
        assert cli("quantize", model, options, "--data", data, "--out", tmp_path / "run") == status
        return capsys.readouterr().out

    return quantize


@pytest.mark.parametrize("format", cases(["", "packed", "onnx", "qdq"], "qdq"))
def test_it_ends_with_the_size_of_the_file_that_its_last_line_writes(quantize, format, data, capsys):
    printed = quantize("--bits 4" + f" --format {format}" * bool(format))
    *_, out = words = printed.rpartition("Next: lowvit ")[2].split()
    assert not cli(*words)
    size = Path(out, "" if format else "weights.bin").stat().st_size
    assert re.search(rf"\nfloat .*\nint8, per channel .*\nlowvit, [34]\.\d\d bits +{megabytes(size)} ", printed)
    assert lowvit.evaluate(out, data)["top1"] > 90


def test_the_chosen_bits_are_in_the_config_and_validation_has_no_say(chosen, quantize, data, tmp_path):
    bits = yaml.safe_load((chosen / "config.yaml").read_text())["bits"]
    assert mean_bits(block_weights(lowvit.load(chosen)).values()) == pytest.approx(bits, abs=0.1) or bits > 7
    other = shutil.copytree(data, tmp_path / "data")
    shutil.rmtree(other / "val/red")
    quantize("--val-images 5", data=other)
    assert same(weights(tmp_path / "run"), weights(chosen)) and summary(tmp_path / "run")["int8"]["images"] == 5


@pytest.mark.parametrize(("owner", "name", "at"), [(curvature, "backpropagate", 4), (Int8Judge, "__call__", 2)])
def test_a_stop_loses_no_finished_work(chosen, quantize, tmp_path, monkeypatch, owner, name, at):
    real, calls = getattr(owner, name), []

    def stopping(*args, **kwargs):
        calls.append(None)
        if len(calls) == at:
            raise signals.Stopped(signal.SIGTERM)
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, stopping)
    with pytest.raises(signals.Stopped, match="Run the same command"):
        quantize()
    printed, trials = quantize(), (chosen / "log-rank0.txt").read_text().count("of what is allowed")
    assert len(calls) == 1 + (4 if owner is curvature else trials) and same(weights(tmp_path / "run"), weights(chosen))
    assert quantize() == printed and not (tmp_path / "run/calibration").exists()
    with pytest.raises(LowvitError, match="other options"):
        quantize("--bits 1.25")


def test_a_stop_amid_a_save_counts_no_image_twice(chosen, quantize, tmp_path, monkeypatch):
    real, saved = curvature._Sums.save, []

    def stopping(self, store, done):
        saved.append(done)
        if done == 4 and saved.count(done) == 3:
            raise signals.Stopped(signal.SIGTERM)
        real(self, store, done)

    monkeypatch.setattr(curvature._Sums, "save", stopping)
    with pytest.raises(signals.Stopped):
        quantize()
    quantize()
    assert same(weights(tmp_path / "run"), weights(chosen))


def test_another_run_is_not_taken_for_its_own(quantize, model_file, data, tmp_path):
    cli("train --bits 4 --epochs 0 --model", model_file, "--data", data, "--out", tmp_path / "run")
    for options, words in ("", "widths were given"), ("--bits 4", "another command"):
        with pytest.raises(LowvitError, match=words):
            quantize(options)


def test_c_is_refused_before_calibration_or_by_default_gives_way_to_packed(quantize, tmp_path, monkeypatch):
    lowvit.save(tiny(classes=(), act_layer="mish"), tmp_path / "mish")
    with monkeypatch.context() as patch, pytest.raises(LowvitError, match="The C export cannot run the operator mish"):
        patch.delattr(new_run, "calibrate")
        quantize("--format c", tmp_path / "mish")
    printed = quantize("--bits 5", tmp_path / "mish")
    assert "The C export cannot run" in printed and "--format packed" in printed
    cli("export", tmp_path / "run", "--out", tmp_path / "m.safetensors")
    assert summary(tmp_path / "run")["scores"]["last"]["cosine"] > 0.99


@pytest.mark.parametrize("family", ["segformer", "detr"])
def test_coded_convolutions_go_to_c_at_the_size_that_was_printed(family, quantize, tmp_path):
    save_family(family, tmp_path / family)
    printed = quantize("--bits 5", tmp_path / family)
    cli("export --format c", tmp_path / "run", "--out", tmp_path / "c")
    assert "--format c" in printed and megabytes((tmp_path / "c/weights.bin").stat().st_size) in printed


def test_a_detector_is_judged_by_its_loss(quantize, tmp_path):
    save_family("yolos", tmp_path / "yolos")
    assert "Boxes found" in quantize("--format packed", tmp_path / "yolos")
    scores = summary(tmp_path / "run")
    assert scores["scores"]["last"]["loss"] < 3 * scores["int8"]["loss"]


def test_a_model_that_is_clearly_behind_int8_exits_with_3(quantize, tmp_path, monkeypatch):
    lowvit.save(tiny(classes=()), tmp_path / "encoder")
    monkeypatch.setattr(Int8Judge, "__call__", lambda *_: 1e-3)
    assert "not as good as int8" in quantize(model=tmp_path / "encoder", status=3)


def test_uniform_widths_give_the_model_that_train_does(quantize, train, tmp_path):
    assert "lowvit, 3.00 bits" in quantize("--wbits 3 --abits 4")
    assert same(weights(tmp_path / "run"), weights(train("--wbits 3 --abits 4 --epochs 0", out="trained")))


def test_a_coded_run_trains_on_at_its_size(train):
    run = train("--bits 3 --epochs 0", out="start")
    before, after = lowvit.load(run), lowvit.load(train(model=run) / "last.safetensors")
    first, second = (each.blocks[0].mlp.fc1 for each in (before, after))
    assert torch.equal(*(layer.weight_quantizer.codes(layer.weight) for layer in (first, second)))
    assert not torch.equal(first.weight, second.weight)
    cli("report", run)


def test_one_bar_counts_every_stage(quantize, monkeypatch):
    made, real = [], console._bar
    monkeypatch.setattr(console, "_bar", lambda *args, **options: made.append(real(*args, **options)) or made[-1])
    quantize()
    (whole,) = (bar for bar in made if bar.bar_format)
    assert whole.desc == "Evaluating" and whole.n == pytest.approx(whole.total, rel=0.01)


@torch.no_grad()
def test_the_simulated_int8_errs_as_onnx_runtimes_does(tmp_path):
    model, x = tiny(embed_dim=48, classes=()).eval(), images(32)
    lowvit.export_onnx(model, tmp_path / "float.onnx")
    # With unsigned weights, no processor saturates. They have a zero point, and so a slightly finer grid.
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", ["MatMul"], True, False, QuantType.QUInt8)
    session = open_session(tmp_path / "int8.onnx")
    real = torch.cat([torch.from_numpy(session.run(["logits"], {"images": one[None].numpy()})[0]) for one in x])
    errors = [(each - model(x)).square().mean().item() for each in (real, lowvit.outputs(Int8(model), x)["logits"])]
    assert errors[1] == pytest.approx(errors[0], rel=0.3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--bits 9", "between 1 and 8"),
        ("--bits 0", "between 1 and 8"),
        ("--bits 4 --wbits 4", "Give one of them"),
        ("--abits 4", "Add --bits or --wbits"),
        ("--format wasm", "packed"),
        ("--val-images 0", "at least 2"),
        ("--exclude haed", "Did you mean head"),
    ],
)
def test_bad_requests_are_refused(quantize, options, words):
    with pytest.raises(LowvitError, match=words):
        quantize(options)


def test_the_report_names_the_mean_bits(quantize, tmp_path):
    quantize("--bits 5")
    cli("report", tmp_path / "run")
    assert re.search(r"W(4\.9\d?|5|5\.0\d)A8\.", (tmp_path / "run/report.html").read_text())


def test_flags_for_the_model_work_in_a_config(quantize, tmp_path):
    (tmp_path / "options.yaml").write_text(json.dumps({"img_size": 24, "bits": 5}))
    quantize(f"--ignore-labels --config {tmp_path / 'options.yaml'}")
    assert lowvit.load(tmp_path / "run").card.preprocessing.size == (24, 24)
