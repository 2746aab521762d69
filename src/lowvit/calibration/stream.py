"""The float model's activations, one block at a time, in step with a forward pass of the quantized model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from lowvit.console import log
from lowvit.quant.convert import blocks_of
from lowvit.quant.trace import hooked, output_tensor

_LEAST_GAIN = 1e-3  # a weaker branch would need huge weights to correct the stream


class _Reached(Exception):
    """Ends a forward pass that has produced what was wanted."""


def _branches(block: Any) -> dict[str, tuple[nn.Module, float]]:
    """For each norm that reads a plain ViT's residual stream: the layer that then adds to it, and that layer's gain."""
    if type(block) is not Block:
        return {}
    found = {}
    for norm, writer, scale in ("norm1", "attn.proj", block.ls1), ("norm2", "mlp.fc2", block.ls2):
        gains = getattr(scale, "gamma", torch.ones(1)).unique()
        if len(gains) == 1 and gains.abs() > _LEAST_GAIN and writer in dict(block.named_modules()):
            found[norm] = block.get_submodule(writer), gains.item()
    return found


class FloatStream:
    def __init__(self, model: nn.Module, original: nn.Module, images: Tensor) -> None:
        self.original, self.images = original, images
        self.twins = {block: original.get_submodule(name) for name, block in blocks_of(model).items()}
        uses = [module for _, module in model.named_modules(remove_duplicate=False)]
        if not self.twins or any(uses.count(block) > 1 for block in self.twins):
            log.warning("Not matching this model to the float one block by block: it has no blocks that each run once.")
            self.twins = {}
        self.outputs: dict[nn.Module, Tensor] = {}
        """What the running block, and each linear layer in it, must give to match the float model."""
        self._hooks = ExitStack()  # on the running block
        self._previous: tuple[Tensor, Tensor] | None = None  # the last block's output, quantized and float

    def _enter(self, block: nn.Module, args: tuple, kwargs: dict) -> None:
        twin = self.twins[block]
        pairs = {
            m: block.get_submodule(name) for name, m in twin.named_modules() if isinstance(m, nn.Linear) or m is twin
        }

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            self.outputs.setdefault(pairs[module], output_tensor(output))
            if module is twin:
                raise _Reached

        branches, streams = _branches(block), dict[nn.Module, Tensor]()
        norms = {block.get_submodule(name): twin.get_submodule(name) for name in branches}
        writers = dict(zip(norms, branches.values(), strict=True))

        def aim_at_stream(norm: nn.Module, args: tuple) -> None:
            """A branch should also undo the error that the residual stream already has."""
            (writer, gain), stream = writers[norm], streams.pop(norms[norm])
            if writer in self.outputs:
                self.outputs[writer] += (stream - args[0]) / gain

        self._hooks.enter_context(hooked(norms, before=aim_at_stream))
        watching = hooked(norms.values(), before=lambda norm, args: streams.update({norm: args[0]}))
        with watching, hooked(pairs, after=keep), suppress(_Reached):
            if self._previous and args[0] is self._previous[0]:
                twin(self._previous[1], *args[1:], **kwargs)
            else:  # something other than a block came before, so start from the images
                self.original(self.images)

    @contextmanager
    def following(self, finish: Callable[[nn.Module, tuple, dict, Any], Any]) -> Iterator[None]:
        """``finish`` is a forward hook for each block, which may read ``outputs`` and returns the block's output."""

        def leave(block: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
            self._hooks.close()
            output = finish(block, args, kwargs, output)
            self._previous = output_tensor(output), self.outputs[block]
            self.outputs.clear()
            return output

        with ExitStack() as stack, self._hooks:
            for block in self.twins:
                stack.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(leave, with_kwargs=True))
            yield
