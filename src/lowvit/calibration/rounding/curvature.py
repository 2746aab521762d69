"""What an error in each weight costs: the H and G of rounding.py, from one pass of gradients. Needs no labels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.calibration.gradients import backpropagate, first_held_out
from lowvit.calibration.rounding.covariance import Covariance
from lowvit.calibration.rounding.two_sided import Feedback
from lowvit.calibration.store import BlockStore
from lowvit.console import bar, log, track
from lowvit.quant.layers import QConv2d, Weighted
from lowvit.quant.running import hooked
from lowvit.tasks.task import Task

WEIGHING, FACTORING = "Weighing weights", "Factoring"
_PIXELS = 2048  # of each image, for a convolution
_SAVES = 3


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


class _Sums(nn.Module):
    """What the pass adds up for one tensor. Each is stored by itself, so that saving takes little memory."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        super().__init__()
        self.name, self.row_sums, self.done = f"{name}.curvature", tensor.detach().flatten(1).sum(1).cpu(), 0

    def save(self, store: BlockStore, done: int) -> None:
        if done > self.done:
            store.write(self.name, {"done": done, "row_sums": self.row_sums, "sums": self.state_dict()})

    def resume(self, store: BlockStore) -> None:
        """Another processor may have chosen other transforms, to which the stored sums do not apply."""
        state = store.read(self.name)
        if state and state["row_sums"].allclose(self.row_sums, atol=1e-2 * self.row_sums.abs().mean().item()):
            self.load_state_dict(state["sums"])
            self.done = state["done"]


class _TokenCosts(_Sums):
    costs: Tensor

    def __init__(self, name: str, embedding: Tensor) -> None:
        super().__init__(name, embedding)
        self.register_buffer("costs", torch.zeros_like(embedding[..., :1]))


class _Moments(_Sums):
    origin: Tensor  # a first mean is taken off, or float32 would lose what varies
    total: Tensor

    def __init__(self, name: str, layer: Weighted) -> None:
        super().__init__(name, layer.weight)
        rows, columns = layer.weight.flatten(1).shape
        self.has_windows = not isinstance(layer, QConv2d) or has_plain_windows(layer)
        self.is_centred = layer.bias is not None and self.has_windows
        self.inputs = Covariance(layer.weight, columns, self.has_windows)
        self.outputs = Covariance(layer.weight, rows, self.has_windows)
        for buffer in "origin", "total":
            self.register_buffer(buffer, layer.weight.new_zeros(columns))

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


def measure_curvature(
    model: nn.Module,
    layers: dict[str, Weighted],
    embeddings: dict[str, Tensor],
    chunks: list[Tensor],
    task: Task,
    store: BlockStore | None = None,
) -> tuple[dict[str, Curvature], dict[str, Tensor]]:
    """Of the ``layers`` that a gradient reaches, and what a squared error costs in each token of the ``embeddings``."""
    moments = {layer: _Moments(name, layer) for name, layer in layers.items()}
    tokens = {name: _TokenCosts(name, embedding) for name, embedding in embeddings.items()}
    sums, images = [*moments.values(), *tokens.values()], sum(map(len, chunks))
    for each in sums:
        if store:
            each.resume(store)
    if done := min(each.done for each in sums):
        log.warning("Continuing a calibration that had weighed %d of %d batches.", done, len(chunks))

    def watch(layer: Weighted, args: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad and index >= moments[layer].done:
            held = [args[0].detach()]  # until the gradient comes, and no longer
            output.register_hook(lambda grad: moments[layer].add(layer, held.pop(), grad, index))

    with bar(WEIGHING, len(chunks), "batches", done) as progress, hooked(moments, after=watch):
        for index in range(done, len(chunks)):
            for own in moments.values():
                if index == first_held_out(len(chunks)) >= own.done:
                    own.inputs.hold_out()
                    own.outputs.hold_out()
            generator = torch.Generator().manual_seed(2 + index)
            grads = backpropagate(model, chunks[index], task, generator, {}, of=list(embeddings.values()))
            for embedding, grad in zip(tokens.values(), grads, strict=True):
                embedding.costs += (index >= embedding.done) * grad.square().mean(-1, keepdim=True) / images
            if store and (index + 1) * _SAVES // len(chunks) > index * _SAVES // len(chunks):
                for each in sums:
                    each.save(store, index + 1)
            progress.update()
    del sums  # so that each layer's are freed as it is factored
    reached = [name for name, layer in layers.items() if moments[layer].weight]
    found = {
        name: moments.pop(layers[name]).curvature(images, layers[name].plan.specs["weight"].coded)
        for name in track(reached, FACTORING, len(reached), "layers")
    }
    return found, {name: embedding.costs for name, embedding in tokens.items()}
