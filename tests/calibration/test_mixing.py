"""Transforms that run with the model."""

import copy

import pytest
import torch
from families import save_family
from helpers import cli, images, quantized, tiny

import lowvit
from lowvit import LowvitError
from lowvit.analysis.allocation import Allocator
from lowvit.data.batches import centre_views
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_validation
from lowvit.export.onnx.integer import IntegerLowering
from lowvit.export.onnx.model import open_session
from lowvit.export.onnx.skeleton import export_skeleton
from lowvit.export.sizes import Sizes, file_bytes
from lowvit.quant.attention import QAttention, QWrittenAttention
from lowvit.quant.bitops import bitops
from lowvit.quant.convert import plan_of
from lowvit.quant.layers import LayerPlan
from lowvit.quant.mixing import Mixing, mixers
from lowvit.quant.quantizer import Spec, set_enabled
from lowvit.training.source_model import without_quantizers

SECOND = {"blocks.0.mlp.fc2", "blocks.1.mlp.fc2"}


@pytest.mark.parametrize(("rotate", "count"), [(True, 2), (False, 8)])
def test_mixers_go_where_no_rotation_reaches_and_keep_the_float_outputs(rotate, count):
    model, expected = quantized(mix=True, rotate=rotate), tiny()(images())
    assert len(mixers(model)) == count and mixers(model).keys() >= SECOND
    set_enabled(model, False)
    lowering = IntegerLowering(export_skeleton(model, images(2), 21), model, quantized=False)
    float_graph = lowering.lowered().proto.SerializeToString()
    in_onnx = torch.from_numpy(open_session(float_graph).run(None, {"images": images().numpy()})[0])
    for found in model(images()), without_quantizers(model)(images()), in_onnx:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("width", "options", "block", "centred"),
    [
        (384, {}, 32, True),
        (768, {}, 64, True),
        (384, {"abits": 8}, 32, False),
        (192, {}, None, False),
        (192, {"mix": True}, 16, True),
        (384, {"mix": False}, None, False),
        (384, {"rotate": False}, None, False),
        (384, {"wbits": 8, "abits": 8}, None, False),
        (384, {"abits": None}, None, False),
        (384, {"learn_widths": "layer"}, None, False),
    ],
)
def test_by_default_only_wide_layers_at_low_widths_mix(width, options, block, centred, caplog):
    plan = plan_of(quantized(model=tiny(embed_dim=width, depth=1, num_heads=12, mlp_ratio=1), **options))
    assert plan["blocks.0.mlp.fc2"].mixing == (block and Mixing(block, True, True))
    assert plan["blocks.0.attn.sdpa"].centred == centred and ("--no-mix" in caplog.text) == bool(block)


def test_mixing_rescues_a_layer_with_a_loud_neuron():
    model, errors = tiny(), []
    for block in model.blocks:
        block.mlp.fc1.weight.data[7] *= 40
        block.mlp.fc2.weight.data[:, 7] /= 40
    for mix in True, False:
        result = lowvit.quantize(copy.deepcopy(model), 8, 8, calibration=images(64), override="*.fc2=w4a4", mix=mix)
        errors.append((result(images(64, seed=2)) - model(images(64, seed=2))).square().mean())
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("written_out", [False, True])
def test_weights_that_round_to_zero_fetch_the_mean_of_the_values(written_out):
    q, k = torch.ones(1, 1, 1, 1), torch.cat([torch.tensor([4.0]), torch.zeros(99)]).view(1, 1, 100, 1)
    v, found = torch.full((1, 1, 100, 2), 3.0), []
    for centred in True, False:
        attention = QWrittenAttention() if written_out else QAttention()
        attention.attach(LayerPlan("attention", 0, {"softmax": Spec(4, False)}, peak=True, centred=centred), "cpu")
        attention.softmax_quantizer.assign(torch.tensor([1 / 15]))
        found.append(attention((q @ k.mT).softmax(-1), v, True) if written_out else attention(q, k, v))
    assert found[0].flatten().tolist() == pytest.approx([3, 3])
    assert found[1].flatten().tolist() == pytest.approx([3 * 54.598 / 153.598] * 2, rel=1e-3)  # e^4 / (e^4 + 99)


def test_a_query_with_no_key_still_gives_zeros():
    attention, x = quantized(mix=True).blocks[0].attn.sdpa, images(1, 8)[:, :2] + 1
    mask = torch.ones(8, 8, dtype=torch.bool).index_fill(0, torch.tensor(3), False)
    assert attention(x, x, x, mask).any(-1).equal(mask.any(-1).expand(1, 2, 8))


def test_mixers_count_in_bitops_and_sizes():
    mixed, plain = quantized(mix=True, input_steps="tensor"), quantized(mix=False)
    values = 2 * 17 * 64  # blocks, tokens and channels
    assert bitops(mixed) - bitops(plain) == values * (32 * 32 + 32 + 32 * 16)
    allocator = Allocator(mixed, {}, Sizes(mixed, "packed"))
    assert allocator.bytes(allocator.present) - file_bytes(plain, "packed") > 2 * 4 * 2 * 64  # scales and shifts
    assert allocator.bitops(allocator.present) == bitops(mixed)


def test_a_budget_that_the_mixers_exceed_is_refused(train):
    with pytest.raises(LowvitError, match="Raise --bitops-budget"):
        train("--wbits 4 --abits 4 --mix --learn-widths layer --bitops-budget 0.003")


def test_a_mixed_run_exports_is_analysed_and_steps_down(tmp_path, train, data, caplog):
    save_family("swinv2", tmp_path / "model")  # whose attention is written out, and whose stream cannot be rotated
    run = train("--wbits 6 --abits 6 --mix --epochs 0", model=tmp_path / "model")
    cli("export", run, "--out", tmp_path / "m.onnx")
    cli("analyze", run, "--images 1 --data", data, "--write-config", tmp_path / "widths.yaml")
    assert "mix: true" in (tmp_path / "widths.yaml").read_text()
    lower_run = train("--wbits 5 --abits 5 --mix --epochs 0", model=run, out="lower")
    assert mixers(lowvit.load(lower_run)).keys() == mixers(lowvit.load(run)).keys()
    start, options = lowvit.load(tmp_path / "model"), DataOptions(data)
    unseen = centre_views(open_validation(options), start.card.preprocessing, options, torch.device("cpu"))[0]
    expected, found = start(unseen), lowvit.load(lower_run)(unseen)
    assert (found - expected).norm() < 0.3 * expected.norm()
