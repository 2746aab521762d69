"""A tiny model of each family in docs/models.md, with random weights, saved as its library saves it."""

import json

import timm
import torch
import transformers as hf
from safetensors.torch import save_file

SIDE = 32
LABELS = {"id2label": dict(enumerate(["blue", "green", "red"]))}
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE, "patch_size": 8}
MLP = VIT | {"intermediate_size": 32}
SWIN = {"image_size": SIDE, "patch_size": 4, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SQUARE = {"size": {"height": SIDE, "width": SIDE}}
CROPPED = {"size": {"shortest_edge": SIDE + 5}, "crop_size": SQUARE["size"]}
ANY_SHAPE = {"size": {"shortest_edge": SIDE, "longest_edge": 2 * SIDE}}


def _detr():
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    both = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=backbone, d_model=16, num_queries=5, **both, **LABELS)
    )


def _segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    sizes |= {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]}
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(decoder_hidden_size=8, **sizes, **LABELS))


def _depth_anything():
    backbone = hf.Dinov2Config(**VIT, out_indices=[1, 2], reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 16, "reassemble_factors": [2, 1], "neck_hidden_sizes": [8, 8]}
    sizes |= {"fusion_hidden_size": 8, "head_hidden_size": 8, "patch_size": 8, "depth_estimation_type": "metric"}
    return hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig(backbone_config=backbone, **sizes))


# Each makes a model and its processor.
TRANSFORMERS = {
    "vit": lambda: (hf.ViTModel(hf.ViTConfig(**MLP)), hf.ViTImageProcessor(**SQUARE)),
    "dinov2": lambda: (hf.Dinov2Model(hf.Dinov2Config(**VIT)), hf.BitImageProcessor(**CROPPED)),
    "dinov2-swiglu": lambda: (
        hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VIT, use_swiglu_ffn=True)),
        hf.BitImageProcessor(**CROPPED),
    ),
    "dinov3": lambda: (
        hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**MLP, num_register_tokens=2, use_gated_mlp=True, hidden_act="silu")),
        hf.ViTImageProcessor(**SQUARE),
    ),
    "swin": lambda: (hf.SwinForImageClassification(hf.SwinConfig(**SWIN, **LABELS)), hf.ViTImageProcessor(**SQUARE)),
    "swinv2": lambda: (
        hf.Swinv2ForImageClassification(hf.Swinv2Config(**SWIN, pretrained_window_sizes=[0, 0], **LABELS)),
        hf.ViTImageProcessor(**SQUARE),
    ),
    "beit": lambda: (
        hf.BeitForImageClassification(hf.BeitConfig(**MLP, use_relative_position_bias=True, **LABELS)),
        hf.BeitImageProcessor(**SQUARE, do_center_crop=False),
    ),
    "clip": lambda: (
        hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=MLP, projection_dim=12)),
        hf.CLIPImageProcessor(**CROPPED),
    ),
    "siglip": lambda: (
        hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=MLP)),
        hf.SiglipImageProcessor(**SQUARE),
    ),
    "detr": lambda: (_detr(), hf.DetrImageProcessor(**ANY_SHAPE)),
    "yolos": lambda: (
        hf.YolosForObjectDetection(
            hf.YolosConfig(**MLP | {"image_size": [SIDE, 48]}, num_detection_tokens=4, **LABELS)
        ),
        hf.YolosImageProcessor(**ANY_SHAPE),
    ),
    "segformer": lambda: (_segformer(), hf.SegformerImageProcessor(**SQUARE)),
    "depth-anything": lambda: (
        _depth_anything(),
        hf.DPTImageProcessor(**SQUARE, keep_aspect_ratio=True, ensure_multiple_of=8),
    ),
}
_PLAIN = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
_STAGES = {"patch_size": 4, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
TIMM = {
    "timm-encoder": ("vit_base_patch16_siglip_224", _PLAIN | {"num_classes": 0}),
    "timm-swinv2": ("swinv2_tiny_window8_256", _STAGES | {"num_classes": 3}),
    "timm-eva02": ("eva02_tiny_patch14_224", _PLAIN | {"num_classes": 3}),
}


@torch.no_grad()
def shaken(model):
    """With weights large enough for each part to matter."""
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2) / 2)
    return model.eval()


def save_family(name, folder):
    """Returns the library's own model."""
    torch.manual_seed(0)
    if name in TRANSFORMERS:
        model, processor = TRANSFORMERS[name]()
        shaken(model).save_pretrained(folder)
        processor.save_pretrained(folder)
        return model
    architecture, args = TIMM[name]
    model = shaken(timm.create_model(architecture, img_size=SIDE, **args))
    config = {"architecture": architecture, "num_classes": args["num_classes"], "model_args": args | {"img_size": SIDE}}
    config |= {"pretrained_cfg": {"input_size": [3, SIDE, SIDE], "fixed_input_size": True}}
    config |= {"label_names": list(LABELS["id2label"].values())} if args["num_classes"] else {}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model
