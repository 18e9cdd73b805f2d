"""The bytes that a task touches, exactly: two views that interleave do not overlap."""

import functools
import itertools
import math
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy

Offsets = numpy.ndarray[Any, numpy.dtype[numpy.int64]]
_FEW_PIECES = 64


@functools.total_ordering
class Picks:
    """The many pieces of a tensor that an index picks. They are sorted only if another access comes near them."""

    _numbers = itertools.count()

    def __init__(self, offsets: Offsets, piece: "Span") -> None:
        self.offsets = offsets
        self.piece = piece
        self._number = next(self._numbers)

    def __lt__(self, other: "Picks | None") -> bool:
        return other is not None and self._number < other._number

    @functools.cached_property
    def runs(self) -> tuple[Offsets, Offsets]:
        starts, ends = self.piece.runs()
        return _joined(numpy.add.outer(self.offsets, starts).ravel(), int(ends[0] - starts[0]))


class Span(NamedTuple):
    address: int
    size: int
    """From its first byte to its last."""
    steps: tuple[tuple[int, int], ...] = ()
    """A count and a stride in bytes for each dimension, if it has holes."""
    picks: Picks | None = None

    def overlaps(self, other: "Span") -> bool:
        if max(self.address, other.address) >= min(self.address + self.size, other.address + other.size):
            return False
        if self.picks or other.picks:
            (starts, ends), (its_starts, its_ends) = self.runs(), other.runs()
            following = numpy.searchsorted(its_ends, starts, side="right")
            return bool((numpy.append(its_starts, ends[-1])[following] < ends).any())
        if not (self.steps or other.steps):
            return True
        return _share_a_byte(self._replace(address=0), other._replace(address=other.address - self.address))

    @property
    def run_count(self) -> int:
        """At most this many runs of bytes make it up."""
        if self.picks:
            return len(self.picks.runs[0])
        return math.prod(count for count, _ in self.steps[:-1])

    def runs(self) -> tuple[Offsets, Offsets]:
        """Return the starts and the ends of its runs of bytes, in order."""
        if self.picks:
            starts, ends = self.picks.runs
            return starts + self.address, ends + self.address
        starts = numpy.array([self.address])
        for count, stride in self.steps[:-1]:
            starts = numpy.add.outer(starts, numpy.arange(count) * stride).ravel()
        return _joined(starts, self.steps[-1][0]) if self.steps else (starts, starts + self.size)

    def view_in(self, cells: numpy.ndarray[Any, Any]) -> numpy.ndarray[Any, Any]:
        """Return its own among cells that stand for each byte from its first to its last. Picks are not looked at."""
        shape, strides = zip(*(self.steps or [(self.size, 1)]), strict=True)
        return numpy.lib.stride_tricks.as_strided(cells, shape, strides)

    def as_array(self, address: int) -> numpy.ndarray[Any, Any]:
        """Its bytes, if the first were at this address of our own."""
        shape, strides = zip(*(self.steps or [(self.size, 1)]), strict=True)
        layout = {"version": 3, "typestr": "|u1", "data": (address, True), "shape": shape, "strides": strides}
        return numpy.asarray(SimpleNamespace(__array_interface__=layout))


def strided_span(address: int, item_bytes: int, shape: Iterable[int], strides: Iterable[int]) -> Span:
    return Span(address, *_size_and_steps(item_bytes, tuple(shape), tuple(strides)))


def repeated(piece: Span, offsets: Offsets) -> list[Span]:
    """Return spans that cover the piece at each of these distances from where it is."""
    if not (piece.size and offsets.size):
        return []
    if offsets.size > _FEW_PIECES:
        first, last = int(offsets.min()), int(offsets.max())
        picks = Picks(offsets.ravel() - first, piece._replace(address=0))
        return [Span(piece.address + first, last - first + piece.size, (), picks)]
    spans: list[Span] = []
    for offset in sorted(set(offsets.ravel().tolist())):
        address = piece.address + offset
        if spans and not piece.steps and spans[-1].address + spans[-1].size == address:
            spans[-1] = Span(spans[-1].address, spans[-1].size + piece.size)
        else:
            spans.append(Span(address, piece.size, piece.steps))
    return spans


def _joined(starts: Offsets, length: int) -> tuple[Offsets, Offsets]:
    starts = numpy.sort(starts)
    gaps = numpy.flatnonzero(numpy.diff(starts) > length)
    return starts[numpy.append(0, gaps + 1)], starts[numpy.append(gaps, -1)] + length


@functools.lru_cache(maxsize=4096)
def _size_and_steps(
    item_bytes: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, tuple[tuple[int, int], ...]]:
    run = size = item_bytes
    outer: list[tuple[int, int]] = []
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if count == 0:
            return 0, ()
        reach = (count - 1) * stride * item_bytes
        size += reach
        if not outer and stride * item_bytes <= run:
            run += reach
        elif reach:
            outer.append((count, stride * item_bytes))
    return size, (*reversed(outer), (run, 1)) if outer else ()


@functools.lru_cache(maxsize=4096)
def _share_a_byte(first: Span, second: Span) -> bool:
    # numpy only computes with the addresses, so any will do that keep both above zero.
    base = second.size + 1
    return bool(numpy.shares_memory(first.as_array(base), second.as_array(base + second.address)))
