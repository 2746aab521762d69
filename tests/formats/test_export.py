import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import images, quantized, tiny
from hypothesis import given
from hypothesis import strategies as st
from runtimes import as_if_trained, in_openvino, most_agree
from safetensors import safe_open

import lowvit
from lowvit import LowvitError, seals
from lowvit.export.onnx.builder import Builder, may_saturate
from lowvit.export.onnx.check import INTEGER_KERNELS, optimised_operators
from lowvit.export.onnx.qkv import JointQkv
from lowvit.export.onnx.writing import oldest_runtimes
from lowvit.export.packed import pack, unpack

OPTIONS = [
    {},
    {"wbits": 3, "abits": 3},
    {"wbits": 2, "abits": 2, "weight_steps": "tensor", "attention_steps": "tensor", "softmax": "plain"},
    {"wbits": 8, "abits": 8, "offsets": "all"},
    {"wbits": 1, "abits": 1},
    {"override": ["*.k=a6"], "offsets": "all", "attention_steps": "tensor"},
    {"input_steps": "token", "override": ["blocks.1.*=w8a8"]},
    {"input_steps": "token", "wbits": None},
    {"input_steps": "token", "learn_widths": "layer"},
    {"mix": True},
    {"mix": True, "rotate": False, "wbits": 3, "abits": 3, "softmax": "plain", "exclude": ["blocks.0.*.v"]},
    {"wbits": 4, "abits": None},
    {"wbits": None, "abits": 4},
    {"learn_widths": "head", "offsets": "all"},
    {"act_unsigned": True, "offsets": "inputs", "weight_steps": "head"},
    {"exclude": ["blocks.0.attn", "*.v"], "override": ["*.fc1=w6a7"]},
]


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 11))
def test_packing_round_trips_at_its_true_width(widths, columns):
    widths = np.array(widths)
    values = (np.random.default_rng(0).integers(0, 256, (len(widths), columns)) % (1 << widths[:, None])).astype(
        np.uint8
    )
    stream = pack(values, widths)
    assert len(stream) == -(-widths.sum() * columns // 8)
    assert np.array_equal(unpack(stream, widths, columns), values)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("packed", [False, True])
def test_files_give_the_same_logits(tmp_path, options, packed):
    model = as_if_trained(options)
    lowvit.save(model, tmp_path / "model", packed=packed)
    loaded = lowvit.load(tmp_path / "model")
    torch.testing.assert_close(loaded(images()), model(images()), atol=1e-6, rtol=0)
    assert loaded.card.classes == model.card.classes


def test_a_packed_weight_reads_as_the_docs_say(tmp_path):
    model = quantized(3, 3)
    lowvit.save(model, tmp_path / "model", packed=True)
    with safe_open(tmp_path / "model", "np") as file:
        stream, step = (file.get_tensor(f"blocks.0.mlp.fc1.weight.{part}") for part in ("codes", "step"))
    bits = int.from_bytes(stream.tobytes(), "little")
    codes = np.array([(bits >> 3 * i) % 8 - 4 for i in range(64 * 16)]).reshape(64, 16)
    layer = model.blocks[0].mlp.fc1
    assert len(stream) == 64 * 16 * 3 // 8
    np.testing.assert_allclose(codes * step[:, None], layer.weight_quantizer(layer.weight).detach(), rtol=1e-6)


@pytest.mark.parametrize("options", OPTIONS)
def test_every_option_exports_to_integer_kernels_and_loads_in_openvino(tmp_path, traced_once, caplog, options):
    model, path = as_if_trained(options), tmp_path / "m.onnx"
    lowvit.export_onnx(model, path)
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    operators = optimised_operators(path.read_bytes())
    # Of 14 products, those with a float operand cannot be integer.
    excluded = {0: 0, 1: 1, 2: 5}[len(options.get("exclude", ()))]
    expected = 0 if options.get("abits", 4) is None else 4 if None in options.values() else 14 - excluded
    assert sum(operators[kernel] for kernel in INTEGER_KERNELS) == expected
    assert (f"{14 - expected} products have a float operand" in caplog.text) == (expected < 14)
    assert {node.domain for node in proto.graph.node} == {""}
    if "OpenVINO cannot" not in oldest_runtimes("onnx", proto):
        assert most_agree(in_openvino(path, images(9)), model(images(9)))
    else:
        assert options.get("wbits", 4) <= 2 or "learn_widths" in options


@pytest.mark.parametrize(
    "model",
    [
        {"architecture": "swin_tiny_patch4_window7_224", "depths": (1, 1)},
        pytest.param({"architecture": "sret_t", "side": 32, "width": 8}, marks=pytest.mark.long),
        {"architecture": "deit_tiny_distilled_patch16_224", "depth": 1},
    ],
)
def test_other_architectures_export(tmp_path, shallow_sret, model):
    model = quantized(8, 8, model=tiny(**model), calib="quick")
    x = images(5, model.card.preprocessing.size[0])
    lowvit.export_onnx(model, tmp_path / "m.onnx")
    lowvit.save(model, tmp_path / "m.safetensors", packed=True)
    for name in "m.onnx", "m.safetensors":
        torch.testing.assert_close(lowvit.load(tmp_path / name)(x), model(x), atol=0.1, rtol=0)
    assert not {"MatMul", "Gemm", "Conv", "FusedMatMul"} & set(optimised_operators((tmp_path / "m.onnx").read_bytes()))


def test_convolutions_of_every_shape_export(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, (3, 5), (2, 1), (1, 2)),
        torch.nn.ReLU(),
        torch.nn.Conv2d(4, 4, (3, 2), padding="same", dilation=(2, 1)),
        torch.nn.Conv2d(4, 4, 3, padding=1, groups=2),
        torch.nn.ReLU(),
        torch.nn.Conv2d(4, 5, 1, 2),
        torch.nn.Conv2d(5, 2, (1, 3), padding="valid", bias=False),
        torch.nn.ConvTranspose2d(2, 3, (2, 3), (2, 3)),
    )
    expected = model(images(3, 15))
    lowvit.export_onnx(
        lowvit.quantize(model, 8, 8, calibration=images(64, 15)), tmp_path / "m.onnx", example=images(1, 15)
    )
    torch.testing.assert_close(lowvit.load(tmp_path / "m.onnx")(images(3, 15)), expected, atol=0.005, rtol=0)
    assert optimised_operators((tmp_path / "m.onnx").read_bytes())["ConvInteger"] == 1


@pytest.mark.parametrize(
    ("bits", "kind"), [(4, onnx.TensorProto.INT4), (3, onnx.TensorProto.INT4), (2, onnx.TensorProto.INT2)]
)
def test_stock_onnxruntime_runs_narrow_weights_at_any_batch_size(tmp_path, traced_once, bits, kind):
    lowvit.export_onnx(quantized(bits, bits), tmp_path / "m.onnx")
    assert Counter(tensor.data_type for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer)[kind] == 8
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [session.run(None, {"images": images(n).numpy()})[0].shape for n in (1, 7)] == [(1, 3), (7, 3)]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["blue", "green", "red"]
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


def test_q_k_and_v_are_quantized_in_one_pass_and_nothing_is_spare(tmp_path, traced_once):
    lowvit.export_onnx(quantized(), tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    operators = Counter(node.op_type for node in graph.node)
    assert (operators["QuantizeLinear"], operators["Div"]) == (2 + 2 * 6, 2)
    assert {tensor.name for tensor in graph.initializer} <= {name for node in graph.node for name in node.input}


@pytest.mark.parametrize(("offsets", "passes"), [("auto", 6), ("all", 8)])
def test_the_mean_of_v_leaves_them_in_one_pass_unless_they_have_offsets(tmp_path, traced_once, offsets, passes):
    model = quantized(mix=True, offsets=offsets)
    assert model.blocks[0].attn.sdpa.plan.centred
    lowvit.export_onnx(model, tmp_path / "m.onnx")  # which checks the mean and the codes
    operators = Counter(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node)
    assert operators["QuantizeLinear"] == 2 + 2 * passes


def test_q_k_and_v_that_round_the_other_way_pass_the_check(tmp_path, traced_once, monkeypatch):
    quantize = JointQkv.quantize
    monkeypatch.setattr(JointQkv, "quantize", lambda joint, g, x: quantize(joint, g, g("Add", x, np.float32(0.02))))
    model = quantized()
    lowvit.export_onnx(model, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").exists()


def test_full_range_products_avoid_the_kernel_that_saturates(tmp_path, traced_once):
    assert may_saturate(255, 127) and not may_saturate(255, 64) and not may_saturate(15, 128)
    lowvit.export_onnx(quantized(8, 8), tmp_path / "m.onnx")
    proto = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "m.onnx"))
    types = {value.name: value.type.tensor_type.elem_type for value in proto.graph.value_info}
    assert {types[n.input[1]] for n in proto.graph.node if n.op_type == "MatMulInteger"} == {onnx.TensorProto.UINT8}


@pytest.mark.parametrize(
    ("dropped", "message"),
    [("Clip", "out of range"), ("Sub", "codes of"), ("Exp", "codes of")],
)
def test_a_wrong_graph_fails_its_check_and_replaces_nothing(tmp_path, monkeypatch, traced_once, dropped, message):
    real = Builder.__call__
    monkeypatch.setattr(Builder, "__call__", lambda g, op, *x, **k: x[0] if op == dropped else real(g, op, *x, **k))
    seals.write_sealed(tmp_path / "m.onnx", b"\n\x0elowvit_version\x12" + seals.BLANK.encode())
    earlier = (tmp_path / "m.onnx").read_bytes()
    with pytest.raises(LowvitError, match=message):
        lowvit.export_onnx(quantized(), tmp_path / "m.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


def test_a_large_model_is_checked_on_one_image_and_for_mixing_them(tmp_path, monkeypatch):
    monkeypatch.setattr("lowvit.export.onnx.writing._LARGE_ATTENTION", 0)
    lowvit.export_onnx(model := quantized(model=tiny(depth=1)), tmp_path / "sound.onnx")
    model.norm.register_forward_hook(lambda module, args, output: output + output.mean(0))
    with pytest.raises(LowvitError, match="images of a batch mix"):
        lowvit.export_onnx(model, tmp_path / "mixing.onnx")
