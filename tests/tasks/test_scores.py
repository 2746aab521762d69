"""The scores of depth, masks and boxes, against float and against labels."""

import json
import re

import numpy as np
import pytest
import torch
from families import save_family
from helpers import cli, summary, write_images
from PIL import Image
from torch.nn import functional as F

import lowvit
from lowvit import LowvitError
from lowvit.tasks import features
from lowvit.tasks.boxes import CROWD, box_ap
from lowvit.tasks.table import TASKS


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    own = {name: save_family(name, root / name) for name in ("dinov2", "depth-anything", "segformer", "yolos")}
    with torch.no_grad():
        own["yolos"].class_labels_classifier.layers[-1].bias[1] += 6
        own["segformer"].decode_head.classifier.bias.zero_()
    for name, model in own.items():
        model.save_pretrained(root / name)
    return root


def test_depth_is_scored_by_ratios():
    wanted, found = torch.tensor([[[1, 2], [4, 0.0]]]), torch.tensor([[[1.1, 3], [3.6, 5]]])
    score = TASKS["depth"].score(TASKS["depth"].measure(*({"predicted_depth": x} for x in (found, wanted)), None), None)
    assert score["abs_rel"] == pytest.approx(70 / 3) and score["delta1"] == pytest.approx(200 / 3)


def test_miou_is_over_all_pixels_and_the_classes_that_appear(models):
    found, wanted = torch.tensor([[[0, 0, 0, 1]], [[1, 1, 1, 1]]]), torch.tensor([[[0, 0, 1, 1]], [[1, 1, 1, 1]]])
    measures = TASKS["masks"].measure(
        *({"logits": F.one_hot(x, 3).movedim(3, 1).float()} for x in (found, wanted)), None
    )
    score = TASKS["masks"].score(measures, card := lowvit.load(models / "segformer").card)
    assert score["miou"] == pytest.approx(50 * (2 / 3 + 5 / 6)) and score["pixel_accuracy"] == 87.5
    assert TASKS["masks"].remark(score, card) == "The classes with the lowest IoU: blue 66.7%, green 83.3%."


def test_box_ap_counts_misses_moves_and_confident_false_boxes():
    true, far = torch.tensor([[[0, 0, 0.5, 0.5, 1, 1]]]), [0.6, 0.6, 0.9, 0.9, 1]

    def ap(*rows, true=true):
        return box_ap(torch.tensor([rows]), true)

    assert ap([0, 0, 0.5, 0.5, 1, 0.9], [*far, 0.5]) == pytest.approx(100)
    assert ap([0, 0, 0.5, 0.5, 1, 0.4], [*far, 0.5]) == pytest.approx(50)
    assert ap([0, 0, 0.5, 0.36, 1, 0.9]) == pytest.approx(50)  # an IoU of 0.72 passes five of ten thresholds
    assert ap([0, 0, 0.5, 0.5, 2, 0.9]) == 0
    crowded = torch.cat([true, torch.tensor([[[0.5, 0.5, 1, 1, 1, CROWD]]])], 1)
    assert ap([0, 0, 0.5, 0.5, 1, 0.4], [*far, 0.5], true=crowded) == pytest.approx(100)


def test_recall_of_many_images_is_that_of_a_sample(monkeypatch):
    wanted = torch.randn(600, 8, generator=torch.Generator().manual_seed(0))
    whole = features.recall(found := wanted + 0.3 * wanted.roll(1, 0), wanted)
    monkeypatch.setattr(features, "_MOST_QUERIES", 300)
    assert 0.3 < whole < 0.8 and 0 < abs(features.recall(found, wanted) - whole) < 0.03


@pytest.fixture
def segmented(models, tmp_path):
    """Images with the float model's own masks."""
    write_images(tmp_path / "seg" / "images", 24, classes=())
    cli("predict", models / "segformer", tmp_path / "seg" / "images", "--out", tmp_path / "seg" / "masks")
    return tmp_path / "seg"


def change_masks(folder, change):
    for path in folder.iterdir():
        with Image.open(path) as image:
            changed = change(np.array(image))
        Image.fromarray(changed).save(path)


def test_masks_beside_images_are_labels(models, segmented, capsys):
    model = models / "segformer"
    assert lowvit.evaluate(model, segmented)["miou"] == lowvit.evaluate(model, segmented / "images")["miou"] == 100
    change_masks(segmented / "masks", lambda mask: np.where(np.arange(24) < 3, 255, mask).astype(np.uint8))
    assert lowvit.evaluate(model, segmented)["miou"] == 100
    change_masks(segmented / "masks", lambda mask: np.repeat(np.where(mask == 0, 1, mask)[..., None], 3, 2))
    capsys.readouterr()
    cli("eval", model, "--json --data", segmented)
    score = json.loads(capsys.readouterr().out)
    assert score["miou"] < 90 and score["worst_classes"][0] == {"class": "blue", "iou": 0}
    assert lowvit.evaluate(model, segmented, reference=model, ignore_labels=True)["miou"] == 100


def test_masks_that_start_at_one_as_the_processor_says(models, segmented, tmp_path):
    save_family("segformer", model := tmp_path / "model")
    (model / "model.safetensors").write_bytes((models / "segformer" / "model.safetensors").read_bytes())
    config = model / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_reduce_labels": True}))
    change_masks(segmented / "masks", lambda mask: np.where(np.arange(24) < 3, 0, mask + 1).astype(np.uint8))
    lowvit.save(lowvit.load(model), tmp_path / "model.safetensors")
    assert lowvit.evaluate(tmp_path / "model.safetensors", segmented)["miou"] == 100


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda mask: mask + 7, "has the class"), (lambda mask: np.stack([mask, mask + 1, mask], 2), "holds colours")],
)
def test_masks_that_do_not_fit_are_refused(change, message, models, segmented):
    change_masks(segmented / "masks", change)
    with pytest.raises(LowvitError, match=message):
        lowvit.evaluate(models / "segformer", segmented)
    (segmented / "masks" / "3.png").unlink()
    with pytest.raises(LowvitError, match=r"but not 3\.png"):
        lowvit.evaluate(models / "segformer", segmented)


def write_coco(path, model, folder, prefix=""):
    """With the model's own boxes, under ids that are not its class numbers."""
    photos = sorted(folder.glob("*.png"))
    images = [{"id": n, "file_name": prefix + p.name, "height": 20, "width": 24} for n, p in enumerate(photos)]
    annotations = [
        {"image_id": n, "category_id": 7, "bbox": [left, top, right - left, bottom - top], "segmentation": []}
        for n, answer in enumerate(lowvit.predict(model, photos))
        for left, top, right, bottom in (np.multiply(box["box"], [24, 20] * 2) for box in answer["predictions"])
    ]
    categories = [{"id": 0, "name": "things"}, {"id": 7, "name": "Green"}]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\ufeff" + json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


@pytest.mark.parametrize("place", ["images/_annotations.coco.json", "annotations/instances.json", "labels.json"])
def test_a_coco_file_gives_labels(place, models, tmp_path):
    root = tmp_path / "set"  # the folders beside it are searched too, and those of other tests have images
    model, photos = models / "yolos", write_images(root / "images", 6, classes=())
    path = write_coco(root / place, model, photos)
    for data in root, path:
        score = lowvit.evaluate(model, data)
        assert score["boxes"] == 24 and score["boxes_found"] == 100 and score["box_ap"] > 90 and score["labelled"]
    path.write_text(path.read_text().replace("Green", "red"))
    assert lowvit.evaluate(model, path)["box_ap"] == 0
    path.write_text(path.read_text().replace("red", "zebra"))
    with pytest.raises(LowvitError, match=r"No class of the model .* fits zebra"):
        lowvit.evaluate(model, tmp_path)
    path.write_text(path.read_text().replace('"height": 20', '"height": 0'))
    with pytest.raises(LowvitError, match=r"as COCO's boxes: .*height"):
        lowvit.evaluate(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "caption"),
    [
        ("dinov2", "cosine", "Query, after"),
        ("depth-anything", "delta1", "Difference"),
        ("segformer", "miou", "After: (blue|green|red) "),
        ("yolos", "box_ap", "After: 1 green"),
    ],
)
def test_a_run_is_scored_reported_and_trained_by_its_task(name, key, caption, models, segmented, tmp_path, caplog):
    cli("quantize", models / name, "--bits 7 --data", segmented, "--out", run := tmp_path / "run")
    assert summary(run)["labelled"] == (name == "segformer")
    assert summary(run)["scores"]["last"][key] > (0.99 if key == "cosine" else 60) and key in summary(run)["int8"]
    cli("train --epochs 1 --batch-size 8 --model", run, "--data", segmented, "--out", tmp_path / "trained")
    cli("report", run, "--out", page := tmp_path / "report.html")
    assert re.search(f'src="data:image/jpeg[^>]*><figcaption>{caption}', page.read_text())
    (segmented / "images" / "0.png").unlink()
    cli("report", run, "--out", page)
    assert "image/jpeg" not in page.read_text() and "cannot be shown" in caplog.text


def test_a_search_keeps_the_tasks_own_score(models, segmented, tmp_path, capsys):
    model = models / "depth-anything"
    cli("search --max-drop 5 --format c --model", model, "--data", segmented, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["scores"]["last"]["delta1"] > 90
