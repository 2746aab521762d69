"""The repeated units of a model, which are calibrated and compiled one at a time."""

from collections.abc import Iterable

from torch import nn

from lowvit.quant.attention import CHILD


def find_blocks(model: nn.Module, attentions: Iterable[str]) -> dict[str, nn.Module]:
    """The repeated units of ``model``: all members of each container whose members hold the named modules."""
    blocks: dict[str, nn.Module] = {}
    for name in attentions:
        path = name.split(".")
        for depth in range(len(path) - 2, -1, -1):
            prefix = ".".join(path[:depth])
            container = model.get_submodule(prefix)
            if isinstance(container, nn.Sequential | nn.ModuleList):
                blocks |= {f"{prefix}.{key}".lstrip("."): member for key, member in container.named_children()}
                break
    return blocks


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The blocks of a converted model or of a float timm model, which are known without running it."""
    owners = [name for name, m in model.named_modules() if hasattr(m, "fused_attn") or hasattr(m, CHILD)]
    return find_blocks(model, owners)


def within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")
