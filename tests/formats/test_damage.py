"""Damaged and hostile files are refused in one line, and nothing that a user has is overwritten."""

import json
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, quantized, tiny
from safetensors.torch import load_file, save_file
from timm.models import save_for_hf

import lowvit
from lowvit import LowvitError, files
from lowvit.checkpoint.container import ModelFile, write_file
from lowvit.data.labels.store import Store
from lowvit.data.sources.folders import scan

VERSION_1 = Path(__file__).parent / "version1"


def _damaged(content, count):
    """A flip in each of the first bytes, where the parsers start, then random flips, cuts and zeroed tails."""
    rng = random.Random(0)
    for place in [*range(80), *(rng.randrange(len(content)) for _ in range(count))]:
        yield content[:place] + bytes([content[place] ^ 1 << rng.randrange(8)]) + content[place + 1 :]
    for place in [0, *(rng.randrange(len(content.rstrip(b"\0"))) for _ in range(count // 4))]:
        yield content[:place]
        yield content[:place].ljust(len(content), b"\0")


@pytest.mark.parametrize("packed", [False, True])
def test_no_damage_to_a_model_file_passes(tmp_path, packed):
    lowvit.save(quantized(), tmp_path / "model", packed=packed)
    for content in _damaged((tmp_path / "model").read_bytes(), 200):
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(LowvitError, match=r"model (is|holds)|read .*model"):
            lowvit.load(tmp_path / "model")


def test_the_checksum_is_as_the_docs_say(tmp_path):
    lowvit.save(quantized(), tmp_path / "model", packed=True)
    content = (tmp_path / "model").read_bytes()
    assert zlib.crc32(content[:48] + b"00000000" + content[56:]) == int(content[48:56], 16)


def _read_all(folder, images):
    store = Store(folder, images)
    return np.stack([store.records(image) for image in range(len(images))])


@pytest.mark.parametrize("name", ["shard-001.npy", "store.json"])
def test_no_damage_to_a_store_passes(labels, data, tmp_path, name):
    folder, images = shutil.copytree(labels, tmp_path / "labels"), scan(data / "train")
    whole = (folder / name).read_bytes()
    for content in _damaged(whole.rstrip(b"\n") if name == "store.json" else whole, 100):
        (folder / name).write_bytes(content)
        with pytest.raises(LowvitError, match=name):
            _read_all(folder, images)


def test_a_shard_from_elsewhere_is_refused_and_labelling_again_mends_it(data, model_file, tmp_path):
    def label(seed):
        cli("label --crops 8 --seed", seed, "--teacher", model_file, "--data", data, "--out", tmp_path / str(seed))
        return tmp_path / str(seed)

    own, other, images = label(1), label(2), scan(data / "train")
    expected = _read_all(own, images)
    assert np.array_equal(np.load(own / "shard-000.npy")["records"], expected[:16])
    for source in own / "shard-000.npy", other / "shard-001.npy":
        shutil.copy(source, own / "shard-001.npy")
        with pytest.raises(LowvitError, match=r"shard-001\.npy is damaged.*label. command again"):
            Store(own, images)
        assert np.array_equal(_read_all(label(1), images), expected)


def test_two_onnx_teachers_with_one_card_are_told_apart(data, tmp_path):
    command = "label --teacher", tmp_path / "teacher.onnx", "--data", data, "--out", tmp_path / "labels"
    lowvit.export_onnx(tiny(depth=1), tmp_path / "teacher.onnx")
    cli(*command)
    lowvit.export_onnx(tiny(depth=1, seed=1), tmp_path / "teacher.onnx")
    with pytest.raises(LowvitError, match="differ in their teacher"):
        cli(*command)


@pytest.fixture
def timm_folder(tmp_path):
    model = tiny()
    save_for_hf(model, tmp_path / "vit", {"label_names": list(model.card.classes)}, model.card.args, True)
    return tmp_path / "vit"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(timm_folder, data, tmp_path, value):
    model = tiny()
    model.blocks[1].mlp.fc1.weight.data[2, 3] = value
    lowvit.save(model, tmp_path / "model")
    save_file(load_file(timm_folder / "model.safetensors") | model.state_dict(), timm_folder / "model.safetensors")
    for source in tmp_path / "model", timm_folder:
        for command in (
            ("eval", source, "--data", data),
            ("label --teacher", source, "--data", data, "--out", tmp_path / "labels"),
            ("predict --json", source, data / "val/blue/0.png"),
        ):
            with pytest.raises(LowvitError, match=r"blocks\.1\.mlp\.fc1\.weight of .* holds NaN or infinity"):
                cli(*command)
    with pytest.raises(LowvitError, match=r"blocks\.1\.mlp\.fc1\.weight"):
        quantized(model=model)


def test_finite_weights_that_overflow_give_no_results(data, tmp_path):
    model = tiny()
    model.norm.weight.data *= 1e30
    model.head.weight.data *= 1e30
    lowvit.save(model, tmp_path / "model")
    for command in (
        ("eval", tmp_path / "model", "--data", data),
        ("label --teacher", tmp_path / "model", "--data", data, "--out", tmp_path / "labels"),
        ("predict --json", tmp_path / "model", data / "val/blue/0.png"),
    ):
        with pytest.raises(LowvitError, match="output is NaN or infinite"):
            cli(*command)
    assert not list(tmp_path.glob("labels/shard*"))


def _set(content, path, value):
    *parents, last = path.split("/")
    for key in parents:
        content = content[int(key) if isinstance(content, list) else key]
    content[last] = value


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("card/args/depth", 100_000, "more than 10,000 modules"),
        ("card/args/depth", 10**9, "an argument above 1,048,576"),
        ("card/args/embed_dim", 2**16, "values, and holds at most"),
        ("card/args/num_classes", 10**10, "values, and holds at most"),
        ("card/args/depth", "two", "Could not build"),
        ("card/preprocessing/size", [10**5, 10**5], "sides of 1 to 8192"),
        ("card/preprocessing/std", [0, 1, 1], "No image can be normalised"),
        ("card/classes", 3, r"Expected `array`, got `int` - at `\$.classes`"),
        ("layers/head/specs/weight/groups", 10**10, "more steps than it holds"),
        ("layers/head/specs/weight/bits", 99, "Expected `int` <= 8"),
        ("layers", [], "Expected `object`"),
        ("version", "2", "no format version"),
    ],
)
def test_a_header_is_not_taken_at_its_word(tmp_path, path, value, message):
    lowvit.save(quantized(), tmp_path / "model", packed=True)
    file = ModelFile.read(tmp_path / "model")
    _set(file.header, path, value)
    write_file(tmp_path / "model", file.header, file.tensors)
    with pytest.raises(LowvitError, match=message):
        lowvit.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("run/summary.json", "scores", []),
        ("run/summary.json", "scores", {}),
        ("run/summary.json", "scores/last/top1", "high"),
        ("run/analysis.json", "sensitivity/0/kl", None),
        ("labels/store.json", "crops", "2"),
        ("labels/store.json", "crops", 0),
        ("vit/config.json", "model_args/depth", 100_000),
        ("vit/config.json", "model_args", 3),
        ("vit/config.json", "pretrained_cfg/mean", "grey"),
        *[(name, "", []) for name in ("run/summary.json", "run/analysis.json", "labels/store.json", "vit/config.json")],
    ],
)
def test_side_files_with_wrong_values_are_named(timm_folder, tmp_path, monkeypatch, name, path, value):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True))  # which has no checksums to catch them
    content = json.loads((tmp_path / name).read_text())
    if path:
        _set(content, path, value)
    (tmp_path / name).write_text(json.dumps(content if path else value))
    folder = name.partition("/")[0]
    commands = {
        "run": "report run",
        "labels": "train --config run/config.yaml --resume auto",
        "vit": "eval vit --data images",
    }
    with pytest.raises(LowvitError, match=f"{folder}|normalised|channels"):
        cli(commands[folder])


def test_outputs_replace_only_their_own_kind(quantized_run, timm_folder, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(quantized_run, "run")
    for name in "theirs.onnx", "notes.html", "recipe.yaml":
        (tmp_path / name).write_text("epochs: 3\n")
    (tmp_path / "link.safetensors").symlink_to("vit/model.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    writers = {
        "export run --out": "vit/model.safetensors vit/model-w3.safetensors link.safetensors theirs.onnx",
        "export vit --out": "run/last.safetensors run/best.safetensors run/float.safetensors",
        "report run --out": "run/last.safetensors run/summary.json notes.html vit",
        f"analyze run --images 2 --data {data} --write-config": "run/config.yaml vit/config.json recipe.yaml",
    }
    for command, names in writers.items():
        for name in names.split():
            with pytest.raises(LowvitError, match="Choose another name"):
                cli(command, name)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    for name in "packed.safetensors", "model.onnx":
        with pytest.raises(LowvitError, match="has no seal"):  # so it may have been changed
            cli("export run --out", shutil.copy(VERSION_1 / name, "."))
    for _ in range(2):
        cli("export run --out run/packed.safetensors")
        cli("analyze run --images 2 --data", data, "--write-config widths.yaml")
        cli("report run")


def test_two_writers_of_one_path_each_write_a_whole_file(tmp_path):
    with files.atomic(tmp_path / "out") as first:
        first.write_text("first")
        with files.atomic(tmp_path / "out") as second:
            second.write_text("second")
        assert (tmp_path / "out").read_text() == "second"
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
