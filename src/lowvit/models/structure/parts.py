"""Cut a forward pass into parts that can be run on their own, one after another."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from lowvit.models.structure.products import PRODUCT_OPS
from lowvit.models.structure.trace import Call, Node, is_layer

_MOST_LAYERS = 8  # in a part that is not a block. Calibration runs a part again for each of them.
_Output = tuple[int, int]  # the indices of a part, and of one of the tensors that it returns


@dataclass(frozen=True)
class Part:
    """One call of a block, or of another module with products, such as the stem."""

    name: str
    is_shared: bool  # whether the module is called more than once
    needed_until: list[int] | None
    """For each tensor in its output, the index of the last part that reads it, or else its own index.

    None if it hands on more than its output, and so can never be skipped.
    """


def _multiplies(nodes: list[Node]) -> bool:
    return any(node.op in PRODUCT_OPS for node in nodes)


def _cut(call: Call, blocks: list[str]) -> Iterator[Call]:
    inside = list(call.walk())
    is_large = sum(is_layer(inner.module) for inner in inside) > _MOST_LAYERS
    divides = call.name not in blocks and (is_large or any(inner.name in blocks for inner in inside))
    if divides and not any(node.op in ("sdpa", "matmul") for node in call.nodes):
        for child in call.children:
            yield from _cut(child, blocks)
    elif any(_multiplies(inner.nodes) for inner in inside):
        yield call


def find_parts(root: Call, nodes: list[Node], blocks: list[str]) -> list[Part]:
    calls = list(_cut(root, blocks))
    owner = {node: i for i, call in enumerate(calls) for inner in call.walk() for node in inner.nodes}
    leaking = {
        index
        for node, index in owner.items()
        if node not in calls[index].outputs and any(owner.get(user) != index for user in node.users)
    }
    returned: dict[Node, set[_Output]] = {}
    for index, call in enumerate(calls):
        for position, node in enumerate(call.outputs):
            returned.setdefault(node, set()).add((index, position))
    needs: dict[Node, set[_Output]] = {}  # what it takes to compute a node again
    until = [[index] * len(call.outputs) for index, call in enumerate(calls)]
    for node in nodes:
        read = set[_Output]().union(*(needs.get(source, ()) for source in node.inputs))
        for index, position in read if node in owner else ():
            until[index][position] = max(until[index][position], owner[node])
        is_skipped = node in owner and owner[node] not in leaking
        needs[node] = (set() if is_skipped else read) | returned.get(node, set())
    uses = Counter(call.name for call in root.walk())
    return [Part(call.name, uses[call.name] > 1, None if i in leaking else until[i]) for i, call in enumerate(calls)]
