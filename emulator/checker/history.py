"""The latest read and write of each span on each track, and a quick way to those that overlap another."""

import bisect
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..device.blocks import Block
from ..device.clocks import Capture, Stamp, Track
from ..device.findings import Origin, RacingAccess
from ..device.spans import Span

_FEW_ACCESSES = 512
_MOST_UNINDEXED = 512
_KEPT_PICK_BYTES = 64 << 20
"""Large sets of indices never stand for one another. So a track that nobody waits for keeps only this much of them."""


@dataclass(slots=True)
class Operation:
    """An operation is one run of a task, or one access by a host."""

    name: str
    origin: Origin | None
    issued: int
    """Its place in the order in which work was issued."""
    stamp: Stamp
    captured_at: Origin | None = None
    blocks: Sequence[Block] = ()
    """The caching allocator's blocks that held its tensors when it was issued."""
    capture: Capture | None = None
    recycled: tuple[Span, ...] = ()
    """Those of its spans that have since gone to another tensor."""

    @property
    def place(self) -> str | None:
        return place_in_words(self.origin, self.captured_at)


def place_in_words(origin: Origin | None, captured_at: Origin | None) -> str | None:
    """Say where the user's code issued a task."""
    if captured_at is None:
        return origin.line if origin else None
    replayed = f", replayed at {origin.line}" if origin else ""
    return f"captured at {captured_at.line}{replayed}"


@dataclass(slots=True)
class Access:
    operation: Operation
    span: Span
    writes: bool

    @property
    def track(self) -> Track:
        return self.operation.stamp.track

    @property
    def block(self) -> Block | None:
        return next((each for each in self.operation.blocks if each.holds(self.span)), None)

    def described(self) -> RacingAccess:
        """Return it as plain data, which can leave the machine's process."""
        operation, span = self.operation, self.span
        places = operation.origin, operation.captured_at
        return RacingAccess(operation.name, self.track.name, *places, span.address, span.size, self.writes)


class _Accesses:
    """These are one track's reads, or its writes. A later one stands for the earlier ones of its span."""

    def __init__(self, tells_lines_apart: bool) -> None:
        self.by_span: dict[Span, Operation] = {}
        self._by_line: defaultdict[Span, dict[Hashable, Operation]] | None = None
        """A suppressed access must not stand for one that is not, so with suppressions each line keeps its latest."""
        if tells_lines_apart:
            self._by_line = defaultdict(dict)
        self._by_magnitude: defaultdict[int, list[Span]] = defaultdict(list)
        """Each list is sorted. Among spans of like size, only those that start near a range can reach into it."""
        self._unsorted: list[Span] = []
        self._picked: deque[tuple[Span, int]] = deque()
        self._pick_bytes = 0

    def add(self, accesses: Sequence[tuple[Span, Operation]]) -> None:
        latest = dict(accesses)
        new = [span for span in latest if span not in self.by_span]
        self.by_span |= latest
        self._unsorted += new
        if self._by_line is not None:
            for span, operation in accesses:
                lines, line = self._by_line[span], (operation.name, operation.place)
                lines.pop(line, None)  # The latest must come last.
                lines[line] = operation
        for span in new:
            if span.picks:
                self._make_room_for(span, span.picks.offsets.nbytes)

    def _make_room_for(self, span: Span, size: int) -> None:
        while self._picked and self._pick_bytes + size > _KEPT_PICK_BYTES:
            oldest, its_size = self._picked.popleft()
            self._pick_bytes -= its_size
            self._sort()
            self._by_magnitude[oldest.size.bit_length()].remove(oldest)
            del self.by_span[oldest]
            if self._by_line is not None:
                del self._by_line[oldest]
        self._picked.append((span, size))
        self._pick_bytes += size

    def _sort(self) -> None:
        for span in self._unsorted:
            bisect.insort(self._by_magnitude[span.size.bit_length()], span)
        self._unsorted.clear()

    def operations_on(self, span: Span) -> Iterable[Operation]:
        return (self.by_span[span],) if self._by_line is None else self._by_line[span].values()

    def overlapping(self, span: Span, after_tick: int) -> Iterator[tuple[Operation, Span]]:
        self._sort()
        for magnitude, spans in self._by_magnitude.items():
            first = bisect.bisect_left(spans, (span.address - (1 << magnitude),))
            for other in spans[first : bisect.bisect_left(spans, (span.address + span.size,), first)]:
                if self.by_span[other].stamp.tick > after_tick and span.overlaps(other):
                    for operation in self.operations_on(other):
                        if operation.stamp.tick > after_tick:
                            yield operation, other


class _TrackHistory:
    """Most accesses are forgotten before any task could race with them, so they are only listed until one could."""

    def __init__(self, tells_lines_apart: bool) -> None:
        self.latest_tick = 0
        self.unindexed: list[tuple[Operation, Sequence[Span], Sequence[Span]]] = []
        self._tells_lines_apart = tells_lines_apart
        self._reads, self._writes = _Accesses(tells_lines_apart), _Accesses(tells_lines_apart)

    def indexed(self, writes: bool) -> _Accesses:
        if self.unindexed:
            entries, self.unindexed = self.unindexed, []
            self._reads.add([(span, operation) for operation, spans, _ in entries for span in spans])
            self._writes.add([(span, operation) for operation, _, spans in entries for span in spans])
        return self._writes if writes else self._reads

    def forget_until(self, tick: int) -> int:
        """Return how many accesses are left."""
        self.unindexed = [entry for entry in self.unindexed if entry[0].stamp.tick > tick]
        before = self._reads, self._writes
        self._reads, self._writes = _Accesses(self._tells_lines_apart), _Accesses(self._tells_lines_apart)
        for old, new in zip(before, (self._reads, self._writes), strict=True):
            new.add([(span, its) for span in old.by_span for its in old.operations_on(span) if its.stamp.tick > tick])
        unindexed = sum(len(reads) + len(writes) for _, reads, writes in self.unindexed)
        return len(self._reads.by_span) + len(self._writes.by_span) + unindexed


class History:
    def __init__(self, tells_lines_apart: bool) -> None:
        self._tells_lines_apart = tells_lines_apart
        self._tracks: dict[Track, _TrackHistory] = {}
        self._added_until_forgetting = _FEW_ACCESSES

    @property
    def has_grown(self) -> bool:
        return self._added_until_forgetting < 0

    def add(self, operation: Operation, reads: Sequence[Span], writes: Sequence[Span], may_wait: bool = True) -> None:
        """Spans with picks may not wait to be indexed, as only the index bounds their memory."""
        if not (reads or writes):
            return
        track, tick, _ = operation.stamp
        if (its := self._tracks.get(track)) is None:
            # A host may touch a copy's memory at several lines before the copy runs, and the first is the one to mend.
            its = self._tracks[track] = _TrackHistory(self._tells_lines_apart or track is track.host)
        its.unindexed.append((operation, reads, writes))
        if tick > its.latest_tick:
            its.latest_tick = tick
        if not may_wait or len(its.unindexed) >= _MOST_UNINDEXED:
            its.indexed(writes=True)
        self._added_until_forgetting -= len(reads) + len(writes)

    def is_all_before(self, stamp: Stamp) -> bool:
        """Tell whether `stamp` follows every access. For most tasks it does, and no span need be looked at."""
        own, _, others = stamp
        for track, its in self._tracks.items():
            if track is not own and its.latest_tick > others.get(track, 0):
                return False
        return True

    def unordered(self, span: Span, stamp: Stamp, with_reads: bool) -> Iterator[Access]:
        """Yield the accesses to some of these bytes that `stamp` does not follow.

        Writes come first, so that a task which works in place is reported as writing.
        """
        for writes in (True, False) if with_reads else (True,):
            for track, its in self._tracks.items():
                if its.latest_tick > (known := stamp.knows_of(track)):
                    for operation, its_span in its.indexed(writes).overlapping(span, known):
                        yield Access(operation, its_span, writes)

    def forget_until(self, stamps: Sequence[Stamp]) -> None:
        """Everything still to run follows one of `stamps`, so nothing can race with what came before them all."""
        kept = 0
        for track, its in list(self._tracks.items()):
            if its.latest_tick > (known := min(stamp.knows_of(track) for stamp in stamps)):
                kept += its.forget_until(known)
            else:
                del self._tracks[track]
        self._added_until_forgetting = _FEW_ACCESSES + 2 * kept
