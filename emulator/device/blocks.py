"""The blocks that a process's caching allocator has handed out. CANN sees only whole segments."""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .findings import Origin
from .spans import Span

if TYPE_CHECKING:
    from ..checker.history import Access
    from .tasks import Issue, Stream


@dataclass(eq=False, slots=True)
class Block:
    """A block is one tensor's memory, from its allocation to its free. The next tensor there gets a new one."""

    address: int
    size: int
    stream: Stream | None
    """The allocator hands the memory out again to work on this stream, with no wait."""
    made_at: Origin | None
    made: int
    """This and `freed` are places in the order in which work was issued."""
    moment: int = 0
    """That of the last call before it was made. Only a later call can name it."""
    is_of_a_capture: bool = False
    graph: str | None = None
    """The name of the graph during whose capture it was made, once that has ended."""
    is_temporary: bool = False
    """Whether it is of a graph's pool and was freed within the capture, so that each replay makes it anew."""
    opened: int | None = None
    """The moment of the call whose task was the first to run on it. For a temporary, that of the latest replay."""
    overwritten: Sequence[Access] | None = None
    """The writes of another graph that has since used its memory for temporaries."""
    freed_at: Origin | None = None
    freed: int | None = None
    uses_elsewhere: dict[Stream, tuple[Issue, str, Span, bool]] = field(default_factory=dict)
    """For each other stream, its latest task on the block: the issue, the name, the span, and whether it writes."""
    holds_data: bool = False
    """Whether a task has written a result into it."""
    scribbled_by: Access | None = None
    """The task that has since used it as a workspace, if one has."""

    def holds(self, span: Span) -> bool:
        return self.address <= span.address and span.address + span.size <= self.address + self.size


class BlockEvent(NamedTuple):
    """The allocator tells of an allocation, or of a free, which has no size."""

    moment: int
    """That of the last call which the program had made by then."""
    address: int
    size: int | None
    stream: Stream | None
    origin: Origin | None


class Blocks:
    def __init__(self) -> None:
        self.pending: defaultdict[int | None, deque[BlockEvent]] = defaultdict(deque)
        """By card. The allocator runs ahead of the task queue, so its events wait here for the tasks before them."""
        self.pools: list[tuple[Span, Hashable]] = []
        """The segments that belong to private pools, each with its pool, in the order of their addresses."""
        self.live: dict[int, Block] = {}
        self.latest_moment = 0
        """No block that has been taken in was made after this."""
        self._addresses: list[int] = []

    def add(self, block: Block) -> None:
        if block.address not in self.live:
            bisect.insort(self._addresses, block.address)
        self.live[block.address] = block
        if block.moment > self.latest_moment:
            self.latest_moment = block.moment

    def remove(self, address: int) -> Block | None:
        if (block := self.live.pop(address, None)) is not None:
            del self._addresses[bisect.bisect_left(self._addresses, address)]
        return block

    def holding(self, span: Span) -> Block | None:
        if (block := self.live.get(span.address)) is None:
            index = bisect.bisect_right(self._addresses, span.address)
            if index == 0:
                return None
            block = self.live[self._addresses[index - 1]]
        return block if span.address + span.size <= block.address + block.size else None

    def not_yet_known(self, card: int | None, moment: int) -> list[Span]:
        """Return the blocks that a call on this card can name, though their news is still pending.

        The news waits for another card's queue, or the call has no moment at which to take it in.
        """
        return [
            Span(event.address, event.size)
            for other, events in self.pending.items()
            if other != card or not moment
            for event in events
            if event.size and (event.moment < moment or not moment)
        ]

    def overlapping(self, span: Span) -> Iterator[Block]:
        first = max(bisect.bisect_right(self._addresses, span.address) - 1, 0)
        for address in self._addresses[first : bisect.bisect_left(self._addresses, span.address + span.size)]:
            if span.overlaps(Span(address, self.live[address].size)):
                yield self.live[address]

    def pool_of(self, address: int) -> Hashable:
        """Return the private pool that has this address, or None for the ordinary pool."""
        index = bisect.bisect_right(self.pools, address, key=lambda each: each[0].address) - 1
        if index >= 0 and self.pools[index][0].overlaps(Span(address, 1)):
            return self.pools[index][1]
        return None

    def outside_pools(self, blocks: Iterable[Block], pools: Container[Hashable] | None) -> list[Block]:
        """Keep those that do not belong to a graph's own pools. If they are unknown, any private pool may be one."""
        if pools is None:
            return [each for each in blocks if self.pool_of(each.address) is None]
        return [each for each in blocks if self.pool_of(each.address) not in pools]
