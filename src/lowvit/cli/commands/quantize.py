import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from torch import nn

from lowvit import devices
from lowvit.analysis.size import megabytes
from lowvit.analysis.verdict import run_chance_in_words, run_drop_in_words
from lowvit.calibration.bits.fewest import FIRST_BITS
from lowvit.cli.config import MODEL, SETTINGS, Config, section
from lowvit.cli.next_command import print_next
from lowvit.cli.tables import print_table
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.errors import FELL_SHORT, LowvitError, check_range, printable
from lowvit.export.sizes import file_bytes
from lowvit.loading import load
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.paths import EXPORT_NAMES
from lowvit.quant.entropy import block_weights, mean_bits
from lowvit.quant.quantizer import MAX_BITS
from lowvit.tasks.drop import drop_in
from lowvit.tasks.table import task_named
from lowvit.training.job import Job
from lowvit.training.quantizing import quantize
from lowvit.training.run.state import Summary, chosen_score


@dataclass(frozen=True)
class _Images(DataOptions):
    data: Path
    """A few hundred images like those that the model will see. They need no labels."""


@dataclass(frozen=True)
class QuantizeOptions:
    out: Path
    """The run's folder. After a stop, the same command continues."""
    bits: float | None = None
    """Mean bits stored for each of the blocks' weights, such as 3.5. Default: the fewest that are as good as int8."""
    format: Literal["c", "packed", "onnx", "qdq"] | None = None
    """The export whose size counts. Default: c, or packed for a model that C cannot run."""
    wbits: int | None = None
    """In place of --bits: one width for the weights, as FPGAs need."""
    abits: int | None = None
    """Bits for activations. Default: 8."""
    exclude: tuple[str, ...] = ()
    """Leave matching layers in float, such as 'head' or 'blocks.11.*'."""
    calib_images: int | None = None
    """Training images to calibrate on. Default: 192 at 224 pixels."""
    val_images: int = 128
    """The most validation images to score at the end."""
    seed: int = 0
    """Seed for the choice of images, and for calibration."""

    def __post_init__(self) -> None:
        check_range(self, 2, fields="val_images")
        if self.abits and not (self.bits or self.wbits):
            raise LowvitError("With --abits, no size may be as good as int8. Add --bits or --wbits.")

    @property
    def chooses(self) -> bool:
        """A QDQ file has one size, so it gets all the bits that it holds."""
        return self.bits is None and self.wbits is None and self.format != "qdq"

    def of_job(self) -> dict[str, object]:
        own = {name: value for name, value in vars(self).items() if name not in ("format", "val_images")}
        if self.bits is None and self.wbits is None:
            own["bits"] = FIRST_BITS if self.chooses else MAX_BITS
        is_target = self.format == "qdq" or (self.format == "onnx" and self.wbits is None)
        abits = MAX_BITS if self.abits is None else self.abits
        return own | {"abits": abits, "target": self.format if is_target else None, "epochs": 0}


def _sized(model: nn.Module, format: str | None) -> tuple[str, int]:
    try:
        return format or "c", file_bytes(model, format or "c")
    except LowvitError as refusal:
        if format:
            raise
        print(printable(f"{refusal} The size below is that of a packed file.\n"))
        return "packed", file_bytes(model, "packed")


def _print_table(summary: Summary, name: str, size: int) -> None:
    task, int8 = task_named(summary["task"]), summary["int8"] or {}
    rows = [
        ("float", int8["float_bytes"], summary["scores"]["reference"]),
        ("int8, per channel", int8["bytes"], int8),
        (name, size, chosen_score(summary)),
    ]
    columns = {key: column for key, column in task.shown(int8, brief=True).items() if key != "top5"}
    print_table(
        ["Model", "MB", *(column.title for column in columns.values())],
        [(name, megabytes(size), *(c.show(score[key]) for key, c in columns.items())) for name, size, score in rows],
    )


def _is_behind_int8(summary: Summary) -> bool:
    """Beyond noise, and by more than the headline's last digit."""
    task, ours, theirs = task_named(summary["task"]), drop_in(chosen_score(summary)), drop_in(summary["int8"] or {})
    least = 10 * 0.1 ** task.columns[task.headline].digits
    return bool(ours and theirs and ours.size - theirs.size > max(math.hypot(ours.margin, theirs.margin), least))


def command(
    model: Annotated[str, MODEL],
    *,
    data: Annotated[_Images, section("Data", 2)],
    options: Annotated[QuantizeOptions, section("Quantizing", 3)],
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
    config: Config = None,
) -> int | None:
    """Make a model as good as int8, in the fewest bits. It leaves an ordinary run.

    Example: lowvit quantize facebook/dinov2-small --data photos --out run

    Args:
        model: A float model: a timm name, a hub id, a folder, a run or a lowvit file.
    """
    job = Job.of(options.of_job() | vars(settings) | vars(data) | {"model": model})
    training, validation = open_splits(job.data)
    if len(validation) > options.val_images:
        validation = validation.sample(options.val_images, options.seed)
    summary = quantize(job, (training, validation), devices.current(), options.format, options.chooses)
    quantized = load(options.out)
    format, size = _sized(quantized, options.format)
    _print_table(summary, f"lowvit, {mean_bits(block_weights(quantized).values()):.2f} bits", size)
    problems = [run_chance_in_words(summary, len(card_of(quantized).classes))]
    if options.chooses and _is_behind_int8(summary):
        problems.append("It is not as good as int8. Add images, or --exclude the layers that `lowvit analyze` names.")
    print(f"\nIts size is for --format {format}. int8 is ONNX Runtime's dynamic quantization, simulated.")
    remark = task_named(summary["task"]).remark(chosen_score(summary), card_of(quantized))
    print(*map(printable, filter(None, (run_drop_in_words(summary), remark, *problems))), sep="\n")
    print_next("export", options.out, "--format", format, "--out", options.out / EXPORT_NAMES[format])
    return FELL_SHORT if any(problems) else None
