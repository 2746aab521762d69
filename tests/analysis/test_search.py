import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from families import save_family
from helpers import cli, coded, quantized, same, summary, tiny, weights

import lowvit
from lowvit import signals
from lowvit.analysis.search import searching
from lowvit.analysis.search.goal import steadied
from lowvit.analysis.search.record import read_record
from lowvit.errors import LowvitError
from lowvit.export.exporters import EXPORTERS
from lowvit.export.sizes import Sizes, file_bytes, stored_widths
from lowvit.quant.entropy import block_weights, mean_bits
from lowvit.quant.layers import quantized_weights
from lowvit.tasks.classes import Classes
from lowvit.tasks.drop import Drop
from lowvit.training import new_run

LIMIT = "--max-drop 0.02 --format packed"


@pytest.fixture(scope="module")
def searched(tmp_path_factory, model_file, data):
    cli("search", LIMIT, "--model", model_file, "--data", data, "--out", out := tmp_path_factory.mktemp("search"))
    return out


@pytest.fixture
def search(tmp_path, model_file, data, capsys):
    def search(options=LIMIT, model=model_file, data=data):
        capsys.readouterr()
        cli("search", options, "--model", model, "--data", data, "--out", tmp_path / "run")
        return capsys.readouterr().out

    return search


def bits_of(run):
    return mean_bits(block_weights(lowvit.load(run)).values())


def widths_of(model):
    return {name: quantizer.spec.bits for name, (_, quantizer) in quantized_weights(model).items()}


def test_it_keeps_the_smallest_candidate_that_passes_at_its_real_size(searched):
    record = read_record(searched)
    assert record.chosen.bytes == min(c.bytes for c in record.candidates[1:] if record.passes(c))
    assert record.candidates[0].kind == "int8" and len(record.candidates) <= 6
    assert (searched / "packed.safetensors").stat().st_size == pytest.approx(record.chosen.bytes, rel=0.005)
    assert bits_of(searched) == record.chosen.mean_bits < 4
    assert not (searched / "calibration").exists()


def test_it_leaves_an_ordinary_run(searched, data, train, tmp_path, capsys):
    cli("eval --json", searched / "packed.safetensors", "--data", data)
    assert json.loads(capsys.readouterr().out)["top1"] == summary(searched)["scores"]["last"]["top1"]
    again = train("--abits 4 --config", searched / "config.yaml")
    assert bits_of(again) == pytest.approx(bits_of(searched), abs=0.15) and summary(again)["step"] == 6
    cli("report", searched, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Size against quality" in page and "chosen" in page and "ms an image" in page


def test_a_stopped_search_continues_and_measures_nothing_twice(searched, search, tmp_path, monkeypatch):
    real, calls, total = searching.Judge.__call__, [], len(read_record(searched).candidates)

    def judge(self, model):
        calls.append(model)
        if len(calls) == total:
            raise signals.Stopped(signal.SIGTERM)
        return real(self, model)

    monkeypatch.setattr(searching.Judge, "__call__", judge)
    with pytest.raises(signals.Stopped, match="Run the same command"):
        search()
    with pytest.raises(LowvitError, match="other options"):
        search("--max-drop 2 --format packed")
    printed = search()
    assert len(calls) == total + 1 and same(weights(tmp_path / "run"), weights(searched))
    assert search() == printed and len(calls) == total + 1
    assert all(word in printed for word in ("float", "int8", "chosen", "ms an image", "Validation", "lowvit report"))


def test_validation_images_have_no_say_in_the_choice(searched, search, data, tmp_path):
    other = shutil.copytree(data, tmp_path / "data")
    for a, b in ("red", "x"), ("blue", "red"), ("x", "blue"):
        (other / "val" / a).rename(other / "val" / b)
    search(data=other)
    assert same(weights(tmp_path / "run"), weights(searched))


def test_an_encoder_is_searched_by_cosine_and_told_when_nothing_meets_it(search, tmp_path):
    lowvit.save(tiny(classes=()), encoder := tmp_path / "encoder.safetensors")
    with pytest.raises(LowvitError, match="Give --min-cosine"):
        search(model=encoder)
    printed = search("--min-cosine 0.999999 --format packed", encoder)
    assert "No model meets --min-cosine 0.999999" in printed and "the model misses" in printed
    assert summary(tmp_path / "run")["scores"]["last"]["cosine"] > 0.999


def test_a_detector_that_sees_nothing_is_refused(search, tmp_path):
    save_family("yolos", tmp_path / "yolos")
    with pytest.raises(LowvitError, match="no sure boxes"):
        search("--max-drop 2 --format packed", tmp_path / "yolos")


def test_a_limit_that_the_images_cannot_show_is_told_before_the_slow_part(search, tmp_path, monkeypatch, caplog):
    model = tiny()
    model.card = replace(model.card, task="labels")
    lowvit.save(model, tmp_path / "labels.safetensors")
    monkeypatch.setattr(new_run, "calibrate", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        search("--max-drop 2 --format packed", tmp_path / "labels.safetensors")
    assert "On 12 images, not even the float model" in caplog.text and "well over 64" in caplog.text


def test_a_model_that_c_cannot_run_is_refused_before_the_slow_part(search, tmp_path, monkeypatch):
    lowvit.save(tiny(classes=(), act_layer="mish"), tmp_path / "mish")
    monkeypatch.delattr(new_run, "calibrate")
    with pytest.raises(LowvitError, match="The C export cannot run the operator mish"):
        search("--min-cosine 0.9 --format c", tmp_path / "mish")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "Give either"),
        ("--max-drop 1 --min-cosine 0.9", "Give either"),
        ("--max-drop 0", "--max-drop must be"),
        ("--min-cosine 98", "--min-cosine must be"),
        ("--min-cosine 0.9 --format packed", "Give --max-drop"),
        ("--max-drop 1 --format qdq", "packed"),
        ("--max-drop 1 --held-out 47", "leaves too few"),
        ("--max-drop 1 --format packed --exclude *", "no weights"),
    ],
)
def test_bad_requests_are_refused(search, options, words):
    with pytest.raises(LowvitError, match=words):
        search(options)


def test_a_quantized_model_and_another_runs_folder_are_refused(search, quantized_run, tmp_path):
    with pytest.raises(LowvitError, match="Give its float model"):
        search(model=quantized_run)
    shutil.copytree(quantized_run, tmp_path / "run", dirs_exist_ok=True)
    with pytest.raises(LowvitError, match="not from a search"):
        search()


@pytest.mark.parametrize("format", ["onnx", "packed", "c"])
def test_sizes_are_those_of_the_exported_files(format, tmp_path):
    wide, mixed = (quantized(8, 8, model=tiny(embed_dim=48, depth=1), override=o) for o in ([], ["*fc1=w5", "*fc2=w3"]))
    real = EXPORTERS[format].write(mixed, mixed.card, tmp_path / "m").bytes
    assert file_bytes(mixed, format) == real
    assert Sizes(wide, format).of_file(widths_of(mixed)) == pytest.approx(real, rel=0.02)
    assert real < 0.95 * file_bytes(wide, format)


@pytest.mark.parametrize("format", ["packed", "c"])
def test_sizes_of_coded_models_follow_from_one_file(format):
    wide, narrow = (coded(bits, tiny(embed_dim=96, depth=1)) for bits in (5, 3))
    foreseen = Sizes(wide, format).of_file(stored_widths(narrow, format))
    assert foreseen == pytest.approx(file_bytes(narrow, format), rel=0.03)


def test_a_search_that_version_1_left_unfinished_goes_on(search, searched, tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "formats/version2/search/search.json").read_text())
    own = {"goal": {"max_drop": 0.02}, "format": "packed", "weights": read_record(searched).weights}
    (tmp_path / "run").mkdir()
    (tmp_path / "run/search.json").write_text(json.dumps(stored | own | {"chosen": None, "exported": None}))
    with pytest.raises(LowvitError, match="other options"):
        search("--max-drop 2 --format packed")
    search()
    assert same(weights(tmp_path / "run"), weights(searched))


def test_the_divergence_decides_among_few_images_and_the_count_among_many():
    divergences = torch.full((64,), 0.02)
    assert steadied(None, divergences).size == pytest.approx(1)
    assert steadied(Drop(3, 2), divergences).size == pytest.approx(1.12, abs=0.01)
    assert steadied(Drop(3, 0.05), divergences).size == pytest.approx(2.98, abs=0.01)


@pytest.mark.parametrize("classes", [2, 10])
def test_the_divergence_foretells_a_calibrated_classifiers_drop_and_errs_high_among_many_classes(classes):
    """For small noise of variance s², the divergence is s²/2 (1 - sum(p²)). A tie of the two likeliest classes, whose
    density is d, loses s²/2 d (p1 + p2). So the rule is exact for two, and a third adds only to the divergence."""
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(200_000, classes, generator=generator)
    noisy = logits + 0.4 * torch.randn(logits.shape, generator=generator)
    chances = logits.softmax(1)
    lost = 100 * (chances.amax(1) - chances.gather(1, noisy.argmax(1, keepdim=True))[:, 0]).mean().item()
    top, width = chances.topk(2).values, 0.2
    at_ties = ((top[:, 0] / top[:, 1]).log() < width) * top.sum(1) / width
    excess = (1 - chances.square().sum(1)).mean().item() / (at_ties.mean().item())
    foretold = steadied(None, Classes().divergence({"logits": noisy}, {"logits": logits})).size
    assert foretold / lost == pytest.approx(excess, rel=0.1)
    assert foretold == pytest.approx(lost, rel=0.05) if classes == 2 else excess > 1.2
