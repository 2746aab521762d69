import threading

import pytest
import torch
from helpers import images, quantized, tiny

from lowvit import ops
from lowvit.ops.portable import Portable
from lowvit.ops.reference import Reference


def _results(model):
    output = model(images(4))
    return output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("options", [{}, {"offsets": "all", "input_steps": "token"}, {"softmax": "plain"}])
def test_each_back_end_gives_the_references_outputs_and_gradients(options):
    model = quantized(model=tiny(), **options).train()
    for parameter in model.parameters():  # calibration leaves some weights on the very edge of their range
        parameter.data *= 1 + 1e-3 * torch.randn_like(parameter)
    with ops.using(Reference()):
        expected = _results(model)
    with ops.using(Portable()):
        torch.testing.assert_close(_results(model), expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(_results(model), expected, atol=1e-4, rtol=1e-3)


def test_a_back_end_is_swapped_for_one_thread_alone():
    class Counting(Reference):
        calls = 0

        def qlinear(self, layer, x):
            self.calls += 1
            return super().qlinear(layer, x)

    model = quantized()
    with ops.using(counting := Counting()):
        (other := threading.Thread(target=model, args=[images(1)])).start()
        other.join()
        assert counting.calls == 0
        model(images(1))
    model(images(1))
    assert counting.calls == 10
