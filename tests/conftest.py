import functools
import gc
import logging
import os
import signal
import sys

os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and tests run side by side
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or each instruction set is tried in a process of its own
if sys.platform != "win32":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

import hypothesis
import pytest
from helpers import cli, tiny, write_images
from runtimes import traced_once  # noqa: F401
from torch.onnx._internal.exporter._registration import ONNXRegistry

import lowvit
from lowvit.training.run import run_folder

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000)  # torch and transformers make each collection slow
gc.freeze()
os.fsync = lambda descriptor: None  # no test pulls the plug
run_folder._PACKAGE /= "ops"  # each of a thousand runs would zip all of the source
ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))  # a second for each export
# pytest listens to loggers that do not propagate, and torch then writes out every graph that it traces.
logging.getLogger("torch.__trace").propagate = True

# lowvit goes on ignoring the signals that a background job starts out ignoring, and tests send them.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform != "win32":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory):
    """A folder for all processes of one test run. It holds lowvit's cache too."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_images(root / "train", 48)
    write_images(root / "val", 21, seed=1)
    return root


@pytest.fixture(scope="session")
def model_file(tmp_path_factory, data):
    """A float model that has learned ``data``."""
    folder = tmp_path_factory.mktemp("float")
    lowvit.save(tiny(), folder / "start.safetensors")
    cli(
        "train --epochs 4 --batch-size 8 --lr 5e-3 --model",
        folder / "start.safetensors",
        "--data",
        data,
        "--out",
        folder / "run",
    )
    return folder / "run" / "last.safetensors"


@pytest.fixture(scope="session")
def labels(tmp_path_factory, data, model_file):
    out = tmp_path_factory.mktemp("labels")
    cli("label --crops 4 --min-area 0.3 --teacher", model_file, "--data", data, "--out", out)
    return out


@pytest.fixture(scope="session")
def quantized_run(tmp_path_factory, data, model_file):
    out = tmp_path_factory.mktemp("run")
    cli("train --wbits 3 --abits 3 --epochs 2 --batch-size 8 --reg --model", model_file, "--data", data, "--out", out)
    return out


@pytest.fixture
def train(tmp_path, data, model_file):
    """Run a short training, and return its folder."""

    def train(*words, out="run", model=model_file, data=data):
        given = " ".join(map(str, words))
        short = [f"{name} {value}" for name, value in (("--epochs", 1), ("--batch-size", 8)) if f"{name} " not in given]
        cli("train --model", model, "--data", data, "--out", tmp_path / out, *short, *words)
        return tmp_path / out

    return train


@pytest.fixture
def shallow_sret(monkeypatch):
    """SReT's depth is not one of its arguments."""
    monkeypatch.setattr("lowvit.models.architectures.sret._DEPTHS", (1, 2, 1))
