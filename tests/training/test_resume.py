import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import cli, same, summary, tiny, weights, write_images

import lowvit
from lowvit import LowvitError, files
from lowvit.calibration.refitting import WeightFit
from lowvit.checkpoint.container import ModelFile
from lowvit.signals import Stopped
from lowvit.stepping.constraints import Constraints
from lowvit.stepping.stepper import Stepper
from lowvit.training.run.metrics import read_metrics

EVERYTHING = (
    "--wbits 3 --abits 3 --epochs 6 --reg --freeze-above 0.01 --drop-path 0.2 --learn-widths layer --lr 0.01 "
    "--sched plateau --patience-epochs 0 --resume auto --save-every 32 --log-every 8"
)


class Crash(BaseException):
    pass


def _at_step(monkeypatch, when, action):
    real = Stepper.__call__

    def step(self, number, batch):
        if number == when:
            monkeypatch.setattr(Stepper, "__call__", real)
            action()
        return real(self, number, batch)

    monkeypatch.setattr(Stepper, "__call__", step)


def _crash():
    raise Crash


def _tensors(run):
    return ModelFile.read(run / "last.safetensors").tensors


def test_a_broken_run_ends_bit_identical_whatever_its_workers(train, labels, monkeypatch):
    whole = train(EVERYTHING, "--labels", labels, out="whole")
    for step, workers in (0, 0), (5, 2), (11, 0), (23, 1):
        _at_step(monkeypatch, step, _crash)
        with pytest.raises(Crash):
            train(EVERYTHING, f"--workers {workers} --labels", labels)
    for step, number in (26, signal.SIGTERM), (28, signal.SIGINT), (32, signal.SIGHUP):
        _at_step(monkeypatch, step, lambda number=number: signal.raise_signal(number))
        with pytest.raises(Stopped, match=f"saved at step {step + 1} of 36"):
            train(EVERYTHING, "--labels", labels)
    broken = train(EVERYTHING, "--labels", labels)
    assert same(_tensors(whole), _tensors(broken)) and same(weights(whole), weights(broken))
    assert [(r["step"], r["loss"]) for r in read_metrics(whole)] == [
        (r["step"], r["loss"]) for r in read_metrics(broken)
    ]


def test_a_full_disk_leaves_the_checkpoint_whole(train, tmp_path, monkeypatch):
    def no_space(descriptor):
        os.ftruncate(descriptor, 100)
        raise OSError(28, "No space left on device")

    _at_step(monkeypatch, 2, lambda: monkeypatch.setattr(os, "fsync", no_space))
    with pytest.raises(LowvitError, match="No space left"):
        train("--save-every 16")
    assert ModelFile.read(tmp_path / "run/last.safetensors").state()["step"] == 2
    assert not list((tmp_path / "run").glob("*.partial"))


def test_a_run_is_never_overwritten_or_continued_as_another(train, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    run = train("--lr 0.001", data=copy)
    with pytest.raises(LowvitError, match="already holds a run"):
        train("--lr 0.001", data=copy)
    with pytest.raises(LowvitError, match=r"--lr was 0\.001 and is now 0\.002"):
        train("--lr 0.002 --resume auto", data=copy)
    with files.exclusive(run), pytest.raises(LowvitError, match="Another process"):
        train("--lr 0.001 --resume auto", data=copy)
    cli("train --resume must --config", run / "config.yaml")
    write_images(copy / "train", 50)
    with pytest.raises(LowvitError, match="images have changed"):
        train("--lr 0.001 --resume auto", data=copy)
    with pytest.raises(LowvitError, match="other files"):
        train(out="data")


def _saved_step(run):
    return ModelFile.read(run / "last.safetensors").state()["step"]


def test_any_crash_between_updates_keeps_the_steps_before_it(train, tmp_path, monkeypatch):
    _at_step(monkeypatch, 4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("--resume auto")
    assert _saved_step(tmp_path / "run") == 4
    # One inside an update leaves weights that belong to no step.
    _at_step(monkeypatch, 5, lambda: monkeypatch.setattr(Constraints, "after_update", lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        train("--resume auto")
    assert _saved_step(tmp_path / "run") == 4


@pytest.mark.parametrize("mishap", [Crash, Stopped])
@pytest.mark.parametrize("epoch", [1, 3])
def test_an_epoch_is_saved_before_its_validation_which_stops_at_once(train, tmp_path, monkeypatch, mishap, epoch):
    options = "--epochs 3 --sched plateau --patience-epochs 0 --keep-every 1 --resume auto"
    whole, went_on = train(options, out="whole"), []

    def evaluate(*_):
        _crash() if mishap is Crash else signal.raise_signal(signal.SIGINT)
        went_on.append(True)

    with monkeypatch.context() as patch, pytest.raises(mishap):
        _at_step(patch, 6 * epoch - 1, lambda: patch.setattr("lowvit.training.train.evaluate", evaluate))
        train(options)
    assert _saved_step(tmp_path / "run") == 6 * epoch and not went_on
    broken = train(options)
    assert same(_tensors(whole), _tensors(broken)) and summary(whole)["scores"] == summary(broken)["scores"]
    assert [row["step"] for row in read_metrics(broken) if row["kind"] == "validation"] == [0, 6, 12, 18]
    assert len(list(broken.glob("epoch-*"))) == 3


@pytest.mark.parametrize("effort", ["quick", "thorough --calib-steps 3"])
def test_a_stopped_calibration_continues_from_its_last_block(train, tmp_path, monkeypatch, effort):
    options, real, fitted = f"--wbits 3 --abits 3 --epochs 0 --calib {effort}", WeightFit.fit, []

    def counted(layer, *rest):
        fitted.append(layer)
        if len(fitted) == 6:  # in the second block, since each has four linear layers
            signal.raise_signal(signal.SIGTERM)
        real(layer, *rest)

    whole, other = train(options, out="whole"), train(options, "--seed 1", out="other")
    monkeypatch.setattr(WeightFit, "fit", counted)
    with pytest.raises(Stopped, match="while calibrating"):
        train(options)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert same(_tensors(train(options, "--resume must")), _tensors(whole))
    assert len(fitted) == 6 + 5 and not (tmp_path / "run/calibration").exists()
    assert same(_tensors(train(options, "--seed 1", out="copy")), _tensors(other)) and len(fitted) == 6 + 5 + 9


def _stop_at(step, train, monkeypatch, *words, **settings):
    _at_step(monkeypatch, step - 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        train(*words, **settings)


def test_a_copied_or_moved_run_continues_where_its_config_is(train, tmp_path, monkeypatch):
    _stop_at(3, train, monkeypatch, out="a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    cli("train --resume auto --config", tmp_path / "b/config.yaml")
    assert [_saved_step(tmp_path / name) for name in "ab"] == [3, 6]
    (tmp_path / "deep").mkdir()
    monkeypatch.chdir((tmp_path / "a").rename(tmp_path / "deep/c"))
    cli("train --resume must --config config.yaml")
    assert same(_tensors(Path()), _tensors(tmp_path / "b")) and not (tmp_path / "a").exists()


@pytest.mark.parametrize("source", ["--teacher teacher.safetensors", "--labels labels"])
def test_a_moved_project_continues(data, model_file, labels, tmp_path, monkeypatch, source):
    shutil.copytree(data, tmp_path / "old/photos")
    shutil.copytree(labels, tmp_path / "old/labels")
    for name in "model", "teacher":
        shutil.copy(model_file, tmp_path / f"old/{name}.safetensors")
    monkeypatch.chdir(tmp_path / "old")
    line = (
        f"train --model model.safetensors {source} --data photos --batch-size 8 --epochs 1 --out runs/a --resume auto"
    )
    _stop_at(2, cli, monkeypatch, line)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    _stop_at(4, cli, monkeypatch, "train --config runs/a/config.yaml --resume auto")
    with pytest.raises(LowvitError, match="--model was"):
        cli(line.replace("model.safetensors", "teacher.safetensors"))
    cli(line)
    assert _saved_step(Path("runs/a")) == 6 and not (tmp_path / "old").exists()


def test_other_validation_images_or_another_teacher_are_refused(train, data, model_file, tmp_path, monkeypatch):
    photos, teacher = shutil.copytree(data, tmp_path / "photos"), shutil.copy(model_file, tmp_path / "teacher")
    _stop_at(3, train, monkeypatch, "--teacher", teacher, data=photos)
    Path(teacher).unlink()
    lowvit.save(tiny(), teacher)
    with pytest.raises(LowvitError, match="is not the model that"):
        train("--resume auto --teacher", teacher, data=photos)
    write_images(photos / "val", 21, seed=9)
    with pytest.raises(LowvitError, match="validation images have changed"):
        train("--resume auto --teacher", model_file, data=photos)
    (tmp_path / "run/images.npz").write_bytes(b"PK")
    with pytest.raises(LowvitError, match="validation images have changed"):
        train("--resume auto --teacher", model_file, data=photos)
    assert summary(train("--resume auto --teacher", model_file))["step"] == 6


def test_a_damaged_log_never_blocks_a_resume(train, tmp_path, monkeypatch):
    _stop_at(3, train, monkeypatch, "--log-every 8")
    first, *rest = (tmp_path / "run/metrics.jsonl").read_bytes().splitlines(keepends=True)
    junk = [first[:30] + rest[0], b"\0\xff\0\n", b"[1]\n", b'{"kind": "train", "step": "2", "epoch": 0}\n', b"[" * 9999]
    (tmp_path / "run/metrics.jsonl").write_bytes(b"".join([*rest, *junk]))
    (tmp_path / "run/summary.json").write_text("[]")
    shutil.rmtree(tmp_path / "run/tensorboard")
    (tmp_path / "run/tensorboard").touch()
    (tmp_path / "run/.last.safetensors.0123.partial").touch()
    run = train("--resume must --log-every 8")
    assert [row["step"] for row in read_metrics(run)] == [1, 2, 3, 4, 5, 6, 6] and not list(run.glob(".*.partial"))
    assert summary(run)["step"] == 6
