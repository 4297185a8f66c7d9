"""Finds the cycles of a directed graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def cycles(edges: Mapping[Node, Sequence[Node]]) -> Iterator[set[Node]]:
    """The strongly connected components of more than one node, by Kosaraju's two passes."""
    reverse = defaultdict(list)
    for node, targets in edges.items():
        for target in targets:
            reverse[target].append(node)
    seen: set[Node] = set()
    finished = [done for node in edges for done in _depth_first(edges, node, seen)]
    seen = set()
    for node in reversed(finished):
        if len(component := set(_depth_first(reverse, node, seen))) > 1:
            yield component


def _depth_first(edges: Mapping[Node, Sequence[Node]], start: Node, seen: set[Node]) -> Iterator[Node]:
    """Yields the nodes not yet ``seen`` in post-order. It does not recurse, as a cycle can be long."""
    path = [] if start in seen else [(start, iter(edges.get(start, ())))]
    seen.add(start)
    while path:
        node = next((target for target in path[-1][1] if target not in seen), None)
        if node is None:
            yield path.pop()[0]
        else:
            seen.add(node)
            path.append((node, iter(edges.get(node, ()))))
