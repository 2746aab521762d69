import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import yaml
from helpers import cli, summary, write_images

import lowvit
from lowvit import LowvitError
from lowvit.cli.help import _COMMON
from lowvit.cli.main import _COMMANDS, main, run
from lowvit.compat.flags import parse
from lowvit.compat.options import as_words, data_options, training_options
from lowvit.quant.convert import plan_of

RECIPES = sorted((Path(__file__).parents[2] / "recipes").glob("*.yaml"))
ALIAS_CHAIN = "exclude: [&a0 [x], " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(10)) + "]"


def test_help_does_not_import_torch():
    script = "import sys; from lowvit.cli.main import main; main(['--help']); assert 'torch' not in sys.modules"
    assert "train" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("command", _COMMANDS)
def test_each_help_is_short_and_has_an_example(command, capsys, monkeypatch):
    def shown(flag):
        try:
            cli(command, flag)
        except SystemExit as stop:
            assert stop.code == 0
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    brief, whole = shown("--help"), shown("--help-all")
    assert f"Example: lowvit {command}" in " ".join(brief.split()) and len(brief.splitlines()) <= 50
    assert all(re.search(rf"^\W+{flag}\s", brief, re.M) for flag in _COMMON.get(command, "").split())
    assert (len(whole) > len(brief)) == (command not in ("demo", "report"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("eval {model} --data nowhere", "nowhere is not a folder"),
        ("eval deit_tiny_patch16_22 --data {data}", "Did you mean deit_tiny_patch16_224"),
        ("eval {data} --data {data}", "neither a checkpoint"),
        ("eval {data}/val/blue/0.png --data {data}", "not a model file"),
        ("eval {model} --data {data} --jsn", "--json"),
        ("train --model {model} --data {data} --out {tmp}/run --wbits 12", "from 1 to 8"),
        ("train --model {model} --data {data} --out {tmp}/run --wbits four", "four"),
        ("train --data {data} --out {tmp}/run", "--model"),
        ("predict {model} {model}", "not a supported image"),
        ("predict {model} missing.png", "missing.png"),
        ("export {model} --out {tmp}/model.bin", ".onnx or .safetensors"),
        ("export {model} --out {model}", "would replace"),
        ("report {data}", "not a run"),
        ("label --data {data} --out {tmp}/labels", "--teacher"),
        ("trian", "train"),
        ("vvtq --data {data} --wbit-s 4", "Did you mean --wbits"),
    ],
)
def test_bad_input_gives_one_line_and_a_failure(line, message, data, model_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["lowvit"])
    with pytest.raises(SystemExit) as stop:
        main(line.format(model=model_file, data=data, tmp=tmp_path).split())
    (error,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1 and error.startswith("lowvit: error: ") and message in error


def test_yaml_as_people_write_it(tmp_path, train):
    text = "lr: 5e-4\r\nweight-decay: 0\r\nsched: piecewise\r\ndecay_milestones: 1,2\r\ndecay_factors: [1, .5]\r\n"
    text += "wbits: 4  # bits\r\nreg: yes\r\nrotate: false\r\nexclude: head\r\nseed: 5\r\nclip_grad:\r\n"
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8-sig")
    config = yaml.safe_load((train("--seed 6 --config", tmp_path / "c.yaml") / "config.yaml").read_text())
    wanted = {"lr": 5e-4, "weight_decay": 0, "decay_milestones": [1, 2], "decay_factors": [1, 0.5], "reg": True}
    wanted |= {"rotate": False, "exclude": ["head"], "seed": 6, "clip_grad": None}
    assert {key: config[key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs: 2", "Did you mean epochs"),
        ("lr: 1\nlr: 2", "set twice"),
        ("- a", "option: value"),
        pytest.param(ALIAS_CHAIN, "nests lists", id="aliases"),
        pytest.param("exclude: " + "[" * 1000, "Could not read", id="depth"),
        pytest.param("#" * 2**18 + "\n", "larger than 256 KiB", id="size"),
    ],
)
def test_bad_yaml_is_explained(tmp_path, train, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(LowvitError, match=message):
        train("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors"])
def test_exports_evaluate_and_predict(quantized_run, data, tmp_path, name, capsys):
    cli("export", quantized_run, "--out", tmp_path / name)
    assert "float" in capsys.readouterr().out
    cli("eval --json", tmp_path / name, "--data", data)
    assert json.loads(capsys.readouterr().out)["top1"] == summary(quantized_run)["scores"]["best"]["top1"]
    cli("predict", tmp_path / name, data / "val/blue/0.png", data / "val/red/2.png", "--json")
    assert [entry["predictions"][0]["class"] for entry in json.loads(capsys.readouterr().out)] == ["blue", "red"]
    cli("predict --top 1", tmp_path / name, data / "val/green/1.png")
    assert capsys.readouterr().out.split()[-2] == "green"


def test_the_originals_training_line_translates():
    line = (
        "--dist-url tcp://127.0.0.1:10001 --dist-backend nccl --multiprocessing-distributed --world-size 2 --rank 0 "
        "--model deit_tiny_patch16_224_quant --batch-size 512 --lr 5e-4 --warmup-epochs 0 --min-lr 0 "
        "--wbits 4 --abits 4 "
        "--reg --softlabel_path LABELS --finetune FLOAT --save_checkpoint_path OUT --log LOG --data IMAGENET"
    )
    command = f" {shlex.join(as_words(training_options(parse(line.split()))))} "
    expected = (
        "--model deit_tiny_patch16_224|--finetune FLOAT|--batch-size 1024|--weight-steps tensor|--labels LABELS|--reg"
    )
    assert all(
        f" {part} " in command for part in f"{expected}|--epochs 150|--cooldown-epochs 10|--drop-path 0.1".split("|")
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("-j 0", {"workers": 0}),
        ("--num_classes 5", {"num_classes": 5}),
        ("--num_crops 2", {"num_crops": 2}),
        ("--soft_label_type hard", {"label_type": "hard"}),
        ("--pretrained", {"pretrained": True}),
        ("--drop 0.1", {"drop": 0.1}),
        ("--drop-path 0", {"drop_path": 0}),
        ("--act-layer relu", {"act_layer": "relu"}),
        ("--act-unsigned", {"act_unsigned": True}),
        ("--use-offset", {"offsets": "all"}),
        ("--fixed-scale", {"fixed_steps": True, "step_lr": None, "scale_step_grads": False}),
        ("--head-wise", {"weight_steps": "head", "attention_steps": "head"}),
        ("--mixpre", {"learn_widths": "layer", "bitops_scaler": 0}),
        ("--mixpre --bitops-scaler 1", {"learn_widths": "layer", "bitops_scaler": 1}),
        ("--opt sgd", {"opt": "sgd", "opt_eps": None}),
        ("--lr 0.5", {"lr": 0.5, "step_lr": 10}),
        ("--wd 0", {"weight_decay": 0}),
        ("--momentum 0.5", {"momentum": 0.5}),
        ("--opt-eps 1", {"opt_eps": 1}),
        ("--opt-betas 0.5 0.6", {"opt_betas": [0.5, 0.6]}),
        ("--clip-grad 1", {"clip_grad": 1}),
        ("--start-epoch 2", {"start_epoch": 2}),
        ("--cos", {"sched": "cosine", "decay_milestones": []}),
        ("--schedule 3 4", {"decay_milestones": [3, 4]}),
        ("--warmup-lr 0.1", {"warmup_lr": 0.1}),
        ("--dr 0.5", {"decay_rate": 0.5}),
        ("--lr-noise 0.5", {"lr_noise": [0.5]}),
        ("-p 3", {"log_every": 3 * 256}),
        ("--seed 3", {"seed": 3}),
        ("--cooldown-epochs 0", {"cooldown_epochs": 0}),
    ],
)
def test_each_original_flag_sets_its_options_and_prints_a_line_that_does_too(change, expected, data, monkeypatch):
    jobs = []
    for command in "vvtq", "train":
        monkeypatch.setattr(f"lowvit.cli.commands.{command}.train_and_print", lambda job, _: jobs.append(job.flat()))
    base = ["--data", str(data), "--save_checkpoint_path", "O", "--wbits", "4", "--abits", "4"]
    base += ["--softlabel_path", "L", "--sched", "multistep"]
    run(["vvtq", *base])
    run(["vvtq", *base, *change.split()])
    args = parse([*base, *change.split()])
    run(["train", *as_words(training_options(args) | data_options(args, 1))])
    before, after, typed = jobs
    assert {name: value for name, value in after.items() if value != before[name]} == expected
    assert typed == after


@pytest.mark.parametrize(("width", "unused"), [("--wbits", "--softmax"), ("--abits", "--weight-steps")])
def test_one_width_translates_without_the_other_sides_options(width, unused):
    command = as_words(training_options(parse(f"--data D --save_checkpoint_path O {width} 4".split())))
    assert {"--softmax", "--weight-steps"} - set(command) == {unused}


@pytest.fixture(scope="module")
def wordnet_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    for seed, split in enumerate(["train", "val"]):
        write_images(root / split, 3, classes=("n01440764", "n01443537", "n01484850"), seed=seed)
    return root


def test_vvtq_trains_and_evaluates(tmp_path, wordnet_folder, caplog, capsys):
    torch.save({"model": timm.create_model("deit_tiny_patch16_224").state_dict()}, tmp_path / "float.pth")
    common = (
        "vvtq --model deit_tiny_patch16_224_quant --wbits 4 --abits 4 -j 0 --data",
        wordnet_folder,
        "--log",
        tmp_path / "a.log",
    )
    short = "--epochs 1 --cooldown-epochs 0 --warmup-epochs 0 -b 4 --reg --finetune"
    cli(*common, short, tmp_path / "float.pth", "--save_checkpoint_path", tmp_path / "run")
    assert plan_of(lowvit.load(tmp_path / "run"))["blocks.0.attn.qkv"].specs["weight"].groups == 3
    cli(*common, "-e --show-bit-state --resume", tmp_path / "run")
    assert "M BitOps" in capsys.readouterr().out
    assert "lowvit train --" in caplog.text and "Top-1" in (tmp_path / "a.log").read_text()


def test_the_nine_recipes_are_valid(monkeypatch, data):
    jobs = []
    monkeypatch.setattr("lowvit.cli.commands.train.train", lambda job, *_, **__: jobs.append(job))
    monkeypatch.setattr("lowvit.cli.commands.train.print_summary", lambda *_: None)
    for recipe in RECIPES:
        cli("train --out run --labels labels --config", recipe, "--data", data)
    assert len({(job.model.model, job.quant.wbits) for job in jobs}) == 9
    assert all(timm.is_model(job.model.model) and job.constraints.reg for job in jobs)
