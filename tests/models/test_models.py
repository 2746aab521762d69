import json

import pytest
import timm
import torch
import transformers as hf
from helpers import images, tiny
from safetensors.torch import load_file, save_file

import lowvit
from lowvit import LowvitError
from lowvit.models.card import Card
from lowvit.models.classes import match_classes, name_classes

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}


def _saved(folder, model_class, config_class):
    torch.manual_seed(0)
    model = model_class(config_class(**SIZES, intermediate_size=50, id2label=dict(enumerate("abc")))).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("model_class", "config_class"),
    [
        (hf.ViTForImageClassification, hf.ViTConfig),
        (hf.DeiTForImageClassification, hf.DeiTConfig),
        (hf.DeiTForImageClassificationWithTeacher, hf.DeiTConfig),
        (hf.Dinov2ForImageClassification, hf.Dinov2Config),
    ],
)
def test_logits_match_transformers_at_two_sizes(tmp_path, model_class, config_class):
    theirs = _saved(tmp_path, model_class, config_class)
    ours = lowvit.load(tmp_path)
    assert ours.card.classes == ("a", "b", "c")
    torch.testing.assert_close(ours(images()), theirs(images()).logits, atol=1e-4, rtol=0)
    resample = {} if config_class is hf.Dinov2Config else {"interpolate_pos_encoding": True}
    x = images(4, 24)
    torch.testing.assert_close(lowvit.load(tmp_path, img_size=24)(x), theirs(x, **resample).logits, atol=1e-4, rtol=0)


def test_a_stray_or_missing_weight_is_named(tmp_path):
    _saved(tmp_path, hf.ViTForImageClassification, hf.ViTConfig)
    weights = load_file(tmp_path / "model.safetensors")
    weights["stray"] = weights.pop("vit.layernorm.bias")
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(LowvitError, match=r"missing: vit\.layernorm\.bias; unexpected: stray"):
        lowvit.load(tmp_path)


def test_a_timm_folder_keeps_its_classes_and_resizes(tmp_path):
    model = tiny()
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 3, "label_names": ["x", "y", "z"]}
    config |= {"model_args": model.card.args, "pretrained_cfg": {"input_size": [3, 16, 16], "fixed_input_size": True}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    loaded = lowvit.load(tmp_path)
    assert loaded.card.classes == ("x", "y", "z") and torch.equal(loaded(images()), model(images()))
    larger = lowvit.load(tmp_path, img_size=24)
    lowvit.save(larger, tmp_path / "larger")
    assert torch.equal(lowvit.load(tmp_path / "larger")(images(2, 24)), larger(images(2, 24)))


@pytest.mark.parametrize(("name", "count"), [("sret_t", 4_755_979), ("sret_lt", 4_988_024), ("sret_s", 20_899_692)])
def test_sret_parameter_counts(name, count):
    assert sum(parameter.numel() for parameter in timm.create_model(name).parameters()) == count


def test_sret_shuffles_in_training_only():
    model, x = tiny("sret_t", side=32, width=8), images(2, 32)
    assert torch.equal(model(x), model(x))
    assert not torch.equal(model.train()(x), model(x))


def test_folders_match_by_name_synonym_or_wordnet_id():
    card = Card("", tiny().card.preprocessing, *name_classes(1000, None))
    folders = ["n01443537", "Great_White-Shark", "tinca tinca", "crane", "unicorn"]
    assert match_classes(folders, card) == [1, 2, 0, None, None]  # there are two cranes
