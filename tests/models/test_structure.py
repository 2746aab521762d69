import pytest
import torch
from families import SIDE, save_family
from helpers import images, tiny
from torch import nn

import lowvit
from lowvit.calibration.replay import Replay
from lowvit.models.structure.deriving import structure_of
from lowvit.models.structure.products import Attention
from lowvit.models.structure.streams import Branch, Norm, Stream
from lowvit.models.structure.trace import Rows
from lowvit.quant.running import hooked
from lowvit.torch_private import tree_leaves


def test_a_vit_is_described_in_full():
    structure = structure_of(tiny(depth=1, init_values=0.5), images(1))
    roles = ["stem", "qkv", "attention", "projection", "mlp", "mlp", "classifier"]
    assert [product.role for product in structure.products] == roles
    rows = [Rows("blocks.0.attn.qkv", start) for start in (0, 16, 32)]
    assert structure.attentions == {"blocks.0.attn": Attention(2, 16, False, *rows, "blocks.0.attn.proj")}
    (stream,) = structure.streams
    stream.embeddings.sort()
    stream.norms.sort(key=lambda norm: norm.name)
    assert stream == Stream(
        ["blocks.0"],
        16,
        {
            "patch_embed.proj": None,
            "blocks.0.attn.proj": "blocks.0.ls1.gamma",
            "blocks.0.mlp.fc2": "blocks.0.ls2.gamma",
        },
        ["cls_token", "pos_embed"],
        norms=[
            Norm("blocks.0.norm1", ["blocks.0.attn.qkv"], True, False),
            Norm("blocks.0.norm2", ["blocks.0.mlp.fc1"], True, False),
            Norm("norm", ["head"], False, False),
        ],
    )
    assert structure.branches["blocks.0.mlp.fc2"] == Branch("blocks.0.norm2", "blocks.0.ls2.gamma")
    parts = [(part.name, part.needed_until) for part in structure.parts]
    assert parts == [("patch_embed", [1]), ("blocks.0", [2]), ("head", [2])]


def test_in_swin_only_the_mlp_adds_to_the_stream_token_for_token():
    structure = structure_of(tiny("swin_tiny_patch4_window7_224"), images(1))
    assert [(len(stream.blocks), stream.width) for stream in structure.streams] == [(2, 8), (1, 16)]
    assert {name.rpartition(".")[2] for name in structure.branches} == {"fc2"}


class Leaking(nn.Module):
    """Its head reads something from inside its first block."""

    def __init__(self):
        super().__init__()
        self.vit, self.head = tiny(side=SIDE, classes=()), nn.Linear(64, 3)

    def forward(self, x):
        seen = []
        with hooked([self.vit.blocks[0].mlp.fc1], after=lambda layer, args, output: seen.append(output)):
            pooled = self.vit(x)
        return self.head(seen[0].mean(1) * pooled[:, :1])


@pytest.mark.parametrize("name", ["swin", "detr", "depth-anything", "siglip", "leaking"])
@torch.no_grad()
def test_a_replay_gives_each_part_the_inputs_of_a_plain_forward_pass(name, tmp_path):
    if name != "leaking":
        save_family(name, tmp_path)
    model, chunks = Leaking().eval() if name == "leaking" else lowvit.load(tmp_path), list(images(5, SIDE).split(3))
    parts, expected = structure_of(model, chunks[0]).parts, []
    with hooked(
        {model.get_submodule(part.name) for part in parts}, after=lambda m, args, output: expected.append(output)
    ):
        lowvit.outputs(model, chunks[1])
    replay = Replay(model, parts, chunks)
    assert len(parts) == len(expected) > 3
    for output in expected:
        replay.next_part()
        torch.testing.assert_close(tree_leaves(replay.run(1)), tree_leaves(output), atol=0, rtol=0)
