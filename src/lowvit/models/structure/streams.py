"""Residual streams: what writes to each, what reads it, and where it meets the rest of the model."""

from dataclasses import dataclass, field

from torch import nn

from lowvit.models.structure.flow import RESHAPES, Bundle, bundle, origin
from lowvit.models.structure.products import NORM
from lowvit.models.structure.trace import Call, Node
from lowvit.quant.blocks import within


@dataclass(frozen=True)
class Norm:
    name: str
    readers: list[str]  # empty if its output goes anywhere but into layers
    in_block: bool
    padded: bool  # whether its readers see zeros beside its output


@dataclass
class Stream:
    """All parts are given by name. With an ``obstacle``, its basis cannot change, and the lists may be incomplete."""

    blocks: list[str]
    width: int
    writers: dict[str, str | None] = field(default_factory=dict)  # each with the key of its LayerScale
    embeddings: list[str] = field(default_factory=list)  # the keys of tensors that are added in
    entries: list[str] = field(default_factory=list)  # norms that write to it
    norms: list[Norm] = field(default_factory=list)  # that read it
    readers: list[str] = field(default_factory=list)  # layers that read it with no norm between
    leaves_bare: bool = False  # whether the output of its last block is used with no norm between
    obstacle: str | None = None


@dataclass(frozen=True)
class Branch:
    """The stream that ``norm`` reads then gains the output of a layer, token for token, times ``scale``."""

    norm: str
    scale: str | None


class _Obstacle(Exception):
    pass


def _is_dense(node: Node) -> bool:
    return node.op == "layer" and getattr(node.call.module, "groups", 1) == 1


def _is_norm(node: Node) -> bool:
    module = node.call.module
    has_scale = isinstance(module, nn.LayerNorm) and module.weight is not None and module.weight.ndim == 1
    return node.op == NORM and has_scale


def _scaled_layer(node: Node, through: set[str]) -> tuple[Node, str | None] | None:
    """The layer whose output ``node`` is, and the key of a LayerScale that comes between."""
    node, key = origin(node, through), None
    if node.op == "mul" and len(node.inputs) == 2:
        scale, scaled = sorted(node.inputs, key=lambda operand: operand.op != "stored")
        if scale.op != "stored" or scale.shape != node.shape[-1:]:
            return None
        node, key = origin(scaled, through), scale.key
    return (node, key) if _is_dense(node) else None


def _norm(calls: list[Node], stream: Stream) -> Norm:
    name, after = calls[0].call.name, bundle(calls)
    in_block = any(within(name, block) for block in stream.blocks)
    if set(after.sources) == set(calls) and after.sinks and all(map(_is_dense, after.sinks)):
        pads = any(getattr(sink.call.module, "padding", "valid") not in ("valid", (0, 0)) for sink in after.sinks)
        return Norm(
            name, list(dict.fromkeys(sink.call.name for sink in after.sinks)), in_block, pads or after.is_padded
        )
    if in_block:
        raise _Obstacle("a norm in its blocks feeds more than linear layers")
    return Norm(name, [], in_block, False)


def _describe(stream: Stream, joined: Bundle) -> None:
    for source in joined.sources:
        if written := _scaled_layer(source, RESHAPES | {"permute", "transpose", "slice", "roll"}):
            stream.writers[written[0].call.name] = written[1]
        elif source.op == "stored" and stream.width in source.shape:
            stream.embeddings.append(source.key)
        elif _is_norm(source) and not any(within(source.call.name, block) for block in stream.blocks):
            stream.entries.append(source.call.name)
        else:
            what = "a norm" if source.op == NORM else "something other than a linear layer or a stored tensor"
            raise _Obstacle(f"{what} writes to it")
    norms: dict[str, list[Node]] = {}
    for sink in joined.sinks:
        if _is_norm(sink):
            norms.setdefault(sink.call.name, []).append(sink)
        elif not _is_dense(sink):
            raise _Obstacle("something other than a LayerNorm or a linear layer reads it")
        elif sink.call.name not in stream.readers:
            stream.readers.append(sink.call.name)
    stream.norms = [_norm(calls, stream) for calls in norms.values()]


def _stream(blocks: list[Call], joined: Bundle) -> Stream:
    last, end = blocks[-1], blocks[-1].outputs[0]
    names = list(dict.fromkeys(block.name for block in blocks))
    norms = [module for module in last.module.modules() if isinstance(module, nn.LayerNorm)]
    if not norms:
        return Stream(names, 0, obstacle="its blocks have no LayerNorm")
    width, inside = norms[0].normalized_shape[-1], set(last.walk())
    attempts = [(False, joined)]
    if end.shape[-1] == width and len(names) == len(blocks):
        attempts.append((True, bundle([end], lambda node, user: node is end and user.call not in inside)))
    for leaves_bare, members in attempts:
        stream = Stream(names, width, leaves_bare=leaves_bare)
        try:
            _describe(stream, members)
            break
        except _Obstacle as obstacle:
            stream.obstacle = str(obstacle)
    return stream


def find_streams(blocks: list[Call]) -> list[Stream]:
    streams, waiting = [], [block for block in blocks if block.outputs]
    while waiting:
        joined = bundle(waiting[0].outputs[:1])
        members = set(joined.members)
        streams.append(_stream([block for block in waiting if block.outputs[0] in members], joined))
        waiting = [block for block in waiting if block.outputs[0] not in members]
    return streams


def find_branches(nodes: list[Node]) -> dict[str, Branch]:
    """By the name of the layer."""
    norm_of = {origin(node.inputs[0], RESHAPES): node.call.name for node in nodes if _is_norm(node)}
    found = {}
    for node in nodes:
        if node.op == "add" and len(node.inputs) == 2 and node.inputs[0].shape == node.inputs[1].shape:
            for stream, branch in node.inputs, node.inputs[::-1]:
                norm, written = norm_of.get(origin(stream, RESHAPES)), _scaled_layer(branch, RESHAPES)
                if norm and written:
                    found[written[0].call.name] = Branch(norm, written[1])
    return found
