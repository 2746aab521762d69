import copy
import sys

import pytest
import timm
import torch
from families import save_family
from helpers import images, quantized, same, summary, tiny
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils.checkpoint import checkpoint

import lowvit
from lowvit import LowvitError, torch_private
from lowvit.compiling import blocks as compiling
from lowvit.compiling import quick_gelu
from lowvit.compiling.check import Checked, CheckResults, differences
from lowvit.ops.cpu import products as integer_products
from lowvit.quant.blocks import blocks_of
from lowvit.quant.mixing import Mixer, Mixing


def _gradients(model, x):
    torch.manual_seed(0)  # for dropout
    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))


@pytest.mark.long
def test_inductor_gives_the_eager_gradients():
    model = quantized(model=tiny(proj_drop_rate=0.1), offsets="all", input_steps="token").train()
    compiled = lowvit.compile(copy.deepcopy(model), exact_gradients=True)
    assert compiled.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(_gradients(compiled, images(4)), _gradients(model, images(4)), atol=2e-3, rtol=1e-3)


def _saved_bytes(block, x):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x)
    return sum(sizes.values())


@pytest.mark.skipif(not integer_products.IS_FAST, reason="this processor has no fast integer products")
def test_inductor_rounds_gradients_a_little_and_saves_less_than_float():
    model = quantized(model=tiny(embed_dim=64, drop_path_rate=0.5)).train()
    rounding, x = lowvit.compile(copy.deepcopy(model)), torch.randn(64, 17, 64, requires_grad=True)
    compiling._unify_drop_paths(list(model.blocks), x.device)
    found, exact = (_gradients(each.blocks[1], x) for each in (rounding, model))
    assert all(map(torch.equal, found, _gradients(rounding.blocks[1], x))), "the first step's check drew numbers"
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True) if b.numel() > 1000]
    assert len(errors) == 4 and all(0.001 < error < 0.05 for error in errors)
    assert _saved_bytes(rounding.blocks[1], x) < 0.6 * _saved_bytes(tiny(embed_dim=64).train().blocks[1], x)


def test_the_quick_gelu_is_as_exact_as_float32():
    x = torch.linspace(-30, 30, 20001)
    exact = x.double().requires_grad_()
    value = torch.nn.functional.gelu(exact)
    value.sum().backward()
    torch.testing.assert_close(quick_gelu.gelu(x), value.float(), atol=2e-6, rtol=0)
    torch.testing.assert_close(quick_gelu.gelu_backward(torch.ones_like(x), x), exact.grad.float(), atol=2e-6, rtol=0)


def test_inductor_takes_the_quick_gelu_for_lowvit_alone():
    def operators():
        return make_fx(lambda x: torch.nn.functional.gelu(x), select_decomp_table())(torch.ones(3)).code

    with quick_gelu.quick_gelu():
        assert "erf" not in operators()
    assert "erf" in operators()


@pytest.fixture
def counter(monkeypatch):
    torch._dynamo.reset()
    counting = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(compiling, "_inductor", counting)
    return counting


def test_blocks_share_one_graph_whatever_their_drop_path(counter):
    counter.backend = "eager"
    model = lowvit.compile(quantized(model=tiny(depth=4, drop_path_rate=0.3)).train())
    for _ in range(2):
        model(images(4)).sum().backward()
    assert counter.frame_count == 1


@pytest.mark.parametrize("is_hooked", [False, True])
def test_shifted_and_plain_windows_share_one_graph_unless_a_hook_would_see_it(counter, is_hooked):
    counter.backend, seen = "eager", []
    shape = {"embed_dim": 16, "depths": (4,), "num_heads": (2,), "window_size": 4, "drop_path_rate": 0.0}
    torch.manual_seed(0)
    model = timm.create_model("swin_tiny_patch4_window7_224", img_size=(24, 40), **shape)  # with padded windows
    x = torch.randn(2, 3, 24, 40)
    lowvit.quantize(model, 8, 8, calibration=x, calib="ranges", rotate=False).train()
    compiled = lowvit.compile(copy.deepcopy(model), exact_gradients=True)
    for each in (compiled, model) if is_hooked else ():
        each.layers[0].blocks[1].norm2.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach()))
    torch.testing.assert_close(_gradients(compiled, x), _gradients(model, x), atol=2e-3, rtol=1e-3)
    assert [block.shift_size for block in compiled.layers[0].blocks] == [(0, 0), (2, 2)] * 2
    if is_hooked:
        torch.testing.assert_close(seen[-2], seen[-1])
    else:
        assert counter.frame_count == 1


def test_blocks_share_one_graph_whichever_inputs_are_scaled(counter):
    counter.backend, model = "eager", quantized(model=tiny(depth=3)).train()
    for layer in model.blocks[0].mlp.fc1, model.blocks[1].attn.proj:
        layer.input_mixer = Mixer(Mixing(1, scaled=True), layer.weight)
        layer.input_mixer.scale.uniform_(0.5, 2)
    compiled = lowvit.compile(copy.deepcopy(model), exact_gradients=True)
    torch.testing.assert_close(_gradients(compiled, images(4)), _gradients(model, images(4)), atol=2e-3, rtol=1e-3)
    assert counter.frame_count == 1 and compiled.state_dict().keys() == model.state_dict().keys()


def test_a_block_that_differs_only_in_its_shift_is_checked_too():
    blocks = list(tiny(depth=3).blocks)
    for block, shift in zip(blocks, (0, 3, 0), strict=True):
        block.shift_size = shift
    first, second, third = (Checked("block", block, block, CheckResults()).kind for block in blocks)
    assert first == third != second


def test_a_short_batch_is_not_compiled_again(counter):
    counter.backend = "eager"
    model = quantized().train()
    compiled = lowvit.compile(copy.deepcopy(model), exact_gradients=True)
    compiled(images(4))
    torch.testing.assert_close(_gradients(compiled, images(3)), _gradients(model, images(3)), atol=2e-3, rtol=1e-3)
    assert counter.frame_count == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["swinv2", "detr"])
def test_blocks_of_transformers_compile_whole_or_say_so(tmp_path, train, name, monkeypatch, caplog):
    torch._dynamo.reset()
    monkeypatch.setattr(compiling, "_inductor", counter := CompileCounterWithBackend("eager"))
    save_family(name, tmp_path / "model")
    taught = ["--teacher", tmp_path / "model"] * (name == "detr")  # which puts it in training mode, where it branches
    run = train("--wbits 4 --abits 4 --calib ranges --batch-size 24 --compile", *taught, model=tmp_path / "model")
    assert summary(run)["step"] == 2 and counter.frame_count >= 1
    assert "gives the output and gradients of eager mode" in (run / "log-rank0.txt").read_text()
    assert ("Running blocks like model.encoder.layers.0 eagerly" in caplog.text) == (name == "detr")


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"architecture": "swin_tiny_patch4_window7_224", "drop_path_rate": 0.0}, {}),
        ({"architecture": "sret_t", "side": 32, "width": 8}, {}),
        ({}, {"learn_widths": "head", "softmax": "plain"}),
        ({}, {"wbits": 1, "abits": 1}),
    ],
)
def test_each_block_is_one_graph_with_the_eager_gradients(counter, monkeypatch, shallow_sret, model, options):
    monkeypatch.setattr(integer_products, "IS_FAST", False)  # as on a GPU
    monkeypatch.setattr(torch_private, "HAS_BF16", False)
    model = quantized(model=tiny(**model), **options).train()
    x, compiled = images(2, model.card.preprocessing.size[0]), lowvit.compile(copy.deepcopy(model))
    for index, block in enumerate(blocks_of(compiled).values()):
        if index != 1:  # Swin's is shifted. The others add nothing to it, and each takes seconds.
            block._compiled_call_impl = None
    torch.testing.assert_close(_gradients(compiled, x), _gradients(model, x), atol=2e-3, rtol=1e-3)
    assert counter.frame_count


@pytest.fixture
def fault(monkeypatch):
    """Compiles to eager mode, and passes the block's output or one parameter's gradient through a function."""

    def compile_with(name, spoil):
        def compile(block, **_):
            def compiled(x):
                if name == "output":
                    return spoil(block._call_impl(x))
                spoiled = block.get_parameter(name).clone()
                if spoiled.requires_grad:
                    spoiled.register_hook(spoil)
                with _reparametrize_module(block, {name: spoiled}):
                    return block._call_impl(x)

            vars(block)["_compiled_call_impl"] = compiled

        monkeypatch.setattr(torch.nn.Module, "compile", compile)

    return compile_with


@pytest.mark.parametrize(
    ("name", "spoil", "bf16"),
    [
        ("attn.qkv.weight", torch.zeros_like, False),
        ("attn.qkv.weight", torch.zeros_like, True),
        ("norm2.bias", lambda grad: 1.2 * grad, False),
        ("mlp.fc2.weight", lambda grad: grad * torch.nan, True),
        ("attn.sdpa.softmax_quantizer.log_gain", torch.zeros_like, False),
        ("output", lambda y: y.flip(1), True),
    ],
)
def test_a_wrong_graph_stops_the_first_step(fault, name, spoil, bf16):
    fault(name, spoil)
    model = lowvit.compile(quantized().train())
    with torch.autocast("cpu", enabled=bf16), pytest.raises(LowvitError, match=f"blocks.0 differs .* {name}"):
        model(images(8))


def test_a_run_with_a_wrong_graph_can_go_on_eagerly(fault, train):
    fault("mlp.fc1.weight", torch.zeros_like)
    with pytest.raises(LowvitError, match="add --resume auto --no-compile"):
        train("--wbits 4 --abits 4 --compile")
    assert summary(train("--wbits 4 --abits 4 --resume auto --no-compile"))["step"] == 6


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("bf16", [False, True])
def test_rounding_noise_is_not_taken_for_a_fault(bits, bf16):
    noise, block = 2**-10 if bf16 else 1e-6, quantized(bits, bits).blocks[1]
    with torch.autocast("cpu", enabled=bf16):
        for seed in range(10):
            x = torch.randn(8, 17, 16, generator=torch.Generator().manual_seed(seed)).requires_grad_()
            assert differences(block, x, lambda x: block(x * (1 + noise * torch.randn_like(x))), block) == []


def test_the_check_leaves_no_trace(fault):
    fault("output", lambda y: y)
    model = quantized(model=tiny(proj_drop_rate=0.2).train())
    model.blocks[0].ls1 = torch.nn.BatchNorm1d(17)
    compiled = lowvit.compile(copy.deepcopy(model))
    assert all(map(torch.equal, _gradients(compiled, images(4)), _gradients(model, images(4))))
    assert same(compiled.state_dict(), model.state_dict()) and all(p.grad is None for p in compiled.parameters())


def test_a_compiled_model_still_takes_checkpointing_ddp_and_export(counter, tmp_path):
    model = quantized(model=tiny(embed_dim=320)).train()  # large enough for DDP to cut its graph
    compiled, expected = lowvit.compile(copy.deepcopy(model), exact_gradients=True), _gradients(model, images(4))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(compiled)
        checkpoint(wrapped, images(4), use_reentrant=False).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close([p.grad for p in compiled.parameters()], expected, atol=2e-3, rtol=1e-3)
    lowvit.export_onnx(compiled, tmp_path / "m.onnx")
    assert counter.frame_count == 1


def test_a_compiler_that_fails_gives_one_line(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("Python.h: No such file or directory\nand much more")

    torch._dynamo.reset()
    monkeypatch.setattr(compiling, "_inductor", broken)
    with pytest.raises(
        LowvitError, match=r"could not compile blocks\.0: .*Python\.h: No such file or directory\. Train"
    ):
        lowvit.compile(quantized().train())(images(2))


def test_a_gpu_needs_triton_and_a_c_compiler_and_no_cpp_one(monkeypatch):
    gpu, capability = torch.device("cuda"), (8, 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(compiling, "find_spec", lambda name: True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("CC", sys.executable)
    assert compiling.obstacle(gpu) is None
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "needs a C compiler" in compiling.obstacle(gpu)
    monkeypatch.setattr(compiling, "find_spec", lambda name: None)
    assert "triton package" in compiling.obstacle(gpu)
    capability = 6, 1
    assert "too old" in compiling.obstacle(gpu)


def test_without_a_compiler_it_says_so_and_runs(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = quantized()
    expected = model(images(2))
    assert torch.equal(lowvit.compile(model)(images(2)), expected)
    assert "Running eagerly" in caplog.text
