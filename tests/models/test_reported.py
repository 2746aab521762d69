"""Models from public reports, which each asked for something of their own."""

import json

import numpy as np
import open_clip
import peft
import pytest
import torch
import transformers as hf
from families import LABELS, MLP, SIDE, SQUARE, VIT, save_family, shaken
from helpers import cli, images, quantized, tiny
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional as F

import lowvit
from lowvit import LowvitError
from lowvit.export import exporters
from lowvit.quant.layers import quantized_layers
from lowvit.tasks.table import task_of


def photo(height=41, width=57):
    coarse = np.random.default_rng(0).integers(0, 256, (height // 5, width // 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(folder, model, processor):
    shaken(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def cosine(a, b):
    return F.cosine_similarity(a.flatten(), b.flatten(), 0).item()


def _detector(kind, config, **own):
    stages = {"hidden_sizes": [8, 16, 16], "depths": [1, 1, 1], "out_features": ["stage1", "stage2", "stage3"]}
    backbone = (hf.RTDetrResNetConfig if "RT" in kind.__name__ else hf.ResNetConfig)(embedding_size=8, **stages)
    sizes = {"layers": 2, "ffn_dim": 32, "attention_heads": 2}
    both = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    return kind(config(backbone_config=backbone, d_model=32, num_queries=6, **both, **LABELS, **own))


DETECTORS = {
    "deformable": lambda: _detector(hf.DeformableDetrForObjectDetection, hf.DeformableDetrConfig, num_feature_levels=3),
    "rt": lambda: _detector(
        hf.RTDetrForObjectDetection,
        hf.RTDetrConfig,
        encoder_hidden_dim=32,
        encoder_in_channels=[8, 16, 16],
        decoder_in_channels=[32] * 3,
        feat_strides=[4, 8, 16],
    ),
}


@pytest.mark.parametrize("name", DETECTORS)
def test_detectors_with_sigmoids(name, tmp_path, data):
    model = DETECTORS[name]()
    folder = saved(tmp_path / "float", model, hf.RTDetrImageProcessor(**SQUARE))
    loaded = lowvit.load(folder)
    assert task_of(loaded.card).name == "sigmoid_boxes" and loaded.card.classes == ("blue", "green", "red")
    with torch.no_grad():
        raw = model(lowvit.transform(loaded)(photo())[None])
    processor = hf.AutoImageProcessor.from_pretrained(folder)
    (expected,) = processor.post_process_object_detection(raw, 0.3, [photo().size[::-1]])
    found = lowvit.predict(loaded, photo(), top=6)[0]["predictions"]
    assert found and [box["probability"] for box in found] == pytest.approx(expected["scores"][:6].tolist(), abs=1e-4)
    score = lowvit.evaluate(folder, data, reference=folder)
    assert score["boxes_found"] == 100 and score["box_ap"] == pytest.approx(100) and score["loss"] < 1e-4


@pytest.mark.long
@pytest.mark.parametrize("name", DETECTORS)
def test_detectors_with_sigmoids_export(name, tmp_path):
    loaded = lowvit.load(saved(tmp_path / "float", DETECTORS[name](), hf.RTDetrImageProcessor(**SQUARE)))
    lowvit.save(quantized(8, 8, loaded), tmp_path / "packed.safetensors", packed=True)
    lowvit.export_onnx(loaded, tmp_path / "model.onnx")
    assert lowvit.outputs(lowvit.load(tmp_path / "model.onnx"), images(5, SIDE))["pred_boxes"].shape == (5, 6, 4)


def _sam():
    sizes = {"output_channels": 8, "window_size": 3, "global_attn_indexes": [1], "mlp_dim": 32, "num_pos_feats": 4}
    decoder = {"hidden_size": 8, "mlp_dim": 8, "num_attention_heads": 1, "iou_head_hidden_dim": 8}
    config = hf.SamConfig(
        vision_config=VIT | sizes, prompt_encoder_config={"hidden_size": 8}, mask_decoder_config=decoder
    )
    return hf.SamModel(config), hf.SamImageProcessor(size={"longest_edge": SIDE}, pad_size=SQUARE["size"])


def _mobilevit():
    sizes = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2, "image_size": 64}
    processor = hf.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64})
    return hf.MobileViTForImageClassification(hf.MobileViTConfig(**sizes, **LABELS)), processor


@pytest.mark.parametrize("make", [_sam, _mobilevit])
def test_a_processor_that_pads_or_puts_blue_first(make, tmp_path):
    model, processor = make()
    transform = lowvit.transform(saved(tmp_path, model, processor))
    for image in photo(), photo(70, 45):
        expected = processor(image, return_tensors="pt")["pixel_values"][0]
        assert (transform(image) - expected).abs().max() < 2.6 / 255 / min(transform.preprocessing.std)


def test_sams_encoder_is_quantized(tmp_path, caplog):
    torch.manual_seed(0)
    model, processor = _sam()
    loaded, x = lowvit.load(saved(tmp_path, model, processor)), images(4, SIDE)
    quantized(8, 8, loaded)
    assert "only give attention its biases" in caplog.text
    assert sum(layer.plan.role == "attention" for layer in quantized_layers(loaded).values()) == 2
    lowvit.export_onnx(loaded, tmp_path / "model.onnx")
    assert cosine(lowvit.load(tmp_path / "model.onnx")(x), model.get_image_embeddings(x)) > 0.99


def _open_clip(folder):
    vision = {"image_size": SIDE, "patch_size": 8, "width": 16, "layers": 2, "head_width": 8}
    text = {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 12, "vision_cfg": vision, "text_cfg": text, "quick_gelu": True}
    torch.manual_seed(0)
    model = open_clip.CLIP(**config).eval()
    shaken(model.visual)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": config, "preprocess_cfg": {"std": [0.3] * 3}})
    )
    return model


def test_open_clips_tower_from_a_folder(tmp_path, data):
    model = _open_clip(tmp_path)
    pixels = open_clip.image_transform(SIDE, False, std=[0.3] * 3)(photo())
    assert (lowvit.transform(tmp_path)(photo()) - pixels).abs().max() < 0.03
    cli("quantize", tmp_path, "--bits 7 --data", data, "--out", tmp_path / "run")
    cli("export", tmp_path / "run", "--format c --out", tmp_path / "c")
    (answer,) = lowvit.predict(tmp_path / "c", photo())
    assert cosine(torch.tensor(answer["embedding"]), model.encode_image(pixels[None])) > 0.995


def test_open_clips_tower_in_memory(tmp_path):
    model, x = _open_clip(tmp_path), images(16, SIDE)
    expected = model.encode_image(x)
    lowvit.quantize(model.visual, 8, 8, calibration=x)
    assert "proj.linear" in quantized_layers(model.visual) and 0.995 < cosine(model.encode_image(x), expected) < 1
    lowvit.export_onnx(model.visual, tmp_path / "model.onnx", example=x[:2])


def _adapted(base, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(base, config).eval()


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapters_folder_with_a_head_of_its_own(use_dora, tmp_path):
    save_family("vit", tmp_path / "base")
    base = hf.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=4)
    model, x = _adapted(base, use_dora=use_dora, modules_to_save=["classifier"]), images(4, SIDE)
    model.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(lowvit.load(tmp_path / "adapter")(x), model(x).logits, atol=1e-4, rtol=0)


def test_an_adapter_with_transformers_earlier_names(tmp_path):
    save_family("vit", tmp_path / "base")
    model, x = _adapted(hf.ViTModel.from_pretrained(tmp_path / "base")), images(4, SIDE)
    model.save_pretrained(folder := tmp_path / "adapter")
    names = {".layers.": ".encoder.layer.", "q_proj": "attention.query", "v_proj": "attention.value"}
    weights = peft.load_peft_weights(str(folder))
    for new, old in names.items():
        weights = {key.replace(new, old): tensor.clone() for key, tensor in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["query", "value"]}))
    torch.testing.assert_close(lowvit.load(folder)(x), model(x).pooler_output, atol=1e-4, rtol=0)


@pytest.mark.parametrize("fault", ["megatron", "other layers", "no base"])
def test_an_adapter_that_does_not_fit_is_refused(fault, tmp_path):
    save_family("vit", tmp_path / "base")
    _adapted(hf.ViTModel.from_pretrained(tmp_path / "base")).save_pretrained(folder := tmp_path / "adapter")
    change, message = {
        "megatron": ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "for Megatron"),
        "other layers": ({"target_modules": ["q_proj", "k_proj"]}, "does not fit"),
        "no base": ({"base_model_name_or_path": None}, "names no model"),
    }[fault]
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | change))
    with pytest.raises(LowvitError, match=message):
        lowvit.load(folder)


@pytest.mark.parametrize("is_injected", [False, True])
def test_dora_in_memory_is_merged(is_injected, tmp_path):
    config, x = peft.LoraConfig(r=2, target_modules=["qkv"], init_lora_weights=False, use_dora=True), images()
    model = (
        peft.inject_adapter_in_model(config, tiny()) if is_injected else peft.get_peft_model(tiny(), config)
    ).eval()
    expected, before = model(x), tiny()(x)
    result = lowvit.quantize(model, 8, 8, calibration=x, calib="quick")
    assert not any("lora" in key for key in result.state_dict())
    assert (model(x) - expected).norm() < 0.2 * (before - expected).norm()
    lowvit.save(result, tmp_path / "packed", packed=True)
    torch.testing.assert_close(lowvit.load(tmp_path / "packed")(x), model(x))


@pytest.mark.parametrize("channels", [2, 6])
def test_other_counts_of_channels_work_from_python(channels, tmp_path, data):
    import timm

    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model, x = timm.create_model("vit_tiny_patch16_224", in_chans=channels, **sizes), torch.randn(8, channels, 16, 16)
    lowvit.save(lowvit.quantize(model.eval(), 4, 8, calibration=x), path := tmp_path / "m.safetensors", packed=True)
    torch.testing.assert_close(lowvit.load(path)(x), model(x))
    cli("export", path, "--out", tmp_path / "m.onnx")
    assert cosine(lowvit.load(tmp_path / "m.onnx")(x), model(x)) > 0.99
    for words in ("predict", path, data), ("export", path, "--format c --out", tmp_path / "c"):
        with pytest.raises(LowvitError, match=f"takes {channels} channels"):
            cli(*words)


def test_a_random_mask_is_named(tmp_path):
    model = hf.ViTMAEModel(hf.ViTMAEConfig(**MLP))
    with pytest.raises(LowvitError, match="random mask"):
        lowvit.load(saved(tmp_path, model, hf.ViTImageProcessor(**SQUARE)))
    with pytest.raises(LowvitError, match="random mask"):
        lowvit.quantize(model, 8, 8, calibration=images(8, SIDE))


def test_a_video_model_is_refused_as_one(tmp_path):
    saved(tmp_path, hf.VideoMAEModel(hf.VideoMAEConfig(**MLP, num_frames=4)), hf.ViTImageProcessor(**SQUARE))
    with pytest.raises(LowvitError, match="takes videos"):
        lowvit.load(tmp_path)


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_an_encoder_called_directly_gives_its_pooled_output(name, tmp_path):
    own, x = save_family(name, tmp_path), images(4, SIDE)
    torch.testing.assert_close(lowvit.load(tmp_path)(x), own(x).pooler_output, atol=1e-4, rtol=0)


def test_an_encoder_trains_without_changing_basis_at_each_block(tmp_path, monkeypatch):
    save_family("dinov2", tmp_path)
    model = quantized(model=lowvit.load(tmp_path))
    monkeypatch.setattr("lowvit.quant.basis.float_basis.twin", None)
    assert lowvit.outputs(model.train(), images(2, SIDE))["pooler_output"].requires_grad


def test_a_float_graph_too_large_to_time_does_not_stop_the_export(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exporters, "_LARGEST_COMPARED", 100)
    monkeypatch.setattr(exporters, "IntegerLowering", None)
    lowvit.save(quantized(), tmp_path / "m.safetensors")
    cli("export", tmp_path / "m.safetensors", "--out", tmp_path / "m.onnx")
    assert "m.onnx" in capsys.readouterr().out
    monkeypatch.setattr("lowvit.export.onnx.writing._LARGEST_FILE", 100)
    with pytest.raises(LowvitError, match="an ONNX file holds 2"):
        lowvit.export_onnx(tiny(), tmp_path / "float.onnx")


@pytest.mark.parametrize("name", ["dinov2", "dinov2-swiglu", "timm-eva02"])
def test_too_many_tokens_are_refused(name, tmp_path):
    save_family(name, tmp_path)
    with pytest.raises(LowvitError, match="Lower --img-size"):
        lowvit.load(tmp_path, img_size=1200)
