"""The caching allocator of one device."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ...device.errors import Code, DeviceError
from ...device.graphs import Graph
from ..alloc_conf.settings import MB, AllocatorSettings
from ..events import Event
from ..streams import Stream, StreamRegistry
from .segments import Block, Segment, State, best_fit, free_blocks
from .sizing import Sizing
from .statistics import GAINED, LOST, DeviceStatistics, snapshot

_LAZY_RECLAIM_EVENTS = 512
_EXPANDABLE_ADDRESSES = 73_728 * MB
"""More than a card holds, so that holes do not run a segment out of addresses."""


class Shelf(NamedTuple):
    """Blocks never pass from one shelf to another."""

    pool: Hashable
    """None, or the private pool of some graphs."""
    stream: Stream
    small: bool


class DeviceAllocator:
    def __init__(self, streams: StreamRegistry, device: int, settings: AllocatorSettings) -> None:
        self._streams = streams
        self._device = device
        self._card = streams.host.card(device)
        self._memory = streams.host.memory
        self.configure(settings)
        fraction = settings.per_process_memory_fraction
        self._limit = int(fraction * self._memory.card_bytes) if fraction < 1 else None
        self._lock = threading.RLock()
        self._segments: dict[Segment, Shelf] = {}
        self._events: defaultdict[Stream, deque[tuple[Event, Block]]] = defaultdict(deque)
        self._freed_during_capture: list[Block] = []
        self._captures: dict[Graph, Hashable] = {}
        self._pool_users: Counter[Hashable] = Counter()
        self._statistics = DeviceStatistics()

    def configure(self, settings: AllocatorSettings) -> None:
        """Blocks and segments that exist stay as they are."""
        self._settings = settings
        self._sizing = Sizing(settings, self._streams.host.machine.config.padding)

    def statistics(self) -> dict[str, int]:
        limit = self._settings.max_split_size_mb
        with self._lock:
            return {**self._statistics.values, "max_split_size": -1 if limit is None else limit * MB}

    def snapshot(self) -> list[dict[str, Any]]:
        with self._lock:
            return [snapshot(segment) for segment in self._segments]

    def allocate(self, requested: int) -> Block:
        stream = self._streams.current(self._device)
        capture = self._streams.host.capture_of(stream.queue)
        size = self._sizing.block_size(requested)
        with self._lock:
            shelf = Shelf(self._captures.get(capture) if capture else None, stream, self._sizing.is_small(size))
            block = self._from_cache(shelf, size) or self._from_device(shelf, size)
            misalignment = -block.address % self._sizing.alignment(size)
            if misalignment and misalignment + size <= block.size:
                block = block.segment.cut(block, misalignment)
            if self._sizing.should_split(block.size, size):
                block.segment.cut(block, size)
            block.state, block.requested, block.age = State.ALLOCATED, requested, 0
            self._statistics.count_allocated(block, GAINED, self._sizing)
            self._statistics.count_active(block, GAINED)
            return block

    def record_stream(self, block: Block, stream: Stream) -> None:
        with self._lock:
            if stream != self._segments[block.segment].stream:
                block.streams.add(stream)

    def free(self, block: Block) -> None:
        """The block's own stream may reuse it at once, unless others were recorded on it."""
        with self._lock:
            self._statistics.count_allocated(block, LOST, self._sizing)
            block.state = State.PENDING
            if not block.streams:
                self._shelve(block)
            elif self._captures:
                self._freed_during_capture.append(block)
            else:
                self._record_events(block)

    def empty_cache(self) -> None:
        with self._lock:
            self._streams.synchronize(self._device)
            self._reclaim()
            for segment, shelf in list(self._segments.items()):
                if self._pool_users[shelf.pool] == 0:
                    self._give_back(segment)

    # A graph's memory must stay where it was captured, so it comes from a pool that nothing else uses.

    def begin_capture(self, graph: Graph, pool: Hashable) -> None:
        with self._lock:
            self._captures[graph] = pool
            self._pool_users[pool] += 1

    def end_capture(self, graph: Graph) -> None:
        with self._lock:
            del self._captures[graph]

    def release_pool(self, pool: Hashable) -> None:
        with self._lock:
            self._pool_users[pool] -= 1

    # Finding a block

    def _from_cache(self, shelf: Shelf, size: int) -> Block | None:
        lazy = self._settings.multi_stream_lazy_reclaim
        if not lazy or sum(map(len, self._events.values())) > _LAZY_RECLAIM_EVENTS:
            self._reclaim()
        block = self._search(shelf, size)
        if block is None and lazy:
            self._reclaim()
            block = self._search(shelf, size)
        return block

    def _search(self, shelf: Shelf, size: int) -> Block | None:
        if not shelf.small:
            for passed in self._whole_large_blocks():
                passed.age += 1
        # Once expandable segments have been switched off, their free blocks lie idle.
        usable = [each for each in self._on(shelf) if self._settings.expandable_segments or not each.page]
        block = best_fit(usable, size)
        return block if block and self._sizing.may_serve(block.size, size) else None

    def _from_device(self, shelf: Shelf, size: int) -> Block:
        self._collect_garbage()
        block = self._extend(shelf, size)
        if block is None and self._give_back_oversize(shelf, size):
            block = self._extend(shelf, size)
        if block is None and not self._captures:
            self.empty_cache()
            self._statistics.values["num_alloc_retries"] += 1
            block = self._extend(shelf, size)
        if block is None:
            self._statistics.values["num_ooms"] += 1
            raise torch.OutOfMemoryError(f"NPU out of memory: no {size} bytes on device {self._device}")
        return block

    def _extend(self, shelf: Shelf, size: int) -> Block | None:
        segment_size = self._sizing.segment_size(size)
        if self._limit is not None and self._statistics.reserved + segment_size > self._limit:
            return None
        try:
            if self._settings.expandable_segments:
                return self._grow(shelf, size)
            segment = Segment(self._memory, self._card, segment_size, small=shelf.small)
        except DeviceError as error:
            if error.code is not Code.OUT_OF_MEMORY:
                raise
            return None
        self._segments[segment] = shelf
        self._statistics.count_segment(segment, GAINED, self._sizing)
        return segment.blocks[0]

    def _grow(self, shelf: Shelf, size: int) -> Block | None:
        segment = next((each for each in self._on(shelf) if each.page), None)
        if segment is None:
            segment = Segment(
                self._memory, self._card, _EXPANDABLE_ADDRESSES, self._sizing.page_size(size), shelf.small
            )
            self._segments[segment] = shelf
        grown = segment.grow(size)
        if grown is not None:
            self._statistics.count(segment, "reserved_bytes", grown[1])
        return grown and grown[0]

    def _on(self, shelf: Shelf) -> list[Segment]:
        return [segment for segment, its_shelf in self._segments.items() if its_shelf == shelf]

    # Taking blocks back

    def _record_events(self, block: Block) -> None:
        for stream in block.streams:
            self._events[stream].append((stream.record_for_allocator(), block))

    def _reclaim(self) -> None:
        if self._captures:
            return  # An event cannot be queried during a capture.
        while self._freed_during_capture:
            self._record_events(self._freed_during_capture.pop())
        for stream, events in self._events.items():
            while events and events[0][0].query():
                _, block = events.popleft()
                block.streams.remove(stream)
                if not block.streams:
                    self._shelve(block)

    def _shelve(self, block: Block) -> None:
        self._statistics.count_active(block, LOST)
        block.segment.release(block)

    def _collect_garbage(self) -> None:
        """Above the threshold, give back the whole large blocks of at least average age, round after round."""
        threshold = self._settings.garbage_collection_threshold
        if self._limit is None or not threshold or self._captures:
            return
        while self._statistics.reserved > threshold * self._limit and (blocks := self._whole_large_blocks()):
            self._streams.synchronize(self._device)
            total_age = sum(block.age for block in blocks)
            for block in blocks:
                if block.age * len(blocks) >= total_age:
                    self._give_back(block.segment)

    def _give_back_oversize(self, shelf: Shelf, size: int) -> bool:
        """Before the whole cache goes: the smallest oversize block that is enough, or else the largest ones."""
        unused = [each for each in self._on(shelf) if each.is_unused and self._sizing.is_oversize(each.size)]
        unused.sort(key=lambda each: each.size)
        enough = next((each for each in unused if each.size >= size), None)
        for segment in [enough] if enough else reversed(unused):
            self._streams.synchronize(self._device)
            self._give_back(segment)
            if (size := size - segment.size) <= 0:
                return True
        return False

    def _whole_large_blocks(self) -> list[Block]:
        shelves = self._segments.items()
        return list(free_blocks(each for each, at in shelves if each.is_unused and not at.small and not at.pool))

    def _give_back(self, segment: Segment) -> None:
        if segment.page:
            self._statistics.count(segment, "reserved_bytes", -segment.shrink())
        elif segment.is_unused:
            self._statistics.count_segment(segment, LOST, self._sizing)
        if segment.is_unused:
            self._memory.free(segment.address)
            del self._segments[segment]
