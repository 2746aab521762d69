"""Low-bit vision transformers. The names in ``__all__`` are the public API; every module is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowvit.errors import LowvitError

if TYPE_CHECKING:
    from lowvit.calibration.pipeline import quantize
    from lowvit.export.exporters import export_onnx, save
    from lowvit.loading import load
    from lowvit.quant.compiling import compile
    from lowvit.quant.running import outputs

__all__ = ["LowvitError", "compile", "export_onnx", "load", "outputs", "quantize", "save"]
__version__ = "0.1.0"

# Imported on first use, because importing torch would make `lowvit --help` take seconds.
_HOMES = {
    "compile": "quant.compiling",
    "export_onnx": "export.exporters",
    "load": "loading",
    "outputs": "quant.running",
    "quantize": "calibration.pipeline",
    "save": "export.exporters",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lowvit' has no attribute {name!r}")
    return getattr(import_module(f"lowvit.{_HOMES[name]}"), name)
