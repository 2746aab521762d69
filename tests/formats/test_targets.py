"""The QDQ and QONNX formats, and training for them."""

import ctypes
import json
import sys
from collections import Counter

import onnx
import pytest
import torch
from families import SIDE, save_family
from helpers import cli, images, quantized, same, summary, tiny, weights
from onnx import numpy_helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from runtimes import as_if_trained, in_openvino, most_agree

import lowvit
from lowvit import LowvitError
from lowvit.errors import FellShort
from lowvit.export.onnx import openvino
from lowvit.export.onnx.builder import Builder
from lowvit.quant.convert import plan_of

pytestmark = pytest.mark.usefixtures("traced_once")
SHARED = [
    {},
    {"wbits": 4, "abits": 8, "attention_steps": "tensor", "weight_steps": "tensor"},
    {"wbits": 1, "abits": 2, "act_unsigned": True, "offsets": "inputs"},
    {"exclude": ["blocks.0.mlp.fc1", "*.v"], "override": ["*.fc2=w6a7"]},
]


def _exported(folder, format, options, **settings):
    model = as_if_trained({"target": format} | options)
    lowvit.export_onnx(model, folder / "m.onnx", format=format, **settings)
    return model, folder / "m.onnx"


def _constants(graph):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


@pytest.mark.parametrize("options", [*SHARED, {"mix": True}, {"softmax": "plain"}])
def test_qdq_is_symmetric_int8_that_both_runtimes_run(tmp_path, options):
    model, path = _exported(tmp_path, "qdq", options)
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    constants, producers = _constants(proto.graph), {node.output[0]: node for node in proto.graph.node}
    for node in proto.graph.node:
        if node.op_type.endswith("uantizeLinear"):
            step, zero = (constants[name] for name in node.input[1:])
            assert zero.dtype == "int8" and not zero.any() and (step.ndim == 0 or node.input[0] in constants)
    products = [node for node in proto.graph.node if node.op_type in ("MatMul", "Conv")]
    paired = [
        all(getattr(producers.get(x), "op_type", "") == "DequantizeLinear" for x in n.input[:2]) for n in products
    ]
    assert sum(paired) == 14 - 3 * ("exclude" in options) and {node.domain for node in proto.graph.node} == {""}

    expected = model(images(9))
    assert most_agree(lowvit.load(path)(images(9)), expected)
    for shape in None, [9, 3, 16, 16]:  # for which OpenVINO takes other kernels
        compiled = openvino.compiled(path.read_bytes(), shape, INFERENCE_NUM_THREADS=1)
        assert openvino.float_layers(compiled) == ("exclude" in options) + 2 * ("mix" in options)
        assert most_agree(torch.from_numpy(compiled(images(9).numpy())[0]), expected)


@pytest.mark.parametrize("options", [*SHARED, {"learn_widths": "layer"}])
def test_qonnx_states_the_true_widths_and_runs_in_qonnx(tmp_path, options):
    model, path = _exported(tmp_path, "qonnx", options)
    wrapper = ModelWrapper(str(path))
    found = [torch.from_numpy(execute_onnx(wrapper, {"images": x[None].numpy()})["logits"]) for x in images(3)]
    assert most_agree(torch.cat(found), model(images(3))) and most_agree(lowvit.load(path)(images(9)), model(images(9)))

    constants, widths = _constants(wrapper.graph), Counter()
    for node in wrapper.graph.node:
        if node.op_type.endswith("Quant"):
            assert node.op_type == "BipolarQuant" or constants[node.input[2]] == 0
            widths[1 if node.op_type == "BipolarQuant" else int(constants[node.input[3]])] += 1
    assert widths == Counter(int(m.bits()[0]) for name, m in model.named_modules() if name.endswith("_quantizer"))


def test_qonnx_is_laid_out_as_finn_expects(tmp_path):
    wrapper = ModelWrapper(str(_exported(tmp_path, "qonnx", {"wbits": 3, "abits": 2})[1]))
    assert wrapper.get_tensor_shape("images") == [1, 3, 16, 16] and wrapper.check_all_tensor_shapes_specified()
    operators = [node.op_type for node in wrapper.graph.node]
    assert "Erf" in operators and not {"Gelu", "Shape", "ReduceMax", "ReduceSum", "Exp"} & set(operators)
    norms = [i for i, name in enumerate(operators) if name == "LayerNormalization"]
    assert operators[norms[0] : norms[2]] == operators[norms[2] : norms[4]]
    read = Counter(name for node in wrapper.graph.node for name in node.input)
    assert {read[tensor.name] for tensor in wrapper.graph.initializer} == {1}


@pytest.mark.parametrize("name", ["clip", "segformer"])
def test_openvino_runs_outputs_that_branch_or_are_joined(tmp_path, name):
    save_family(name, tmp_path / "model")
    model = quantized(model=lowvit.load(tmp_path / "model"), target="qdq")
    lowvit.export_onnx(model, tmp_path / "m.onnx", format="qdq", batch_size=5)
    expected, *_ = lowvit.outputs(model, images(5, SIDE)).values()
    assert most_agree(in_openvino(tmp_path / "m.onnx", images(5, SIDE)), expected)


def test_windows_and_masks_export(tmp_path):
    model = quantized(model=tiny("swin_tiny_patch4_window7_224", depths=(2,), num_heads=(2,)), target="qonnx")
    lowvit.export_onnx(model, tmp_path / "m.onnx", format="qonnx")
    assert most_agree(lowvit.load(tmp_path / "m.onnx")(images(9)), model(images(9)))


def test_a_fixed_batch_is_in_the_file_and_hidden_from_lowvit(tmp_path):
    model, path = _exported(tmp_path, "onnx", {"target": None, "attention_steps": "tensor"}, batch_size=4)
    graph = onnx.load(path).graph
    assert [end[0].type.tensor_type.shape.dim[0].dim_value for end in (graph.input, graph.output)] == [4, 4]
    assert most_agree(in_openvino(path, images(4)), model(images(4)))
    for count in 3, 4, 9:
        assert most_agree(lowvit.load(path)(images(count)), model(images(count)))


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("qdq", {"input_steps": "token"}, r"each token \(--input-steps\) in blocks.0.attn.proj and 3 more"),
        ("qdq", {"wbits": 3, "abits": 3}, r"offsets on q, k or v \(--offsets"),
        ("qdq", {"abits": 8}, r"unsigned 8-bit codes \(--abits 8\)"),
        ("qdq", {"learn_widths": "layer"}, "--learn-widths"),
        ("qonnx", {}, r"its peak \(--softmax\)"),
        ("qonnx", {"softmax": "plain", "learn_widths": "head"}, "several widths in one tensor"),
        ("qonnx", {"softmax": "plain", "mix": True}, r"--input-steps.*; transforms at run time \(--mix\)"),
    ],
)
def test_a_model_that_does_not_fit_names_the_option_and_the_flag(tmp_path, format, options, message):
    with pytest.raises(LowvitError, match=f"{message}.* --target {format}"):
        lowvit.export_onnx(quantized(**options), tmp_path / "m.onnx", format=format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "qdq", "input_steps": "token"}, "--input-steps token"),
        ({"target": "qdq", "offsets": "all"}, "--offsets all"),
        ({"target": "qdq", "learn_widths": "layer"}, "--learn-widths layer"),
        ({"target": "qonnx", "learn_widths": "head"}, "--learn-widths head"),
        ({"target": "qonnx", "abits": 1}, "--abits 1"),
        ({"target": "qonnx", "override": "*.q=a1"}, "a width of 1 bit"),
        ({"target": "qonnx", "mix": True}, "--mix"),
        ({"target": "tensorrt"}, "one of qdq, qonnx"),
    ],
)
def test_a_target_refuses_options_that_it_cannot_hold(options, message):
    with pytest.raises(LowvitError, match=f"--target .*{message}"):
        quantized(**options)


@pytest.mark.parametrize(("format", "dropped"), [("qdq", "Clip"), ("qdq", "Min"), ("qonnx", "Div"), ("qonnx", "Mul")])
def test_a_wrong_graph_fails_its_check(tmp_path, monkeypatch, format, dropped):
    real = Builder.__call__
    monkeypatch.setattr(Builder, "__call__", lambda g, op, *x, **k: x[0] if op == dropped else real(g, op, *x, **k))
    with pytest.raises(LowvitError, match="failed its check"):
        _exported(tmp_path, format, {"softmax": "plain"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("target", "oldest"), [("qdq", "OpenVINO 20"), ("qonnx", "qonnx ")])
def test_what_is_trained_for_a_target_ships(train, quantized_run, data, tmp_path, capsys, target, oldest):
    run = train("--wbits 3 --abits 3 --calib ranges --target", target, model=quantized_run)  # which does not fit
    cli("export", run, "--out", tmp_path / "m.onnx", "--format", target)
    assert oldest in capsys.readouterr().out.partition("The oldest runtime")[2].splitlines()[0]
    cli("eval --json", tmp_path / "m.onnx", "--data", data)
    assert json.loads(capsys.readouterr().out)["top1"] == summary(run)["scores"]["best"]["top1"]
    cli("predict --top 1", tmp_path / "m.onnx", data / "val/green/1.png")
    assert "green" in capsys.readouterr().out.split()


def test_a_target_is_kept_by_a_later_run_and_by_an_analysis(train, data, tmp_path):
    run = train("--wbits 3 --abits 3 --calib ranges --epochs 0 --target qonnx")
    assert same(weights(train("--wbits 3 --abits 3 --epochs 0 --target qonnx", model=run, out="again")), weights(run))
    cli("analyze", run, "--images 1 --data", data, "--write-config", tmp_path / "widths.yaml")
    assert "target: qonnx" in (tmp_path / "widths.yaml").read_text()


def test_a_runtime_that_computes_something_else_is_reported(tmp_path, monkeypatch, caplog):
    lowvit.save(quantized(target="qdq"), model := tmp_path / "model")
    cli("export", model, "--format qdq --out", tmp_path / "m.onnx")
    assert "OpenVINO" not in caplog.text
    real = openvino.compiled
    monkeypatch.setattr(openvino, "compiled", lambda graph, *shape: real(graph.replace(b"\x03Max", b"\x03Min"), *shape))
    with pytest.raises(FellShort, match=r"OpenVINO differs from the model in blocks\.0"):
        cli("export", model, "--format qdq --out", tmp_path / "m.onnx")


def test_qonnx_holds_no_activation_of_one_bit(tmp_path):
    with pytest.raises(LowvitError, match="activations of 1 bit"):
        lowvit.export_onnx(quantized(target="qonnx", override="*.softmax=a1"), tmp_path / "m.onnx", format="qonnx")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's signal stack")
def test_openvino_keeps_one_stack_for_signals(tmp_path):
    def stack():
        ctypes.CDLL(None).sigaltstack(None, found := (ctypes.c_size_t * 3)())
        return found[0]

    graph = _exported(tmp_path, "qdq", {})[1].read_bytes()
    models, first = [openvino.compiled(graph)], stack()
    models.append(openvino.compiled(graph))
    assert stack() == first


def test_for_qdq_what_could_saturate_or_exceed_int8_has_7_bits():
    specs = [item for layer in plan_of(quantized(8, 8, target="qdq")).values() for item in layer.specs.items()]
    widths = {"weight": 7, "k": 7, "v": 7, "softmax": 7, "input": 8, "q": 8}
    assert {(operand, spec.bits) for operand, spec in specs} == set(widths.items())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.onnx --batch-size 0", "from 1 to 32"),
        ("m.onnx --batch-size 33", "from 1 to 32"),
        ("m.safetensors --batch-size 1", "does nothing for a packed file"),
        ("m.safetensors --format qdq", r"ends in \.onnx\."),
        ("m.txt", r"ends in \.onnx or \.safetensors,"),
    ],
)
def test_bad_flags_are_refused(quantized_run, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LowvitError, match=message):
        cli("export", quantized_run, "--out", words)


def test_a_missing_extra_is_named(tmp_path, monkeypatch, caplog):
    for module in "lowvit.export.onnx.writing", "lowvit.export.exporters":
        monkeypatch.setattr(f"{module}.find_spec", lambda name: None)
    lowvit.save(quantized(target="qonnx"), model := tmp_path / "model")
    with pytest.raises(LowvitError, match=r"pip install 'lowvit\[qonnx\]'"):
        cli("export", model, "--format qonnx --out", tmp_path / "m.onnx")
    cli("export", model, "--format qdq --out", tmp_path / "m.onnx")
    assert "lowvit[openvino]" in caplog.text
