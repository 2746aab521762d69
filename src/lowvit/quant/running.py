"""Run a model, watch it, and name what it returns."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.errors import LowvitError
from lowvit.quant.basis.float_basis import needs_no_twin, rotated

Outputs = dict[str, Tensor]
LOGITS, TOKENS, POOLED = "logits", "last_hidden_state", "pooler_output"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run ``model`` eagerly in evaluation mode, then restore each module's mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.compiler.set_stance("force_eager"), rotated():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def hooked(
    modules: Iterable[nn.Module],
    before: Callable | None = None,
    after: Callable | None = None,
    with_kwargs: bool = False,
) -> Iterator[None]:
    """Hold a forward pre-hook and a forward hook on each of ``modules``. ``with_kwargs`` is for the latter."""
    with ExitStack() as stack, rotated():
        for module in modules:
            if before:
                stack.enter_context(module.register_forward_pre_hook(before))
            if after:
                stack.enter_context(module.register_forward_hook(after, with_kwargs=with_kwargs))
        yield


def output_tensor(output: Any) -> Tensor:
    """The main tensor of a module's output, which may be a tuple or a transformers record."""
    return output if isinstance(output, Tensor) else output_tensor(output[0])


def _named(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name or LOGITS, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(item, f"{name}.{key}".lstrip("."))
    elif hasattr(value, "_asdict") or is_dataclass(value):
        yield from _named(value._asdict() if isinstance(value, tuple) else vars(value), name)  # type: ignore[attr-defined]
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _named(item, f"{name or 'output'}_{index}")


def has_timm_halves(model: nn.Module) -> bool:
    """Whether calling ``model`` is timm's ``forward_head(forward_features(x))``."""
    return hasattr(model, "forward_head") and type(model).forward.__module__.startswith(("timm.", "lowvit."))


def outputs(model: nn.Module, images: Tensor) -> Outputs:
    """Every tensor that ``model`` gives for ``images``, under the name that it has in an ONNX export."""
    network: Any = model
    if hasattr(network, "named_outputs"):
        with rotated(needs_no_twin(model)):
            return network.named_outputs(images)
    if has_timm_halves(network) and getattr(network, "num_classes", None) == 0:
        with rotated(needs_no_twin(model)):
            tokens = network.forward_features(images)
            return dict(_named({LOGITS: network.forward_head(tokens), TOKENS: tokens}, ""))
    return dict(_named(network(images), ""))


def repeatable_outputs(model: nn.Module, images: Tensor) -> Outputs:
    """Fail if they depend on chance. Nothing could then be compared with them."""
    before, found = torch.get_rng_state(), outputs(model, images.clone())
    if images.is_cpu and before.equal(torch.get_rng_state()):
        return found
    for name, again in outputs(model, images.clone()).items():
        if (again.double() - found[name].double()).norm() > 1e-2 * again.double().norm():
            raise LowvitError(
                f"The model's {name} changes from call to call, as with ViTMAE's random mask of patches. Remove that, "
                "or load the weights into a plain encoder, as with transformers' ViTModel.from_pretrained."
            )
    return found


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy that shares its parameters with ``model``, for changing what its modules do."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def on_cpu(model: nn.Module) -> nn.Module:
    return model if next(model.parameters()).is_cpu else copy.deepcopy(model).cpu()
