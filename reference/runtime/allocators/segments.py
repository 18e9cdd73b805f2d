"""Segments of memory, and the blocks into which they are cut."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise, takewhile

from ...device.memory import Memory, round_up
from ...device.spans import Span
from ..streams import Stream

MIN_BLOCK = 512


class State(Enum):
    ALLOCATED = "active_allocated"
    PENDING = "active_pending_free"
    FREE = "inactive"
    UNMAPPED = "unmapped"


@dataclass(eq=False)
class Block:
    segment: Segment = field(repr=False)
    address: int
    size: int
    state: State
    requested: int = 0
    streams: set[Stream] = field(default_factory=set)
    """Those that have used it, and must finish before it is used again."""
    age: int = 0
    """How many searches have passed it over."""


class Segment:
    """One allocation from CANN. With a page size, it is a range of addresses that is mapped as needed."""

    def __init__(
        self, memory: Memory, card: int | None, size: int, page: int | None = None, small: bool = False
    ) -> None:
        self.memory = memory
        self.card = card
        self.size = size
        self.page = page
        self.small = small
        self.address = memory.reserve(size, card) if page else memory.allocate(size, card)
        self.blocks = [Block(self, self.address, size, State.UNMAPPED if page else State.FREE)]

    @property
    def is_unused(self) -> bool:
        return len(self.blocks) == 1 and self.blocks[0].state in (State.FREE, State.UNMAPPED)

    def cut(self, block: Block, size: int) -> Block:
        """Shorten the block to `size`, and return the rest as a new one."""
        rest = Block(self, block.address + size, block.size - size, block.state)
        self.blocks.insert(self.blocks.index(block) + 1, rest)
        block.size = size
        return rest

    def release(self, block: Block, state: State = State.FREE) -> Block:
        """Put the block in `state`, merged with neighbours that are in it too."""
        block.state = state
        index = self.blocks.index(block)
        if index + 1 < len(self.blocks) and self.blocks[index + 1].state is state:
            block.size += self.blocks.pop(index + 1).size
        if index > 0 and self.blocks[index - 1].state is state:
            self.blocks[index - 1].size += self.blocks.pop(index).size
            return self.blocks[index - 1]
        return block

    def grow(self, size: int) -> tuple[Block, int] | None:
        """Map pages, as low as can be, until a free block holds `size`. Gives that block, and the bytes mapped."""
        assert self.page is not None
        for hole in self._in_state(State.UNMAPPED):
            index = self.blocks.index(hole)
            index -= index > 0 and self.blocks[index - 1].state is State.FREE
            run = list(takewhile(lambda each: each.state in (State.FREE, State.UNMAPPED), self.blocks[index:]))
            if sum(each.size for each in run) >= size:
                end = self.address + round_up(run[0].address + size - self.address, self.page)
                return self._map([each for each in run if each.state is State.UNMAPPED], end)
        return None

    def shrink(self) -> int:
        """Unmap every page that lies wholly in a free block. Gives the bytes unmapped."""
        assert self.page is not None
        unmapped = 0
        for block in self._in_state(State.FREE):
            lead = -(block.address - self.address) % self.page
            if block.size < lead + self.page:
                continue
            size = (block.size - lead) // self.page * self.page
            pages = self.cut(block, lead) if lead else block
            if pages.size > size:
                self.cut(pages, size)
            self.memory.discard(Span(pages.address, size))
            self.release(pages, State.UNMAPPED)
            unmapped += size
        self.memory.charge(self.card, -unmapped)
        return unmapped

    def _in_state(self, state: State) -> list[Block]:
        return [block for block in self.blocks if block.state is state]

    def _map(self, holes: list[Block], end: int) -> tuple[Block, int]:
        sizes = [(hole, min(hole.size, end - hole.address)) for hole in holes if hole.address < end]
        mapped = sum(size for _, size in sizes)
        self.memory.charge(self.card, mapped)
        for hole, size in sizes:
            if size < hole.size:
                self.cut(hole, size)
            self.memory.poison(Span(hole.address, size))
            merged = self.release(hole)
        return merged, mapped


def free_blocks(segments: Iterable[Segment]) -> Iterator[Block]:
    return (block for segment in segments for block in segment.blocks if block.state is State.FREE)


def best_fit(segments: Iterable[Segment], size: int) -> Block | None:
    """The smallest free block that is large enough, and of those the lowest.

    A block that could grow counts as large, so that it is kept for last.
    """
    fitting = sorted(
        (block for block in free_blocks(segments) if block.size >= size),
        key=lambda block: (block.size, block.address),
    )
    while len(fitting) > 1 and _room(fitting[1]) < _room(fitting[0]):
        del fitting[0]
    return fitting[0] if fitting else None


def _room(block: Block) -> int:
    following = dict(pairwise(block.segment.blocks)).get(block)
    return block.size + following.size if following and following.state is State.UNMAPPED else block.size
