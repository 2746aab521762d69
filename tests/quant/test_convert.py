import copy

import pytest
import timm
import torch
import transformers
from helpers import images, quantized, tiny
from torch import nn
from torch.nn import functional as F

import lowvit
from lowvit import LowvitError
from lowvit.calibration.planning import make_plan
from lowvit.quant.bitops import bitops
from lowvit.quant.convert import apply_plan, plan_of
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import quantizers, set_enabled

COVERED = [
    "deit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "deit3_small_patch16_224",
    "vit_small_patch14_reg4_dinov2",
    "swin_tiny_patch4_window7_224",
    "sret_t",
    "beit_base_patch16_224",
    "eva02_tiny_patch14_224",
    "pit_ti_224",
    "pvt_v2_b0",
    "tiny_vit_5m_224",
    "maxvit_pico_rw_256",
    "resnet18",
    "swinv2_tiny_window8_256",
    "levit_128s",
]


def _timm_model(name):
    smaller = {"depth": 1, "img_size": 112} if name.startswith(("deit", "vit", "beit", "eva")) else {}
    model = timm.create_model(name, num_classes=3, **smaller).eval()
    return model, images(1, smaller.get("img_size", model.pretrained_cfg["input_size"][1]))


@pytest.mark.parametrize("name", COVERED)
def test_converted_families_give_the_float_logits_with_quantizers_off(name):
    model, x = _timm_model(name)
    expected, kind, keys = model(x), type(model), set(model.state_dict())
    apply_plan(model, make_plan(model, x, QuantOptions(4, 4)))
    model(x).sum().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    set_enabled(model, False)
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)
    assert type(model) is kind and keys < set(model.state_dict())


def test_attention_out_of_reach_is_named():
    model = timm.create_model("cait_xxs24_224", depth=1, img_size=32).eval()  # it mixes heads after the softmax
    with pytest.raises(LowvitError, match=r"blocks\.0\.attn.*would stay float"):
        make_plan(model, images(1, 32), QuantOptions(4, 4))


def test_widths_follow_roles():
    plan = plan_of(quantized(3, 5))
    widths = {name: {operand: spec.bits for operand, spec in layer.specs.items()} for name, layer in plan.items()}
    assert widths["patch_embed.proj"] == widths["head"] == {"input": 8, "weight": 8}
    assert widths["blocks.1.mlp.fc1"] == widths["blocks.0.attn.qkv"] == {"input": 5, "weight": 3}
    assert widths["blocks.0.attn.sdpa"] == {"q": 5, "k": 5, "v": 5, "softmax": 5}
    after_gelu = plan["blocks.0.mlp.fc2"].specs["input"]
    assert after_gelu.offset and not after_gelu.signed


def test_layers_between_stages_keep_eight_bits():
    plan = plan_of(quantized(model=tiny("swin_tiny_patch4_window7_224")))
    assert plan["layers.1.downsample.reduction"].specs["weight"].bits == 8
    assert plan["layers.1.blocks.0.mlp.fc1"].specs["weight"].bits == 4


@pytest.mark.parametrize(("steps", "groups"), [("row", 48), ("head", 6), ("tensor", 3)])
def test_weight_steps(steps, groups):
    assert len(quantized(weight_steps=steps).blocks[0].attn.qkv.weight_quantizer.step()) == groups


@pytest.mark.parametrize(
    ("wbits", "abits", "operands"), [(4, None, {"weight"}), (None, 4, {"input", "q", "k", "v", "softmax"})]
)
def test_either_side_may_stay_float(wbits, abits, operands):
    assert {operand for layer in plan_of(quantized(wbits, abits)).values() for operand in layer.specs} == operands


def test_patterns_override_and_exclude(caplog):
    plan = plan_of(quantized(override=["blocks.0=w8", "*.softmax=a6", "*.fc2=a32"], exclude="head"))
    assert plan["blocks.0.mlp.fc1"].specs["weight"].bits == 8
    assert plan["blocks.1.mlp.fc1"].specs["weight"].bits == 4
    assert plan["blocks.1.attn.sdpa"].specs["softmax"].bits == 6
    assert list(plan["blocks.1.mlp.fc2"].specs) == ["weight"]
    assert "Left in float: head" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["blokcs.*"]}, "matches no layer"),
        ({"override": ["head=9"]}, "PATTERN=WIDTHS"),
        ({"wbits": 9}, "from 1 to 8"),
        ({"weight_step": "row"}, "Did you mean weight_steps"),
        ({"offsets": "some"}, "one of"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(LowvitError, match=message):
        quantized(**options)


def test_an_override_of_the_wrong_kind_is_named(caplog):
    quantized(override=["*.fc2.input=w8", "*.fc1=w8", "*.qkv.input=w8a8"])
    assert caplog.text.count("has no effect on '*.fc2.input':") == 1


def test_only_layers_that_are_wider_are_called_so(caplog):
    quantized(2, 8, override="head=w2")
    assert "outside the blocks: patch_embed.proj." in caplog.text


def test_bitops_count_every_product():
    tokens, width = 17, 16
    block = tokens * 12 * width**2 * 4 * 3 + 2 * tokens**2 * width * 3 * 3
    assert bitops(quantized(4, 3)) == 2 * block + (16 * 48 * width + 3 * width) * 64


class HandWritten(nn.Module):
    def __init__(self, extra=False):
        super().__init__()
        self.embed, self.qkv, self.out, self.head = nn.Linear(48, 8), nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(8, 3)
        self.mix = nn.Parameter(torch.eye(8)) if extra else None

    def forward(self, x):
        q, k, v = self.qkv(self.embed(x.flatten(1).unflatten(1, (-1, 48)))).chunk(3, -1)
        x = self.out(F.scaled_dot_product_attention(q, k, value=v, is_causal=True))
        return self.head((x if self.mix is None else x @ self.mix).mean(1))


def test_a_hand_written_module_quantizes_saves_and_exports(tmp_path):
    model, x = HandWritten(), images()
    expected = model(x)
    lowvit.quantize(model, 8, 8, calibration=[(x, None)])
    assert len(quantizers(model)) == 12
    torch.testing.assert_close(model(x), expected, atol=0.02, rtol=0)
    for packed in False, True:
        (tmp_path / "m").unlink(missing_ok=True)
        lowvit.save(model, tmp_path / "m", packed=packed)
        assert torch.equal(lowvit.load(tmp_path / "m", into=HandWritten())(x), model(x))
    with pytest.raises(LowvitError, match="into="):
        lowvit.load(tmp_path / "m")
    lowvit.export_onnx(model, tmp_path / "m.onnx", example=x)
    torch.testing.assert_close(lowvit.load(tmp_path / "m.onnx")(x), model(x), atol=0.01, rtol=0)


def test_a_bare_product_fails_until_it_is_excluded():
    with pytest.raises(LowvitError, match="'products'"):
        lowvit.quantize(HandWritten(extra=True), 4, 4, calibration=images())
    assert quantizers(lowvit.quantize(HandWritten(extra=True), 4, 4, calibration=images(), exclude="products"))


def test_a_transformers_model_quantizes_and_exports(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=4, **sizes)).eval()
    expected, fresh = model(images()).logits, copy.deepcopy(model)
    lowvit.quantize(model, 8, 8, calibration=[{"pixel_values": images()}], calib="thorough", calib_steps=2)
    assert [layer.role for layer in plan_of(model).values()].count("attention") == 2
    torch.testing.assert_close(model(images()).logits, expected, atol=0.01, rtol=0)
    lowvit.export_onnx(model, tmp_path / "m.onnx", example=images(1))
    torch.testing.assert_close(lowvit.load(tmp_path / "m.onnx")(images()), expected, atol=0.01, rtol=0)
    lowvit.save(model, tmp_path / "m", packed=True)
    torch.testing.assert_close(lowvit.load(tmp_path / "m")(images()), model(images()).logits)
    torch.testing.assert_close(lowvit.load(tmp_path / "m", into=fresh)(images()).logits, model(images()).logits)


def test_a_copy_is_independent_and_loading_keeps_parameters():
    model = quantized()
    twin, before = copy.deepcopy(model), list(model.parameters())
    set_enabled(twin, False)
    assert not torch.equal(model(images()), twin(images()))
    model.load_state_dict(quantized(model=tiny(seed=1)).state_dict())
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
