import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import cli, same, weights, write_images

from lowvit import distributed


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


# Ranks that are forked after these imports start many seconds sooner.
_TORCHRUN = "import lowvit.cli.commands.train, torch.distributed.run as r; r.main()"
FORKING = ["-c", _TORCHRUN, "--run-path", "--start-method=fork"]


def _torchrun(*arguments, launcher=FORKING):
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


RANK_SCRIPT = """
import os, sys, json, torch
from lowvit import distributed
from lowvit.cli.main import run
from lowvit.stepping.stepper import Stepper

real, folder = Stepper.__call__, sys.argv[1]
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]  # machines count their restarts differently

def step(self, number, batch):
    may_restart = restarts < os.environ["TORCHELASTIC_MAX_RESTARTS"]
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
        ["eval", tmp_path / "two", "--data", write_images(tmp_path / "odd", 601, seed=2), "--json"],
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


@pytest.mark.long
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


def test_ranks_agree_on_a_fresh_attempt_whatever_the_dead_ones_left():
    store, attempts = torch.distributed.HashStore(), []
    store.set("lowvit/question/2", "of a rank that died before its answer")
    with ThreadPoolExecutor(3) as threads:
        for order in (0, 1, 2), (2, 1, 0), (1, 0, 2):
            (attempt,) = set(threads.map(lambda rank: distributed.agree_on_attempt(store, rank, 3), order, timeout=20))
            attempts.append(attempt)
    assert len(set(attempts)) == 3


FAILING_SCRIPT = """
import os, time, atexit, torch
from lowvit import LowvitError
from lowvit.cli.main import main
from lowvit.stepping.stepper import Stepper

def fail(self, number, batch):
    if os.environ["RANK"] == "1":
        raise LowvitError("Rank 1 broke.")
    torch.distributed.barrier()

# With NCCL, leaving the group waits for the other ranks, whether it is asked for or happens on exit.
torch.distributed.destroy_process_group = lambda: time.sleep(1000)
atexit.register(time.sleep, 1000)
Stepper.__call__ = fail
main()
"""


def test_a_rank_that_fails_ends_the_job_with_its_error(data, model_file, tmp_path):
    (tmp_path / "fail.py").write_text(FAILING_SCRIPT)
    command = tmp_path / "fail.py", "train", "--model", model_file, "--data", data, "--out", tmp_path / "run"
    job = _torchrun(
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        *command,
        launcher=["-m", "torch.distributed.run"],
    )
    assert "lowvit: error: Rank 1 broke." in job.communicate(timeout=100)[0] and job.returncode == 1
