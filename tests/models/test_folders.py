"""Folders from transformers, as people really have them."""

import json
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from families import LABELS, MLP, SIDE, SQUARE, save_family, shaken
from helpers import images, summary, write_images
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from safetensors.torch import load_file, save_file

import lowvit
from lowvit import LowvitError
from lowvit.checkpoint.container import ModelFile, write_file
from lowvit.data.labels.migration import earlier_digest
from lowvit.models.card import Normalize, Preprocessing
from lowvit.models.folders import hub
from lowvit.models.pixels import centre


@pytest.fixture
def vit(tmp_path):
    torch.manual_seed(0)
    model = shaken(hf.ViTForImageClassification(hf.ViTConfig(**MLP, **LABELS)))
    model.save_pretrained(tmp_path)
    hf.ViTImageProcessor(**SQUARE).save_pretrained(tmp_path)
    return model


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_loads(folder, model):
    torch.testing.assert_close(lowvit.load(folder)(images(2, SIDE)), model(images(2, SIDE)).logits, atol=1e-4, rtol=0)


def test_other_weights_beside_the_models_own_are_ignored(vit, tmp_path):
    save_file(
        {k: t * 0 for k, t in load_file(tmp_path / "model.safetensors").items()}, tmp_path / "model_old.safetensors"
    )
    assert_loads(tmp_path, vit)


@pytest.mark.parametrize("form", ["in-memory names", "shards", "bin", "no architectures"])
def test_each_way_of_saving_loads(vit, tmp_path, form):
    (tmp_path / "model.safetensors").unlink()
    if form == "in-memory names":
        save_file(vit.state_dict(), tmp_path / "model.safetensors")
    elif form == "bin":
        torch.save(vit.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        vit.save_pretrained(tmp_path, max_shard_size="8KB")
        change(tmp_path / "config.json", **{"architectures": None} if form == "no architectures" else {})
    assert_loads(tmp_path, vit)


def test_half_precision_loads_as_float32(vit, tmp_path):
    vit.bfloat16().save_pretrained(tmp_path)
    assert_loads(tmp_path, vit.float())


def test_a_trainers_folder_names_its_last_checkpoint(vit, tmp_path):
    for step in 500, 1000:
        vit.save_pretrained(tmp_path / f"trainer/checkpoint-{step}")
    with pytest.raises(LowvitError, match=r"Give one of them, such as .*checkpoint-1000"):
        lowvit.load(tmp_path / "trainer")


def test_a_hub_that_lists_nothing_gives_its_files_at_a_revision(vit, tmp_path, monkeypatch):
    vit.save_pretrained(served := tmp_path / "served", max_shard_size=5000)
    shutil.copy(tmp_path / "preprocessor_config.json", served)
    (cache := tmp_path / "cache").mkdir()

    def fetch(repository, name, revision):
        assert (repository, revision) == ("someone/vit", "refs/pr/3")
        if not (served / name).exists():
            raise EntryNotFoundError(name)
        return shutil.copy(served / name, cache)

    monkeypatch.setattr(hub, "hf_hub_download", fetch)
    assert_loads("someone/vit@refs/pr/3", vit)
    assert len(list(cache.glob("*.safetensors"))) > 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "mine"}, "transformers lacks"),
        ({"architectures": ["MyViT"]}, "runs no code"),
        ({"architectures": ["BertModel"]}, "more than images"),
        ({"intermediate_size": 33}, "of the wrong shape"),
        ({"quantization_config": {}}, "Give a float model"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(vit, tmp_path, values, message):
    change(tmp_path / "config.json", **values)
    with pytest.raises(LowvitError, match=message):
        lowvit.load(tmp_path)


CROP = {"crop_size": SQUARE["size"]}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", SQUARE | {"do_rescale": False}),
        ("ViT", SQUARE | {"rescale_factor": 1 / 127.5}),
        ("ViT", SQUARE | {"do_normalize": False}),
        ("ViT", {"size": SIDE}),
        ("ViT", SQUARE | {"image_mean": 0.4, "image_std": 0.3}),
        ("DeiT", {"size": {"height": 39, "width": 39}, **CROP}),
        ("Bit", {"size": {"shortest_edge": 35}, **CROP}),
        ("CLIP", {"size": 39, "crop_size": SIDE}),
        ("ConvNext", {"size": {"shortest_edge": SIDE}, "crop_pct": 0.9}),
    ],
)
def test_preprocessing_gives_the_processors_pixels(vit, tmp_path, kind, settings):
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{kind}ImageProcessor"} | settings)
    )
    processor, preprocessing = hf.AutoImageProcessor.from_pretrained(tmp_path), lowvit.load(tmp_path).card.preprocessing
    normalize, rng = Normalize(preprocessing), np.random.default_rng(0)
    for width in range(44, 60):  # margins of every parity
        photo = rng.integers(0, 256, (50, width, 3), dtype=np.uint8)
        expected = processor(Image.fromarray(photo), return_tensors="pt").pixel_values
        assert (
            (normalize(torch.tensor(centre(photo, preprocessing))[None]) - expected) / normalize.scale
        ).abs().max() < 1.01


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("ViT", {"do_resize": False}, "does not resize.*--img-size"),
        ("ViT", SQUARE | {"resample": 0}, "bilinear or bicubic"),
        ("ViT", {"size": 10**6}, "sides of 1 to"),
        ("ViT", {"size": "big"}, "does not work"),
        ("EfficientNet", SQUARE | {"resample": 2, "do_center_crop": True, "crop_size": 2 * SIDE}, "does more than"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(vit, tmp_path, kind, settings, message):
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{kind}ImageProcessor"} | settings)
    )
    with pytest.raises(LowvitError, match=message):
        lowvit.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_notepad_saves_it_loads(vit, tmp_path, encoding):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SQUARE | {"image_mean": [0.1] * 3}))  # of no type
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert lowvit.load(tmp_path).card.preprocessing.mean == (0.1, 0.1, 0.1)


def test_a_folder_without_a_processor_needs_its_preprocessing(vit, tmp_path):
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(LowvitError, match=r"add: --crop-pct 1.0 --crop-mode squash$"):
        lowvit.load(tmp_path, mean=[0.1], std=[0.2])
    view = lowvit.load(tmp_path, mean=[0.1], std=[0.2], crop_pct=0.9, crop_mode="center").card.preprocessing
    assert (view.size, view.mean, view.crop_mode) == ((SIDE, SIDE), (0.1,) * 3, "center")


def test_a_vit_keeps_the_names_and_the_card_of_format_version_1(vit, tmp_path):
    model = lowvit.quantize(lowvit.load(tmp_path), 4, calibration=images(4, SIDE), exclude="blocks.1.attn.qkv")
    assert model.blocks[1].attn.qkv.weight_quantizer is None and model.blocks[1].mlp.fc2.weight_quantizer
    described = (
        "Card(architecture='lowvit_hf_vit', preprocessing=Preprocessing(size=(32, 32), mean=(0.5, 0.5, 0.5), "
        "std=(0.5, 0.5, 0.5), interpolation='bilinear', crop_pct=1.0, crop_mode='squash'), classes=('blue', 'green', "
        "'red'), wordnet_ids=(), args={'img_size': (32, 32), 'patch_size': (8, 8), 'embed_dim': 16, 'depth': 2, "
        "'num_heads': 2, 'mlp_ratio': 2.03125, 'qkv_bias': True, 'act_layer': 'gelu', 'norm_eps': 1e-12, "
        "'num_classes': 3})"
    )
    content = described.encode() + b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    assert earlier_digest(model, Path(__file__).parents[1] / "formats/version1/labels") == sha256(content).hexdigest()


@pytest.mark.parametrize("name", ["vit", "clip", "siglip"])
def test_an_encoder_takes_another_size_as_transformers_does(tmp_path, name):
    own = save_family(name, tmp_path)
    expected = getattr(own, "vision_model", own)(images(2, 48), interpolate_pos_encoding=True).last_hidden_state
    lowvit.save(lowvit.load(tmp_path, img_size=48), tmp_path / "larger")
    found = lowvit.outputs(lowvit.load(tmp_path / "larger"), images(2, 48))["last_hidden_state"]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_an_encoder_is_taken_out_of_a_captioning_model(tmp_path):
    decoder = hf.TrOCRConfig(vocab_size=9, d_model=16, decoder_layers=1, decoder_attention_heads=1, decoder_ffn_dim=8)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**MLP), decoder)
    (own := shaken(hf.VisionEncoderDecoderModel(config))).save_pretrained(tmp_path)
    hf.ViTImageProcessor(**SQUARE).save_pretrained(tmp_path)
    found = lowvit.outputs(lowvit.load(tmp_path), images(2, SIDE))
    torch.testing.assert_close(found, dict(own.encoder(images(2, SIDE))), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["vit", "swin"])
def test_a_transformers_model_learns_new_classes_and_then_distils(tmp_path, train, name):
    save_family(name, tmp_path / "model")
    pets = write_images(tmp_path / "pets", 60, classes=("cat", "dog", "emu"))
    tuned = train("--epochs 5 --lr 5e-3 --drop-path 0.1", model=tmp_path / "model", data=pets, out="float")
    assert lowvit.load(tuned).card.classes == ("cat", "dog", "emu")
    assert summary(train("--wbits 4 --abits 4", model=tuned, data=pets))["scores"]["last"]["top1"] == 100


def test_a_file_from_another_transformers_says_which_if_its_layers_differ(tmp_path, train):
    save_family("swin", tmp_path / "model")
    file = ModelFile.read(train("--wbits 8 --epochs 0", model=tmp_path / "model") / "best.safetensors")
    file.header["card"]["args"]["config"]["transformers_version"] = "5.0.0"
    write_file(tmp_path / "same", file.header, file.tensors)
    assert lowvit.load(tmp_path / "same").card.classes == ("blue", "green", "red")
    file.header["card"]["args"]["eager"] = [""]
    write_file(tmp_path / "other", file.header, file.tensors)
    with pytest.raises(LowvitError, match=r"sdpa.* would not be used. Open it with transformers 5\.0\.0"):
        lowvit.load(tmp_path / "other")


def test_a_saved_model_needs_nothing_of_its_folder(tmp_path):
    own = save_family("detr", tmp_path / "secret-place")
    lowvit.save(lowvit.load(tmp_path / "secret-place"), tmp_path / "m")
    shutil.rmtree(tmp_path / "secret-place")
    assert b"secret-place" not in (tmp_path / "m").read_bytes()
    torch.testing.assert_close(lowvit.load(tmp_path / "m")(images(2, SIDE)).pred_boxes, own(images(2, SIDE)).pred_boxes)


def test_a_pooler_that_the_classifier_reads_must_be_in_the_file(tmp_path):
    save_family("beit", tmp_path)
    kept = {key: t for key, t in load_file(tmp_path / "model.safetensors").items() if "pooler" not in key}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(LowvitError, match=r"missing: .*pooler"):
        lowvit.load(tmp_path)


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
@pytest.mark.parametrize("shape", [(50, 50), (50, 55), (90, 50)])
def test_a_crop_pct_above_1_pads_as_timm_does(crop_mode, shape):
    view = Preprocessing((32, 32), (0.0,) * 3, (1.0,) * 3, "bicubic", 1.15, crop_mode)
    theirs = timm.data.create_transform(
        32, interpolation="bicubic", crop_pct=1.15, crop_mode=crop_mode, normalize=False
    )
    photo = np.random.default_rng(0).integers(30, 226, (*shape, 3), dtype=np.uint8)
    assert abs(theirs(Image.fromarray(photo)).permute(1, 2, 0).numpy() - centre(photo, view).astype(int)).max() <= 2
