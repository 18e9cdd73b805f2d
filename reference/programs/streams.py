"""An operator graph whose nodes each have a stream, and the events that make it safe. Importable without torch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple


class Lane(NamedTuple):
    """Nodes with equal lanes share a stream."""

    name: str
    priority: int = 0


CURRENT = Lane("current")
"""The stream that the program is started on."""


class Node(NamedTuple):
    operator: str
    inputs: tuple[int, ...] = ()
    """Earlier nodes, by index."""
    lane: Lane = CURRENT
    shape: tuple[int, ...] = ()
    """For an operator with no inputs."""


@dataclass(frozen=True)
class Program:
    """Events are derived within a part. Between parts there are only the manual ones."""

    nodes: Sequence[Node]
    outputs: Sequence[int]
    splits: Sequence[int] = ()
    """The nodes at which a new part begins."""
    manual_events: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For a node, those that it waits for."""

    def __post_init__(self) -> None:
        for index in (*self.outputs, *self.splits, *self.manual_events):
            if not 0 <= index < len(self.nodes):
                raise ValueError(f"there is no node {index}: the program has {len(self.nodes)}")
        for index, node in enumerate(self.nodes):
            for earlier in (*node.inputs, *self.manual_events.get(index, ())):
                if not 0 <= earlier < index:
                    raise ValueError(f"node {index} needs node {earlier}, which does not come before it")

    def on_one_stream(self) -> "Program":
        return Program([node._replace(lane=CURRENT) for node in self.nodes], self.outputs)

    def split(self, at: Sequence[int], manual_events: Mapping[int, Sequence[int]] | None = None) -> "Program":
        return replace(self, splits=at, manual_events=manual_events or {})

    def crossings(self) -> dict[int, list[int]]:
        """For a node, its inputs from another part and another stream. Manual events must order these."""
        crossings = defaultdict(list)
        for producer, consumer, same_part in self._edges():
            if not same_part and self.nodes[producer].lane != self.nodes[consumer].lane:
                crossings[consumer].append(producer)
        return dict(crossings)

    def waits(self) -> list[list[int]]:
        """For each node, those whose events it waits for. None is implied by an earlier one."""
        wanted = defaultdict(set, {waiter: set(awaited) for waiter, awaited in self.manual_events.items()})
        for producer, consumer, same_part in self._edges():
            if same_part:
                wanted[consumer].add(producer)
        return self._follow(wanted)[0]

    def unordered(self) -> list[tuple[int, int]]:
        """The producers and consumers that no chain of events orders."""
        before = self._follow(dict(enumerate(map(set, self.waits()))))[1]
        return [
            (producer, consumer)
            for producer, consumer, _ in self._edges()
            if before[consumer].get(self.nodes[producer].lane, -1) < producer
        ]

    def releases(self) -> list[list[int]]:
        """For each node, the values that die with it. Outputs, and values that cross a split, last the whole step."""
        last_use = {index: index for index in range(len(self.nodes))}
        lasting = set(self.outputs)
        for producer, consumer, same_part in self._edges():
            last_use[producer] = consumer
            if not same_part:
                lasting.add(producer)
        releases: list[list[int]] = [[] for _ in self.nodes]
        for value in sorted(last_use.keys() - lasting):
            releases[last_use[value]].append(value)
        return releases

    def _edges(self) -> Iterator[tuple[int, int, bool]]:
        splits = set(self.splits)
        part = list(accumulate(int(index in splits) for index in range(len(self.nodes))))
        for consumer, node in enumerate(self.nodes):
            for producer in dict.fromkeys(node.inputs):
                yield producer, consumer, part[producer] == part[consumer]

    def _follow(self, wanted: Mapping[int, set[int]]) -> tuple[list[list[int]], list[dict[Lane, int]]]:
        """The waits that are needed, and for each node the last one of each lane that it follows."""
        waits: list[list[int]] = []
        before: list[dict[Lane, int]] = []
        latest: dict[Lane, dict[Lane, int]] = {}
        for index, node in enumerate(self.nodes):
            known = {**latest.get(node.lane, {}), node.lane: index}
            waits.append([])
            for awaited in sorted(wanted.get(index, ()), reverse=True):
                if known.get(self.nodes[awaited].lane, -1) < awaited:
                    waits[-1].append(awaited)
                    known |= {lane: max(last, known.get(lane, -1)) for lane, last in before[awaited].items()}
            before.append(known)
            latest[node.lane] = known
        return waits, before
