from pathlib import Path
from typing import Annotated

from lowvit.cli.config import MODEL, OUTPUT, Config
from lowvit.cli.tables import print_table
from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.formats.export import export_and_compare
from lowvit.formats.resolve import BEST, FLOAT, LAST, load_torch_model
from lowvit.models.card import card_of
from lowvit.quant.convert import plan_of

_RUNTIMES = {".onnx": "ONNX Runtime", ".safetensors": "torch"}


def command(model: Annotated[str, MODEL], *, out: Annotated[Path, OUTPUT], config: Config = None) -> None:
    """Write a packed file or an ONNX model. It is checked against the model before it replaces any file.

    Example: lowvit export run --out model.onnx

    Args:
        model: A run, whose best checkpoint is taken, or any other MODEL.
        out: A file ending in .onnx or .safetensors.
    """
    if out.suffix.lower() not in _RUNTIMES or out.is_dir():
        raise LowvitError(f"--out {out} must be a file that ends in .onnx or .safetensors.")
    source = Path(model).resolve()
    weights = ["model.safetensors"] if (source / "config.json").exists() else [BEST, LAST, FLOAT]
    if out.resolve() in (source, *(source / name for name in weights)):
        raise LowvitError(f"--out {out} would replace the model that it is made from. Choose another name.")
    loaded = load_torch_model(model)
    if not plan_of(loaded):
        log.warning("%s is not quantized, so the file holds a float model.", model)
    result = export_and_compare(loaded, card_of(loaded), out)
    rows = [("float", result.float_bytes, result.float_seconds), (out, result.bytes, result.seconds)]
    columns = ["Model", "MB", f"ms an image, in {_RUNTIMES[out.suffix.lower()]}"]
    print_table(columns, [(name, f"{size / 1e6:.2f}", f"{1e3 * seconds:.2f}") for name, size, seconds in rows])
