"""Which bytes nothing has written, or hold something that was computed from such bytes. All others cost nothing."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy

from ..device.spans import Span
from .unwritten_mistakes import Source

Bytes = numpy.ndarray[Any, numpy.dtype[numpy.uint8]]
Mask = numpy.ndarray[Any, numpy.dtype[numpy.bool_]]
SOUND, UNWRITTEN, COMPUTED = range(3)
_FEW_RUNS, _BYTES_WORTH_A_RUN = 8, 8192


@dataclass(slots=True)
class Stretch:
    """Stretches share their arrays, so none is ever changed in place."""

    start: int
    end: int
    source: Source
    states: Bytes | None = None
    """The state of each byte. With none, all are UNWRITTEN."""
    worlds: Bytes | None = None
    """For each of the other contents that the unwritten bytes could have had, what the COMPUTED ones would hold."""

    def part(self, start: int, end: int) -> "Stretch":
        start, end = max(start, self.start), min(end, self.end)
        chosen = slice(start - self.start, end - self.start)
        states = None if self.states is None else self.states[chosen]
        return Stretch(start, end, self.source, states, None if self.worlds is None else self.worlds[:, chosen])

    def only_where(self, mask: Mask) -> "Stretch":
        return replace(self, states=mask.view(numpy.uint8) if self.states is None else self.states * mask)

    @property
    def is_sound(self) -> bool:
        return self.states is not None and not self.states.any()


class Shadow:
    def __init__(self) -> None:
        self._stretches: list[Stretch] = []
        self._ends: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._ends)

    def touches(self, span: Span) -> bool:
        """Tell whether a stretch lies between the span's first byte and its last."""
        index = bisect.bisect_right(self._ends, span.address)
        return index < len(self._ends) and self._stretches[index].start < span.address + span.size

    def touched_among(self, spans: Sequence[Span]) -> list[Span]:
        """Return those of the spans that `touches` holds for. Every task asks, so this saves a call for each."""
        ends, stretches, touched = self._ends, self._stretches, []
        for span in spans:
            index = bisect.bisect_right(ends, span[0])
            if index < len(ends) and stretches[index].start < span[0] + span[1]:
                touched.append(span)
        return touched

    def within(self, span: Span) -> Iterator[Stretch]:
        """Yield the parts of stretches that have doubtful bytes of the span."""
        for piece in pieces_of(span):
            start, end = piece.address, piece.address + piece.size
            first, last = self._range(start, end)
            mask = mask_of(piece) if first < last else None
            for stretch in self._stretches[first:last]:
                part = stretch.part(start, end)
                part = part if mask is None else part.only_where(mask[part.start - start : part.end - start])
                if not part.is_sound:
                    yield part

    def replace(self, start: int, end: int, stretches: Sequence[Stretch] = ()) -> None:
        """Make the range sound but for these stretches, which lie in it in order."""
        # Each time that a block is used again, its one stretch is replaced by another with the same end.
        first = bisect.bisect_right(self._ends, start)
        ends_alike = len(stretches) == 1 and first < len(self._ends) and self._ends[first] == end == stretches[0].end
        if ends_alike and self._stretches[first].start >= start:
            self._stretches[first] = stretches[0]
            return
        first, last = self._range(start, end)
        new = list(stretches)
        if first < last:
            if (head := self._stretches[first]).start < start:
                new.insert(0, head.part(head.start, start))
            if (tail := self._stretches[last - 1]).end > end:
                new.append(tail.part(end, tail.end))
        self._stretches[first:last] = new
        self._ends[first:last] = [stretch.end for stretch in new]

    def make_sound(self, span: Span) -> None:
        for piece in pieces_of(span):
            self.paint(piece, None)

    def forget_computed(self) -> None:
        """Take every computed byte for sound, and keep only those that nothing wrote."""
        kept = (
            stretch
            if stretch.states is None or stretch.worlds is None
            else replace(stretch.only_where(stretch.states == UNWRITTEN), worlds=None)
            for stretch in self._stretches
        )
        self._stretches = [stretch for stretch in kept if not stretch.is_sound]
        self._ends = [stretch.end for stretch in self._stretches]

    def paint(self, piece: Span, new: Stretch | None) -> None:
        """Make the piece's own bytes sound but for `new`, which covers its whole range if the piece has holes."""
        start, end = piece.address, piece.address + piece.size
        if not (piece.steps or piece.picks) or not self.touches(piece):
            return self.replace(start, end, [new] if new else ())
        holes = ~numpy.asarray(mask_of(piece))
        kept = [
            (part := stretch.part(start, end)).only_where(holes[part.start - start : part.end - start])
            for stretch in self._stretches[slice(*self._range(start, end))]
        ]
        kept = [stretch for stretch in kept if not stretch.is_sound]
        self.replace(start, end, [_laid_over(new, kept)] if new else kept)

    def _range(self, start: int, end: int) -> tuple[int, int]:
        first, last = bisect.bisect_right(self._ends, start), bisect.bisect_left(self._ends, end)
        return first, max(first, last + (last < len(self._ends) and self._stretches[last].start < end))


def pieces_of(span: Span) -> Sequence[Span]:
    """Cut a span into its runs, unless a mask over its whole range costs less."""
    if not (span.steps or span.picks):
        return (span,) if span.size else ()
    if span.run_count > max(_FEW_RUNS, span.size // _BYTES_WORTH_A_RUN):
        return (span,)
    starts, ends = span.runs()
    return list(map(Span, starts.tolist(), (ends - starts).tolist()))


def mask_of(piece: Span) -> Mask | None:
    """Return which bytes of its range are its own, or None if all are."""
    if piece.picks:
        edges = numpy.zeros(piece.size + 1, numpy.int8)
        edges[piece.picks.runs[0]], edges[piece.picks.runs[1]] = 1, -1
        return edges[:-1].cumsum(dtype=numpy.int8).view(bool)
    if not piece.steps:
        return None
    mask = numpy.zeros(piece.size, bool)
    piece.view_in(mask)[...] = True
    return mask


def _laid_over(new: Stretch, others: Sequence[Stretch]) -> Stretch:
    """The others have their doubtful bytes where `new` is sound."""
    assert new.states is not None
    states, worlds = new.states.copy(), None if new.worlds is None else new.worlds.copy()
    for other in others:
        assert other.states is not None
        chosen = slice(other.start - new.start, other.end - new.start)
        states[chosen] += other.states
        if other.worlds is not None:
            worlds = numpy.zeros((len(other.worlds), len(states)), numpy.uint8) if worlds is None else worlds
            numpy.copyto(worlds[:, chosen], other.worlds, where=other.states == COMPUTED)
    return Stretch(new.start, new.end, new.source, states, worlds)
