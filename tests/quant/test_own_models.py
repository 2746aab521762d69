"""Modules that users build or change themselves, and pass to ``lowvit.quantize``."""

import copy
import io
from typing import NamedTuple

import onnxruntime
import pytest
import timm
import torch
import torchvision
from families import shaken
from helpers import images, quantized, same, tiny
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import lowvit
from lowvit import LowvitError
from lowvit.quant.convert import plan_of
from lowvit.quant.edits import edit
from lowvit.quant.quantizer import set_enabled


def close(found, expected, share):
    assert (found - expected).norm() <= share * expected.norm()


class Attends(nn.Module):
    def __init__(self, written, mask=None):
        super().__init__()
        self.qkv, self.out, self.written, self.mask = nn.Linear(8, 24), nn.Linear(8, 8), written, mask

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / 2).softmax(-1) @ v if self.written else F.scaled_dot_product_attention(q, k, v, self.mask)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Own(nn.Module):
    def __init__(self, attention, wrap=lambda pooled, tokens: pooled):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks, self.head = nn.Conv2d(3, 8, 4, 4), nn.Sequential(attention()), nn.Linear(8, 3)
        self.wrap = wrap
        shaken(self)

    def forward(self, x):
        tokens = self.blocks(self.embed(x).flatten(2).mT)
        return self.wrap(self.head(tokens.mean(1)), tokens)


@pytest.mark.parametrize("options", [{}, {"softmax": "plain", "offsets": "all"}, {"offsets": "all", "exclude": "*.v"}])
def test_attention_that_is_written_out_is_quantized_as_sdpa_is(tmp_path, options):
    fused, written = (Own(lambda w=w: Attends(w)) for w in (False, True))
    for model in fused, written:
        lowvit.quantize(model, 4, 4, calibration=images(), calib="ranges", **options)
    assert plan_of(written)["blocks.0.sdpa"].written_out
    assert plan_of(written)["blocks.0.sdpa"].macs == plan_of(fused)["blocks.0.sdpa"].macs == 2 * 16 * 16 * 8
    written.load_state_dict(fused.state_dict())
    torch.testing.assert_close(written(images()), fused(images()), atol=1e-4, rtol=0)
    grads = [torch.autograd.grad(m(images()).sum(), m.blocks[0].qkv.weight)[0] for m in (fused, written)]
    close(grads[1], grads[0], 0.1)
    lowvit.export_onnx(written, tmp_path / "m.onnx", example=images())
    close(lowvit.load(tmp_path / "m.onnx")(images()), fused(images()), 0.01)


@pytest.mark.parametrize("options", [{}, {"softmax": "plain"}, {"abits": 6, "override": "*=a8", "mix": True}])
def test_a_query_whose_keys_are_all_hidden_gives_what_sdpa_gives(tmp_path, options):
    model = Own(lambda: Attends(False, torch.ones(16, 16, dtype=torch.bool).tril(-1)), lambda pooled, tokens: tokens)
    expected = model(images())
    lowvit.quantize(model, 8, calibration=images(), calib="quick", **{"abits": 8} | options)
    model(images()).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.blocks.parameters())
    lowvit.export_onnx(model, tmp_path / "m.onnx", example=images())
    for found in model, lowvit.load(tmp_path / "m.onnx"):
        close(found(images())[:, 0], expected[:, 0], 0.03)


@pytest.mark.parametrize("settings", [{}, {"batch_first": True, "bias": False}, {"kdim": 6, "vdim": 6}])
def test_multihead_attention_taken_apart_gives_the_same(settings):
    torch.manual_seed(0)
    stock = shaken(nn.MultiheadAttention(8, 2, **settings))
    edit(apart := copy.deepcopy(stock), "unfuse")
    x, memory = torch.randn(4, 4, 8), torch.randn(4, 4, settings.get("kdim", 8))
    for masks in (
        {},
        {"attn_mask": torch.randn(8, 4, 4)},
        {"attn_mask": torch.eye(4) > 0, "key_padding_mask": torch.eye(4) > 0},
    ):
        torch.testing.assert_close(apart(x, memory, memory, **masks)[0], stock(x, memory, memory, **masks)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: shaken(torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=3)),
        lambda: Own(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    ],
)
def test_models_with_multihead_attention_quantize_save_and_export(tmp_path, make):
    model = make()
    expected = model(images())
    lowvit.quantize(model, 8, 8, calibration=images(64), calib="quick")
    assert {layer.role for layer in plan_of(model).values()} == {
        "stem",
        "qkv",
        "attention",
        "projection",
        "mlp",
        "classifier",
    }
    lowvit.save(model, tmp_path / "m", packed=True)
    lowvit.export_onnx(model, tmp_path / "m.onnx", example=images())
    with torch.no_grad():  # in which torch would take its fused path
        for found in lowvit.load(tmp_path / "m", into=make()), lowvit.load(tmp_path / "m.onnx"):
            close(found(images()), model(images()), 0.01)
        close(model(images()), expected, 0.05)
        quantized_output = model(images())
        set_enabled(model, False)
        assert not torch.equal(model(images()), quantized_output)


def test_products_that_were_accepted_in_float_stay_as_they_were():
    for model, pattern in (
        (Own(lambda: Attends(True)), "blocks.0.products"),
        (Own(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), "*.self_attn.products"),
    ):
        keys = set(model.state_dict())
        lowvit.quantize(model, 8, 8, calibration=images(), exclude=pattern)
        assert keys < set(model.state_dict())
        assert not any(layer.specs for layer in plan_of(model).values() if layer.role == "attention")


def test_a_config_that_starts_from_float_can_name_any_attention():
    for model, name in (
        (Own(lambda: Attends(True)), "blocks.0.sdpa"),
        (Own(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)), "blocks.0.self_attn.sdpa"),
    ):
        lowvit.quantize(model, 8, 8, calibration=images(), override=["*=w32a32", f"{name}.q=a5"])
        assert {operand: spec.bits for operand, spec in plan_of(model)[name].specs.items()} == {"q": 5}


class Pair(NamedTuple):
    scores: torch.Tensor
    tokens: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda a, b: (a, None, [b, a.argmax(1)]), ["output_0", "output_2_0", "output_2_1"]),
        (lambda a, b: {"logits": a, "aux": {"tokens": b}}, ["logits", "aux.tokens"]),
        (Pair, ["scores", "tokens"]),
    ],
)
def test_every_output_is_exported_by_name(tmp_path, wrap, names):
    model = lowvit.quantize(Own(lambda: Attends(False), wrap), 8, 8, calibration=images())
    lowvit.export_onnx(model, tmp_path / "m.onnx", example=images())
    found = lowvit.load(tmp_path / "m.onnx")(images())
    assert list(found) == names
    torch.testing.assert_close(found, lowvit.outputs(model, images()), atol=0.02, rtol=0)


def test_a_model_that_gives_its_stages_keeps_their_basis(tmp_path):
    sizes = {"img_size": 16, "patch_size": 2, "embed_dim": 8, "depths": (1, 1), "num_heads": (2, 2), "window_size": 4}
    model = shaken(timm.create_model("swin_tiny_patch4_window7_224", features_only=True, **sizes))
    expected = model(images())
    lowvit.export_onnx(lowvit.quantize(model, 8, 8, calibration=images()), tmp_path / "m.onnx", example=images())
    assert [name for name, layer in plan_of(model).items() if layer.role == "basis"] == [
        "patch_embed.norm.basis",
        "layers_0.blocks.0.basis",
        "layers_1.blocks.0.basis",
    ]
    for found, stage in zip(lowvit.load(tmp_path / "m.onnx")(images()).values(), expected, strict=True):
        close(found, stage, 0.05)


def test_an_encoders_last_layer_is_not_taken_for_a_classifier():
    plan = plan_of(quantized(model=tiny(classes=())))
    assert (plan["blocks.1.mlp.fc2"].role, plan["blocks.1.mlp.fc2"].specs["weight"].bits) == ("mlp", 4)
    assert (plan["norm.basis"].role, plan["norm.basis"].specs["weight"].bits) == ("basis", 8)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (nn.Module.bfloat16, {}, r"bfloat16.*model\.float\(\)"),
        (nn.Module.half, {}, r"float16.*model\.float\(\)"),
        (lambda m: prune.l1_unstructured(m.head, "weight", 0.5), {}, r"head\.weight is computed.*prune\.remove"),
        (lambda m: parametrizations.weight_norm(m.head), {}, r"head\.weight is computed"),
        (lambda m: None, {"exclude": "nrom.basis"}, "Did you mean norm.basis"),
    ],
)
def test_a_model_that_is_refused_is_left_untouched(change, options, message):
    model = tiny(classes=() if options else "ab")
    change(model)
    before, kinds = {k: t.clone() for k, t in model.state_dict().items()}, list(map(type, model.modules()))
    with pytest.raises(LowvitError, match=message):
        quantized(model=model, **options)
    assert same(model.state_dict(), before) and list(map(type, model.modules())) == kinds


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(mode):
    model = tiny()
    with mode():
        quantized(model=model, calib="quick")
    assert same(model.state_dict(), quantized(calib="quick").state_dict())
    model(images()).sum().backward()
    assert model.head.weight.grad.any()
    with torch.inference_mode(), pytest.raises(LowvitError, match="built in inference mode"):
        quantized()


@pytest.mark.parametrize("packed", [False, True])
def test_a_swapped_activation_comes_back_or_the_file_names_no_architecture(tmp_path, packed, caplog):
    model = tiny()
    model.blocks[0].mlp.act = nn.ReLU()
    lowvit.save(quantized(model=model), tmp_path / "m", packed=packed)
    torch.testing.assert_close(lowvit.load(tmp_path / "m")(images()), model(images()))
    model.blocks[1].mlp.act = nn.LeakyReLU(0.5)
    lowvit.save(model, tmp_path / "m", packed=packed)
    assert "into=float_model" in caplog.text
    with pytest.raises(LowvitError, match="names no architecture"):
        lowvit.load(tmp_path / "m")


def test_a_quantized_model_can_be_pickled():
    model, stream = quantized(model=tiny(classes=())), io.BytesIO()
    torch.save(model, stream)
    back = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    assert torch.equal(back(images()), model(images()))


def test_an_example_sets_the_size_of_the_file_and_of_its_metadata(tmp_path):
    lowvit.export_onnx(quantized(model=tiny(dynamic_img_size=True)), tmp_path / "m.onnx", example=images(1, 24))
    assert lowvit.load(tmp_path / "m.onnx").card.preprocessing.size == (24, 24)
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").get_inputs()[0].shape[1:] == [3, 24, 24]
