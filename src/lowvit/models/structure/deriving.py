"""One description of a model, which planning, rotation, calibration and export all read."""

from dataclasses import dataclass

from torch import Tensor, nn

from lowvit.models.structure.parts import Part, find_parts
from lowvit.models.structure.products import Attention, Product, find_products, with_roles
from lowvit.models.structure.streams import Branch, Stream, find_branches, find_streams
from lowvit.models.structure.trace import trace
from lowvit.quant.attention import use_sdpa
from lowvit.quant.blocks import find_blocks


@dataclass(frozen=True)
class Structure:
    """It holds names and no modules, so it describes any copy of the model too. Lists are in running order."""

    products: list[Product]
    blocks: list[str]
    streams: list[Stream]  # one for each stage
    branches: dict[str, Branch]
    parts: list[Part]

    @property
    def attentions(self) -> dict[str, Attention]:
        """By the name of the module that runs each."""
        return {p.module: p.attention for p in self.products if p.kind == "attention" and p.attention}


def structure_of(model: nn.Module, images: Tensor) -> Structure:
    use_sdpa(model)
    root, nodes = trace(model, images)
    products = find_products(nodes)
    blocks = list(find_blocks(model, [product.module for product in products if product.kind == "attention"]))
    return Structure(
        with_roles(model, products, blocks),
        blocks,
        find_streams([call for call in root.walk() if call.name in blocks]),
        find_branches(nodes),
        find_parts(root, nodes, blocks),
    )
