"""Every use of torch's private API, each with its reason. Check these first when torch changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode  # the only way to see the products inside a library call
from torch.utils._pytree import tree_leaves, tree_map_only  # transformers registers its outputs with these

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

HAS_VNNI = torch.cpu._is_vnni_supported()  # the public capability says only "AVX512"
HAS_BF16 = torch.cpu._is_avx512_bf16_supported()  # likewise
may_share_data = torch._has_compatible_shallow_copy_type  # Module.to asks it of each parameter
BatchNorm = nn.modules.batchnorm._BatchNorm  # the one base of all of its kinds


def int8_product(left: Tensor, right: Tensor) -> Tensor:
    """torch has no public product of int8 matrices with int32 sums."""
    return torch._int_mm(left, right)


def onednn_product(left: Tensor, zero: int, right: Tensor) -> Tensor:
    """``(left - zero) @ right`` for uint8 and int8, as float32. Without VNNI, ``int8_product`` is a plain loop."""
    weight = right.contiguous().to_mkldnn(), torch.ones(1), torch.zeros(1, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(left, 1.0, zero, *weight, None, 1.0, 0, torch.float32, "none", [], "")


def add_to_each(targets: list[Tensor], terms: list[Tensor]) -> None:
    """In one call, as torch's own optimizers do it."""
    torch._foreach_add_(targets, terms)


def copy_to_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Likewise."""
    torch._foreach_copy_(targets, sources)


def without_overrides(func: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call ``func`` from a subclass's ``__torch_function__``, without coming back to it."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def version(tensor: Tensor) -> int:
    """A count of changes in place, other than those through ``data`` and in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def is_hooked(module: nn.Module) -> bool:
    """Whether something, such as calibration, watches its calls."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def shallow_copy(module: nn.Module, for_child: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """An eager copy that shares its tensors, and has tables of its own for its children and its hooks."""
    copy = object.__new__(type(module))
    tables = {name: table.copy() for name, table in vars(module).items() if name.startswith("_forward")}
    children = {name: child if child is None else for_child(child) for name, child in module._modules.items()}
    vars(copy).update(vars(module) | tables, _modules=children, _compiled_call_impl=None)
    return copy


def _replica(module: nn.Module) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if isinstance(value, partial) and value.args and value.args[0] is module:
            vars(replica)[name] = partial(value.func, replica, *value.args[1:])
    return replica


def bind_replicas(module: nn.Module) -> None:
    """DataParallel would leave the functions on a replica's instance bound to the original."""
    vars(module)["_replicate_for_data_parallel"] = partial(_replica, module)


def masked_softmax(logits: Tensor) -> Tensor:
    """The softmax of SDPA's own reference, which gives zeros for a row that is all -inf."""
    return torch._safe_softmax(logits, -1)


def base_of(view: Tensor) -> Tensor | None:
    """The tensor that an in-place change of ``view`` changes too."""
    return view._base


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Inductor, free to recompute quantized values in the backward pass instead of saving them."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx  # takes a second to import

    bans = ("ban_recompute_materialized_backward", "ban_recompute_used_far_apart", "ban_recompute_long_fusible_chains")
    settings = {
        "realize_opcount_threshold": 150,  # by default, a chain as long as GELU's is written to memory halfway
        "fallback_random": True,  # draws eager mode's dropout masks, so that the two can be compared
    }
    with torch._functorch.config.patch(dict.fromkeys(bans, False)), config.patch(settings):
        return compile_fx(graph, inputs, config_patches=settings)


def decompositions() -> dict[Any, Callable]:
    """Inductor's own table. Handing it another one would turn its cache off."""
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


@cache
def before_compiling(callback: Callable[[Any], None]) -> None:
    """Have ``torch.compile`` call this before it traces anything, even after a ``torch.compiler.reset``."""
    handler: Any = torch._dynamo.callback_handler
    clear = handler.clear

    def clear_others() -> None:
        clear()
        handler.register_start_callback(callback)

    handler.clear = clear_others
    handler.register_start_callback(callback)


def allow_graphs(count: int) -> None:
    """Each shape of block is a separate graph of the same code, and Swin has more than torch's default allows."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def wrap_compiled(block: nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """Stand between a module and what ``Module.compile`` made, keeping its class and its keys."""
    vars(block)["_compiled_call_impl"] = wrap(vars(block)["_compiled_call_impl"])


def eager_call(block: nn.Module) -> Callable:
    """What calling a compiled module did before."""
    return block._call_impl


def is_exporting() -> bool:
    """In torch 2.11, the public function also says yes under ``torch.compile``."""
    return torch.compiler._is_exporting_flag


def runs_graphs() -> bool:
    """Whether a compiled module would now run its own graph. The stance can be set in public, but not read."""
    return not torch.compiler.is_compiling() and torch._dynamo.eval_frame._stance.stance != "force_eager"


def whole_graphs_under_ddp() -> AbstractContextManager:
    """DDP would cut a block into several graphs."""
    return torch._dynamo.config.patch(optimize_ddp=False)


def compiler_error() -> type[Exception]:
    """The base of all that ``torch.compile`` raises. Importing it takes a second."""
    return torch._dynamo.exc.TorchDynamoException


def capture_error() -> type[Exception]:
    """What ``torch.compile`` raises for code that is not one graph, such as a branch on a tensor's values."""
    return torch._dynamo.exc.Unsupported
