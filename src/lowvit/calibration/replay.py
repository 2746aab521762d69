"""Step a model through its parts, for many chunks of images, holding only the activations between two parts."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.models.structure.parts import Part
from lowvit.quant.running import outputs
from lowvit.torch_private import tree_map_only


class StopForward(Exception):
    """Ends a forward pass that has produced what was wanted."""


def _copied(value: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, value)  # a model may change its tensors in place


def _still_needed(output: Any, part: Part, after: int) -> Any:
    """``output`` with only the shapes of the tensors that no part ``after`` that place reads."""
    places = iter(part.needed_until or ())

    def kept(tensor: Tensor) -> Tensor:
        is_needed = next(places, after) > after or not tensor.is_floating_point()  # zeros would not do as indices
        return tensor if is_needed else torch.empty_like(tensor, device="meta")

    return tree_map_only(Tensor, kept, output)


class Replay:
    """A part's inputs come from the model's own forward pass, in which finished parts only hand back their outputs.

    An output that no later part reads is kept as shapes alone, and comes back as zeros.
    """

    def __init__(self, model: nn.Module, parts: list[Part], chunks: list[Tensor]) -> None:
        self.model, self.parts, self.chunks = model, parts, chunks
        self.place = -1  # of the current part
        self._inputs: list[Any] = [None] * len(chunks)
        self._results: list[dict[int, Any]] = [{} for _ in chunks]  # by the place of the part

    @property
    def module(self) -> nn.Module:
        return self.model.get_submodule(self.parts[self.place].name)

    @contextmanager
    def _answering(self, last: int, answer: Callable) -> Iterator[None]:
        """Have ``answer`` stand in for each part up to the place ``last``."""
        places: dict[nn.Module, deque[int]] = {}
        for place, part in enumerate(self.parts[: last + 1]):
            places.setdefault(self.model.get_submodule(part.name), deque()).append(place)

        def stand_in(forward: Callable, waiting: deque[int], *args: Any, **kwargs: Any) -> Any:
            return answer(waiting.popleft(), forward, args, kwargs)

        own = {module: vars(module).get("forward") for module in places}
        for module, waiting in places.items():
            vars(module)["forward"] = partial(stand_in, module.forward, waiting)
        try:
            yield
        finally:
            for module, forward in own.items():
                del vars(module)["forward"]
                vars(module).update({"forward": forward} if forward else {})

    def _capture(self, index: int, expected: int) -> tuple[tuple, dict]:
        """The arguments of the part at the place ``expected``."""
        if not self.parts[expected].name:  # the whole model
            return (self.chunks[index],), {}
        chunk, results, actual = self.chunks[index], self._results[index], list[tuple[tuple, dict]]()

        def filled(tensor: Tensor) -> Tensor:
            return torch.zeros_like(tensor, device=chunk.device) if tensor.is_meta else tensor.clone()

        def answer(place: int, forward: Callable, args: tuple, kwargs: dict) -> Any:
            if place == expected:
                raise StopForward
            if self.parts[place].needed_until is None:
                return forward(*args, **kwargs)
            return tree_map_only(Tensor, filled, results[place])

        # The arguments are taken before the part's own hooks change them, since those run again with the part.
        watching = self.model.get_submodule(self.parts[expected].name).register_forward_pre_hook(
            lambda part, args, kwargs: actual.append((args, kwargs)), prepend=True, with_kwargs=True
        )
        with watching, self._answering(expected, answer), suppress(StopForward):
            outputs(self.model, chunk.clone())
        results |= {place: _still_needed(output, self.parts[place], expected) for place, output in results.items()}
        return actual[-1]

    def next_part(self) -> None:
        """Finish the current part, and take the inputs of the next."""
        for index in range(len(self.chunks)):
            if self.place >= 0:
                self.finish(index)
            self._inputs[index] = self._capture(index, self.place + 1)
        self.place += 1

    def run(self, index: int) -> Any:
        """The current part's output for one chunk, or None if a hook raises ``StopForward``."""
        args, kwargs = _copied(self._inputs[index])
        with suppress(StopForward):
            if not self.parts[self.place].name:
                return outputs(self.model, *args)
            return self.module(*args, **kwargs)
        return None

    def finish(self, index: int) -> Any:
        """Run the current part for the last time on one chunk, whose inputs are then let go."""
        results = self._results[index]
        if self.place not in results:
            results[self.place], self._inputs[index] = self.run(index), None
        return results[self.place]
