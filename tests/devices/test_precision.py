"""What differs between GPUs, emulated on the CPU."""

import copy

import pytest
import torch
from helpers import images, quantized, rotated, same, summary, tiny
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lowvit import LowvitError, devices
from lowvit.calibration.ranges import _histogram
from lowvit.models.build import build
from lowvit.models.card import Card, Preprocessing
from lowvit.stepping.objective import Objective
from lowvit.training import defaults

CUDA = torch.device("cuda", 0)


class TF32(TorchFunctionMode):
    """Keeps 10 bits of the operands wherever torch's settings would let a GPU do so."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        setting = {F.conv2d: torch.backends.cudnn.conv, F.linear: torch.backends.cuda.matmul}.get(func)
        if setting and setting.fp32_precision == "tf32":
            rounded = [(t.detach().view(torch.int32) + 2**12 & -(2**13)).view(torch.float32) for t in args[:2]]
            args = *(t + (r - t).detach() for t, r in zip(args, rounded, strict=False)), *args[2:]
        return func(*args, **(kwargs or {}))


@pytest.fixture
def tf32_products():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def test_calibration_under_tf32_is_that_of_float32(tf32_products, caplog):
    expected, exact = quantized(calib="quick"), tiny()(images())
    with TF32():
        assert (tiny()(images()) - exact).abs().max() > 1e-4 * exact.abs().max()  # enough to undo a rotation
        found = quantized(calib="quick")
    assert same(found.state_dict(), expected.state_dict()) and "Not rotating" not in caplog.text
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_rotations_are_judged_by_the_size_of_the_output(scale, caplog):
    model = tiny()
    for parameter in model.head.parameters():
        parameter.data *= scale
    rotated(model, images())
    assert "Not rotating" not in caplog.text
    model.norm.register_forward_hook(lambda norm, args, output: output + 0.01 * output.roll(1, -1))
    rotated(model, images())
    assert "residual stream of blocks.0: logits of up to" in caplog.text


def test_a_histogram_counts_past_sixteen_million():
    x = torch.zeros(1, 1).expand(20, 2**20)
    assert _histogram(x, torch.ones(20, 1))[1].tolist() == [20 * 2**20]


@pytest.mark.parametrize("native", [False, True])
def test_bf16_is_used_only_where_the_gpu_has_it(monkeypatch, native):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    monkeypatch.setattr(torch, "autocast", lambda *settings: settings)
    assert (devices.mixed_precision(CUDA) == ("cuda", torch.bfloat16)) == native


def test_a_run_learns_in_bf16(train, monkeypatch):
    real, kinds = Objective.forward, set()
    monkeypatch.setattr(devices, "trains_in_bf16", lambda device: True)
    monkeypatch.setattr(Objective, "forward", lambda *args: kinds.add(torch.is_autocast_enabled("cpu")) or real(*args))
    run = train("--wbits 2 --abits 2 --epochs 5 --calib ranges --lr 2e-3 --reg")
    scores = summary(run)["scores"]
    assert kinds == {True} and scores["last"]["loss"] < scores["start"]["loss"] and scores["last"]["top1"] > 90


def test_vit_b_is_split_into_passes_that_fit():
    with torch.device("meta"):
        model = build(Card("vit_base_patch16_224", Preprocessing((224, 224), (0.5,) * 3, (0.5,) * 3), ()))
    images_gib = (defaults.saved_bytes(model, 2) - defaults.saved_bytes(model, 1)) * 128 / 2**30
    passes = {gib: defaults.accumulation_steps(model, None, 128, gib * 2**30) for gib in (1, 8, 16, 80)}
    assert passes[1] == 128 and passes[80] == 1
    assert all(images_gib / passes[gib] < gib / 2 for gib in (8, 16))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        None,
    ],
)
def test_running_out_of_memory_names_the_flag_to_change(train, monkeypatch, error):
    def fail(*args):
        if error:
            raise error
        torch.empty(2**60, dtype=torch.uint8)

    with (
        monkeypatch.context() as patch,
        pytest.raises(LowvitError, match=r"out of memory while calibrating.*--calib-images"),
    ):
        patch.setattr("lowvit.calibration.pipeline.rotate_streams", fail)
        train("--wbits 4")
    with (
        monkeypatch.context() as patch,
        pytest.raises(LowvitError, match="--resume auto and a higher --grad-accum-steps"),
    ):
        patch.setattr(Objective, "forward", fail)
        train("--wbits 4")
    assert (train("--wbits 4 --resume auto --grad-accum-steps 2") / "best.safetensors").exists()


def test_more_processes_than_gpus_is_refused(train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(LowvitError, match="4 processes on this machine need a GPU each, and it shows 2"):
        train("--nproc 4")


def test_a_model_on_apples_gpu_is_calibrated_on_the_cpu_and_put_back(monkeypatch, caplog):
    class OnApple(torch.nn.Parameter):
        device = torch.device("mps")

    model, moves = tiny(), []
    expected = quantized(model=copy.deepcopy(model))
    model.cls_token.__class__ = OnApple
    monkeypatch.setattr(type(model), "cpu", lambda self: setattr(self.cls_token, "__class__", torch.nn.Parameter))
    monkeypatch.setattr(type(model), "to", lambda self, device: moves.append(device.type))
    assert same(quantized(model=model).state_dict(), expected.state_dict())
    assert moves == ["mps"] and "no float64" in caplog.text


def test_torchs_older_switches_can_be_read_and_are_put_back():
    def switches():
        cudnn = torch.backends.cudnn
        return cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, cudnn.rnn.fp32_precision

    before = switches()
    with devices.true_float32():
        assert switches() == (False, False, "ieee")
    assert switches() == before


@pytest.mark.parametrize("context", [devices.true_float32, devices.quick_float32])
def test_quick_products_keep_every_digit_of_float32(context):
    left, right = torch.randn(2, 3, 200, 384, generator=torch.Generator().manual_seed(0))
    exact, before = left.double() @ right.double().mT, torch.backends.mkldnn.matmul.fp32_precision
    with context():
        found = left @ right.mT, F.linear(left[0], right[0], torch.zeros(200))
    assert (found[0] - exact).abs().max() < 1e-3 and (found[1] - exact[0]).abs().max() < 1e-3  # bf16 is off by 0.2
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_a_gpu_that_torch_has_no_code_for_is_named(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_arch_list": ["sm_75", "sm_100a", "compute_120"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (8, 9))
    assert devices.current().type == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0))
    with pytest.raises(LowvitError, match=r"no code for a GPU of compute capability 7\.0"):
        devices.current()
