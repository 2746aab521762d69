"""Which models become C, and that the export's own check can fail."""

import dataclasses
from collections import deque

import pytest
import timm
import torch
from c_exports import export_c
from families import TIMM, TRANSFORMERS, save_family, shaken
from helpers import images, quantized, tiny
from networks import as_export
from torch import nn
from torch.nn import functional as F

import lowvit
from lowvit import LowvitError
from lowvit.export.c import check, folder
from lowvit.export.c.operators.attention import Attention
from lowvit.export.c.operators.linear import Linear
from lowvit.export.c.program import program_of
from lowvit.models.card import with_card
from lowvit.quant.quantizer import Quantizer, Spec, quantizers

SWIN = "swin_tiny_patch4_window7_224"


def assert_runs_alike(model, out):
    """Export checks one image code by code. On others, a rounding the other way is rare in so small a model."""
    export_c(model, out)
    batch = images(7, model.card.preprocessing.size[0])
    with torch.no_grad():
        found, expected = lowvit.outputs(lowvit.load(out), batch), lowvit.outputs(model, batch)
    assert {name: t.shape for name, t in found.items()} == {name: t.shape for name, t in expected.items()}
    for name, wanted in expected.items():
        errors = (found[name] - wanted).flatten(1).abs().amax(1)
        assert errors.median() < 0.02 * wanted.abs().max()


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ((2, 2), {}),
        ((4, 8), {"calib": "quick"}),
        ((5, 6), {"softmax": "plain", "offsets": "inputs", "weight_steps": "tensor", "attention_steps": "tensor"}),
        ((7, 3), {"input_steps": "token", "act_unsigned": True}),
        ((4, 4), {"calib": "quick", "mix": True, "rotate": False}),
        ((3, 1), {}),
        ((4, 4), {"override": ("*.fc2=w6a8", "*.k=a7", "*.softmax=a2", "head=w3a5")}),
    ],
    ids=str,
)
def test_quantizers(widths, options, tmp_path):
    assert_runs_alike(quantized(*widths, **options), tmp_path)


def test_a_width_for_each_head_is_stored_at_that_width(tmp_path):
    model, sizes = quantized(model=tiny(embed_dim=32, depth=1), learn_widths="head"), []
    for second_head in 8, 2:
        for quantizer in quantizers(model).values():
            if quantizer.width is not None:
                quantizer.width.data[1::2] = second_head
        assert_runs_alike(model, tmp_path)
        sizes.append((tmp_path / "weights.bin").stat().st_size)
    assert sizes[0] - sizes[1] == 3 * 16 * 32 * (8 - 2) // 8


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny("deit_tiny_distilled_patch16_224"),
        lambda: tiny(global_pool="avg", class_token=False, act_layer="silu"),
        lambda: tiny(classes=(), init_values=0.5, reg_tokens=2, no_embed_class=True, pre_norm=True),
        lambda: tiny(SWIN),
        lambda: tiny(SWIN, side=22),  # its windows and its merge need padding
        lambda: tiny(side=18),  # its patches leave a margin
        lambda: tiny(qk_norm=True, act_layer="hard_swish"),
        lambda: tiny(qk_norm=True, norm_layer="rmsnorm"),
    ],
    ids=["distilled", "mean", "encoder", "swin", "padded-swin", "margin", "qk-norm", "rms-norm"],
)
def test_timm_models(make, tmp_path):
    assert_runs_alike(quantized(model=make(), calib="quick"), tmp_path)


@pytest.mark.parametrize("name", [*TRANSFORMERS, *TIMM])
def test_families(name, tmp_path):
    save_family(name, tmp_path / "float")
    assert_runs_alike(quantized(model=lowvit.load(tmp_path / "float"), calib="quick"), tmp_path / "c")


RELATIVES = {
    "levit_128s": {"img_size": 64, "embed_dim": (16, 32, 48), "key_dim": 8, "depth": (1, 1, 1), "num_heads": (2, 2, 2)},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 20, 16)},
    "tiny_vit_5m_224": {"depths": [1, 1, 1, 1], "embed_dims": [16, 16, 20, 20]},
    "hiera_tiny_224": {"img_size": (64, 64), "embed_dim": 8, "stages": (1, 1, 2, 1)},
    "pit_ti_224": {"img_size": 64, "depth": [1, 1, 1], "base_dims": [8, 8, 8]},
    "xcit_nano_12_p16_224": {"img_size": 64, "depth": 1, "embed_dim": 16},
    "davit_tiny": {"depths": (1, 1, 1, 1), "embed_dims": (24, 24, 24, 24)},
    "sret_t": {"img_size": 64},
    "aimv2_large_patch14_224": {"img_size": 64, "patch_size": 16, "embed_dim": 16, "depth": 1, "num_heads": 2},
}


@pytest.mark.parametrize("name", RELATIVES)
def test_relatives_pass_the_check(name, tmp_path):
    torch.manual_seed(0)
    model = shaken(timm.create_model(name, num_classes=3, **RELATIVES[name]))
    lowvit.quantize(model, 8, 8, calibration=images(4, 64), calib="ranges", rotate=False)
    assert_runs_alike(with_card(model, tiny(side=64).card), tmp_path)


@pytest.mark.parametrize(
    ("make", "excluded"),
    [(tiny, "head"), (tiny, "patch_embed"), (tiny, "blocks.1"), (lambda: tiny(SWIN), "layers.0")],
    ids=["head", "stem", "block", "shifted-windows"],
)
def test_an_excluded_layer_runs_in_float(make, excluded, tmp_path):
    assert_runs_alike(quantized(6, 8, make(), exclude=(excluded,)), tmp_path)


class Spatial(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.stem, self.between = nn.Conv2d(3, 16, (3, 2), (2, 1), (1, 0)), between
        self.last = nn.Conv2d(between(torch.ones(1, 16, 8, 15)).shape[1], 5, 1)

    def forward(self, images):
        return {"map": self.last(self.between(self.stem(images)))}


SPATIAL = {
    "dilated": lambda: nn.Conv2d(16, 70, 3, 2, 2, 2),
    "same": lambda: nn.Conv2d(16, 8, (1, 3), padding="same", bias=False),
    "grouped": lambda: nn.Conv2d(16, 12, 3, groups=4),
    "two-each": lambda: nn.Conv2d(16, 32, 5, 2, 2, groups=16),
    "strided-1x1": lambda: nn.Sequential(nn.Conv2d(16, 9, 1, 2), nn.ReLU6()),
    "transposed": lambda: nn.ConvTranspose2d(16, 6, 2, 2),
    "shuffle": lambda: nn.PixelShuffle(2),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bicubic": lambda: nn.Upsample((11, 6), mode="bicubic", align_corners=True),
    "antialias": lambda: lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    "mean-with-padding": lambda: nn.AvgPool2d(3, 2, 1),
    "mean-without": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive": lambda: nn.AdaptiveAvgPool2d((3, 4)),
    "largest": lambda: lambda x: F.max_pool2d(x - 9, 2, 1, 1, 2),
    "joined": lambda: lambda x: torch.cat([F.interpolate(x[..., :4, :], (8, 15)), x.flip(2), 1 - x], 1),
    "joined-unevenly": lambda: lambda x: torch.cat([x[:, :5].tanh(), x[:, 3:] * x[:, :13]], 1),
    "across-pixels": lambda: lambda x: F.normalize(x, dim=3) * torch.arange(8.0)[:, None] - x,
}


@pytest.mark.parametrize("name", SPATIAL)
def test_convolutions_resizing_and_pooling(name, tmp_path):
    torch.manual_seed(0)
    assert_runs_alike(as_export(Spatial(SPATIAL[name]())), tmp_path)


@pytest.mark.parametrize("groups", [1, 2, 16])
def test_a_transposed_convolution_that_overlaps_runs_in_float(groups, tmp_path):
    layer = nn.ConvTranspose2d(16, 16, (3, 4), (2, 3), 1, (1, 0), groups)
    assert_runs_alike(as_export(Spatial(layer), exclude=("between",)), tmp_path)


class Shuffled(nn.Module):
    """Moves its tokens between the steps that export would like to join."""

    def __init__(self, between):
        super().__init__()
        self.stem, self.norm, self.between = nn.Conv2d(3, 20, 4, 4), nn.LayerNorm(20), between
        self.first, self.second = nn.Linear(20, 20), nn.Linear(20, 20)

    def forward(self, images):
        x = self.stem(images).flatten(2).mT
        return {"tokens": self.second(self.between(self.first(x), x, self.norm))}


def changed_in_place(y, x, norm):
    y[..., :2] += x[..., 5:7]
    y[:, 3:].mul_(2)
    y[:, 0] = x[:, 1]
    return y


@pytest.mark.parametrize(
    "between",
    [
        lambda y, x, norm: y.roll(3, 1).relu(),
        lambda y, x, norm: (y.relu() * 2 + 1).roll(1, 1)[:, :5],
        lambda y, x, norm: (y.roll(3, 1) * 0.5).roll(2, 1)[:, 2:] + x[:, :14],
        lambda y, x, norm: (y + y).tanh() + norm(y) + norm(x).mean(1, keepdim=True),
        lambda y, x, norm: F.pad(norm(y), (0, 0, 1, 2)) / 3,
        lambda y, x, norm: torch.cat([norm(y)[:, :3], torch.ones(len(x), 1, 20), x[:, 9:]], 1),
        lambda y, x, norm: y[..., 10:].reshape(len(x), 8, 20) + y[:, :8],
        lambda y, x, norm: norm((y + x).roll(1, 1).relu() + x) * x[:, :1],
        lambda y, x, norm: F.gelu(y.relu() + x),
        lambda y, x, norm: y.roll(7, 2) - x.amax(1, keepdim=True) - x.mean(2, keepdim=True),
        lambda y, x, norm: y * (y * y).mean(2, keepdim=True).add(0.1).rsqrt() - y.roll(1, 1),
        lambda y, x, norm: 0.9 * y.relu() ** 2 - x * x,
        lambda y, x, norm: y.max(1, keepdim=True).values + x,
        changed_in_place,
    ],
    ids=range(14),
)
def test_moves_of_tokens_in_a_model_of_ones_own(between, tmp_path):
    torch.manual_seed(0)
    model = lowvit.quantize(Shuffled(between), 6, 6, calibration=images(), calib="ranges", rotate=False)
    assert_runs_alike(with_card(model, tiny(classes=()).card), tmp_path)


class CallsTwice(Shuffled):
    def forward(self, images):
        x = self.stem(images).flatten(2).mT
        _, early, late = self.first(3 * x), self.first(x), self.first(self.norm(x))
        return {"tokens": self.second(early.relu()) + late}


def test_a_shared_layer_whose_calls_are_reordered_or_dropped(tmp_path):
    torch.manual_seed(0)
    model = lowvit.quantize(CallsTwice(None), 6, 6, calibration=images(), calib="ranges", rotate=False)
    steps = program_of(with_card(model, tiny(classes=()).card), model.card.preprocessing).steps
    assert [step.call for step in steps if isinstance(step, Linear) and step.name == "first"] == [2, 1]
    assert_runs_alike(model, tmp_path)


def test_a_block_is_eight_steps_and_the_last_finishes_only_the_class_token():
    steps = program_of(model := quantized(), model.card.preprocessing).steps
    kinds = "Rows Linear Attention Rows Linear Rows Linear Linear".split()
    assert [type(step).__name__ for step in steps if step.name.startswith("blocks.0.")] == kinds
    assert [step.rows for step in steps if isinstance(step, Linear)] == [16, 17, 17, 17, 17, 17, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (tiny, "a float model"),
        (lambda: quantized(override=("head=a32",)), "beside quantized ones: head.input"),
        (lambda: quantized(1, 4), "1-bit weights: blocks.0.attn.qkv"),
        (lambda: quantized(model=tiny(act_layer="mish")), "mish in blocks.0.mlp.act"),
        (lambda: as_export(Spatial(nn.Conv2d(16, 4, 3, padding=1, padding_mode="reflect"))), "reflect padding"),
        (lambda: as_export(Spatial(lambda x: x.softmax(1))), "softmax"),
    ],
)
def test_other_models_are_refused_by_name(make, message, tmp_path):
    with pytest.raises(LowvitError, match=f"The C export cannot run .*{message}"):
        export_c(make(), tmp_path / "c")
    assert not (tmp_path / "c").exists()


def shift_codes(steps):
    matrix = next(step.source for step in steps if step.name == "blocks.1.attn.proj")
    matrix.encoding = dataclasses.replace(matrix.encoding, zero=matrix.encoding.zero + 1)


def scale_logits(steps):
    next(step for step in steps if isinstance(step, Attention)).scales *= 1.3


def change_a_weight(steps):
    next(step for step in steps if step.name == "head").weights[1, 2] ^= 64


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(shift_codes, "blocks.1.attn.proj.input"), (scale_logits, "0.attn.sdpa.softmax"), (change_a_weight, "logits")],
)
def test_the_check_finds_a_wrong_step_and_writes_nothing(spoil, message, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "program_of", lambda *args: spoil((fused := program_of(*args)).steps) or fused)
    with pytest.raises(LowvitError, match=f"failed its check.*{message}"):
        export_c(quantized(), tmp_path / "c")
    assert not (tmp_path / "c").exists()


def adopted(x, codes, zeros):
    quantizer = Quantizer(Spec(4, signed=False, offset=True, by_token=True))
    quantizer.assign(torch.tensor([1 / 15]), torch.ones(1))
    seen = torch.tensor(codes), torch.tensor(zeros)[:, None]
    return check._adopt("x", deque([seen]), quantizer, torch.tensor(x))


def test_any_number_of_tokens_may_have_a_zero_halfway_between_two_codes():
    """An attention's output lies on a lattice, so a token's extremes are often opposite."""
    found = adopted([[-1.5, 0, 1.5]] * 20, [[0, 7, 15], [0, 8, 15]] * 10, [7.0, 8.0] * 10)
    torch.testing.assert_close(found, torch.tensor([[-1.4, 0, 1.6], [-1.6, 0, 1.4]] * 10))


def test_one_token_with_a_wrong_zero_fails_the_check():
    with pytest.raises(LowvitError, match="the offsets of x differ"):
        adopted([[-1.0, 2]] * 200, [[0, 15]] * 199 + [[1, 15]], [5.0] * 199 + [6.0])
