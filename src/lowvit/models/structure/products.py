"""The matrix products of a model, and what each is for."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from lowvit.models.structure.flow import MOVES, ancestors, bundle, origin
from lowvit.models.structure.trace import IMAGES, Call, Node, Rows
from lowvit.quant.blocks import within
from lowvit.quant.edits import BASIS, edits_of

PRODUCT_OPS = ("layer", "sdpa", "matmul", "product")
NORM = "native_layer_norm"
_ACTIVATIONS = {"gelu", "relu", "silu", "hardswish", "leaky_relu", "mish", "elu", "sigmoid", "hardtanh", "tanh"}


@dataclass(frozen=True)
class Attention:
    heads: int
    width: int  # of its queries, over all heads
    written_out: bool
    q: Rows | None  # None if more than a split into heads comes between a linear layer and the product
    k: Rows | None
    v: Rows | None
    projection: str | None  # the linear layer that alone reads the result


@dataclass(frozen=True)
class Product:
    """The matrix products that one module runs itself."""

    module: str
    kind: Literal["layer", "attention", "constant", "bias", "other"]
    """A constant is the same for every batch, such as a table of position biases. A bias is only added to attention's
    logits, as SAM's positions are. lowvit cannot reach an other."""
    macs: int  # for one image
    follows: Literal["norm", "relu", "activation", "other"] = "other"
    attention: Attention | None = None  # that it is, or that it gives q, k or v to
    role: str = ""
    in_block: bool = False


def _follows(layer: Node) -> Literal["norm", "relu", "activation", "other"]:
    source = layer.inputs[0]
    direct = origin(source, MOVES | {"max_pool2d_with_indices"}).op
    if direct in (NORM, "relu"):
        return "norm" if direct == NORM else "relu"
    earlier = ancestors(source, lambda node: node.op in (*PRODUCT_OPS, NORM))
    return "activation" if any(node.op in _ACTIVATIONS for node in earlier) else "other"


def _attention(first: Node, last: Node) -> Attention:
    """From an SDPA call, or from the first and the last of two matmuls."""
    q, readers = first.inputs[0].shape, bundle([last])
    heads = q[-3] if len(q) > 3 else 1
    is_read_once = len(readers.sources) == len(readers.sinks) == 1 and readers.sinks[0].op == "layer"
    reader = readers.sinks[0].call if is_read_once else None
    projection = reader.name if reader and isinstance(reader.module, nn.Linear) else None
    return Attention(heads, heads * q[-1], first is not last, first.rows[0], first.rows[1], last.rows[2], projection)


def _is_written_attention(call: Call) -> bool:
    """Whether the matmuls of ``call`` come in pairs around a softmax, and it holds no other attention."""
    found = [node for inner in call.walk() for node in inner.nodes if node.op in PRODUCT_OPS[1:]]
    if len(found) % 2 or any(node.op != "matmul" or node.call is not call for node in found):
        return False
    for first, second in zip(found[::2], found[1::2], strict=True):
        softmax = origin(second.inputs[0], MOVES)
        if softmax.op != "_softmax" or first not in ancestors(softmax, lambda node: node.op in PRODUCT_OPS):
            return False
    return True


def _product(node: Node) -> Product:
    name, macs = node.call.name, node.macs // IMAGES
    if not node.varies and node.shape[:1] != (IMAGES,):
        return Product(name, "constant", 0)
    if node.op == "layer":
        return Product(name, "layer", macs, _follows(node))
    if node.op == "sdpa":
        return Product(name, "attention", macs, attention=_attention(node, node))
    if node.op == "matmul" and _is_written_attention(node.call):
        first, second, *_ = (other for other in node.call.nodes if other.op == "matmul")
        return Product(name, "attention", macs, attention=_attention(first, second))
    masks = [mask for other in node.call.nodes if other.op == "sdpa" for mask in other.inputs[3:]]
    is_bias = any(node in ancestors(mask, lambda earlier: earlier.op in PRODUCT_OPS) for mask in masks)
    return Product(name, "bias" if is_bias else "other", 0)


def find_products(nodes: list[Node]) -> list[Product]:
    """In order of first use."""
    found: dict[tuple[str, str], Product] = {}
    for product in (_product(node) for node in nodes if node.op in PRODUCT_OPS):
        earlier = found.get(key := (product.module, product.kind))
        found[key] = replace(earlier, macs=earlier.macs + product.macs) if earlier else product
    return list(found.values())


def with_roles(model: nn.Module, products: list[Product], blocks: list[str]) -> list[Product]:
    """Without blocks, all but the first and the last product count as being in one."""
    bases = {f"{name}.{BASIS}" for name, kinds in edits_of(model).items() if "basis" in kinds}
    main = [p for p in products if p.kind not in ("constant", "bias") and p.module not in bases]
    inner = [i for i, p in enumerate(main) if any(within(p.module, block) for block in blocks)]
    inner = inner or list(range(1, len(main) - 1))
    found = {}
    for i, product in enumerate(main):
        later = (p.attention for p in main[i + 1 :] if p.kind == "attention" and within(product.module, p.module))
        fed = next(later, None) if isinstance(model.get_submodule(product.module), nn.Linear) else None
        if product.kind == "attention":
            role = "attention"
        elif fed:
            role = "qkv"
        elif i and main[i - 1].kind == "attention":
            role = "projection"
        elif i in inner:
            role = "mlp"
        else:
            role = "stem" if i < min(inner, default=1) else "classifier" if i > max(inner, default=0) else "between"
        in_block = i in inner or (not blocks and role in ("attention", "qkv", "projection"))
        found[product] = replace(product, role=role, attention=product.attention or fed, in_block=in_block)
    return [found.get(p) or replace(p, role="basis" if p.module in bases else "") for p in products]
