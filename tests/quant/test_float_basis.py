"""Whatever a rotated model shows of its features is in the float model's basis."""

import copy
import inspect
import pickle

import pytest
import timm
import torch
from families import SIDE, TIMM, TRANSFORMERS, shaken
from helpers import images, quantized, rotated, tiny
from torch import nn
from torch.nn import functional as F

import lowvit
from lowvit.quant.basis.rotations import rotations_of

ARCHITECTURES = {
    "vit": tiny,
    "pooled": lambda: tiny(global_pool="avg", reg_tokens=2, init_values=0.5, pre_norm=True),
    "deit": lambda: tiny("deit_tiny_distilled_patch16_224"),
    "swin": lambda: tiny("swin_tiny_patch4_window7_224"),
    "encoder": lambda: tiny(classes=()),
}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def cosine(a, b):
    return F.cosine_similarity(a.flatten(), b.flatten(), 0).item()


def features(model, x):
    tokens, found = model.forward_features(x), model.forward_intermediates(x)
    normed = model.forward_intermediates(x, norm=True, intermediates_only=True)
    return [
        tokens,
        model.forward_head(tokens),
        model.forward_head(tokens, pre_logits=True),
        found[0],
        *found[1],
        *normed,
    ]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_timms_features(name, tmp_path):
    model, x = ARCHITECTURES[name](), images(4)
    expected, turned = features(model, x), rotated(model, images())
    assert rotations_of(turned).modules
    assert_close(features(turned, x), expected)
    lowvit.save(quantized(8, 8, model), tmp_path / "packed", packed=True)
    for each in model, lowvit.load(tmp_path / "packed"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert min(map(cosine, features(each, x), expected)) > 0.995


@pytest.mark.parametrize("name", sorted(TRANSFORMERS.keys() - {"swinv2", "detr", "clip", "siglip"}))
def test_transformers_hidden_states(name):
    torch.manual_seed(0)
    model, x = shaken(TRANSFORMERS[name]()[0]), images(2, SIDE)
    turned = rotated(model, images(4, SIDE))
    assert rotations_of(turned).modules and "pixel_values" in inspect.signature(turned.forward).parameters
    bases = (turned, model) if name == "dinov3" else (turned.base_model, model.base_model)  # its base takes tokens
    for ours, theirs in (turned, model), bases:
        assert_close(*(dict(each(pixel_values=x, output_hidden_states=True)) for each in (ours, theirs)))
    assert_close(*(each(x)[0] for each in bases))


def test_a_runs_models(quantized_run, model_file):
    x, given = images(4), lowvit.load(model_file)
    assert_close(features(lowvit.load(quantized_run / "float.safetensors"), x), features(given, x))
    assert cosine(lowvit.load(quantized_run).forward_features(x), given.forward_features(x)) > 0.7  # at W3A3


def test_a_runs_float_model_can_be_quantized_again(quantized_run, model_file):
    again = quantized(8, 8, lowvit.load(quantized_run / "float.safetensors"))
    assert cosine(again.forward_features(images()), lowvit.load(model_file).forward_features(images())) > 0.995


def test_hooks_parts_and_a_new_head():
    model, x = tiny(), images(4)
    turned, head = rotated(model, images()), nn.Linear(16, 5)

    def seen(model):
        found = []
        for name in "patch_embed", "blocks.0", "blocks", "norm":
            model.get_submodule(name).register_forward_hook(lambda module, args, output: found.append((args, output)))
        return model(x), found

    def by_hand(model):
        tokens = torch.cat([model.cls_token.expand(4, -1, -1), model.patch_embed(x)], 1) + model.pos_embed
        tokens = model.norm(model.blocks(tokens))
        return tokens, model.head(tokens[:, 0])

    def with_head(model):
        model.head = head
        return model(x), lowvit.outputs(model, x)

    for use in seen, by_hand, with_head:
        assert_close(use(copy.deepcopy(turned)), use(copy.deepcopy(model)))


def test_an_encoder_inside_ones_own_module():
    name, args = TIMM["timm-eva02"]
    model = shaken(nn.Sequential(timm.create_model(name, img_size=SIDE, **args | {"num_classes": 0}), nn.Linear(16, 3)))
    turned, x = rotated(model, images(4, SIDE)), images(2, SIDE)
    assert_close(*((each[0](x), each[0].forward_features(x), each(x)) for each in (turned, model)))


def test_gradients_reach_the_weights_through_features():
    model, x = quantized(8, 8), images(4)
    grads = []
    for logits in model(x), model.forward_head(model.forward_features(x)):
        grads.append(torch.autograd.grad(logits.square().sum(), [model.pos_embed, model.blocks[0].mlp.fc1.weight]))
    assert min(map(cosine, *grads)) > 0.999


def test_a_replica_for_data_parallel_runs_itself():
    replica = (model := quantized())._replicate_for_data_parallel()
    vars(replica).update(model.named_parameters(recurse=False), norm=lambda x: 0 * x)
    assert not replica(images(2)).std(0).any() and model(images(2)).std(0).all()


def test_a_plain_call_is_still_one_graph():
    model = quantized(8, 8)
    assert cosine(torch.compile(model, backend="eager", fullgraph=True)(images(2)), tiny()(images(2))) > 0.999
