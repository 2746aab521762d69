import copy

import pytest
import torch
from helpers import images, quantized, summary

import lowvit
from lowvit.stepping.stepper import Stepper

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_compiled_gradients_match_eager_ones():
    model, x = quantized().cuda().train(), images(4).cuda()
    found = [
        torch.autograd.grad(m(x).square().sum(), list(m.parameters()))
        for m in (model, lowvit.compile(copy.deepcopy(model)))
    ]
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-2)


def test_a_step_never_waits_for_the_device(train, labels, monkeypatch):
    real = Stepper.__call__

    def strict(self, step, batch):
        torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")  # those compile, and capture the graph
        try:
            return real(self, step, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "__call__", strict)
    assert summary(train("--wbits 4 --abits 4 --compile --labels", labels))["scores"]["last"]["top1"] > 90


def test_a_model_on_the_gpu_exports(tmp_path):
    model = quantized(8, 8)
    lowvit.export_onnx(copy.deepcopy(model).cuda(), tmp_path / "m.onnx")
    torch.testing.assert_close(lowvit.load(tmp_path / "m.onnx")(images()), model(images()), atol=0.05, rtol=0)
