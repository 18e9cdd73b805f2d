"""The caching allocator of pinned host memory."""

import math
import threading
from collections import defaultdict, deque

from ...device.memory import Memory, round_up
from ..alloc_conf.settings import MB, AllocatorSettings
from ..events import Event
from ..streams import Stream
from .segments import MIN_BLOCK, Block, Segment, State, best_fit
from .statistics import GAINED, LOST, Statistics

_POLL_SECONDS = 0.001


def _bytes_or_no_limit(megabytes: int | None) -> float:
    return math.inf if megabytes is None else megabytes * MB


class _PowersOfTwo:
    """A free list for each size, which is a power of two up to the limits. The block freed last is used first."""

    _RESERVE_STEP = 4096

    def __init__(self, memory: Memory, statistics: Statistics, settings: AllocatorSettings) -> None:
        self._memory = memory
        self._statistics = statistics
        self._free: defaultdict[int, list[Block]] = defaultdict(list)
        reserve_mb = settings.pinned_reserve_segment_size_mb
        self._reserve = Segment(memory, None, reserve_mb * MB) if reserve_mb else None
        self._largest_cached = _bytes_or_no_limit(settings.pinned_max_cached_size_mb)
        self._largest_rounded = min(_bytes_or_no_limit(settings.pinned_max_round_threshold_mb), self._largest_cached)

    def take(self, requested: int) -> Block:
        size = 1 << (requested - 1).bit_length() if requested <= self._largest_rounded else requested
        if self._free[size]:
            return self._free[size].pop()
        block = self._from_reserve(size) or Segment(self._memory, None, size).blocks[0]
        self._count(block, GAINED)
        return block

    def put(self, block: Block) -> None:
        if block.size > self._largest_cached:
            self._destroy(block)
        else:
            self._free[block.size].append(block)

    def empty(self) -> None:
        for blocks in self._free.values():
            while blocks:
                self._destroy(blocks.pop())

    def _destroy(self, block: Block) -> None:
        self._count(block, LOST)
        if block.segment is not self._reserve:
            self._memory.free(block.address)

    def _from_reserve(self, size: int) -> Block | None:
        """The reserve is handed out from the front, and never taken back."""
        step = round_up(size, self._RESERVE_STEP)
        if self._reserve is None or (rest := self._reserve.blocks[-1]).size < step:
            return None
        self._reserve.cut(rest, step)
        return Block(self._reserve, rest.address, size, State.FREE)

    def _count(self, block: Block, sign: int) -> None:
        self._statistics.change("allocations", sign)
        self._statistics.change("allocated_bytes", sign * block.size)


class _Expandable:
    """One growing segment, whose blocks split and merge."""

    _PADDING = 32
    _PAGE = 20 * MB
    _ADDRESSES = 4096 * _PAGE

    def __init__(self, memory: Memory, statistics: Statistics) -> None:
        self._statistics = statistics
        self._segment = Segment(memory, None, self._ADDRESSES, self._PAGE)

    def take(self, requested: int) -> Block:
        size = round_up(requested + self._PADDING, MIN_BLOCK)
        block = best_fit([self._segment], size)
        if block is None:
            grown = self._segment.grow(size)
            if grown is None:
                raise RuntimeError(f"no {size} bytes of pinned memory are left")
            block, mapped = grown
            self._statistics.change("allocated_bytes", mapped)
        if block.size > size:
            self._segment.cut(block, size)
        return block

    def put(self, block: Block) -> None:
        self._segment.release(block)

    def empty(self) -> None:
        self._statistics.change("allocated_bytes", -self._segment.shrink())


class PinnedAllocator:
    def __init__(self, memory: Memory, settings: AllocatorSettings) -> None:
        self._statistics = Statistics(["allocations", "allocated_bytes", "active_requests", "active_bytes"])
        self._store = (
            _Expandable(memory, self._statistics)
            if settings.pin_memory_expandable_segments
            else _PowersOfTwo(memory, self._statistics, settings)
        )
        self._lock = threading.Condition()
        self._live: set[Block] = set()
        self._events: deque[tuple[Event, Stream, Block]] = deque()
        self._in_background = settings.pinned_use_background_threads and isinstance(self._store, _PowersOfTwo)
        if self._in_background:
            threading.Thread(target=self._reclaim_forever, name="pinned reclaim", daemon=True).start()

    def statistics(self) -> dict[str, int]:
        with self._lock:
            return dict(self._statistics.values)

    def allocate(self, requested: int) -> Block:
        with self._lock:
            if not self._in_background:
                self._reclaim()
            block = self._store.take(requested)
            block.state = State.ALLOCATED
            self._live.add(block)
            self._count_active(block, GAINED)
            return block

    def record_stream(self, address: int, stream: Stream) -> None:
        """A copy to or from `address` is queued on `stream`."""
        with self._lock:
            for block in self._live:
                if block.address <= address < block.address + block.size:
                    block.streams.add(stream)

    def free(self, block: Block) -> None:
        """The events are recorded now, and not at each copy."""
        with self._lock:
            self._live.remove(block)
            block.state = State.PENDING
            self._events.extend((stream.record_for_allocator(), stream, block) for stream in block.streams)
            if not block.streams:
                self._shelve(block)
            self._lock.notify()

    def empty_cache(self) -> None:
        with self._lock:
            self._reclaim()
            self._store.empty()

    def _reclaim(self) -> None:
        """All streams share one queue, so an unfinished event holds back the later ones."""
        while self._events and self._events[0][0].query():
            _, stream, block = self._events.popleft()
            block.streams.remove(stream)
            if not block.streams:
                self._shelve(block)

    def _reclaim_forever(self) -> None:
        with self._lock:
            while True:
                self._lock.wait(_POLL_SECONDS if self._events else None)
                self._reclaim()

    def _shelve(self, block: Block) -> None:
        self._count_active(block, LOST)
        self._store.put(block)

    def _count_active(self, block: Block, sign: int) -> None:
        self._statistics.change("active_requests", sign)
        self._statistics.change("active_bytes", sign * block.size)
