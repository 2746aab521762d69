"""Check an exported graph against its model.

Outputs cannot be compared end to end: at 4 bits, one value rounded the other way spreads through later blocks.
So the model is run beside the graph, and takes over the graph's tensors before and after each layer.
"""

import tempfile
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowvit.export.exported import failed, is_close, is_rightly_rounded, tolerance
from lowvit.export.onnx.builder import Use
from lowvit.export.onnx.lowering import Lowered
from lowvit.export.onnx.model import INPUT, open_session
from lowvit.ops import functional as fn
from lowvit.quant.attention import QAttention, QWrittenAttention
from lowvit.quant.layers import quantized_layers
from lowvit.quant.mixing import MIXER
from lowvit.quant.running import hooked, outputs

INTEGER_KERNELS = ("MatMulInteger", "MatMulIntegerToFloat", "ConvInteger")
_MOST_DIFFERING = 0.1  # of a tensor's values


class Values(Protocol):
    def __getitem__(self, name: str, /) -> Tensor: ...


def optimised_operators(model: bytes) -> Counter[str]:
    """The operators that ONNX Runtime runs, after its own rewriting."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(Path(folder, "optimised.onnx")), 3
        open_session(model, options)
        return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def check_kernels(lowered: Lowered) -> None:
    operators = optimised_operators(lowered.proto.SerializeToString())
    if (found := sum(operators[kernel] for kernel in INTEGER_KERNELS)) != lowered.integer_products:
        raise failed(f"ONNX Runtime runs {found} integer kernels for {lowered.integer_products} quantized products")


def check_images_apart(lowered: Lowered, image: Tensor) -> None:
    """That an image's outputs do not depend on the one beside it in a batch."""
    session = open_session(lowered.proto.SerializeToString())
    runs = [session.run(None, {INPUT: torch.stack([image, other]).numpy()}) for other in (image.flip(-1), -image)]
    if not all(np.array_equal(one[0], other[0]) for one, other in zip(*runs, strict=True)):
        raise failed("the images of a batch mix")


class _StableTopK(TorchFunctionMode):
    """Among equal values, ONNX takes the first, and torch any. Detectors choose their queries so."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def top(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
            values, indices = input.sort(dim=dim, descending=largest, stable=True)
            return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))

        return (top if func in (torch.topk, Tensor.topk) else func)(*args, **(kwargs or {}))


class _Shadow:
    def __init__(self, model: nn.Module, lowered: Lowered, values: Values) -> None:
        self.values = values
        self.names: dict[nn.Module, str] = {layer: name for name, layer in quantized_layers(model).items()}
        self.waiting: dict[nn.Module, deque[Use]] = defaultdict(deque)
        for use in lowered.uses:
            self.waiting[use.layer].append(use)

    def adopt(self, expected: Tensor, name: str, what: str) -> Tensor:
        actual = self.values[name]
        if not is_close(actual, expected):
            raise failed(f"{what} differs from the model's")
        return actual

    def codes(self, operand: str, x: Tensor, exact: bool) -> Tensor:
        """The graph's quantized value of ``x``, once its codes prove to be in range and rightly rounded."""
        coded, quantizer, where = self.use.codes[operand], self.use.layer.quantizer(operand), self.names[self.use.layer]
        assert quantizer is not None
        stored, grid = self.values[coded.name].float() / coded.unit - float(coded.zero), quantizer.grid(x)
        stored = stored.mT if coded.is_transposed else stored
        if ((found := stored.round()) - stored).abs().max() > 1e-3:
            raise failed(f"the {operand} codes of {where} are not whole numbers")
        if (found < grid.lo).any() or (found > grid.hi).any():
            raise failed(f"the {operand} codes of {where} are out of range")
        ideal = fn.in_steps(x, grid).clamp(grid.lo, grid.hi)
        if not (found.equal(ideal.round()) if exact else is_rightly_rounded(found, ideal)):
            raise failed(f"the {operand} codes of {where} differ from the model's")
        return fn.from_codes(found, grid)

    def check_codes(self, operand: str, name: str) -> None:
        if operand in self.use.codes:
            coded = self.use.codes[operand]
            self.codes(operand, self.values[coded.source or self.use.transformed.get(operand, name)], coded.is_exact)

    def before(self, layer: nn.Module, args: tuple) -> tuple:
        if not self.waiting[layer]:
            raise failed(f"{self.names[layer]} is in the graph less often than the model calls it")
        self.use = self.waiting[layer].popleft()
        operands: tuple[str, ...] = ("q", "k", "v") if isinstance(layer, QAttention) else ("input",)
        if isinstance(layer, QWrittenAttention):
            operands = ("weights", "v") if args[2] else ("q", "k")
        adopted = []
        for operand, x, name in zip(operands, args, self.use.inputs, strict=False):
            adopted.append(self.adopt(x, name, f"the {operand} of {self.names[layer]}"))
            self.check_codes(operand, name)
        return (*adopted, *args[len(adopted) :])

    def after(self, layer: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return self.adopt(output, self.use.output, f"the output of {self.names[layer]}")

    def after_mixer(self, mixer: nn.Module, args: tuple, output: Tensor) -> Tensor:
        return self.adopt(output, self.use.transformed["input"], f"the mixed input of {self.names[self.use.layer]}")

    def before_centred_values(self, quantizer: nn.Module, args: tuple) -> Tensor:
        return self.adopt(args[0], self.use.transformed["v"], f"the centred v of {self.names[self.use.layer]}")

    def after_inexact(self, quantizer: nn.Module, args: tuple, output: Tensor) -> Tensor:
        """Where the graph's last digits differ from the model's, a value between two codes may go either way."""
        layer = self.use.layer
        operand = next(operand for operand in layer.OPERANDS if layer.quantizer(operand) is quantizer)
        is_exact = operand != "softmax" and self.use.codes[operand].is_exact
        return output if is_exact else self.codes(operand, args[0], exact=False)


@torch.no_grad()
def check_layers(model: nn.Module, lowered: Lowered, values: Values) -> None:
    """``values`` are the graph's checked tensors, from one run of it."""
    shadow = _Shadow(model, lowered, values)
    layers = list(shadow.waiting)  # without any that no output depends on
    operands = [q for layer in layers if isinstance(layer, QAttention) for q in layer.children()]
    centred = [use.layer.quantizer("v") for use in lowered.uses if "v" in use.transformed]
    with (
        hooked(layers, shadow.before, shadow.after),
        hooked([m for layer in layers if (m := getattr(layer, MIXER, None))], after=shadow.after_mixer),
        hooked({q for q in centred if q}, before=shadow.before_centred_values),
        hooked(operands, after=shadow.after_inexact),
        _StableTopK(),
    ):
        for name, output in outputs(model, values[INPUT]).items():
            shadow.adopt(output, name, f"the output {name}")


class _LenientShadow(_Shadow):
    """For a runtime's fused kernels. They hide their codes, move quantizers, and round a few values otherwise."""

    def __init__(self, model: nn.Module, lowered: Lowered, values: Values) -> None:
        super().__init__(model, lowered, values)
        self.differing: list[str] = []

    def adopt(self, expected: Tensor, name: str, what: str) -> Tensor:
        return self.values[name]

    def after(self, layer: nn.Module, args: tuple, output: Tensor) -> Tensor:
        found = self.values[self.use.output]
        if ((found - output).abs() > tolerance(output)).float().mean() > _MOST_DIFFERING:
            self.differing.append(self.names[layer])
        return found

    def check_codes(self, operand: str, name: str) -> None:
        pass


@torch.no_grad()
def differing_layers(model: nn.Module, lowered: Lowered, values: Values) -> list[str]:
    """``values`` are the tensors between the graph's layers, from one run of it."""
    shadow = _LenientShadow(model, lowered, values)
    with hooked(list(shadow.waiting), shadow.before, shadow.after):
        outputs(model, values[INPUT])
    return shadow.differing
