"""lowvit replaces only an unchanged file of its own, and only by one of the same kind."""

import shutil

import onnx
import pytest
import safetensors.torch
from helpers import cli, quantized, tiny

import lowvit
from lowvit import LowvitError

WRITERS = {
    "float": lambda path: lowvit.save(tiny(), path),
    "quantized": lambda path: lowvit.save(quantized(), path),
    "packed": lambda path: lowvit.save(quantized(), path, packed=True),
    "onnx": lambda path: lowvit.export_onnx(quantized(), path),
}


def assert_kept(path, write, message="will not replace it"):
    before = path.read_bytes()
    with pytest.raises(LowvitError, match=message):
        write(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_is_replaced_only_by_its_own_kind(kind, tmp_path):
    safetensors.torch.save_file(tiny().state_dict(), theirs := tmp_path / "theirs")
    assert_kept(theirs, WRITERS[kind])
    (path := tmp_path / "own").touch()
    for _ in range(2):
        WRITERS[kind](path)
    for other in WRITERS.keys() - {kind}:
        assert_kept(path, WRITERS[other], "exists and is not")
    if kind == "onnx":
        (edited := onnx.load(path, "protobuf")).doc_string = "Mine"
        onnx.save(edited, path, "protobuf")
    else:
        path.write_bytes(path.read_bytes()[:-4] + b"mine")
    assert_kept(path, WRITERS[kind], "was changed after lowvit wrote it")


def test_a_runs_checkpoints_are_not_saved_over(quantized_run, tmp_path):
    run = shutil.copytree(quantized_run, tmp_path / "run")
    for name in "float", "best", "last":
        assert_kept(run / f"{name}.safetensors", lambda path: lowvit.save(lowvit.load(path), path), "Choose another")


def test_edited_reports_and_configs_stay(quantized_run, data, tmp_path):
    run = shutil.copytree(quantized_run, tmp_path / "run")
    for line in f"report {run} --out", f"analyze {run} --images 2 --data {data} --write-config":
        path = tmp_path / line.split()[0]
        cli(line, path)
        with path.open("a") as file:
            file.write("\n")
        assert_kept(path, lambda path, line=line: cli(line, path), "was changed")


def test_a_config_in_a_run_that_never_saved_stays(train, tmp_path):
    with pytest.raises(LowvitError):
        train("--model-kwargs depth=9")
    (path := tmp_path / "run/config.yaml").write_text("lr: 1")
    assert_kept(path, lambda _: train())
