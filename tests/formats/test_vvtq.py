import functools
import http.server
import re
import ssl
import subprocess
import threading

import pytest
import timm
import torch
from helpers import images, same, tiny, weights

import lowvit
from lowvit import LowvitError
from lowvit.quant.quantizer import quantizers


def split_qkv(state):
    result = {}
    for key, tensor in state.items():
        parts = zip("qkv", tensor.chunk(3), strict=True) if ".qkv." in key else [("", tensor)]
        result |= {key.replace("qkv", f"proj_{part}"): piece for part, piece in parts}
    return result


def as_vvtq(model, bits=4):
    """The model's weights under the original's keys, with a different step for each quantizer."""
    state = {
        re.sub(r"layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample", key): t
        for key, t in split_qkv(model.state_dict()).items()
    }
    state = {key.replace("head.fc.", "head."): tensor for key, tensor in state.items()}
    owners = {"quant": 8}
    for layer in (key[:-7] for key, tensor in state.items() if key.endswith(".weight") and tensor.ndim > 1):
        parent, _, name = layer.rpartition(".")
        owners[layer] = bits if "blocks" in layer else 8
        if name == "proj_q":
            owners |= {f"{parent}.quant_{operand}": bits for operand in ("input", "q", "k", "v", "attn", "output")}
        elif name.startswith(("fc", "conv")) or parent == "patch_embed":
            owners[f"{parent}.quant{name.lstrip('fconvprj')}"] = owners[layer]
    for index, (owner, width) in enumerate(owners.items()):
        alpha = torch.arange(1, 8) * 0.01 + index * 1e-5
        state |= {
            f"{owner}.nbits": torch.tensor([float(width)]),
            f"{owner}.alpha": alpha,
            f"{owner}.init_state": torch.ones(1),
        }
        if owner.endswith("mlp.quant2"):
            state[f"{owner}.beta"] = -alpha
    return state


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("deit_tiny_patch16_224", "blocks.3"),
        ("swin_tiny_patch4_window7_224", "layers.1.blocks.1"),
        ("sret_t", "transformers.1.blocks.4"),
    ],
)
def test_checkpoints_of_each_family_open(tmp_path, name, block):
    stock = timm.create_model(name)
    state = as_vvtq(stock)
    torch.save(
        {"epoch": 3, "arch": "resnet50", "state_dict": {f"module.{k}": t for k, t in state.items()}},
        tmp_path / "c.pth.tar",
    )
    model = lowvit.load(tmp_path / "c.pth.tar")
    found = quantizers(model)
    assert model.card.architecture == name and model.card.wordnet_ids[0] == "n01440764"
    assert all(torch.equal(model.state_dict()[key], tensor) for key, tensor in stock.state_dict().items())
    steps = torch.stack([state[f"{block}.attn.proj_{part}.alpha"][2] for part in "qkv"])
    assert torch.equal(found[f"{block}.attn.qkv.weight_quantizer"].step(), steps)
    assert found[f"{block}.attn.sdpa.softmax_quantizer"].step() == state[f"{block}.attn.quant_attn.alpha"][2]
    assert found[f"{block}.mlp.fc2.input_quantizer"].offset() == state[f"{block}.mlp.quant2.beta"][2]
    assert ("patch_embed.proj.input_quantizer" in found) == name.startswith("deit")
    assert model(images(1, 224)).isfinite().all()


def _filled(folder, checkpoint):
    lowvit.save(tiny(), folder / "other")
    return lowvit.load(folder / "other", checkpoint=checkpoint)


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: {"model": split_qkv(s)}, lambda s: {"state_dict": as_vvtq(tiny(seed=3))}]
)
def test_finetune_takes_bare_wrapped_and_split_weights(tmp_path, wrap):
    torch.save(wrap(tiny(seed=3).state_dict()), tmp_path / "start.pth")
    model = _filled(tmp_path, tmp_path / "start.pth")
    assert same(model.state_dict(), tiny(seed=3).state_dict())


def test_finetune_fails_on_a_missing_encoder_weight(tmp_path):
    torch.save({k: t for k, t in tiny().state_dict().items() if "blocks.1.attn.qkv" not in k}, tmp_path / "start.pth")
    with pytest.raises(LowvitError, match=r"missing: blocks\.1\.attn\.qkv\.weight"):
        _filled(tmp_path, tmp_path / "start.pth")


def test_finetune_downloads_over_https(tmp_path, monkeypatch):
    torch.save(tiny(seed=3).state_dict(), tmp_path / "start.pth")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        model = _filled(tmp_path, f"https://127.0.0.1:{server.server_port}/start.pth")
    assert same(model.state_dict(), tiny(seed=3).state_dict())


def test_a_self_supervised_encoder_can_train_its_classifier_alone(tmp_path, train, caplog):
    encoder = {key: tensor for key, tensor in tiny(seed=3).state_dict().items() if not key.startswith("head")}
    state = {f"backbone.{key}": tensor for key, tensor in encoder.items()} | {
        "backbone.head.0.weight": torch.ones(9, 16)
    }
    torch.save({"state_dict": state | {"projector.weight": torch.ones(2)}}, tmp_path / "simclr.pth")
    probed = weights(train("--classifier-only --finetune", tmp_path / "simclr.pth") / "last.safetensors")
    assert same({key: probed[key] for key in encoder}, encoder) and probed["head.weight"].any()
    assert "head.0.weight" in caplog.text and "projector.weight" in caplog.text
    tuned = weights(train("--finetune", tmp_path / "simclr.pth", out="all") / "last.safetensors")
    assert not torch.equal(tuned["pos_embed"], encoder["pos_embed"])
