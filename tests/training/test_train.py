import csv
import json
import shutil
import zipfile

import pytest
import torch
import yaml
from helpers import cli, images, same, summary, tiny, weights, write_images

import lowvit
from lowvit import LowvitError
from lowvit.calibration.planning import make_plan
from lowvit.data.batches import Reader
from lowvit.quant.bitops import bitops, least_bitops
from lowvit.quant.convert import plan_of
from lowvit.quant.options import QuantOptions
from lowvit.training import new_run
from lowvit.training.run.metrics import read_metrics

W4 = "--wbits 4 --abits 4"


def last(run):
    return weights(run / "last.safetensors")


def test_float_training_learns_and_the_result_evaluates(model_file, data, capsys, tmp_path):
    shutil.copytree(data / "val", tmp_path / "val")  # no training folder, and fewer than five classes
    cli("eval --json", model_file, "--data", tmp_path)
    score = json.loads(capsys.readouterr().out)
    assert score.keys() == {"top1", "top5", "loss", "images"}
    assert (score["top1"], score["top5"], score["images"]) == (100, 100, 21)


@pytest.mark.parametrize("source", ["itself", "labels", "teacher"])
def test_distillation_recovers_two_bit_accuracy(train, labels, model_file, source, capsys):
    extra = {"itself": [], "labels": ["--labels", labels], "teacher": ["--teacher", model_file]}[source]
    scores = summary(train("--wbits 2 --abits 2 --epochs 5 --calib ranges --lr 2e-3", *extra))["scores"]
    assert scores["last"]["loss"] < scores["start"]["loss"] and scores["last"]["top1"] > 90
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:6]] == [
        "float",
        "calibrated",
        "last",
        "best",
    ]


def test_a_teacher_gets_its_own_size(train, tmp_path):
    lowvit.save(tiny(side=24), tmp_path / "teacher")  # which would refuse the student's 16 pixels
    assert summary(train(W4, "--teacher", tmp_path / "teacher"))["step"] == 6


def test_unlabelled_images_distil(train, tmp_path, capsys):
    flat = write_images(tmp_path / "flat", 30, classes=None)
    assert summary(train(W4, data=flat))["scores"]["reference"]["top1"] == 100
    assert "agreement" in capsys.readouterr().out
    with pytest.raises(LowvitError, match="needs class folders"):
        train(data=flat, out="float")


def test_a_teacher_judges_unlabelled_images_at_its_own_size(train, tmp_path, model_file):
    flat, teacher = write_images(tmp_path / "flat", 60, classes=None), tmp_path / "teacher.safetensors"
    lowvit.save(lowvit.load(model_file, img_size=20), teacher)
    assert summary(train("--teacher", teacher, data=flat))["scores"]["last"]["top1"] == 100


def test_unlabelled_validation_without_a_judge_fails_before_the_run_begins(train, tmp_path):
    write_images(tmp_path / "mixed/train", 9)
    write_images(tmp_path / "mixed/val", 3, classes=None)
    with pytest.raises(LowvitError, match="a model to agree with"):
        train("--val-data", tmp_path / "mixed/val", data=tmp_path / "mixed/train")
    assert not (tmp_path / "run/last.safetensors").exists()


def test_calibration_options_that_kept_steps_leave_idle_are_named(train, quantized_run, caplog):
    train("--wbits 3 --abits 3 --epochs 0 --no-rotate --calib-images 8", model=quantized_run)
    assert "no effect: --rotate, --calib-images." in caplog.text


def test_a_quantized_start_keeps_its_own_weights(train, quantized_run, model_file):
    for words in ["--num-classes 5"], ["--finetune", model_file]:
        with pytest.raises(LowvitError, match="Give a float --model"):
            train(W4, *words, model=quantized_run)


def test_new_classes_need_float_training_first(train, tmp_path):
    pets = write_images(tmp_path / "pets", 30, classes=("cat", "dog", "émeu [b]"))
    with pytest.raises(LowvitError, match="Tune it in float first"):
        train(W4, data=pets)
    assert lowvit.load(train(data=pets)).card.classes == ("cat", "dog", "émeu [b]")


def test_calibration_reads_training_images_only(train, monkeypatch):
    roots, read, calibrate = set(), Reader.read, new_run.calibrate
    monkeypatch.setattr(Reader, "read", lambda self, *a: roots.add(self.images.source.root.name) or read(self, *a))
    seen = []
    monkeypatch.setattr(new_run, "calibrate", lambda *a, **k: seen.append(set(roots)) or calibrate(*a, **k))
    assert summary(train(W4, "--epochs 0"))["step"] == 0
    assert seen == [{"train"}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--reg", "does nothing without --wbits"),
        ("--batch-size 9 --num-crops 4", "Try 8"),
        ("--opt adamm --lr 1", "Did you mean adam"),
        ("--momentum 0.5", "no --momentum"),
        ("--resume must", "no last.safetensors"),
        ("--lr nan", "--lr must be"),
        ("--sched piecewise --decay-milestones 1,2 --decay-factors 1,-0.1", "--decay-factors must be at least 0"),
        ("--lr-cycle-limit 2 --lr-cycle-decay -1", "--lr-cycle-decay must be at least 0"),
        ("--lr-noise 5", "--lr-noise must be between 0 and 1"),
        ("--wbits 4 --softmax plain", "--softmax does nothing without --abits"),
        ("--abits 4 --weight-steps tensor", "--weight-steps does nothing without --wbits"),
        (f"{W4} --learn-widths layer --bitops-budget 0.001", r"takes 0\.001\d* G BitOps. Raise --bitops-budget"),
        (f"{W4} --learn-widths layer --classifier-only", "freezes the widths"),
    ],
)
def test_bad_options_fail_before_any_checkpoint(train, tmp_path, options, message):
    with pytest.raises(LowvitError, match=message):
        train(options)
    assert summary(train("--epochs 0"))["step"] == 0  # and leave the folder usable


def test_accumulation_gives_the_same_steps(train):
    whole, split = (last(train(f"--opt sgd --lr 0.01 --grad-accum-steps {n}", out=f"run{n}")) for n in (1, 4))
    torch.testing.assert_close(whole, split, atol=1e-6, rtol=1e-5)


def test_a_run_goes_on_at_its_widths_or_steps_down_with_fresh_steps(train, quantized_run):
    before = weights(quantized_run)
    assert same(before, last(train("--wbits 3 --abits 3 --epochs 0", model=quantized_run, out="same")))
    lower = train("--wbits 2 --abits 2", model=quantized_run, out="lower")
    assert plan_of(lowvit.load(lower))["blocks.0.mlp.fc1"].specs["weight"].bits == 2
    key = "blocks.0.mlp.fc1.weight_quantizer.base_step"
    assert last(lower)[key].mean() > 1.3 * before[key].mean()
    assert same(weights(lower / "float.safetensors"), weights(quantized_run / "float.safetensors"))
    assert same(before, last(train("--epochs 0", model=quantized_run, out="unnamed")))


def test_steps_for_each_token_train_analyze_and_export(train, tmp_path, data):
    run = train(W4, "--input-steps token")
    cli("analyze", run, "--data", data, "--write-config", tmp_path / "mixed.yaml")
    cli("export", run, "--out", tmp_path / "m.onnx")
    assert plan_of(lowvit.load(run))["blocks.0.mlp.fc2"].specs["input"].by_token
    assert "blocks.0.mlp.fc2.input=a" in (tmp_path / "mixed.yaml").read_text()
    assert summary(run)["scores"]["last"]["top1"] > 90


def test_learned_widths_meet_the_budget_and_export(train, tmp_path, capsys):
    run = train("--wbits 4 --abits 4 --learn-widths head --bitops-budget 0.002 --epochs 3 --show-widths")
    assert "M BitOps" in capsys.readouterr().out
    cli("export", run, "--out", tmp_path / "m.safetensors")
    assert 0.95 * 2e6 < bitops(lowvit.load(tmp_path / "m.safetensors")) == bitops(lowvit.load(run)) <= 2e6
    further = train("--wbits 4 --abits 4", model=tmp_path / "m.safetensors", out="further")
    assert bitops(lowvit.load(further / "last.safetensors")) == bitops(lowvit.load(run))


def test_the_least_budget_is_met_even_by_a_run_that_starts_late(train, model_file):
    least = least_bitops(make_plan(lowvit.load(model_file), images(1), QuantOptions(4, 4, learn_widths="layer")))
    run = train(W4, "--learn-widths layer --epochs 4 --start-epoch 3 --bitops-budget", (least + 1) / 1e9)
    assert bitops(lowvit.load(run)) == least


def test_an_override_lets_an_option_act_without_its_width(train):
    run = train("--wbits 4 --softmax plain --epochs 0 --override *.softmax=a4")
    assert not plan_of(lowvit.load(run))["blocks.0.attn.sdpa"].peak


def test_a_non_finite_loss_stops_the_run_and_keeps_its_checkpoint(train, tmp_path):
    with pytest.raises(LowvitError, match=r"non-finite at step \d"):
        train("--opt sgd --lr 1e30")
    assert all(tensor.isfinite().all() for tensor in last(tmp_path / "run").values())


def test_ending_below_the_start_is_reported(train, capsys):
    scores = summary(train(W4, "--lr 1"))["scores"]
    assert "below its calibrated start" in capsys.readouterr().out and scores["best"]["step"] == 0


@pytest.mark.parametrize(("taught", "step"), [(False, 6), (True, 12)])
def test_the_best_state_is_the_closest_to_float_unless_another_model_teaches(
    train, model_file, monkeypatch, taught, step
):
    scripted = iter([(80, 0.3), (75, 0.1), (85, 0.2), (60, 0.4)])  # the start and three epochs, on held-back images

    def evaluate(model, images, *_):
        return dict(zip(("top1", "kl"), next(scripted) if len(images) == 4 else (90, 0), strict=True), images=100)

    monkeypatch.setattr("lowvit.training.train.evaluate", evaluate)
    run = train(W4, "--epochs 3", *(["--teacher", model_file] if taught else []))
    assert summary(run)["scores"]["best"]["step"] == step


def test_the_folder_explains_and_replays_the_run(train, tmp_path):
    run = train(W4, "--epochs 2 --keep-every 2 --preview-every 40 --log-every 16 --exclude", "head")
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["lr"] > 0 and config["exclude"] == ["head"]
    with (run / "options.csv").open() as file:
        assert next(csv.DictReader(file))["wbits"] == "4"
    assert all(name.endswith(".py") for name in zipfile.ZipFile(run / "source.zip").namelist())
    assert [path.name for path in run.glob("epoch-*")] == ["epoch-0002.safetensors"]
    assert len(list(run.glob("previews/*.png"))) == 2 and list(run.glob("tensorboard/events*"))
    assert json.loads((run / "environment.json").read_text())["versions"]["torch"]
    assert json.loads((run / "calibrated-steps.json").read_text())["blocks.0.mlp.fc2.input_quantizer"]["offset"]
    rows = [row for row in read_metrics(run) if row["kind"] == "train"]
    assert [row["samples"] for row in rows] == [16, 32, 48, 64, 80, 96]
    assert {"seconds_per_sample", "data_wait_seconds", "lr", "oscillating/blocks.0.attn.qkv"} < rows[0].keys()
    log = (run / "log-rank0.txt").read_text()
    cli("train --config", run / "config.yaml", "--out", tmp_path / "replay")
    assert same(last(run), last(tmp_path / "replay"))
    assert (run / "log-rank0.txt").read_text() == log
