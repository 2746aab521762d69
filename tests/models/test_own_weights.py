"""Checkpoints from people's own training scripts."""

import argparse
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import transformers as hf
import yaml
from families import MLP, SIDE, SQUARE, shaken
from helpers import CLASSES, cli, images, same, summary, tiny, write_images
from PIL import Image
from torchvision import transforms

import lowvit
from lowvit import LowvitError
from lowvit.export.c.model import CModel
from lowvit.models.card import Normalize

NAME, KWARGS = "vit_tiny_patch16_224", {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
FLAGS = "--model-kwargs patch_size=4 embed_dim=16 depth=2 num_heads=2"
VIEW = "--mean 0.5 --std 0.25 --crop-pct 1 --interpolation bilinear"
KNOWN = {"mean": [0.5], "std": [0.25], "crop_pct": 1}


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


@pytest.fixture
def opened(tmp_path):
    def opened(content, **options):
        torch.save(content, tmp_path / "own.pth")
        return lowvit.load(NAME, checkpoint=tmp_path / "own.pth", model_kwargs=KWARGS, **KNOWN | options)

    return opened


@pytest.fixture
def trained(tmp_path, model_file):
    torch.save(lowvit.load(model_file).state_dict(), tmp_path / "trained.pth")
    return tmp_path / "trained.pth"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: s,
        lambda s: {"model_state_dict": s, "optimizer_state_dict": {"state": {0: {"exp_avg": torch.ones(9999)}}}},
        lambda s: {"state_dict": prefixed("model.", s) | {"criterion.weight": torch.ones(3)}, "epoch": 2},
        lambda s: prefixed("_orig_mod.module.", s),
        lambda s: {key.replace(".attn", "._orig_mod.attn"): tensor for key, tensor in s.items()},
        lambda s: {"model": s | {"mask_token": torch.ones(1, 16)}, "args": argparse.Namespace(out=Path("runs"))},
        lambda s: {("fc" + k[4:] if k.startswith("head") else f"encoder.{k}"): t for k, t in s.items()},
    ],
)
def test_checkpoints_as_scripts_save_them(opened, wrap):
    own = tiny(seed=3)
    model = opened(wrap(own.state_dict()))
    assert torch.equal(model(images()), own(images())) and model.card.preprocessing.size == (16, 16)


def test_unknown_preprocessing_is_refused_with_the_line_to_type(opened, tmp_path, data):
    with pytest.raises(LowvitError, match=r"add: --mean 0.5 0.5 0.5 --crop-pct 0.9$"):
        opened(tiny().state_dict(), mean=None, crop_pct=None)
    own = timm.create_model(NAME, img_size=16, num_classes=3, **KWARGS)
    lowvit.save(own, path := tmp_path / "own.safetensors")
    assert lowvit.load(path).card.unknown == ("mean", "std", "crop_pct")
    for model in own, path:
        with pytest.raises(LowvitError, match="does not say how its images were prepared"):
            lowvit.evaluate(model, data, class_order="sorted")
    lowvit.save(own, path, class_order="sorted", **KNOWN)
    assert lowvit.evaluate(path, data) == lowvit.evaluate(own, data, class_order="sorted", **KNOWN)


@pytest.mark.parametrize("beside", [True, False])
def test_a_checkpoint_from_timms_script_needs_no_flag(beside, tmp_path, model_file):
    trained, names = lowvit.load(model_file), ("size 2", "Size 9", "size 10")  # in timm's order, and not as text
    args = {"model": NAME, "model_kwargs": KWARGS, "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1.0, "dataset": ""}
    args |= {"interpolation": "bilinear", "img_size": None, "input_size": [3, 16, 16], "class_map": "", "gp": None}
    content = {"state_dict": tiny().state_dict(), "state_dict_ema": trained.state_dict()}
    torch.save(content | ({} if beside else {"args": argparse.Namespace(**args)}), path := tmp_path / "best.pth.tar")
    (tmp_path / ("args.yaml" if beside else "other.yaml")).write_text(yaml.safe_dump(args))
    found = lowvit.evaluate(NAME, write_images(tmp_path / "odd", 21, names, seed=1), checkpoint=path)
    assert found == lowvit.evaluate(model_file, write_images(tmp_path / "plain", 21, seed=1))
    with pytest.raises(LowvitError, match=f"as {NAME}. Give that"):
        lowvit.load("vit_small_patch16_224", checkpoint=path)


def test_a_head_of_the_architectures_size_borrows_no_names(opened):
    state = tiny(classes=tuple(map(str, range(1000)))).state_dict()
    assert opened(state).card.classes[:2] == ("0", "1") and not opened(state).card.wordnet_ids
    assert opened(state, class_order="imagenet").card.classes[1].startswith("goldfish")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a, b: {"state_dict_ema": b, "state_dict": a},
        lambda a, b: prefixed("net.", a) | prefixed("ema.", b),
        lambda a, b: {"student": prefixed("module.", a), "teacher": prefixed("backbone.", b)},
    ],
)
def test_averaged_weights_are_offered(opened, wrap):
    raw, averaged = (tiny(seed=seed).state_dict() for seed in (1, 2))
    with pytest.raises(LowvitError, match=r"Say which: give --use-ema for \w+, --no-use-ema"):
        opened(wrap(raw, averaged))
    assert same(opened(wrap(raw, averaged), use_ema=False).state_dict(), raw)
    assert same(opened(wrap(raw, averaged), use_ema=True).state_dict(), averaged)
    with pytest.raises(LowvitError, match="no averaged weights"):
        opened(raw, use_ema=True)


@pytest.mark.parametrize("wrap", [lambda a, b: {"a": a, "b": b}, lambda a, b: prefixed("a.", a) | prefixed("b.", b)])
def test_one_of_several_models_is_named_by_its_key(opened, wrap):
    first, second = (tiny(seed=seed).state_dict() for seed in (1, 2))
    for key in None, "c":
        with pytest.raises(LowvitError, match=r"under 'a', 'b'\. Say which: give --checkpoint-key"):
            opened(wrap(first, second), checkpoint_key=key)
    assert same(opened(wrap(first, second), checkpoint_key="b").state_dict(), second)


def test_a_checkpoint_gives_its_classes_and_may_change_size(opened):
    own = tiny()
    model = opened({"model": own.state_dict(), "class_to_idx": {"c": 2, "b": 0, "a": 1}}, img_size=(24, 32))
    own.set_input_size((24, 32))
    assert model.card.classes == ("b", "a", "c") and torch.equal(model(x := torch.ones(1, 3, 24, 32)), own(x))
    assert opened(tiny(classes=()).state_dict()).card.classes == ()


def test_other_objects_are_not_unpickled(opened):
    with pytest.raises(LowvitError, match=r"json\.decoder\.JSONDecoder, which lowvit will not unpickle"):
        opened({"model": tiny().state_dict(), "helper": json.JSONDecoder})


@pytest.mark.parametrize("flag", ["--checkpoint", "--finetune"])
def test_a_trained_head_is_quantized_as_it_is(train, trained, model_file, data, flag, caplog):
    with pytest.raises(LowvitError, match="Add --class-order sorted if it was trained on blue, green, red in that"):
        train(FLAGS, VIEW, "--wbits 8 --epochs 0", flag, trained, model=NAME)
    run = train(FLAGS, VIEW, "--wbits 8 --epochs 0 --class-order sorted", flag, trained, model=NAME)
    assert summary(run)["scores"]["reference"]["loss"] == pytest.approx(lowvit.evaluate(model_file, data)["loss"], 1e-3)
    assert lowvit.load(run).card.classes == CLASSES
    assert "near chance" not in caplog.text


def test_every_command_takes_the_flags(trained, model_file, data, tmp_path, capsys):
    (tmp_path / "names.txt").write_text("\ufeffblue\r\ngreen\r\n\x1b[2Jred\r\n\r\n")
    own = FLAGS, VIEW, "--checkpoint", trained, "--classes", tmp_path / "names.txt"
    cli("predict", NAME, data / "val/red/2.png", *own, "--top 1")
    assert capsys.readouterr().out.split()[-2] == r"\x1b[2Jred"
    cli("label --crops 1 --teacher", NAME, *own, "--data", data, "--out", tmp_path / "store")
    cli("export", NAME, *own, "--out", tmp_path / "float.safetensors")
    assert lowvit.load(tmp_path / "float.safetensors").card.preprocessing == tiny().card.preprocessing
    capsys.readouterr()
    cli("eval --img-size 16", NAME, "--json --class-order sorted --data", data, *own[:-2])
    assert json.loads(capsys.readouterr().out) == lowvit.evaluate(model_file, data)


def test_numbered_folders_need_their_order(tmp_path, data, model_file, caplog):
    order = sorted(map(str, range(12)))
    model = tiny(classes=tuple(map(str, range(12))))
    state = lowvit.load(model_file).state_dict()
    for key, rest in ("head.weight", 0), ("head.bias", -99):
        state[key] = torch.cat([torch.full_like(state[key], rest)] * 3 + [state[key]])
    model.load_state_dict(state)
    for folder, colour in zip(order[9:], CLASSES, strict=True):
        shutil.copytree(data / "val" / colour, tmp_path / "val" / folder)
    write_images(tmp_path / "val/10", 1, classes=None)
    with pytest.raises(LowvitError, match=r"Add --class-order numbers .*; or --classes FILE"):
        lowvit.evaluate(model, tmp_path)
    assert lowvit.evaluate(model, tmp_path, class_order="numbers")["top1"] < 10 and "near chance" in caplog.text
    (tmp_path / "order.json").write_text(json.dumps(order))
    assert lowvit.evaluate(model, tmp_path, classes=tmp_path / "order.json")["top1"] > 90


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model-kwargs depth", "not KEY=VALUE"),
        ("--model-kwargs depth=3", "do not fit.*--model-kwargs"),
        ("--model-kwargs dept=3", "dept"),
        ("--mean 123.7", "between -10 and 10"),
        ("--std 1 1", "2 values for 3"),
        ("--classes names.txt", "2 names .* 3 classes"),
    ],
)
def test_bad_settings_are_explained(trained, data, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("names.txt").write_text("a\nb\n")
    with pytest.raises(LowvitError, match=message):
        cli("eval", NAME, "--data", data, "--checkpoint", trained, FLAGS, flags)


@pytest.mark.parametrize("names", [{"1": "b", "0": "a", "2": "c"}, {"a": 0, "c": 2, "b": 1}])
def test_timms_label_names_may_be_a_mapping(tmp_path, names):
    config = {"architecture": NAME, "num_classes": 3, "model_args": KWARGS | {"img_size": 16}, "label_names": names}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": {}}))
    safetensors.torch.save_file(tiny().state_dict(), tmp_path / "model.safetensors")
    assert lowvit.load(tmp_path).card.classes == ("a", "b", "c")


@pytest.mark.parametrize("family", ["ViT", "Beit"])
def test_the_state_dict_of_a_transformers_model(tmp_path, family):
    kind, config = getattr(hf, f"{family}ForImageClassification"), getattr(hf, f"{family}Config")
    for part in kind(config(**MLP, num_labels=7)), hf.ViTImageProcessor(**SQUARE):
        part.save_pretrained(tmp_path)
    own = shaken(kind(config(**MLP, num_labels=4)))
    torch.save({"state_dict": prefixed("model.", own.state_dict())}, tmp_path / "own.ckpt")
    model = lowvit.load(tmp_path, checkpoint=tmp_path / "own.ckpt")
    torch.testing.assert_close(model(images(2, SIDE)), own(images(2, SIDE)).logits, atol=1e-4, rtol=0)


def test_a_grey_and_wide_model_goes_from_its_weights_to_onnx_and_c(tmp_path, data, train):
    torch.manual_seed(0)
    own = shaken(timm.create_model(NAME, in_chans=1, img_size=(8, 24), num_classes=3, **KWARGS))
    torch.save(own.state_dict(), tmp_path / "grey.pth")
    options = "--img-size 8 24 --mean 0.3 --std 0.2 --crop-pct 0.9 --class-order sorted"
    run = train(FLAGS, options, "--wbits 8 --abits 8 --reprob 0.5 --checkpoint", tmp_path / "grey.pth", model=NAME)
    model, photo = lowvit.load(run), Image.open(data / "val/red/2.png").crop((0, 0, 24, 8))
    pixels = transforms.functional.pil_to_tensor(photo).permute(1, 2, 0)
    x = Normalize(model.card.preprocessing)(pixels[None])
    theirs = transforms.Compose([transforms.Grayscale(), transforms.ToTensor(), transforms.Normalize(0.3, 0.2)])
    torch.testing.assert_close(x[0], theirs(photo), atol=0.011, rtol=0)
    cli("export", run, "--out", tmp_path / "grey.onnx")
    assert lowvit.evaluate(tmp_path / "grey.onnx", data) == pytest.approx(lowvit.evaluate(run, data), abs=0.01)
    cli("export", run, "--format c --out", tmp_path / "c")
    compiled = CModel(tmp_path / "c").compiled
    for image in pixels.numpy(), x[0].numpy():
        assert compiled(image)["logits"] == pytest.approx(model(x)[0].tolist(), abs=0.05)


def test_a_grey_transformers_folder(tmp_path, data):
    own = shaken(hf.ViTForImageClassification(hf.ViTConfig(**MLP, num_channels=1, num_labels=3)))
    processor = hf.ViTImageProcessor(**SQUARE, image_mean=[0.3], image_std=[0.2])
    for part in own, processor:
        part.save_pretrained(tmp_path)
    model, x = lowvit.load(tmp_path), images(2, SIDE)[:, :1]
    assert (
        model.card.preprocessing.mean == (0.3,) and lowvit.evaluate(model, data, class_order="sorted")["images"] == 21
    )
    torch.testing.assert_close(model(x), own(x).logits, atol=1e-4, rtol=0)


def test_labels_from_a_teacher_without_names_need_their_order(trained, data, train, tmp_path):
    line = "label --crops 1 --teacher", NAME, FLAGS, VIEW, "--checkpoint", trained, "--data", data, "--out"
    cli(*line, tmp_path / "unnamed")
    with pytest.raises(LowvitError, match="add --class-order numbers"):
        train("--labels", tmp_path / "unnamed")
    cli(*line, tmp_path / "named", "--class-order sorted")
    runs = train("--class-order numbers --labels", tmp_path / "unnamed"), train("--labels", tmp_path / "named", out="b")
    assert summary(runs[0])["scores"] == summary(runs[1])["scores"]
