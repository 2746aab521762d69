"""`lowvit predict`, and the same from Python."""

import csv
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from families import save_family
from helpers import cli, tiny
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import lowvit
from lowvit import LowvitError
from lowvit.errors import FellShort
from lowvit.models.card import Preprocessing, with_card
from lowvit.models.frame import Frame
from lowvit.models.pixels import centre
from lowvit.tasks.masks import _mask

SIZES = {"a.jpg": (50, 70), "b.png": (61, 33), "trip/c.jpg": (500, 801)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    own = {name: save_family(name, root / name) for name in ("dinov2", "depth-anything", "segformer", "yolos")}
    with torch.no_grad():
        own["yolos"].class_labels_classifier.layers[-1].bias[1] += 4
    own["yolos"].save_pretrained(root / "yolos")
    return {name: (root / name, model) for name, model in own.items()}


@pytest.fixture
def photos(tmp_path):
    for number, (name, (height, width)) in enumerate(SIZES.items()):
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR).save(path)
    (tmp_path / "photos" / "notes.txt").write_text("not a photo")
    return tmp_path / "photos"


@torch.no_grad()
def own_outputs(models, name, path):
    folder, model = models[name]
    return model(lowvit.transform(folder)(path)[None])


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_embeddings_are_the_models_own(models, photos, tmp_path, capsys):
    for _ in range(2):  # its own file is replaced
        cli("predict", models["dinov2"][0], photos, "--out", tmp_path / "e.npz")
    with np.load(tmp_path / "e.npz") as arrays:
        assert arrays["paths"].tolist() == list(SIZES)
        expected = torch.cat([own_outputs(models, "dinov2", photos / name).pooler_output for name in SIZES])
        np.testing.assert_allclose(arrays["embeddings"], expected, atol=1e-4)
    capsys.readouterr()
    cli("predict", models["dinov2"][0], photos / "a.jpg", "--json")
    (entry,) = json.loads(capsys.readouterr().out)
    assert entry.keys() == {"image", "embedding"} and entry["embedding"] == pytest.approx(expected[0], abs=1e-4)
    with Image.open(photos / "a.jpg") as image:
        for each in image, image.copy():
            np.testing.assert_allclose(
                lowvit.predict(models["dinov2"][0], [each])[0]["embedding"], expected[0], atol=1e-4
            )


def test_depth_maps_have_the_photos_size_and_say_their_step(models, photos, tmp_path):
    cli("predict", models["depth-anything"][0], photos, "--out", tmp_path / "maps")
    for name, size in SIZES.items():
        depth = own_outputs(models, "depth-anything", photos / name).predicted_depth
        expected = F.interpolate(depth[None], size, mode="bilinear")[0, 0]
        with Image.open((tmp_path / "maps" / name).with_suffix(".png")) as image:
            assert image.mode == "I;16"
            np.testing.assert_allclose(np.asarray(image) * float(image.info["step"]), expected, atol=1e-4)


def test_masks_are_those_of_the_processor(models, photos, tmp_path, capsys):
    folder = models["segformer"][0]
    for _ in range(2):  # the masks inside the folder are no photos
        cli("predict", folder, photos, "--out", photos / "out")
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    for name, size in SIZES.items():
        (expected,) = processor.post_process_semantic_segmentation(
            own_outputs(models, "segformer", photos / name), [size]
        )
        with Image.open((photos / "out" / name).with_suffix(".png")) as image:
            assert image.mode == "P" and (np.asarray(image) == expected.numpy()).mean() > 0.999
    assert len(list((photos / "out").rglob("*.png"))) == len(SIZES)
    cli("predict", folder, photos / "a.jpg")
    assert re.search(r"a\.jpg +(blue|green|red) +\d+\.\d%", capsys.readouterr().out)


def test_boxes_are_in_the_photos_own_pixels(models, photos, tmp_path):
    folder = models["yolos"][0]
    cli("predict", folder, photos, "--out", tmp_path / "boxes.csv")
    processor, rows = hf.AutoImageProcessor.from_pretrained(folder), rows_of(tmp_path / "boxes.csv")
    assert list(rows[0]) == ["path", "class", "probability", "left", "top", "right", "bottom"]
    for name, size in SIZES.items():
        (expected,) = processor.post_process_object_detection(own_outputs(models, "yolos", photos / name), 0.5, [size])
        found = torch.tensor([list(map(float, list(row.values())[3:])) for row in rows if row["path"] == name])
        inside = expected["boxes"][expected["scores"].argsort(descending=True)].clamp_min(0)
        torch.testing.assert_close(found, inside.minimum(torch.tensor(size[::-1] * 2)), atol=0.1, rtol=0)
    assert {row["class"] for row in rows} == {"green"}


def test_a_turned_photo_gets_its_upright_size(models, photos, tmp_path):
    with Image.open(photos / "trip/c.jpg") as image:
        (exif := Image.Exif())[0x0112] = 6
        image.save(tmp_path / "turned.jpg", exif=exif)
    assert lowvit.predict(models["segformer"][0], tmp_path / "turned.jpg")[0]["mask"].shape == (801, 500)


def test_names_stay_text_in_a_table(photos, tmp_path):
    lowvit.save(tiny(classes=("=1+1", "@cmd", 'a,"b"\n')), model := tmp_path / "model.safetensors")
    (photos / "a.jpg").rename(photos / "-2+3.jpg")
    cli("predict", model, photos, "--out", tmp_path / "classes.csv")
    rows = rows_of(tmp_path / "classes.csv")
    assert [row["path"] for row in rows] == ["'-2+3.jpg", "b.png", "trip/c.jpg"]
    assert {rows[0][key] for key in ("class", "class_2", "class_3")} == {"'=1+1", "'@cmd", 'a,"b"\n'}
    assert sum(float(rows[0][key]) for key in rows[0] if "probability" in key) == pytest.approx(1, abs=1e-4)


def test_unreadable_photos_are_named_and_the_rest_answered(models, photos, tmp_path, caplog):
    (photos / "broken.jpg").write_bytes(b"no image")
    (photos / "phone.heic").write_bytes(b"no image")
    words = "predict", models["dinov2"][0], photos, "--out", tmp_path / "e.npz"
    with pytest.raises(FellShort, match="2 of 5 images"):
        cli(*words)
    assert "broken.jpg" in caplog.text and "phone.heic" in caplog.text
    with np.load(tmp_path / "e.npz") as arrays:
        assert arrays["paths"].tolist() == list(SIZES) and arrays["embeddings"].shape == (3, 16)
    assert cli(*words, "--skip-unreadable") is None
    with pytest.raises(LowvitError, match=r"broken\.jpg"):
        lowvit.predict(models["dinov2"][0], [photos / "a.jpg", photos / "broken.jpg"])


@pytest.mark.parametrize(
    ("name", "out", "file"), [("dinov2", "e.npz", "e.npz"), ("yolos", "b.csv", "b.csv"), ("segformer", "m", "m/b.png")]
)
def test_nothing_of_the_users_is_replaced(name, out, file, models, photos, tmp_path):
    words, path = ("predict", models[name][0], photos, "--out", tmp_path / out), tmp_path / file
    cli(*words)
    cli(*words)
    if path.suffix == ".png":
        shutil.copy(photos / "b.png", path)
    else:
        path.write_bytes(path.read_bytes().replace(b"path", b"Path"))
    before = path.read_bytes()
    with pytest.raises(LowvitError, match=r"(not|will not) replace"):
        cli(*words)
    assert path.read_bytes() == before


def test_what_cannot_be_written_is_refused_at_once(models, photos, tmp_path):
    shutil.copy(photos / "a.jpg", photos / "b.jpg")
    for name, flags, message in [
        ("segformer", ["--out", tmp_path / "m"], "would both become b.png"),
        ("segformer", ["--out", tmp_path / "m.csv"], "go into a folder"),
        ("dinov2", ["--out", tmp_path / "e"], r"go into a \.npz file"),
        ("dinov2", ["--top 2"], "does nothing"),
        ("yolos", ["--json --out", tmp_path / "b.csv"], "two places"),
    ]:
        with pytest.raises(LowvitError, match=message):
            cli("predict", models[name][0], photos, *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["photos"]


@given(
    size=st.tuples(st.integers(30, 90), st.integers(30, 90)),
    mode=st.sampled_from(["center", "squash", "pad"]),
    share=st.sampled_from([0.8, 1.0, 1.2]),
)
def test_a_frame_puts_the_view_back_where_it_was_cut(size, mode, share):
    how = Preprocessing((40, 48), (0.5,) * 3, (0.5,) * 3, crop_pct=share, crop_mode=mode)
    ramps = np.stack([*np.indices(size), np.ones(size)], 2).astype(np.uint8) * 2
    view, frame = torch.tensor(centre(ramps, how)).float(), Frame(size, how)
    inside = frame.seen & ((frame.over_photo(view[..., 2]) - 2).abs() < 1e-3)
    assert inside.float().mean() > 0.15
    for axis in 0, 1:
        assert (frame.over_photo(view[..., axis]) - torch.tensor(ramps[..., axis]))[inside].abs().max() < 3.5
    box = torch.tensor([0.4, 0.45, 0.5, 0.6], dtype=torch.float64)
    torch.testing.assert_close(frame.corners_in_photo(frame.corners_in_view(box)), box)


def test_a_class_that_wins_only_between_logits_is_kept():
    logits = torch.tensor([[[1.0, -1]], [[-1, 1]], [[0.5, 0.5]], [[-5, -5]]])
    how = Preprocessing((8, 8), (0.0,), (1.0,), crop_mode="squash")
    assert _mask(logits, Frame((1, 8), how)).tolist() == [[0, 0, 0, 2, 2, 1, 1, 1]]


def test_a_segmenter_from_the_last_release_has_its_names(models, photos):
    model = lowvit.load(models["segformer"][0])
    expected = lowvit.predict(model, photos / "a.jpg")[0]["predictions"]
    with_card(model, replace(model.card, classes=()))
    assert lowvit.predict(model, photos / "a.jpg")[0]["predictions"] == expected
    assert {found["class"] for found in expected} <= {"blue", "green", "red"}
