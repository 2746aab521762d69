"""Encoders, detectors, multi-label classifiers and regressors, through the commands."""

import json
import math

import pytest
import torch
import transformers as hf
from families import LABELS, MLP, SQUARE, save_family, shaken
from helpers import cli, same, summary, tiny, weights, write_images
from PIL import Image

import lowvit
from lowvit import LowvitError
from lowvit.tasks.boxes import Boxes
from lowvit.tasks.classes import Classes
from lowvit.tasks.features import Features, recall


@pytest.fixture
def printed(capsys):
    def printed(*words):
        capsys.readouterr()
        cli(*words, "--json")
        return json.loads(capsys.readouterr().out)

    return printed


def test_an_encoder_goes_through_every_command_without_labels(train, tmp_path, printed, capsys):
    own, flat = (
        save_family("dinov2", tmp_path / "model"),
        write_images(tmp_path / "flat/train", 48, classes=None).parent,
    )
    write_images(flat / "val", 24, classes=None, seed=1)
    run = train("--wbits 3 --abits 3 --calib ranges --epochs 4", model=tmp_path / "model", data=flat)
    scores = summary(run)["scores"]
    assert "Patch cosine" in capsys.readouterr().out
    assert [scores["reference"][name] for name in ("cosine", "patch_cosine", "recall10")] == pytest.approx([1, 1, 1])
    assert (
        scores["last"]["loss"] < 0.8 * scores["start"]["loss"] and scores["last"]["cosine"] > scores["start"]["cosine"]
    )

    score = printed("eval", run, "--data", flat)
    assert score == pytest.approx({name: value for name, value in scores["best"].items() if name != "step"})
    cli("export", run, "--format onnx --out", tmp_path / "m.onnx")
    with pytest.raises(LowvitError, match="--reference MODEL"):
        cli("eval", tmp_path / "m.onnx", "--data", flat)
    compared = printed("eval", tmp_path / "m.onnx", "--data", flat, "--reference", tmp_path / "model")
    assert compared == pytest.approx(score, abs=0.03)

    photo = flat / "val/0.png"
    (entry,) = printed("predict", tmp_path / "model", photo)
    pixels = hf.AutoImageProcessor.from_pretrained(tmp_path / "model")(Image.open(photo), return_tensors="pt")
    torch.testing.assert_close(torch.tensor([entry["embedding"]]), own(**pixels).pooler_output, atol=1e-4, rtol=0)
    cli("predict", run, photo)
    assert "embedding" in capsys.readouterr().out

    cli("analyze", run, "--images 4 --data", flat, "--write-config", tmp_path / "mixed.yaml")
    assert "Float cosine: 1.0000" in capsys.readouterr().out
    mixed = train("--epochs 0 --config", tmp_path / "mixed.yaml", model=tmp_path / "model", data=flat, out="mixed")
    cli("report", run, mixed)
    page = (run / "report.html").read_text()
    assert "Quantized cosine" in page and "recall@10" in page and "op-1" not in page


def test_an_encoder_ignores_class_folders_and_steps_down_in_its_basis(train, tmp_path):
    lowvit.save(tiny(classes=()), tmp_path / "encoder")
    wide = train("--wbits 8 --abits 8 --epochs 0", model=tmp_path / "encoder", out="wide")
    narrow = train("--wbits 6 --abits 6 --drop-path 0.1", model=wide)
    assert same(weights(wide / "float.safetensors"), weights(narrow / "float.safetensors"))
    assert summary(narrow)["scores"]["last"]["patch_cosine"] > 0.99


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--temperature 2", "--temperature does nothing"),
        ("--classifier-only", "--classifier-only does nothing"),
        ("--labels {labels}", "Leave --labels out"),
        ("--teacher {classifier}", "Tune it in float first"),
        ("--teacher {wider}", r"gives last_hidden_state \(17, 24\)"),
        ("--num-classes 3", "no classifier to learn from"),
    ],
)
def test_what_an_encoder_cannot_use_is_refused(train, tmp_path, labels, model_file, words, message):
    lowvit.save(tiny(classes=()), tmp_path / "encoder")
    lowvit.save(tiny(classes=(), embed_dim=24), tmp_path / "wider")
    with pytest.raises(LowvitError, match=message):
        train(
            "--wbits 4",
            words.format(labels=labels, classifier=model_file, wider=tmp_path / "wider"),
            model=tmp_path / "encoder",
        )


def test_a_new_classifier_is_never_its_own_teacher(train, tmp_path):
    with pytest.raises(LowvitError, match="--num-classes 5 has no classifier to learn from"):
        train("--wbits 4 --abits 4 --num-classes 5", data=write_images(tmp_path / "flat", 9, classes=None))


def test_a_reference_adds_divergence_and_agreement(model_file, quantized_run, data, tmp_path, printed):
    plain = printed("eval", quantized_run, "--data", data)
    compared = printed("eval", quantized_run, "--data", data, "--reference", model_file)
    added = {"kl": compared["kl"], "agreement": plain["top1"], "drop_error": compared["drop_error"]}
    assert compared == plain | added | {"drop": pytest.approx(100 - plain["top1"])} and compared["kl"] > 0
    flat = write_images(tmp_path / "flat", 6, classes=None)
    assert printed("eval", model_file, "--data", flat, "--reference", model_file) == {
        "kl": 0,
        "agreement": 100,
        "images": 6,
        "drop": 0,
        "drop_error": pytest.approx(100 / 6),
    }


@pytest.mark.parametrize(
    ("settings", "key", "shown", "headline"),
    [
        (LABELS | {"problem_type": "multi_label_classification"}, "probability", torch.sigmoid, "map"),
        (LABELS | {"problem_type": "regression"}, "value", lambda x: x, "explained"),
        ({"num_labels": 1}, "value", lambda x: x, "explained"),
    ],
)
def test_other_heads_get_no_softmax(tmp_path, train, data, printed, settings, key, shown, headline):
    torch.manual_seed(0)
    own, processor = (
        shaken(hf.ViTForImageClassification(hf.ViTConfig(**MLP, **settings))),
        hf.ViTImageProcessor(**SQUARE),
    )
    for part in own, processor:
        part.save_pretrained(tmp_path / "model")
    photo, flat = data / "val/red/2.png", write_images(tmp_path / "flat", 60, classes=None)
    logits = own(**processor(Image.open(photo), return_tensors="pt")).logits[0]
    run = train("--wbits 8 --abits 8", model=tmp_path / "model", data=flat)
    (entry,) = printed("predict", run, photo)
    expected = dict(zip(own.config.id2label.values(), shown(logits).tolist(), strict=True))
    assert {row["class"]: row[key] for row in entry["predictions"]} == pytest.approx(expected, abs=0.05)
    assert summary(run)["scores"]["last"][headline] > 95
    with pytest.raises(LowvitError, match="one class an image"):
        cli("label --teacher", run, "--data", flat, "--out", tmp_path / "labels")


def test_a_detector_trains_and_predicts_transformers_boxes(tmp_path, train, printed, capsys):
    own = save_family("yolos", tmp_path / "model")
    own.class_labels_classifier.layers[-1].bias.data[1] += 8
    own.save_pretrained(tmp_path / "model")
    Image.radial_gradient("L").convert("RGB").save(tmp_path / "square.png")
    processor = hf.AutoImageProcessor.from_pretrained(tmp_path / "model")
    (expected,) = processor.post_process_object_detection(
        own(**processor(Image.open(tmp_path / "square.png"), return_tensors="pt"))
    )
    found = printed("predict", tmp_path / "model", tmp_path / "square.png")[0]["predictions"]
    assert [row["class"] for row in found] == ["green"] * 4
    boxes = expected["boxes"][expected["scores"].argsort(descending=True)]
    torch.testing.assert_close(torch.tensor([row["box"] for row in found]), boxes, atol=1e-4, rtol=0)
    last = summary(train("--wbits 8 --abits 8", model=tmp_path / "model"))["scores"]["last"]
    assert last["boxes"] == 4 * 21 and last["boxes_found"] > 95 and "Boxes found" in capsys.readouterr().out


def test_a_box_is_found_only_with_its_label_and_its_place():
    sure, boxes = (
        9 * torch.eye(3),
        torch.tensor([[[0.2, 0.2, 0.2, 0.2], [0.5, 0.5, 0.2, 0.2], [0.8, 0.8, 0.2, 0.2]] * 2]),
    )
    wanted = {"logits": sure[[0, 0, 0, 2, 2, 2]][None], "pred_boxes": boxes}
    # The first has moved to another query, the second has another label, and the third has an IoU of 0.82.
    found = {"logits": sure[[2, 1, 0, 0, 2, 2]][None], "pred_boxes": boxes.clone()}
    found["pred_boxes"][0, 2, 0] += 0.02
    score = Boxes().score(Boxes().measure(found, wanted, None), None)
    assert (score["boxes"], score["false_boxes"], score["boxes_found"]) == (3, 1, 25)


def test_false_and_doubled_boxes_cost_and_no_boxes_is_no_score():
    sure, boxes = 9 * torch.eye(3), torch.tensor([[[0.05 + 0.09 * n, 0.5, 0.05, 0.2] for n in range(11)]])

    def score(ours, theirs, places=boxes):
        found, wanted = ({"logits": sure[c][None], "pred_boxes": b} for c, b in ((ours, places), (theirs, boxes)))
        return Boxes().score(Boxes().measure(found, wanted, None), None)

    one, none = [0] + [2] * 10, [2] * 11
    assert score([0] * 11, one)["boxes_found"] == pytest.approx(100 / 11)
    assert score([0, 0] + [2] * 9, one, boxes[:, [0] * 11])["boxes_found"] == 50
    assert score([0] * 11, none)["boxes_found"] == 0 and math.isnan(score(none, none)["boxes_found"])


def test_a_detector_that_sees_nothing_says_so(train, tmp_path, data, capsys):
    save_family("yolos", tmp_path / "yolos")
    run = train("--wbits 8 --abits 8 --calib ranges", model=tmp_path / "yolos")
    printed = capsys.readouterr().out
    assert "no sure boxes" in printed and "±" not in printed and "100.00" not in printed
    cli("eval --json", run, "--data", data)
    assert json.loads(capsys.readouterr().out)["boxes_found"] is summary(run)["scores"]["best"]["boxes_found"] is None
    cli("report", run)
    assert "no sure boxes" in (run / "report.html").read_text()


def test_scores_of_worked_examples():
    wanted = {
        "last_hidden_state": torch.tensor([[[1.0, 0], [1, 0], [0, 2]]]),
        "pooler_output": torch.tensor([[1.0, 0]]),
    }
    found = {
        "last_hidden_state": torch.tensor([[[-1.0, 0], [0, 1], [0, 2]]]),
        "pooler_output": torch.tensor([[1.0, 1]]),
    }
    score = Features().score(Features().measure(found, wanted, None), None)
    assert score == pytest.approx({"cosine": 0.5**0.5, "patch_cosine": 0.5, "loss": (6 / 6 + 1 / 1) / 2})
    kl = Classes().divergence({"logits": torch.zeros(1, 2)}, {"logits": torch.tensor([[0, math.log(3)]])})
    assert kl.item() == pytest.approx(0.25 * math.log(0.5) + 0.75 * math.log(1.5))

    def on_a_circle(angles):
        return torch.stack([angles.cos(), angles.sin()], 1)

    # Two tight groups of 11. When two images swap groups, each keeps no neighbour, and every other image loses one.
    angles = torch.arange(22) * 0.001 + (torch.arange(22) >= 11)
    assert recall(on_a_circle(angles[[21, *range(1, 21), 0]]), on_a_circle(angles)) == pytest.approx(20 * 9 / 220)
