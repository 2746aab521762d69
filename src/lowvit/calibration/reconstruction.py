"""Train one block after another to give the float model's activations, while calibration passes through."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.importance import Importance
from lowvit.console import log
from lowvit.quant.convert import blocks_of
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import quantizers
from lowvit.quant.trace import hooked, output_tensor

_TOKENS = 1600  # in a batch
WEIGHT_RATE = 0.01  # in weight steps
STEP_RATE = 3e-3
OTHER_RATE = 3e-4


class _Reached(Exception):
    """Ends a forward pass that has produced what was wanted."""


class Reconstruction:
    def __init__(
        self,
        model: nn.Module,
        original: nn.Module,
        images: Tensor,
        importance: dict[nn.Module, Importance],
        steps: int,
        seed: int,
    ) -> None:
        self.original, self.images, self.importance, self.steps = original, images, importance, steps
        self.generator = torch.Generator().manual_seed(seed)
        self.twins = {block: original.get_submodule(name) for name, block in blocks_of(model).items()}
        uses = [module for _, module in model.named_modules(remove_duplicate=False)]
        if not self.twins or any(uses.count(block) > 1 for block in self.twins):
            log.warning("Not reconstructing the blocks of this model: it has no list of blocks that each run once.")
            self.twins = {}
        self.last: tuple[Tensor, Tensor] | None = None  # the previous block's output, quantized and float

    @contextmanager
    def attached(self) -> Iterator[None]:
        """While this holds, a block is trained as soon as a forward pass leaves it."""
        with ExitStack() as stack:
            for block in self.twins:
                stack.enter_context(block.register_forward_hook(self._finish, with_kwargs=True))
            yield

    def _target(self, twin: nn.Module, args: tuple, kwargs: dict) -> Tensor:
        if self.last and args[0] is self.last[0]:
            return output_tensor(twin(self.last[1], *args[1:], **kwargs))
        outputs = []

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output_tensor(output))
            raise _Reached

        with hooked([twin], after=stop), suppress(_Reached):
            self.original(self.images)
        return outputs[0]

    def _finish(self, block: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        target = self._target(self.twins[block], args, kwargs)
        importance = self.importance[block]

        def loss(result: Any, picked: Any = slice(None)) -> Tensor:
            errors = (output_tensor(result) - target[picked]).square()
            return (errors * importance.tokens[picked] * importance.channels).mean()

        start, start_loss = {key: value.clone() for key, value in block.state_dict().items()}, loss(output)
        optimizer = torch.optim.Adam(_groups(block), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        batch = max(_TOKENS // target[0, ..., 0].numel(), 1)
        with torch.enable_grad():
            for _ in range(self.steps):
                picked = torch.randperm(len(target), generator=self.generator)[:batch].to(target.device)
                # ``forward`` is called directly, because calling the block would run this hook again.
                (loss(block.forward(args[0][picked], *args[1:], **kwargs), picked) / start_loss).backward()
                optimizer.step()
                schedule.step()
                block.zero_grad()
        trained = block.forward(*args, **kwargs)
        log.debug("Block error %.4g -> %.4g", start_loss, loss(trained))
        if loss(trained) < start_loss:
            output = trained
        else:
            block.load_state_dict(start)
        self.last = output_tensor(output), target
        return output


def _groups(block: nn.Module) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = [
        {"params": [layer.weight], "lr": WEIGHT_RATE * quantizer.grid(layer.weight).step.mean().item()}
        for layer, quantizer in quantized_weights(block).values()
    ]
    steps = [p for q in quantizers(block).values() for p in (q.log_gain, q.shift) if p is not None]
    groups.append({"params": steps, "lr": STEP_RATE})
    taken = {p for group in groups for p in group["params"]} | {q.width for q in quantizers(block).values()}
    return [*groups, {"params": [p for p in block.parameters() if p not in taken], "lr": OTHER_RATE}]
