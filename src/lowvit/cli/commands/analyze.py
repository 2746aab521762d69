from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import yaml

from lowvit import devices, files, seals
from lowvit.analysis.allocation import Allocator, overrides
from lowvit.analysis.analyze import FILE, analyze
from lowvit.analysis.recipe import quantizer_options
from lowvit.cli.config import MODEL, Config, section
from lowvit.cli.tables import print_table
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits
from lowvit.errors import LowvitError, check_range
from lowvit.export.sizes import SizedFormat, Sizes
from lowvit.loading import float_model_of, load_torch_model
from lowvit.models.card import card_of
from lowvit.quant.bitops import bitops
from lowvit.quant.convert import plan_of
from lowvit.tasks.table import task_of
from lowvit.tasks.task import Task
from lowvit.training.run.state import read_state

_CONFIG = seals.Kind("a config from lowvit analyze", rb"\A# \S+ (G BitOps|bits a weight), \S+ MB")
_WORST = 5


@dataclass(frozen=True)
class AnalyzeOptions:
    images: int | None = None
    """Training images to measure on. Default: 8 to 512, fewer for larger models."""
    write_config: Path | None = None
    """Write a --config file for lowvit train that spends a budget on the most sensitive layers."""
    bitops_budget: float | None = None
    """That budget, in billions of BitOps an image. Default: what the run uses."""
    size_budget: float | None = None
    """That budget, in MB of the exported file. Activations keep their widths."""
    format: SizedFormat = "packed"
    """The export whose size counts."""

    def __post_init__(self) -> None:
        check_range(self, 1, fields="images")
        check_range(self, 1e-9, fields="bitops_budget size_budget")
        if self.bitops_budget and self.size_budget:
            raise LowvitError("Give --bitops-budget or --size-budget, not both.")
        if self.format != AnalyzeOptions.format and not self.write_config:
            raise LowvitError("--format does nothing without --write-config FILE.")
        if (self.bitops_budget or self.size_budget) and not self.write_config:
            raise LowvitError("A budget needs --write-config FILE, to say where the widths go.")


def _print(result: dict[str, Any], task: Task) -> None:
    score, divergence = task.columns[task.headline], "KL" if task.classifies else task.divergence_title
    in_float = f"Float {score.in_sentence}: {score.show(result[f'float_{task.headline}'])}"
    print(f"Each part quantized alone, on {result['images']} training images. {in_float}\n")
    for view, shown in ("kind", None), ("block", _WORST), ("head", _WORST), ("quantizer", _WORST):
        rows = sorted((row for row in result["sensitivity"] if row["view"] == view), key=lambda row: -row["kl"])[:shown]
        names = [row["name"] + ("" if row["head"] is None else f" head {row['head']}") for row in rows]
        cells = [
            (name, f"{row['kl']:.5f}", score.show(row[task.headline])) for name, row in zip(names, rows, strict=True)
        ]
        print_table([f"By {view}", divergence, score.title], cells)
        print()
    print_table(
        ["Noisiest quantizers", "Bits", "SNR (dB)", "Clipped", "Levels used", "Outliers"],
        [
            (
                q["name"],
                f"{q['bits']:g}",
                f"{q['snr_db']:.1f}",
                f"{q['clipped']:.2%}",
                q["levels_used"],
                f"{q['outliers']:.3%}",
            )
            for q in sorted(result["quantizers"], key=lambda q: q["snr_db"])[:_WORST]
        ],
    )
    print("\nSpread of mean|x| across modules: " + ", ".join(f"{side} {v:.3g}" for side, v in result["spread"].items()))


@torch.no_grad()
def _allocate(allocator: Allocator, kept: dict[str, Any], options: AnalyzeOptions) -> tuple[dict[str, Any], str]:
    """The options in ``kept`` with widths that keep to the budget, and their cost in words."""
    model, kept = allocator.model, dict(kept)
    if not options.size_budget:
        widths = allocator.for_bitops(1e9 * (options.bitops_budget or 0) or bitops(model).item())
        if bits := kept.pop("bits", None):
            kept = {key: value for key, value in kept.items() if value != "onnx"} | {"wbits": round(bits)}
        cost = f"{allocator.bitops(widths) / 1e9:.4g} G BitOps, {allocator.bytes(widths) / 1e6:.3g} MB"
        # The first override keeps in float whatever the run left in float.
        return kept | {"override": ["*=w32a32", *overrides(widths)]}, f"{cost} as {options.format}"
    if options.format == "onnx" and kept.setdefault("target", "onnx") != "onnx":
        raise LowvitError(f"The run is for --target {kept['target']}. Give --format packed or c, for its size.")
    kept.pop("wbits", None)
    widths = {name: round(bits) for name, bits in allocator.present.items() if not name.endswith(".weight")}
    weighted = (name for name, layer in plan_of(model).items() if layer.role != "attention")
    floats = [f"{name}.weight=w32" for name in weighted if f"{name}.weight" not in allocator.present]
    kept |= {"bits": allocator.bits_within(options.size_budget * 1e6)}
    cost = f"{kept['bits']:g} bits a weight, {options.size_budget:g} MB at most as {options.format}"
    return kept | {"override": ["*=a32", *overrides(widths), *floats]}, cost


def command(
    run: Annotated[Path, MODEL],
    *,
    data: Annotated[DataOptions, section("Data", 1)],
    options: Annotated[AnalyzeOptions, section("Analysis", 2)] = AnalyzeOptions(),
    config: Config = None,
) -> None:
    """Find where quantization hurts. All figures go to analysis.json in the run, for lowvit report.

    Example: lowvit analyze run --data photos --write-config widths.yaml

    Args:
        run: A quantized run. One made with --epochs 0 will do.
    """
    if not run.is_dir():
        raise LowvitError(f"{run} is not a run's folder. Give the --out of `lowvit train`.")
    model = load_torch_model(run)
    float_model = float_model_of(run, model)
    if float_model is None or plan_of(float_model):
        raise LowvitError(f"{run} was not quantized from a float model. Make such a run with `lowvit quantize`.")
    if options.write_config:  # fail before the slow part
        seals.check_replaceable(options.write_config, _CONFIG)
        kept = quantizer_options(read_state(run).options, model, float_model)
        _allocate(allocator := Allocator(model, defaultdict(float), Sizes(model, options.format)), kept, options)
    result = analyze(
        model, float_model, relabel(open_splits(data)[0], card_of(model)), options.images, data, devices.current()
    )
    files.write_json(run / FILE, result)
    _print(result, task_of(card_of(model)))
    print(run / FILE)
    if options.write_config:
        allocator.sensitivity = {row["name"]: row["kl"] for row in result["sensitivity"] if row["view"] == "quantizer"}
        config_values, cost = _allocate(allocator, kept, options)
        text = f"# {cost}\n# {seals.BLANK}\n" + yaml.safe_dump(config_values, sort_keys=False)
        seals.write(options.write_config, text.encode(), _CONFIG)
        print(f"{options.write_config}: {cost}")
