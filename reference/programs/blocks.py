"""Cuts a graph into blocks: the members of each stack of modules, and what lies before, between and after them."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .graph import Graph, Module, Node, Ref, map_leaves


@dataclass(frozen=True)
class Block:
    name: str
    nodes: Sequence[Node]
    outputs: Sequence[str]
    """Its tensors that a later block uses, or that the model returns."""
    in_backbone: bool = False

    @functools.cached_property
    def tensors(self) -> list[str]:
        return [name for node in self.nodes for name in node.outputs]

    @functools.cached_property
    def inputs(self) -> list[str]:
        """In order of first use."""
        inside = set(self.tensors)
        return list(dict.fromkeys(name for node in self.nodes for name in node.inputs if name not in inside))


class _Call(NamedTuple):
    """The nodes of one call of a module."""

    module: Module
    start: int
    stop: int


def find_blocks(graph: Graph) -> list[Block]:
    finder, size = _Finder(graph), len(graph.nodes)
    members = finder.stacks(0, size, depth=0, must_repeat=True) or finder.stacks(0, size, depth=0, must_repeat=False)
    pieces, at, calls = [], 0, Counter[str]()
    for module, start, stop in members:
        if at < start:
            pieces.append((f"before {module.path}" if at else "prologue", graph.nodes[at:start], False))
        calls[module.path] += 1
        again = f" (call {calls[module.path]})" * (calls[module.path] > 1)
        pieces.append((module.path + again, graph.nodes[start:stop], True))
        at = stop
    if at < size:
        pieces.append(("epilogue" if members else "the whole model", graph.nodes[at:], False))
    return with_outputs([Block(name, nodes, (), in_backbone) for name, nodes, in_backbone in pieces], graph.outputs)


def with_outputs(blocks: Sequence[Block], wanted: Sequence[str]) -> list[Block]:
    needed = {*wanted, *(name for block in blocks for name in block.inputs)}
    return [
        Block(block.name, block.nodes, [name for name in block.tensors if name in needed], block.in_backbone)
        for block in blocks
    ]


def structure(graph: Graph, nodes: Sequence[Node]) -> str:
    """Operators, attributes, shapes and types. Neither weights nor wiring are part of it."""
    return repr(
        [
            (
                node.operator,
                map_leaves((node.args, node.kwargs), Ref, lambda ref: graph.specs[ref.name]),
                [each and graph.specs[each] for each in node.results],
            )
            for node in nodes
        ]
    )


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def stacks(self, start: int, stop: int, depth: int, must_repeat: bool) -> list[_Call]:
        """The outermost stacks among these nodes. With no need to repeat, any list of modules is one."""
        calls = self._calls(start, stop, depth)
        families = defaultdict(list)
        for call in calls:
            families[_list_of(call.module) or call.module.class_name].append(call)
        found: list[_Call] = []
        for family in sorted(families.values(), key=lambda each: -sum(call.stop - call.start for call in each)):
            overlaps = found and any(family[0].start < each.stop and each.start < family[-1].stop for each in found)
            if not overlaps:
                found += self._as_stack(family, stop, depth, must_repeat)
        taken = {at for each in found for at in range(each.start, each.stop)}
        for call in calls:
            if call.start not in taken and call.stop - 1 not in taken:
                found += self.stacks(call.start, call.stop, depth + 1, must_repeat)
        return sorted(found, key=lambda each: each.start)

    def _calls(self, start: int, stop: int, depth: int) -> list[_Call]:
        def module_at(at: int) -> Module | None:
            modules = self._graph.nodes[at].modules
            return modules[depth] if depth < len(modules) else None

        runs = ((module, list(places)) for module, places in itertools.groupby(range(start, stop), module_at))
        return [_Call(module, places[0], places[-1] + 1) for module, places in runs if module]

    def _as_stack(self, family: list[_Call], limit: int, depth: int, must_repeat: bool) -> list[_Call]:
        if len(family) < 2:
            return []
        members = self._with_what_follows(family, limit)
        shapes = [structure(self._graph, self._graph.nodes[each.start : each.stop]) for each in members]
        counts = Counter(shapes)
        repeated = {each.module.class_name for each, shape in zip(members, shapes, strict=True) if counts[shape] > 1}
        container = _list_of(family[0].module)
        if not repeated and (must_repeat or not container):
            return []
        parent = self._graph.nodes[family[0].start].modules[depth - 1].path if depth else ""
        if repeated and container == f"{parent}.".lstrip(".") + "#":
            # A Sequential may also hold the embedding and the head.
            alike = [at for at, each in enumerate(members) if each.module.class_name in repeated]
            members = members[alike[0] : alike[-1] + 1]
        return members if all(map(self._feeds, members, members[1:])) else []

    def _with_what_follows(self, family: list[_Call], limit: int) -> list[_Call]:
        """What the parent does after each member, such as adding a residual, belongs to that member."""
        members = [each._replace(stop=following.start) for each, following in itertools.pairwise(family)]
        last, nodes = family[-1], self._graph.nodes
        between = nodes[family[-2].stop : last.start]
        after = nodes[last.stop : min(last.stop + len(between), limit)]
        same = [each.operator for each in between] == [each.operator for each in after]
        return [*members, last._replace(stop=last.stop + len(after) * same)]

    def _feeds(self, first: _Call, second: _Call) -> bool:
        """Side by side, like the projections of attention, modules are no stack."""
        made = {name for node in self._graph.nodes[first.start : first.stop] for name in node.outputs}
        return any(name in made for node in self._graph.nodes[second.start : second.stop] for name in node.inputs)


def _list_of(module: Module) -> str | None:
    """`layers.#` for `layers.3`."""
    container, dot, last = module.path.rpartition(".")
    return f"{container}{dot}#" if last.isdigit() else None
