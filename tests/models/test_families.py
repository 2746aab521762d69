"""Each family, from a folder to a checked ONNX file and a packed one."""

import onnxruntime
import pytest
import torch
from families import SIDE, TIMM, TRANSFORMERS, save_family
from helpers import cases, cli, images

import lowvit
from lowvit.data.batches import centre_views
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_validation
from lowvit.export.onnx.check import optimised_operators
from lowvit.quant.edits import edits_of

ENCODER = ["last_hidden_state", "pooler_output"]
# The outputs, the number of layers that undo or enter a rotation, and whether any stream stays as it was.
EXPECTED = {
    "vit": (ENCODER, 1, False),
    "dinov2": (ENCODER, 1, False),
    "dinov2-swiglu": (ENCODER, 1, False),
    "dinov3": (ENCODER, 1, False),
    "swin": (["logits"], 1, False),
    "swinv2": (["logits"], 0, True),
    "beit": (["logits"], 0, False),
    "clip": (["image_embeds", "last_hidden_state"], 2, False),
    "siglip": (ENCODER, 1, False),
    "detr": (["logits", "pred_boxes", "last_hidden_state", "encoder_last_hidden_state"], 0, True),
    "yolos": (["logits", "pred_boxes", "last_hidden_state"], 1, False),
    "segformer": (["logits"], 2, False),
    "depth-anything": (["predicted_depth"], 0, False),
    "timm-encoder": (["logits", "last_hidden_state"], 1, False),
    "timm-swinv2": (["logits"], 0, True),
    "timm-eva02": (["logits"], 0, False),
}


@torch.no_grad()
def own_outputs(name, model, x):
    if name == "clip":
        tower = model.vision_model(x)
        return {"image_embeds": model.visual_projection(tower.pooler_output), **tower}
    if name in TIMM:
        return {"logits": model(x), "last_hidden_state": model.forward_features(x)}
    return (model.vision_model if name == "siglip" else model)(x)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    "name", cases(TRANSFORMERS | TIMM, "vit dinov2 dinov3 siglip swinv2 beit yolos timm-swinv2 timm-eva02")
)
def test_a_folder_becomes_checked_files_with_all_its_outputs(name, tmp_path, train, data, caplog):
    names, bases, has_fixed_stream = EXPECTED[name]
    own = save_family(name, tmp_path / "model")
    run = train("--wbits 8 --abits 8 --calib quick --epochs 0", model=tmp_path / "model")
    assert ("Not rotating the residual stream" in caplog.text) == has_fixed_stream and "would change" not in caplog.text
    model = lowvit.load(run)
    assert sum("basis" in kinds for kinds in edits_of(model).values()) == bases

    for suffix in "onnx", "safetensors":
        cli("export", run, "--out", tmp_path / f"m.{suffix}")
    assert [output.name for output in onnxruntime.InferenceSession(tmp_path / "m.onnx").get_outputs()] == names
    assert not {"MatMul", "Gemm", "Conv", "FusedMatMul"} & set(optimised_operators((tmp_path / "m.onnx").read_bytes()))
    options = DataOptions(data)
    photos = centre_views(open_validation(options), model.card.preprocessing, options, torch.device("cpu"))[0]
    for path, x, tolerance in [
        (run / "float.safetensors", images(3, SIDE), 1e-4),
        (tmp_path / "m.onnx", photos, 0.08),
        (tmp_path / "m.safetensors", photos, 0.08),
    ]:
        found, expected = lowvit.outputs(lowvit.load(path), x), own_outputs(name, own, x)
        assert list(found) == names and max(error(found[key], expected[key]) for key in names) < tolerance
