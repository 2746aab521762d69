"""Follow tensors through a trace."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lowvit.models.structure.trace import Node

# These keep the order of the values.
RESHAPES = {"view", "_unsafe_view", "clone", "alias", "detach", "_to_copy", "unsqueeze", "squeeze"}
# These move values, and change none.
MOVES = RESHAPES | {
    *"permute transpose t expand repeat slice select index index_select unbind split split_with_sizes".split(),
    *"roll constant_pad_nd embedding as_strided".split(),
}
# These also add tokens together, which commutes with any change of basis among the channels.
_MIXES = MOVES | {
    *"add cat stack copy mean sum avg_pool2d _adaptive_avg_pool2d".split(),
    *"upsample_bicubic2d upsample_bilinear2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa".split(),
}


def mixes_tokens(node: Node) -> bool:
    return node.op in _MIXES or (node.op in ("mul", "div") and len(node.inputs) == 1)


def _carried(node: Node) -> list[Node]:
    return node.inputs[:1] if node.op in MOVES else node.inputs  # not the indices


def origin(node: Node, through: set[str]) -> Node:
    """The node that ``node`` was made from by operators of these kinds alone."""
    while node.op in through:
        node = node.inputs[0]
    return node


def ancestors(node: Node, ends: Callable[[Node], bool]) -> Iterator[Node]:
    """``node`` and all that it was computed from, back to and including the nodes at which the search ``ends``."""
    seen, waiting = {node}, [node]
    while waiting:
        yield (node := waiting.pop())
        if not ends(node):
            waiting += (new := [source for source in dict.fromkeys(node.inputs) if source not in seen])
            seen.update(new)


@dataclass(frozen=True)
class Bundle:
    """Tensors that are joined by moving and adding tokens, and so must share one basis."""

    members: list[Node]
    sources: list[Node]  # the members that something else computed
    sinks: list[Node]  # what else is computed from the members

    @property
    def is_padded(self) -> bool:
        return any(node.op == "constant_pad_nd" and node.shape != node.inputs[0].shape for node in self.members)


def bundle(seeds: Iterable[Node], leaves: Callable[[Node, Node], bool] = lambda node, user: False) -> Bundle:
    """All that is joined to ``seeds``, other than where a node ``leaves`` for one of its users."""
    members, sinks = dict.fromkeys(seeds), dict[Node, None]()
    waiting = list(members)
    while waiting:
        node = waiting.pop()
        users = [user for user in node.users if not leaves(node, user)]
        sinks |= dict.fromkeys(user for user in users if not mixes_tokens(user))
        for other in [*(_carried(node) if mixes_tokens(node) else ()), *filter(mixes_tokens, users)]:
            if other not in members:
                members[other] = None
                waiting.append(other)
    return Bundle(list(members), [node for node in members if not mixes_tokens(node)], list(sinks))
