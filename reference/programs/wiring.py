"""Where each block's inputs come from. Blocks that look alike are of one kind only if they are wired alike."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from .blocks import Block, structure
from .graph import Graph


class Source(NamedTuple):
    role: Literal["own", "shared", "carried"]
    """Only this block's, such as a weight or its cache; one tensor for several, such as a mask; from another block."""
    which: Hashable = None
    """A shared tensor's name. For a carried one, how many blocks back, and its rank among those from there."""


class Wiring:
    def __init__(self, graph: Graph, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._weights = set(graph.weights)
        numbers: dict[Hashable, int] = {}
        self._insides = [numbers.setdefault(_inside(graph, block), len(numbers)) for block in blocks]
        self._makers = {
            name: (index, offset) for index, block in enumerate(blocks) for offset, name in enumerate(block.tensors)
        }
        self._readers = defaultdict(list)
        for index, block in enumerate(blocks):
            for name in block.inputs:
                self._readers[name].append(index)
        self._skips = self._find_skips()
        self.sources = [self._sources_of(index) for index in range(len(blocks))]
        """For each block, one for each of its inputs."""
        self._treat_first_blocks_like_later_ones()

    def kind(self, index: int) -> Hashable:
        return self._insides[index], tuple(self.sources[index])

    def _find_skips(self) -> set[str]:
        """If block after block hands a tensor to several others, that is a pattern, and none of them is shared."""
        patterns, makers = {}, defaultdict(set)
        for name, (index, offset) in self._makers.items():
            if len(self._readers[name]) > 1 and self._blocks[index].in_backbone:
                made_alike = self._insides[index], offset
                read_alike = tuple((reader - index, self._insides[reader]) for reader in self._readers[name])
                patterns[name] = made_alike, read_alike
                for pattern in patterns[name]:
                    makers[pattern].add(index)
        return {name for name, its in patterns.items() if any(len(makers[pattern]) > 1 for pattern in its)}

    def _sources_of(self, index: int) -> list[Source]:
        sources, carried = {}, defaultdict(list)
        for name in self._blocks[index].inputs:
            maker = self._makers.get(name)
            if len(self._readers[name]) > 1 and name not in self._skips:
                sources[name] = Source("shared", name)
            elif maker is not None and self._blocks[maker[0]].in_backbone:
                carried[index - maker[0]].append(name)
            else:
                sources[name] = Source("own")
        for distance, names in carried.items():
            for rank, name in enumerate(sorted(names, key=self._makers.__getitem__)):
                sources[name] = Source("carried", (distance, rank))
        return [sources[name] for name in self._blocks[index].inputs]

    def _treat_first_blocks_like_later_ones(self) -> None:
        """The first of a stack gets from the prologue what the others get from the block before."""
        following: dict[int, int] = {}
        for index in reversed(range(len(self._blocks))):
            is_first = index == 0 or not self._blocks[index - 1].in_backbone
            if is_first and (later := following.get(self._insides[index])):
                pairs = zip(self._blocks[index].inputs, self.sources[index], self.sources[later], strict=True)
                self.sources[index] = [
                    theirs if mine.role == "own" and is_from_previous(theirs) and name not in self._weights else mine
                    for name, mine, theirs in pairs
                ]
            following[self._insides[index]] = index


def is_from_previous(source: Source) -> bool:
    return source.role == "carried" and source.which[0] == 1  # type: ignore[index]


def _inside(graph: Graph, block: Block) -> Hashable:
    """Its structure, which node reads what, and what leaves it."""
    places = {name: place for place, name in enumerate([*block.inputs, *block.tensors])}
    edges = tuple(tuple(places[name] for name in node.inputs) for node in block.nodes)
    return structure(graph, block.nodes), edges, tuple(places[name] for name in block.outputs)
