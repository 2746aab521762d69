import copy

import pytest
import torch
from helpers import images, quantized, tiny
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import lowvit
from lowvit.quant import compiling, formulas


def _gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


def test_inductor_gives_the_eager_gradients():
    model = quantized(offsets="all", input_steps="token").train()
    compiled = lowvit.compile(copy.deepcopy(model))
    assert compiled.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(_gradients(compiled, images(4)), _gradients(model, images(4)), atol=2e-3, rtol=1e-3)


def test_the_quick_gelu_is_as_exact_as_float32():
    x = torch.linspace(-30, 30, 20001)
    exact = x.double().requires_grad_()
    value = torch.nn.functional.gelu(exact)
    value.sum().backward()
    torch.testing.assert_close(formulas.gelu(x), value.float(), atol=2e-6, rtol=0)
    torch.testing.assert_close(formulas.gelu_backward(torch.ones_like(x), x), exact.grad.float(), atol=2e-6, rtol=0)


def test_inductor_takes_the_quick_gelu_for_lowvit_alone():
    def operators():
        return make_fx(lambda x: torch.nn.functional.gelu(x), select_decomp_table())(torch.ones(3)).code

    with formulas.quick_gelu():
        assert "erf" not in operators()
    assert "erf" in operators()


@pytest.fixture
def counter(monkeypatch):
    torch._dynamo.reset()
    counting = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(compiling, "_inductor", counting)
    return counting


def test_blocks_share_one_graph_whatever_their_drop_path(counter):
    model = lowvit.compile(quantized(model=tiny(depth=4, drop_path_rate=0.3)).train())
    for _ in range(2):
        model(images(4)).sum().backward()
    assert counter.frame_count == 1


def test_a_short_batch_is_not_compiled_again(counter):
    model = quantized().train()
    compiled = lowvit.compile(copy.deepcopy(model))
    compiled(images(4))
    torch.testing.assert_close(_gradients(compiled, images(3)), _gradients(model, images(3)), atol=2e-3, rtol=1e-3)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"architecture": "swin_tiny_patch4_window7_224"}, {}),
        ({"architecture": "sret_t", "side": 32, "width": 8}, {}),
        ({}, {"learn_widths": "head", "softmax": "plain"}),
        ({}, {"wbits": 1, "abits": 1}),
    ],
)
def test_no_block_breaks_its_graph(counter, model, options):
    model = lowvit.compile(quantized(model=tiny(**model), **options).train())
    model(images(2, model.card.preprocessing.size[0])).sum().backward()
    assert counter.frame_count and all(parameter.grad is not None for parameter in model.parameters())


def test_without_a_compiler_it_says_so_and_runs(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = quantized()
    expected = model(images(2))
    assert torch.equal(lowvit.compile(model)(images(2)), expected)
    assert "Running eagerly" in caplog.text
