"""The tables that end the demo. Each figure is read from the demo's files, or timed on them."""

from functools import partial
from pathlib import Path

import onnxruntime as ort

from lowvit.analysis.size import megabytes
from lowvit.cli.tables import print_table
from lowvit.export.c.model import CModel
from lowvit.export.exporters import export_onnx, median_seconds
from lowvit.export.onnx.model import INPUT, open_session
from lowvit.export.sizes import file_bytes
from lowvit.loading import load
from lowvit.models.card import card_of
from lowvit.models.describing import probe
from lowvit.runtime.building import missing_tool
from lowvit.tasks.classes import Classes
from lowvit.tasks.drop import drop_in
from lowvit.tasks.task import Score
from lowvit.training.run.run_folder import read_summary
from lowvit.training.run.state import chosen_score
from lowvit.training.source_model import own_widths

_ROUNDS = 300  # an image takes well under a millisecond


def _row(name: str, score: Score, size: int) -> list[str]:
    column, drop = Classes.columns["top1"], drop_in(score)
    change = f"{'within noise: ' * drop.is_within_noise}{drop.change_in(column)}" if drop else ""
    return [name, column.show(score["top1"]), change, megabytes(size)]


def print_accuracy(*runs: Path) -> None:
    """The ``runs`` were made from one float model, the first by ``lowvit quantize``."""
    reference = read_summary(runs[0])["scores"]["reference"]
    int8 = read_summary(runs[0])["int8"] or {}
    rows = [_row("float", reference, int8["float_bytes"]), _row("int8, per channel", int8, int8["bytes"])]
    for run in runs:
        summary, model = read_summary(run), load(run)
        own, size = own_widths(model), file_bytes(model, "packed")
        widths = f"W{own.bits or own.wbits:g}A{own.abits}"
        rows.append(_row(f"{widths}, calibrated", summary["scores"]["start"], size))
        if summary["steps"]:
            rows.append(_row(f"{widths}, trained", chosen_score(summary), size))
    print_table(["Model", "Top-1 (%)", "Against float", "MB"], rows)
    print(
        "W and A are the bits of weights and activations. MB are those of float32 or int8 weights, or of a packed file."
    )
    print(f"Each ± is a 95% interval, paired on {reference['images']:,} validation images.")


def print_speed(float_run: Path, c_folder: Path) -> None:
    """Beside an ONNX file of the float model, which is what one would otherwise ship."""
    if tool := missing_tool():
        print(f"The C export was not built or timed: {tool} was not found. Install a C compiler and make to run it.")
        return
    model, plain = load(float_run), float_run.with_suffix(".onnx")
    export_onnx(model, plain)
    image, options = probe(card_of(model), 1).numpy(), ort.SessionOptions()
    options.intra_op_num_threads = 1
    session, exported = open_session(plain, options), CModel(c_folder)
    calls = partial(session.run, None, {INPUT: image}), partial(exported.compiled, image[0], 1)
    timed = ("float, in ONNX Runtime", plain), ("quantized, in C", exported.path)
    rows = [
        (name, path.relative_to(plain.parent), megabytes(path.stat().st_size), f"{1e3 * seconds:.2f}")
        for (name, path), seconds in zip(timed, median_seconds(*calls, rounds=_ROUNDS), strict=True)
    ]
    print_table(["Model", "File", "MB", "ms an image, on one thread"], rows, left=2)
