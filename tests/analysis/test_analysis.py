import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import cli, images, quantized, tiny, write_images

import lowvit
from lowvit import LowvitError
from lowvit.analysis.allocation import Allocator
from lowvit.analysis.distributions import describe
from lowvit.analysis.sensitivity import Probe, list_parts
from lowvit.export.sizes import Sizes, file_bytes
from lowvit.quant.bitops import bitops
from lowvit.quant.convert import plan_of
from lowvit.quant.quantizer import Quantizer, Spec
from lowvit.tasks.classes import Classes


def test_a_head_that_nothing_reads_does_no_harm():
    model = tiny()
    model.blocks[0].attn.proj.weight.data[:, :8] = 0
    quantized(model=model, rotate=False)
    probe = Probe(model, Classes(), [images()], torch.tensor([-1]))
    heads = [probe.measure(part) for part in list_parts(model, images(1)) if part.view == "head"]
    assert [(row["name"], row["head"], row["kl"] > 1e-9) for row in heads] == [
        ("blocks.0.attn", 0, False),
        ("blocks.0.attn", 1, True),
        ("blocks.1.attn", 0, True),
        ("blocks.1.attn", 1, True),
    ]


def test_a_quantizers_figures():
    found = describe(Quantizer(Spec(2)), torch.tensor([0.0] * 98 + [1.0, 11.0]))
    assert found == pytest.approx(
        {"bits": 2, "snr_db": 0.8636, "clipped": 0.01, "levels_used": 2, "outliers": 0.01, "mean_abs": 0.12}, 1e-3
    )


def test_bits_go_where_the_harm_is():
    model = quantized(3, 3)
    allocator = Allocator(model, {}, Sizes(model, "packed"))
    allocator.sensitivity = dict.fromkeys(allocator.present, 1.0) | {
        "blocks.0.mlp.fc1.weight": 100,
        "blocks.1.mlp.fc1.weight": 0.01,
    }
    widths = allocator.for_bitops(allocator.bitops(allocator.present))
    assert widths["blocks.0.mlp.fc1.weight"] > 3 > widths["blocks.1.mlp.fc1.weight"]


@pytest.mark.parametrize(
    ("flag", "budget", "cost"),
    [("--bitops-budget 0.002", 2e6, bitops), ("--size-budget 0.028", 28e3, lambda model: file_bytes(model, "packed"))],
)
def test_the_written_config_trains_within_its_budget(quantized_run, data, tmp_path, train, flag, budget, cost):
    run = shutil.copytree(quantized_run, tmp_path / "copy")
    cli("analyze", run, "--images 16 --data", data, flag, "--write-config", tmp_path / "widths.yaml")
    assert {row["view"] for row in json.loads((run / "analysis.json").read_text())["sensitivity"]} >= {
        "kind",
        "block",
        "head",
    }
    assert (
        0.9 * budget
        < cost(lowvit.load(train("--epochs 0 --calib ranges --config", tmp_path / "widths.yaml")))
        <= 1.02 * budget
    )
    with pytest.raises(LowvitError, match="Raise"):
        cli("analyze", run, "--data", data, flag.split()[0], "1e-6 --write-config", tmp_path / "widths.yaml")


def test_a_budget_for_onnx_buys_only_widths_that_it_stores(quantized_run, data, tmp_path, train):
    run, budget = (
        shutil.copytree(quantized_run, tmp_path / "copy"),
        file_bytes(lowvit.load(quantized_run), "onnx") + 3000,
    )
    options = f"--images 4 --format onnx --size-budget {budget / 1e6} --write-config"
    cli("analyze", run, "--data", data, options, tmp_path / "widths.yaml")
    model = lowvit.load(train("--epochs 0 --config", tmp_path / "widths.yaml"))
    assert {layer.specs["weight"].bits for layer in plan_of(model).values() if "weight" in layer.specs} == {4, 8}
    assert budget - 3000 < file_bytes(model, "onnx") <= budget


def test_a_coded_run_is_analysed_at_its_own_steps(train, data, tmp_path):
    harms = []
    for bits in 3, 5:
        run = train(f"--bits {bits} --epochs 0", out=str(bits))
        cli("analyze", run, "--images 8 --data", data, "--write-config", tmp_path / "widths.yaml")
        rows = json.loads((run / "analysis.json").read_text())["sensitivity"]
        harms.append(sum(row["kl"] for row in rows if row["name"].endswith(".weight")))
    assert harms[0] > 4 * harms[1]
    assert bitops(lowvit.load(train("--epochs 0 --config", tmp_path / "widths.yaml"))) <= bitops(lowvit.load(run))


def test_the_default_budget_is_what_learned_widths_use(train, data, tmp_path):
    run = train("--wbits 6 --abits 6 --learn-widths head --bitops-budget 0.002 --calib ranges")
    cli("analyze", run, "--images 4 --data", data, "--write-config", tmp_path / "widths.yaml")
    mixed = train("--epochs 0 --config", tmp_path / "widths.yaml", out="mixed")
    assert 0.95 < bitops(lowvit.load(mixed)) / bitops(lowvit.load(run)) <= 1


def test_the_written_config_changes_only_the_widths(train, data, tmp_path):
    options = "--weight-steps tensor --attention-steps tensor --input-steps token --offsets all --softmax plain"
    run = train("--wbits 4 --abits 4 --epochs 0 --calib ranges --no-rotate --img-size 24 --exclude head", options)
    cli("analyze", run, "--images 4 --data", data, "--write-config", tmp_path / "widths.yaml")
    mixed = train("--epochs 0 --config", tmp_path / "widths.yaml", out="mixed")
    first, second = (
        [
            replace(p, specs={op: replace(s, bits=8) for op, s in p.specs.items()})
            for p in plan_of(lowvit.load(r)).values()
        ]
        for r in (run, mixed)
    )
    assert first == second
    assert {"rotate: false", "calib: ranges"} < set((mixed / "config.yaml").read_text().splitlines())
    further = train("--wbits 4 --abits 4 --epochs 0", model=run, out="further")
    with pytest.raises(LowvitError, match="kept the quantizers"):
        cli("analyze", further, "--images 4 --data", data, "--write-config", tmp_path / "widths.yaml")


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path, train, quantized_run):
    odd = write_images(tmp_path / "odd", 90, classes=("<b>a", "<b>$b^$", "<b>c&d"))
    teacher = train("--epochs 2 --lr 0.01", data=odd, out="float")
    run = train("--wbits 2 --abits 2 --lr 1 --learn-widths layer", model=teacher, data=odd, out="<i>$x^$")
    cli("analyze", run, "--images 8 --data", odd)
    cli("report", run, quantized_run, teacher)
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;" in page and "&lt;i&gt;$x^$" in page and "<b>" not in page and "<i>" not in page
    assert page.count("src=") == page.count('src="data:image/png') == 11 and "href" not in page
