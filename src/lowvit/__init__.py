"""Low-bit vision transformers. The names in ``__all__`` are the public API; every module is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowvit.errors import LowvitError

if TYPE_CHECKING:
    from lowvit.api.jobs import evaluate, train
    from lowvit.api.own_loop import Regulariser, param_groups
    from lowvit.api.predicting import predict, transform
    from lowvit.api.quantizing import quantize
    from lowvit.compiling.blocks import compile
    from lowvit.export.exporters import export_onnx, save
    from lowvit.loading import load
    from lowvit.quant.running import outputs

__all__ = [
    "LowvitError",
    "Regulariser",
    "compile",
    "evaluate",
    "export_onnx",
    "load",
    "outputs",
    "param_groups",
    "predict",
    "quantize",
    "save",
    "train",
    "transform",
]
__version__ = "0.1.0"

# Imported on first use, because importing torch would make `lowvit --help` take seconds.
_HOMES = {
    "Regulariser": "api.own_loop",
    "compile": "compiling.blocks",
    "evaluate": "api.jobs",
    "export_onnx": "export.exporters",
    "load": "loading",
    "outputs": "quant.running",
    "param_groups": "api.own_loop",
    "predict": "api.predicting",
    "quantize": "api.quantizing",
    "save": "export.exporters",
    "train": "api.jobs",
    "transform": "api.predicting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowvit' has no attribute {name!r}")
    return getattr(import_module(f"lowvit.{_HOMES[name]}"), name)
