"""The float model's activations, one block at a time, in step with a forward pass of the quantized model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from lowvit.console import log
from lowvit.quant.convert import blocks_of
from lowvit.quant.trace import hooked, output_tensor


class _Reached(Exception):
    """Ends a forward pass that has produced what was wanted."""


class FloatStream:
    def __init__(self, model: nn.Module, original: nn.Module, images: Tensor) -> None:
        self.original, self.images = original, images
        self.twins = {block: original.get_submodule(name) for name, block in blocks_of(model).items()}
        uses = [module for _, module in model.named_modules(remove_duplicate=False)]
        if not self.twins or any(uses.count(block) > 1 for block in self.twins):
            log.warning("Not matching this model to the float one block by block: it has no blocks that each run once.")
            self.twins = {}
        self.outputs: dict[nn.Module, Tensor] = {}
        """What the running block, and each linear layer in it, gives in the float model."""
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

        with hooked(pairs, after=keep), suppress(_Reached):
            if self._previous and args[0] is self._previous[0]:
                twin(self._previous[1], *args[1:], **kwargs)
            else:  # something other than a block came before, so start from the images
                self.original(self.images)

    @contextmanager
    def following(self, finish: Callable[[nn.Module, tuple, dict, Any], Any]) -> Iterator[None]:
        """``finish`` is a forward hook for each block, which may read ``outputs`` and returns the block's output."""

        def leave(block: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
            output = finish(block, args, kwargs, output)
            self._previous = output_tensor(output), self.outputs[block]
            self.outputs.clear()
            return output

        with ExitStack() as stack:
            for block in self.twins:
                stack.enter_context(block.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(leave, with_kwargs=True))
            yield
