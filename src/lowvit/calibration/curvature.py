"""What an error in each weight costs: the H and G of rounding.py, from one pass of gradients. Needs no labels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.calibration.covariance import Covariance
from lowvit.calibration.gradients import backpropagate, first_held_out
from lowvit.calibration.rounding import Feedback
from lowvit.calibration.store import BlockStore
from lowvit.console import bar, log, track
from lowvit.devices import return_freed_memory
from lowvit.quant.layers import QConv2d, Weighted
from lowvit.quant.running import hooked
from lowvit.tasks.task import Task

WEIGHING, FACTORING = "Weighing weights", "Factoring"
_PIXELS = 2048  # of each image, for a convolution
_STORED_AS, _SAVES = "curvature.state", 3


def is_patch_embedding(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.kernel_size == layer.stride != (1, 1)


def has_plain_windows(layer: QConv2d) -> bool:
    return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def some_windows(layer: QConv2d, x: Tensor, output: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """What some pixels of ``output`` read of ``x``, and those pixels, each as (images, pixels, values)."""
    height, width = output.shape[2:]
    picked = torch.randperm(height * width, generator=torch.Generator().manual_seed(seed))[:_PIXELS].to(x.device)
    windows = F.pad(x, [int(layer.padding[axis]) for axis in (1, 1, 0, 0)])
    for axis, size, stride, gap in zip((2, 3), layer.kernel_size, layer.stride, layer.dilation, strict=True):
        windows = windows.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return windows[:, :, picked // width, picked % width].transpose(1, 2).flatten(2), output.flatten(2)[:, :, picked].mT


class Curvature(NamedTuple):
    mean: Tensor  # of the inputs, whose errors the bias takes back. Without a bias it is 0.
    inputs: Feedback
    outputs: Feedback

    @property
    def row_costs(self) -> Tensor:
        """Of an error of variance 1 in one weight of each row."""
        return self.outputs.costs * self.inputs.costs.mean()


class _Moments(nn.Module):
    origin: Tensor  # a first mean is taken off, or float32 would lose what varies
    total: Tensor

    def __init__(self, layer: Weighted) -> None:
        super().__init__()
        rows, columns = layer.weight.flatten(1).shape
        self.has_windows = not isinstance(layer, QConv2d) or has_plain_windows(layer)
        self.is_centred = layer.bias is not None and self.has_windows
        self.inputs = Covariance(layer.weight, columns, self.has_windows)
        self.outputs = Covariance(layer.weight, rows, self.has_windows)
        for name in "origin", "total":
            self.register_buffer(name, layer.weight.new_zeros(columns))

    @property
    def weight(self) -> float:
        return self.inputs.weights[0].item()

    def _tokens(self, layer: Weighted, x: Tensor, grad: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        if not isinstance(layer, QConv2d):
            return x, grad
        if not self.has_windows:  # all inputs are taken to be alike
            grad = grad.square().sum((2, 3)).sqrt()
            return x.square().mean().sqrt().expand(len(grad), len(self.total)), grad
        x, picked = some_windows(layer, x, grad, seed)
        return x, picked * (grad.numel() / picked.numel()) ** 0.5

    @torch.no_grad()
    def add(self, layer: Weighted, x: Tensor, grad: Tensor, seed: int) -> None:
        x, grad = (part.reshape(-1, part.shape[-1]) for part in self._tokens(layer, layer.mixed(x), grad, seed))
        if not (weights := self.outputs.add_gradients(grad)).any():
            return
        if self.is_centred and not self.weight:
            self.origin.copy_(weights @ x / weights.sum())
        self.inputs.add(x := x - self.origin, weights, weights)
        self.total += weights @ x

    def curvature(self, images: int, own_steps: bool) -> Curvature:
        rest = self.total / self.weight * self.is_centred
        mean = self.origin + rest
        inputs = self.inputs.feedback(self.weight, False, rest, 1e-3 * mean.square().mean().item())
        return Curvature(mean, inputs, self.outputs.feedback(images, own_steps))


class _Sums(nn.Module):
    """All that the pass adds up, in a form that can be stored."""

    def __init__(self, layers: list[Weighted], embeddings: list[Tensor]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(_Moments, layers))
        self.embeddings = nn.ParameterList(nn.Parameter(torch.zeros_like(each[..., :1]), False) for each in embeddings)
        self.row_sums = torch.cat([layer.weight.flatten(1).sum(1) for layer in layers]).cpu()

    def save(self, store: BlockStore, done: int) -> None:
        store.write(_STORED_AS, {"done": done, "row_sums": self.row_sums, "sums": self.state_dict()})

    def resume(self, store: BlockStore | None) -> int:
        """Another processor may have chosen other transforms, to which the stored sums do not apply."""
        state = store and store.read(_STORED_AS)
        if not state or not state["row_sums"].allclose(self.row_sums, atol=1e-2 * self.row_sums.std().item()):
            return 0
        self.load_state_dict(state["sums"])
        return state["done"]


def measure_curvature(
    model: nn.Module,
    layers: dict[str, Weighted],
    embeddings: dict[str, Tensor],
    chunks: list[Tensor],
    task: Task,
    store: BlockStore | None = None,
) -> tuple[dict[str, Curvature], dict[str, Tensor]]:
    """Of the ``layers`` that a gradient reaches, and what a squared error costs in each token of the ``embeddings``."""
    sums, images = _Sums(list(layers.values()), list(embeddings.values())), sum(map(len, chunks))
    moments: dict[Weighted, _Moments] = dict(zip(layers.values(), sums.layers, strict=True))  # type: ignore[arg-type]
    if done := sums.resume(store):
        log.warning("Continuing a calibration that had weighed %d of %d batches.", done, len(chunks))

    def watch(layer: Weighted, args: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            held = [args[0].detach()]  # until the gradient comes, and no longer
            output.register_hook(lambda grad: moments[layer].add(layer, held.pop(), grad, index))

    with bar(WEIGHING, len(chunks), "batches", done) as progress, hooked(moments, after=watch):
        for index in range(done, len(chunks)):
            for part in sums.modules() if index == first_held_out(len(chunks)) else ():
                if isinstance(part, Covariance):
                    part.hold_out()
            generator = torch.Generator().manual_seed(2 + index)
            grads = backpropagate(model, chunks[index], task, generator, {}, of=list(embeddings.values()))
            for cost, grad in zip(sums.embeddings, grads, strict=True):
                cost += grad.square().mean(-1, keepdim=True) / images
            return_freed_memory()
            if store and (index + 1) * _SAVES // len(chunks) > index * _SAVES // len(chunks):
                sums.save(store, index + 1)
            progress.update()
    del sums.layers  # so that each layer's sums are freed as it is factored
    reached = [name for name, layer in layers.items() if moments[layer].weight]
    found = {
        name: moments.pop(layers[name]).curvature(images, layers[name].plan.specs["weight"].coded)
        for name in track(reached, FACTORING, len(reached), "layers")
    }
    return found, dict(zip(embeddings, sums.embeddings, strict=True))
