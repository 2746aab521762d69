from pathlib import Path
from typing import Annotated, Any

from lowvit.analysis.size import megabytes
from lowvit.analysis.verdict import run_chance_in_words, run_drop_in_words
from lowvit.cli.config import MODEL, OUTPUT, SETTINGS, Config
from lowvit.cli.next_command import data_flags, print_next
from lowvit.cli.tables import print_table
from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.export.exporters import EXPORTERS, Exporter
from lowvit.loading import load_torch_model
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.paths import FLOAT, LAST
from lowvit.quant.convert import plan_of
from lowvit.quant.entropy import is_coded
from lowvit.training.run.run_folder import SUMMARY, read_summary
from lowvit.training.run.state import read_state


def _exporter(name: str | None, out: Path) -> Exporter:
    if name and name not in EXPORTERS:
        raise LowvitError(f"--format must be one of {', '.join(EXPORTERS)}, not {name!r}.")
    if name and not EXPORTERS[name].suffix:
        return EXPORTERS[name]
    allowed = [EXPORTERS[name]] if name else [exporter for exporter in EXPORTERS.values() if exporter.suffix]
    if out.is_dir() or not (fitting := [exporter for exporter in allowed if exporter.suffix == out.suffix.lower()]):
        suffixes, other = (
            " or ".join(dict.fromkeys(e.suffix for e in allowed)),
            "" if name else ", or a folder with --format c or wasm",
        )
        raise LowvitError(f"--out {out} must be a file that ends in {suffixes}{other}.")
    return fitting[0]


def _check_is_not_the_source(out: Path, model: str) -> None:
    source = Path(model).expanduser()
    if out.exists() and source.exists() and out.samefile(source):
        raise LowvitError(f"--out {out} would replace the model that it is made from. Choose another name.")


def _recall_run(run: Path, classes: int) -> dict[str, Any]:
    """Print how the run scored, and return its options. An export is sound without them."""
    try:
        summary = read_summary(run)
        options = read_state(run).options if (run / LAST).exists() else {}
    except LowvitError as error:
        log.warning("Leaving out the run's scores. %s", error)
        return {}
    if sentences := [words for words in (run_drop_in_words(summary), run_chance_in_words(summary, classes)) if words]:
        print("As the run scored it:", *sentences, sep="\n")
    return options


def command(
    model: Annotated[str, MODEL],
    *,
    out: Annotated[Path, OUTPUT],
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
    format: Annotated[str | None, OUTPUT] = None,
    batch_size: Annotated[int | None, OUTPUT] = None,
    config: Config = None,
) -> None:
    """Write an ONNX model, a packed file, or a folder of C or WebAssembly. It is checked before it replaces any file.

    Example: lowvit export run --out model.onnx

    Args:
        model: A run, whose best checkpoint is taken, or any other MODEL.
        out: A file ending in .onnx or .safetensors, or a folder for c and wasm.
        format: onnx, qdq (for OpenVINO and TensorRT), qonnx (for FPGAs), packed, c or wasm (for browsers).
            Default: onnx or packed, by what --out ends in.
        batch_size: Fix the batch size of an ONNX file. Default: any size, or 1 for qonnx.
    """
    exporter = _exporter(format, out)
    if batch_size is not None and not exporter.takes_batch_size:
        raise LowvitError(f"--batch-size does nothing for {exporter.kind.description}. Leave it out.")
    for source in filter(None, (model, settings.checkpoint)):
        _check_is_not_the_source(out, source)
    loaded = load_torch_model(model, settings)
    if not plan_of(loaded) and exporter.suffix:
        log.warning("%s is not quantized, so the file holds a float model.", model)
    if exporter is EXPORTERS["onnx"] and is_coded(loaded):
        log.warning(
            "ONNX holds no coded weights, so a layer is as wide as its largest code. "
            "`lowvit quantize --format onnx` gives a smaller file."
        )
    result = exporter.write(loaded, card_of(loaded), out, **({} if batch_size is None else {"batch_size": batch_size}))
    sized = out if exporter.suffix else out / "weights.bin"
    rows = [("float", result.float_bytes, result.float_seconds), (sized, result.bytes, result.seconds)]
    columns = ["Model", "MB", f"ms an image, in {result.runtime or exporter.runtime}"]
    cells = [(name, megabytes(size), f"{1e3 * seconds:.2f}" if seconds else "") for name, size, seconds in rows]
    shown = len(columns) - (result.seconds is None)
    print_table(columns[:shown], [row[:shown] for row in cells])
    if result.opens_in:
        print(f"The oldest runtime known to take it: {result.opens_in}.")
    run = Path(model)
    is_scored = (run / SUMMARY).exists() and settings == ModelSettings()
    options = _recall_run(run, len(card_of(loaded).classes)) if is_scored else {}
    reference = ["--reference", run / FLOAT] if (run / FLOAT).exists() else []
    print_next("eval", out, *data_flags(options), *reference)
