"""What the commands and the report say at the end, and that the commands which they suggest run."""

import html
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import cli, summary, tiny

import lowvit
from lowvit.analysis.class_changes import largest_falls
from lowvit.analysis.size import megabytes
from lowvit.analysis.verdict import chance_in_words, drop_in_words, training_in_words
from lowvit.cli.main import run
from lowvit.cli.next_command import data_flags
from lowvit.console import command_line
from lowvit.export.sizes import file_bytes
from lowvit.stepping.objective import Objective
from lowvit.tasks.classes import Classes, IndependentLabels
from lowvit.tasks.features import Features
from lowvit.training.run.metrics import read_metrics
from lowvit.training.run.state import is_worse

OLD_RUN = Path(__file__).parents[1] / "formats/version2/run"


def suggested(output):
    label, program, *words = shlex.split(output.splitlines()[-1])
    assert (label, program) == ("Next:", "lowvit")
    return words


def test_each_next_command_runs_and_each_summary_has_the_size_and_the_loss(train, labels, tmp_path, capsys):
    folder = train("--wbits 2 --abits 2 --calib ranges --labels", labels, out="it's a $run")
    outputs = [capsys.readouterr().out]
    for command in "export", "eval":
        words = suggested(outputs[-1])
        assert words[0] == command
        run(words)
        outputs.append(capsys.readouterr().out)
    size = (folder / "packed.safetensors").stat().st_size
    assert file_bytes(lowvit.load(folder), "packed") == size
    cli("report", folder)
    loss = drop_in_words(Classes(), summary(folder)["scores"]["best"], labelled=True, judge="float")
    assert all(megabytes(size) in output and loss in output for output in outputs)
    page = html.unescape((folder / "report.html").read_text())
    assert loss in page and shlex.join(suggested(outputs[0])) in page
    assert "KL divergence in training" in page and "KL divergence in validation" in page


def test_a_run_scored_alone_suggests_its_float_model(quantized_run, data, capsys):
    cli("eval", quantized_run, "--mean 0.5 0.5 0.5 --skip-unreadable --data", data)
    output = capsys.readouterr().out
    assert "±" not in output and "--mean 0.5 0.5 0.5" in output and "--skip-unreadable" in output
    run(suggested(output))
    assert "paired on 21 images" in capsys.readouterr().out


def test_words_reach_the_shell_as_they_are():
    assert command_line("report", Path("-x"), "a b", "\x1b[2J") == r"lowvit report ./-x 'a b' '\x1b[2J'"
    options = {"data": "t.csv", "label_column": ["a", "b"], "workers": 2, "lr": 1}
    assert data_flags(options) == ["--data", "t.csv", "--label-column", "a", "b"]


@pytest.mark.parametrize(
    ("drop", "words"),
    [
        (0.9, "Its difference from float is within noise: -0.90 ± 0.98 points of top-1"),
        (0.0, "Its difference from float is within noise: +0.00 ± 0.98 points of top-1"),
        (1.1, "It loses 1.10 ± 0.98 points of top-1 against float"),
        (-1.1, "It gains 1.10 ± 0.98 points of top-1 against float"),
    ],
)
def test_only_a_difference_beyond_noise_is_called_a_loss(drop, words):
    score = {"top1": 80, "images": 1000, "drop": drop, "drop_error": 0.5}
    assert drop_in_words(Classes(), score, labelled=True, judge="float").startswith(words)
    assert "it has top-1 80.00 ± 0.98%" in drop_in_words(Classes(), score, labelled=False, judge="float")


@pytest.mark.parametrize(
    ("top1", "kl", "is_behind", "words"),
    [
        (79.5, 0.2, True, "no clear gain"),
        (80.5, 0.2, True, "last.safetensors"),
        (70, 0.2, True, "ended below"),
        (70, 0.05, True, "ended below"),
        (79.5, 0.05, False, None),
        (85, 0.2, False, None),
    ],
)
def test_kl_ranks_checkpoints_unless_accuracy_differs_beyond_noise(top1, kl, is_behind, words):
    start = {"top1": 80, "kl": 0.1, "images": 1000, "drop": 5, "drop_error": 0.5, "step": 0}
    last = start | {"top1": top1, "kl": kl, "drop": 85 - top1, "step": 9}
    scores = {"start": start, "last": last, "best": start if is_behind else last}
    stored = {"task": "classes", "labelled": True, "ranks_by_divergence": True, "scores": scores}
    assert is_worse(last, start, stored) == is_behind
    assert words in training_in_words(stored, "start") if words else training_in_words(stored, "start") is None


def test_a_model_near_chance_is_called_that(train, tmp_path, data, capsys):
    model = tiny()
    model.head.bias.data[0] = 100
    lowvit.save(model, tmp_path / "blind")
    folder = train("--wbits 8 --abits 8 --epochs 0", model=tmp_path / "blind")
    trained = capsys.readouterr().out
    run(suggested(trained))
    cli("eval", folder, "--data", data)
    words = "near chance: its top-1 is 33.33%, and a blind guess gets 33.33%."
    assert all(words in text for text in (trained, capsys.readouterr().out, (folder / "report.html").read_text()))
    assert "widths are not the cause" in trained
    assert chance_in_words(Classes(), {"top1": 60}, 3) is None


def test_other_tasks_have_their_own_chance():
    assert "near chance" in chance_in_words(Features(), {"recall10": 0.02, "images": 501}, 0)
    task, marks = IndependentLabels(), (torch.arange(200).view(100, 2) % 20 < 2).float()  # most images have no label
    sound, blind = (task.score(task.measure({"logits": x}, None, marks), None) for x in (marks, 0 * marks))
    assert chance_in_words(task, sound, 2) is None
    assert "is 10.00%, and a blind guess gets 10.00%" in chance_in_words(task, blind, 2)


def test_a_class_that_fell_by_chance_is_not_called_a_loss():
    after = {"class_top1": [80, 90, 100, None], "class_lost": [3, 12, 0, 0], "class_gained": [1, 2, 0, 0]}
    falls = largest_falls("abcd", {"class_top1": [100, 100, 100, None]}, after)
    assert [(fall.name, fall.is_loss) for fall in falls] == [("b", True), ("a", False)]


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_training_curve_is_the_kl_divergence(is_stored):
    student, teacher, pixels = tiny(), tiny(seed=1), torch.randint(256, (4, 16, 16, 3), dtype=torch.uint8)
    objective = Objective(student, None if is_stored else teacher, None, Classes(), 2.0, 0.0, 0.5)
    ours, theirs = (model(objective.normalize(pixels)).detach() / 2 for model in (student, teacher))
    *_, kl = objective(pixels, torch.zeros(4, dtype=torch.long), theirs.softmax(1) if is_stored else None, None)
    assert kl.item() == pytest.approx(Classes().divergence({"logits": ours}, {"logits": theirs}).mean().item(), 1e-3)


def test_an_old_run_is_reported_without_an_invented_error_bar(tmp_path, capsys):
    folder = shutil.copytree(OLD_RUN, tmp_path / "run")
    assert not any("kl" in row for row in read_metrics(folder))
    cli("report", folder)
    cli("export", folder, "--out", tmp_path / "m.safetensors")
    page = (folder / "report.html").read_text()
    assert all("no error bar" in text and "±" not in text for text in (page, capsys.readouterr().out))
    assert "Loss in training" in page
