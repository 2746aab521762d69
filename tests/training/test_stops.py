"""Stop real processes, as schedulers, terminals and pipes do."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import cli, same, summary, weights, write_images

from lowvit.checkpoint.container import ModelFile
from lowvit.training.run.metrics import read_metrics

OPTIONS = "--epochs 20 --batch-size 8 --log-every 8 --resume auto"


@pytest.fixture
def start(data, model_file, tmp_path):
    """Start a run, and return its process once it is in the middle of an epoch."""
    jobs = []

    def start(options, **settings):
        command = [
            sys.executable,
            "-m",
            "lowvit",
            "train",
            "--model",
            model_file,
            "--data",
            data,
            "--out",
            tmp_path / "run",
        ]
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | settings
        jobs.append(job := psutil.Popen([*command, *f"{OPTIONS} {options}".split()], text=True, **settings))
        while job.poll() is None and len(read_metrics(tmp_path / "run")) < 3:
            time.sleep(0.005)
        return job

    yield start
    for job in jobs:
        if job.poll() is None:
            _signal_all(job, signal.SIGKILL)


def _signal_all(job, number):
    for process in [*job.children(recursive=True), job]:
        process.send_signal(number)


def _check_saved(job, run, status):
    errors = job.communicate(timeout=100)[1]
    assert job.returncode == status and "Traceback" not in errors, errors
    saved = ModelFile.read(run / "last.safetensors").state()["step"]
    assert 2 <= saved == read_metrics(run)[-1]["step"] < 120
    return errors


def test_a_signal_to_every_process_saves_and_so_does_a_killed_worker(start, train, tmp_path):
    job = start("--workers 2")
    _signal_all(job, signal.SIGTERM)
    assert "Stopped and saved at step" in _check_saved(job, tmp_path / "run", 143)
    job = start("--workers 2")
    while len(workers := job.children()) < 2:
        time.sleep(0.005)
    workers[0].kill()
    assert "A loader process failed" in _check_saved(job, tmp_path / "run", 1)
    assert same(*(weights(train(OPTIONS, out=out) / "last.safetensors") for out in ("run", "whole")))


@pytest.mark.long
def test_two_ranks_with_workers_save_on_sighup_and_one_rank_resumes(start, train, tmp_path):
    job = start("--nproc 2 --workers 1")
    _signal_all(job, signal.SIGHUP)
    assert "Stopped and saved at step" in _check_saved(job, tmp_path / "run", 129)
    assert summary(train(OPTIONS))["step"] == 120


@pytest.mark.long
def test_a_closed_pipe_and_a_hangup_under_nohup_leave_the_run_going(start, tmp_path):
    reader, writer = os.pipe()
    job = start("", stdout=writer, stderr=writer, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    os.close(reader)
    os.close(writer)
    job.send_signal(signal.SIGHUP)
    job.wait(timeout=100)
    assert summary(tmp_path / "run")["step"] == 120


# Windows lacks these, and like macOS it spawns its workers. macOS also allows few open files.
ELSEWHERE = """
import multiprocessing, os, resource, signal
import torch

del os.setpgid, os.sched_getaffinity, signal.SIGHUP
from lowvit import signals
from lowvit.cli.main import main

signals.signal = type(os)("signal")
vars(signals.signal).update({key: value for key, value in vars(signal).items() if key != "pthread_sigmask"})
multiprocessing.set_start_method("spawn")
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
main()
"""


@pytest.mark.long
def test_spawned_workers_read_a_store_of_more_shards_than_they_may_open_files(model_file, tmp_path):
    photos = write_images(tmp_path / "photos/train", 64).parent
    write_images(photos / "val", 3, seed=1)
    cli("label --crops 128 --teacher", model_file, "--data", photos, "--out", tmp_path / "labels")
    assert len(list(tmp_path.glob("labels/shard-*"))) == 64
    command = ["train", "--model", model_file, "--data", photos, "--labels", tmp_path / "labels", "--epochs", "1"]
    subprocess.run([sys.executable, "-c", ELSEWHERE, *command, "--workers", "1", "--out", tmp_path / "a"], check=True)
    cli(*command, "--out", tmp_path / "b")
    assert same(*(weights(tmp_path / name / "last.safetensors") for name in "ab"))
