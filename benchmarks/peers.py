"""The peers' files, each made with its best ordinary setting, and timing that treats all runtimes alike."""

import logging
import os
import statistics
import time
from functools import cache
from types import SimpleNamespace

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # which turn their telemetry off

import onnx
import onnxruntime as ort
from onnxruntime.quantization import QuantType, quant_pre_process, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from lowvit.export.onnx.model import open_session
from lowvit.torch_private import HAS_VNNI

logging.getLogger().setLevel(logging.WARNING)  # ONNX Runtime's quantizer turns every library's notes on


def write_dynamic_int8(source, target, reduce_range=not HAS_VNNI):
    """Without VNNI, products of 8-bit weights can saturate, so ONNX Runtime advises 7 bits."""
    quant_pre_process(source, target, skip_symbolic_shape=True)
    quantize_dynamic(target, target, ["MatMul"], True, reduce_range, QuantType.QInt8)
    return target


def write_static_int8(source, target, images):
    """Its convolutions and linear layers, which is faster than the dynamic kind for a model with many of the first."""
    feeds = ({"images": image} for image in images.numpy()[:, None])
    quant_pre_process(source, target, skip_symbolic_shape=True)
    quantize_static(
        target,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=["Conv", "MatMul", "Add", "Relu", "MaxPool"],
        per_channel=True,
        reduce_range=not HAS_VNNI,
        activation_type=QuantType.QUInt8,
    )
    return target


def write_litert(model, target, images):
    """Dynamic int8 per channel, for XNNPACK."""
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    litert_torch.convert(model, (images[:1],)).export(str(target))
    own = quantizer.Quantizer(str(target), recipe.dynamic_wi8_afp32())
    target.write_bytes(own.quantize().quantized_model)
    return target


def write_nbits(source, target):
    """4 bits in blocks of 32, each with a zero point, multiplied on int8."""
    quantizer = MatMulNBitsQuantizer(onnx.load(source), bits=4, block_size=32, is_symmetric=False, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, target)
    return target


@cache
def openvino_core():
    import openvino

    return openvino.Core()  # cores that end out of order leave signals a freed stack


def write_nncf(source, target, images):
    import nncf
    import openvino

    graph, singles = openvino_core().read_model(source), list(images.numpy()[:, None])
    graph.reshape(list(singles[0].shape))
    graph = nncf.quantize(graph, nncf.Dataset(singles), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(singles))
    openvino.save_model(graph, target, compress_to_fp16=False)
    return target


def in_onnx_runtime(path, threads):
    """A function of one batch."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whichever runs next
    session = open_session(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(names, session.run(None, {"images": images}), strict=True))


def in_openvino(path, threads):
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    infer = openvino_core().compile_model(path, "CPU", settings).create_infer_request().infer
    return lambda images: {port.any_name: values for port, values in infer(images).items()}


def in_litert(path, threads):
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(str(path), num_threads=threads).get_signature_runner()
    return lambda images: run(args_0=images)


def take_turns(calls, rounds):
    """Milliseconds. Each is timed on its second call in a row, with warm caches and woken threads."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
    return times


def speedup(slower, faster):
    low, middle, high = statistics.quantiles(a / b for a, b in zip(slower, faster, strict=True))
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"
