"""The caching allocator of one device."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from typing import NamedTuple

import torch

from ...device.errors import Code, DeviceError
from ...device.graphs import Graph
from ...device.memory import round_up
from ..alloc_conf.settings import MB, AllocatorSettings
from ..events import Event
from ..streams import Stream, StreamRegistry
from .segments import Block, Segment, State, best_fit, free_blocks
from .sizing import Sizing
from .statistics import Statistics

_LAZY_RECLAIM_EVENTS = 512
_COUNTERS = "allocation allocated_bytes active active_bytes requested_bytes segment reserved_bytes"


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
        self._settings = settings
        self._sizing = Sizing(settings)
        fraction = settings.per_process_memory_fraction
        self._limit = int(fraction * self._memory.card_bytes) if fraction < 1 else None
        self._lock = threading.RLock()
        self._segments: dict[Segment, Shelf] = {}
        self._events: defaultdict[Stream, deque[tuple[Event, Block]]] = defaultdict(deque)
        self._freed_during_capture: list[Block] = []
        self._captures: dict[Graph, Hashable] = {}
        self._pool_users: Counter[Hashable] = Counter()
        self._statistics = Statistics(
            [f"{name}.{pool}" for name in _COUNTERS.split() for pool in ("all", "small_pool", "large_pool")]
            + ["oversize_allocations", "oversize_segments"]
        )
        split_limit = -1 if settings.max_split_size_mb is None else settings.max_split_size_mb * MB
        self._statistics.values.update(num_ooms=0, num_alloc_retries=0, max_split_size=split_limit)

    def statistics(self) -> dict[str, int]:
        with self._lock:
            return dict(self._statistics.values)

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
            self._count_allocated(block, +1)
            self._count_active(block, +1)
            return block

    def record_stream(self, block: Block, stream: Stream) -> None:
        with self._lock:
            block.streams.add(stream)

    def free(self, block: Block) -> None:
        """The block's own stream may reuse it at once, unless others were recorded on it."""
        with self._lock:
            self._count_allocated(block, -1)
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
        if self._settings.garbage_collection_threshold and not shelf.small:
            for passed in self._whole_large_blocks():
                passed.age += 1
        block = best_fit(self._on(shelf), size)
        return block if block and self._sizing.may_serve(block.size, size) else None

    def _from_device(self, shelf: Shelf, size: int) -> Block:
        self._collect_garbage()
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
        if self._limit is not None and self._reserved + segment_size > self._limit:
            return None
        try:
            if self._settings.expandable_segments:
                return self._grow(shelf, size)
            segment = Segment(self._memory, self._card, segment_size)
        except DeviceError as error:
            if error.code is not Code.OUT_OF_MEMORY:
                raise
            return None
        self._segments[segment] = shelf
        self._count_segment(segment, +1)
        return segment.blocks[0]

    def _grow(self, shelf: Shelf, size: int) -> Block | None:
        if not self._on(shelf):
            page = self._sizing.page_size(size)
            # More than the card holds, so that holes do not run it out of addresses.
            addresses = round_up(self._memory.card_bytes * 9 // 8, page)
            self._segments[Segment(self._memory, self._card, addresses, page)] = shelf
        (segment,) = self._on(shelf)
        grown = segment.grow(size)
        if grown is not None:
            self._count(segment, "reserved_bytes", grown[1])
        return grown and grown[0]

    def _on(self, shelf: Shelf) -> list[Segment]:
        return [segment for segment, its_shelf in self._segments.items() if its_shelf == shelf]

    # Taking blocks back

    def _record_events(self, block: Block) -> None:
        for stream in block.streams:
            self._events[stream].append((stream.record_event(), block))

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
        self._count_active(block, -1)
        block.segment.release(block)

    def _collect_garbage(self) -> None:
        """Above the threshold, give back the whole large blocks of at least average age, round after round."""
        threshold = self._settings.garbage_collection_threshold
        if self._limit is None or not threshold or self._captures:
            return
        while self._reserved > threshold * self._limit and (blocks := self._whole_large_blocks()):
            self._streams.synchronize(self._device)
            total_age = sum(block.age for block in blocks)
            for block in blocks:
                if block.age * len(blocks) >= total_age:
                    self._give_back(block.segment)

    def _whole_large_blocks(self) -> list[Block]:
        shelves = self._segments.items()
        return list(free_blocks(each for each, at in shelves if each.is_unused and not at.small and not at.pool))

    def _give_back(self, segment: Segment) -> None:
        if segment.page:
            self._count(segment, "reserved_bytes", -segment.shrink())
        elif segment.is_unused:
            self._count_segment(segment, -1)
        if segment.is_unused:
            self._memory.free(segment.address)
            del self._segments[segment]

    # Statistics

    @property
    def _reserved(self) -> int:
        return self._statistics.values["reserved_bytes.all.current"]

    def _count(self, segment: Segment, name: str, amount: int) -> None:
        for pool in ("all", "small_pool" if self._segments[segment].small else "large_pool"):
            self._statistics.change(f"{name}.{pool}", amount)

    def _count_allocated(self, block: Block, sign: int) -> None:
        self._count(block.segment, "allocation", sign)
        self._count(block.segment, "allocated_bytes", sign * block.size)
        self._statistics.change("oversize_allocations", sign * self._sizing.is_oversize(block.size))

    def _count_active(self, block: Block, sign: int) -> None:
        self._count(block.segment, "active", sign)
        self._count(block.segment, "active_bytes", sign * block.size)
        self._count(block.segment, "requested_bytes", sign * block.requested)

    def _count_segment(self, segment: Segment, sign: int) -> None:
        self._count(segment, "segment", sign)
        self._count(segment, "reserved_bytes", sign * segment.size)
        self._statistics.change("oversize_segments", sign * self._sizing.is_oversize(segment.size))
