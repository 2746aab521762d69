import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import cli, same, summary, weights, write_images

from lowvit import LowvitError, files
from lowvit.formats.checkpoint import ModelFile
from lowvit.training.loop import Interrupted
from lowvit.training.run_folder import read_metrics
from lowvit.training.stepper import Stepper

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
    for step, number in (26, signal.SIGTERM), (28, signal.SIGINT):
        _at_step(monkeypatch, step, lambda number=number: signal.raise_signal(number))
        with pytest.raises(Interrupted, match=f"saved at step {step + 1} of 36"):
            train(EVERYTHING, "--labels", labels)
    broken = train(EVERYTHING, "--labels", labels)
    assert same(_tensors(whole), _tensors(broken)) and same(weights(whole), weights(broken))
    assert [(r["step"], r["loss"]) for r in read_metrics(whole)] == [
        (r["step"], r["loss"]) for r in read_metrics(broken)
    ]


def test_a_full_disk_leaves_the_checkpoint_whole(train, tmp_path, monkeypatch):
    def fill_disk():
        real = Path.write_bytes

        def write(path, content):
            real(path, content[:100])
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(Path, "write_bytes", write)

    _at_step(monkeypatch, 2, fill_disk)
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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


RANK_SCRIPT = """
import os, sys, json, torch
from lowvit import distributed
from lowvit.cli.main import run
from lowvit.training.stepper import Stepper

real, folder = Stepper.__call__, sys.argv[1]

def step(self, number, batch):
    may_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] < os.environ["TORCHELASTIC_MAX_RESTARTS"]
    if number == 3 and os.environ["RANK"] == "1" and may_restart:
        os.kill(os.getpid(), 9)
    result = real(self, number, batch)
    torch.save(self.model.state_dict(), f"{folder}/rank{os.environ['RANK']}.pt")
    return result

Stepper.__call__ = step
with distributed.joined():
    for command in json.loads(sys.argv[2]):
        run(command)
"""


def _script(tmp_path, *commands):
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    return tmp_path / "rank.py", tmp_path, json.dumps([list(map(str, command)) for command in commands])


def test_two_nodes_match_one_process(train, data, model_file, labels, tmp_path, capsys):
    # One step of plain SGD moves each parameter by its gradient.
    options = "--wbits 4 --abits 4 --opt sgd --lr 0.1 --step-lr 0.1 --epochs 1 --batch-size 48"
    script = _script(
        tmp_path,
        ["train", "--model", model_file, "--data", data, "--out", tmp_path / "two", *options.split()],
        ["label", "--teacher", model_file, "--data", data, "--out", tmp_path / "labels", "--min-area", 0.3],
        ["eval", tmp_path / "two", "--data", write_images(tmp_path / "odd", 601), "--json"],
    )
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    nodes = [_torchrun("--nnodes=2", f"--node-rank={rank}", *address, *script) for rank in (0, 1)]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert same(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)))
    torch.testing.assert_close(weights(train(options) / "last.safetensors"), weights(tmp_path / "two/last.safetensors"))
    assert all(path.read_bytes() == (tmp_path / "labels" / path.name).read_bytes() for path in labels.glob("s*"))
    assert (tmp_path / "two/log-rank1.txt").exists()
    capsys.readouterr()
    cli("eval --json", tmp_path / "two", "--data", tmp_path / "odd")
    assert capsys.readouterr().out in outputs[0]


def test_a_dead_rank_ends_the_job_and_a_restart_continues_it(train, data, model_file, tmp_path):
    options = "--opt sgd --lr 0.01 --epochs 1 --batch-size 8 --save-every 16 --resume auto"
    script = _script(
        tmp_path, ["train", "--model", model_file, "--data", data, "--out", tmp_path / "two", *options.split()]
    )
    job = _torchrun("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1", *script)
    output = job.communicate(timeout=200)[0]
    assert job.returncode == 0, output
    assert "Resuming at step 2" in (tmp_path / "two/log-rank0.txt").read_text()
    torch.testing.assert_close(weights(train(options) / "last.safetensors"), weights(tmp_path / "two/last.safetensors"))


def test_local_ranks_save_on_sigterm_and_one_rank_resumes(train, data, model_file, tmp_path):
    options, run = "--epochs 40 --batch-size 8 --resume auto", tmp_path / "run"
    command = [
        sys.executable,
        "-m",
        "lowvit",
        "train",
        "--nproc",
        "2",
        "--model",
        model_file,
        "--data",
        data,
        "--out",
        run,
    ]
    job = subprocess.Popen([*command, *options.split()], stderr=subprocess.PIPE, text=True)
    while job.poll() is None and len(read_metrics(run)) < 3:
        time.sleep(0.01)
    os.kill(job.pid, signal.SIGTERM)
    errors = job.communicate(timeout=100)[1]
    assert job.returncode == 143 and "Stopped and saved" in errors and "Traceback" not in errors, errors
    assert summary(train(options))["step"] == 240
