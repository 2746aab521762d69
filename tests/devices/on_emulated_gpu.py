"""Tests that run on the emulated device. test_emulated_gpu.py starts them in a process of their own."""

import json
import shutil

import emulated_gpu
import pytest
import torch
from helpers import cli, images, quantized, same, summary, tiny, weights

import lowvit
from lowvit.stepping.stepper import Stepper
from lowvit.training import defaults

DEVICE = emulated_gpu.install()


def test_the_device_keeps_cudas_rules():
    x = torch.ones(3, device=DEVICE)
    for wrong in (lambda: x + torch.ones(3), lambda: torch.zeros(()).add_(x.sum()), lambda: torch.ones(3)[x.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            wrong()
    for waits in (
        x.sum().item,
        x.cpu,
        x.nonzero,
        lambda: x[x > 0],
        lambda: x[torch.arange(2)],
        lambda: x.new_tensor([1]),
    ):
        with emulated_gpu.recording_waits() as found:
            waits()
        assert found
    with emulated_gpu.recording_waits() as found:
        (x * torch.tensor(2.0) + torch.ones(3).to(DEVICE, non_blocking=True)).sum()
    assert not found


@pytest.mark.parametrize(
    "options",
    [
        "--wbits 4 --abits 4 --input-steps token --reg --clip-grad 1 --drop-path 0.2 --calib thorough --calib-steps 2",
        "--wbits 3 --abits 3 --learn-widths head --settle-widths-at 1 --scale-step-grads --grad-accum-steps 2",
        "--wbits 1 --abits 2 --freeze-above 0.01 --freeze-from 0 --softmax plain --labels {labels}",
        "--wbits 4 --opt sgd --lr 0.001 --exclude head --teacher {teacher} --preview-every 16",
        "--seed 1",
    ],
)
def test_a_step_keeps_to_the_device_and_never_waits_for_it(train, labels, model_file, monkeypatch, options):
    real, waits = Stepper.__call__, {}

    def watched(self, step, batch):
        with emulated_gpu.recording_waits() as waits[step]:
            result = real(self, step, batch)
        assert result.device == DEVICE
        if step + 1 == self.constraints.settle_step:  # a search that runs once
            del waits[step]
        return result

    monkeypatch.setattr(Stepper, "__call__", watched)
    assert (
        summary(train(options.format(labels=labels, teacher=model_file), *["--calib-images 8"] * ("bits" in options)))[
            "step"
        ]
        == 6
    )
    assert len(waits) >= 5 and [place for places in waits.values() for place in places] == []


def test_a_stopped_run_resumes_on_the_device(train, monkeypatch):
    options, real = (
        "--wbits 3 --abits 3 --calib ranges --calib-images 8 --freeze-above 0.01 --resume auto",
        Stepper.__call__,
    )
    whole = train(options, out="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "__call__", lambda self, step, batch: 1 / 0 if step == 3 else real(self, step, batch))
        train(options)
    assert same(weights(train(options) / "last.safetensors"), weights(whole / "last.safetensors"))


@pytest.mark.parametrize("options", ["", "--bits 4 --abits 4"])
def test_bits_are_placed_on_the_device(model_file, data, tmp_path, options):
    cli("quantize", model_file, options, "--calib-images 8 --val-images 8 --data", data, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["scores"]["last"]["kl"] < 0.02


def test_a_small_device_takes_the_same_batch_in_more_passes(train, monkeypatch, model_file, caplog):
    model = lowvit.load(model_file).to(DEVICE)
    fixed = 11 * sum(p.nbytes for p in model.parameters())
    for_three = 1.4 * (defaults.saved_bytes(model, 4) - defaults.saved_bytes(model, 1))
    whole = weights(train("--opt sgd --lr 0.01", out="whole") / "last.safetensors")
    assert "passes" not in caplog.text
    monkeypatch.setattr(emulated_gpu.settings, "memory", (fixed + for_three) / 0.85)
    torch.testing.assert_close(weights(train("--opt sgd --lr 0.01") / "last.safetensors"), whole)
    assert "each batch in 4 passes" in caplog.text and "has no bf16" in caplog.text


def test_the_other_commands_run_on_the_device(quantized_run, data, tmp_path, capsys):
    run = shutil.copytree(quantized_run, tmp_path / "run")
    cli("analyze", run, "--images 4 --data", data, "--write-config", tmp_path / "widths.yaml")
    cli("export", run, "--out", tmp_path / "m.onnx")
    for model in run, tmp_path / "m.onnx":
        capsys.readouterr()
        cli("eval --json", model, "--data", data)
        assert json.loads(capsys.readouterr().out)["top1"] == summary(run)["scores"]["best"]["top1"]
        cli("predict --top 1", model, data / "val/green/1.png")
        assert "green" in capsys.readouterr().out.split()


@pytest.mark.parametrize("model", [{}, {"architecture": "swin_tiny_patch4_window7_224"}])
def test_python_quantizes_and_saves_a_model_that_is_on_the_device(tmp_path, model):
    expected = quantized(8, 8, model=tiny(**model), calib="quick")(images())
    on_device = quantized(8, 8, model=tiny(**model).to(DEVICE), calib="quick")
    assert {tensor.device for tensor in on_device.state_dict().values()} == {DEVICE}
    for packed in False, True:
        (tmp_path / "m").unlink(missing_ok=True)
        lowvit.save(on_device, tmp_path / "m", packed=packed)
        torch.testing.assert_close(lowvit.load(tmp_path / "m")(images()), expected, atol=0.1, rtol=0)
