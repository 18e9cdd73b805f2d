"""Device and pinned memory: one sparse file, which other processes can map too."""

import bisect
import contextlib
import ctypes
import functools
import mmap
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy
import torch

from .address_space import BASE_ADDRESS, Allocation, Region, Window, is_shared, round_up, sparse_file
from .config import ADDRESS_SPACE, WHOLE_SPACE
from .errors import Code, DeviceError, MemoryFault, require
from .rounding import Rounding
from .spans import Span, strided_span
from .undoing import UndoLog

__all__ = ["Layout", "Memory", "TensorView", "round_up"]

POISON_LIMIT = 2 << 20
"""How much of each fresh allocation is filled with 0xFF, a NaN in every floating-point type."""
_FIRST_RESERVED = BASE_ADDRESS + ADDRESS_SPACE
_SPARSE_FROM = 16 << 20
_NEAR_BITS = 21
_KEPT_TENSORS = 4096
_KEPT_RELEASES = 4096


@dataclass(slots=True, eq=False)
class Layout:
    """All that describes a tensor but its address. Like ones are nearly always one object, which hashes quickly."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    steps: tuple[tuple[int, int], ...]
    """This and `size` are those of the tensor's span."""


@functools.lru_cache(maxsize=4096)
def _layout_of(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    span = strided_span(0, dtype.itemsize, shape, strides)
    return Layout(dtype, shape, strides, span.size, span.steps)


@dataclass(slots=True, unsafe_hash=True)
class TensorView:
    """A tensor as a kernel sees it. It keeps no memory alive, and never changes: a frozen one costs more to make."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: Span = field(init=False, repr=False, compare=False)
    layout: Layout = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.layout = layout = _layout_of(self.dtype, self.shape, self.strides)
        self.span = Span(self.address, layout.size, layout.steps)


class Memory:
    def __init__(self, card_bytes: int, perturbed: bool = False) -> None:
        self.card_bytes = card_bytes
        self.poisons = True
        self.rounded = Rounding(perturbed)
        """What a kernel stores, given what it has computed."""
        self.undo_log: UndoLog | None = None
        """While this is set, a kernel that follows pointers keeps in it what it overwrites."""
        self.file = sparse_file(WHOLE_SPACE)
        weakref.finalize(self, self.file.close)
        # A process has room for few whole address spaces, so each reservation gets a window of its own.
        self._window = Window(self.file, BASE_ADDRESS, ADDRESS_SPACE)
        self._allocations = Region(BASE_ADDRESS, _FIRST_RESERVED)
        self._reservations = Region(_FIRST_RESERVED, BASE_ADDRESS + WHOLE_SPACE)
        self._aliases: list[tuple[int, int, int]] = []
        """The address, size and source of each mapping that shows another's bytes, in order."""
        self._lock = threading.RLock()
        self._checked_near: dict[int, Allocation | None] = {}
        """For each stretch of addresses, this has the allocation that was found there last."""
        self._used: dict[int, int] = {}
        self._tensors: dict[tuple[int, Layout], torch.Tensor] = {}
        self.releases: deque[tuple[Span, str]] = deque(maxlen=_KEPT_RELEASES)
        """The latest memory to be taken away, each with how and where, so that a fault can say."""
        self.frees = 0
        """While this stays the same, a span that passed the check would pass it again."""

    def allocate(self, size: int, card: int | None) -> int:
        require(size > 0, "an allocation needs at least one byte")
        with self._lock:
            address = self._allocations.room_for(size)
            self.charge(card, size)
            self._allocations.add(Allocation(address, size, card, size, self._window))
        self.poison(Span(address, size))
        return address

    def reserve(self, size: int, card: int | None, needs_mapping: bool = False) -> int:
        """Take addresses only, and leave it to the caller to charge for pages.

        With `needs_mapping`, only what has been given to `map` may be touched.
        """
        require(size > 0, "a reservation needs at least one byte")
        with self._lock:
            address = self._reservations.room_for(size)
            holes = [(address, address + size)] if needs_mapping else []
            self._reservations.add(Allocation(address, size, card, 0, Window(self.file, address, size), holes))
        return address

    def map(self, span: Span, card: int | None, source: int | None = None) -> None:
        """Put pages behind part of a reservation: fresh ones, or those that are mapped at `source` already."""
        with self._lock:
            reservation = self._reservations.find(span.address)
            if reservation is None:
                raise DeviceError(Code.INVALID_ARGUMENT, f"{span.address:#x} is not a reserved address")
            reservation.fill_hole(span.address, span.size)
            reservation.card = card
            if source is None:
                self.poison(span)
            elif source != span.address:
                reservation.window.show(span.address, span.size, source)
                bisect.insort(self._aliases, (span.address, span.size, source))

    def unmap(self, span: Span, keeps_bytes: bool = False) -> None:
        """With `keeps_bytes`, other mappings still show the pages."""
        with self._lock:
            reservation = self._reservations.find(span.address)
            assert reservation is not None
            if (original := self.original(span)) != span:
                self._aliases.remove((span.address, span.size, original.address))
                reservation.window.show(span.address, span.size, span.address)
            elif not keeps_bytes:
                self.discard(span)
            reservation.make_hole(span.address, span.size)
            self._forget_checks()

    def original(self, span: Span) -> Span:
        """Return the span at the addresses where its pages were first mapped, so that all their users agree."""
        if index := bisect.bisect_left(self._aliases, (span.address + 1,)):
            address, size, source = self._aliases[index - 1]
            if span.address < address + size:
                return span._replace(address=source + span.address - address)
        return span

    def shared_views(self, span: Span) -> list[Span]:
        """Return each range of addresses at which another process may see some of the span's bytes."""
        if not span.size or (allocation := self.find(span.address)) is None:
            return []
        if allocation.address < _FIRST_RESERVED:
            return [span] if allocation.holders > 1 else []
        views = []
        for address, size, source in self._aliases:
            for near in (address, source):
                start, end = max(span.address, near), min(span.address + span.size, near + size)
                if start < end:
                    shown = [source, *(other for other, _, its in self._aliases if its == source)]
                    views += [Span(other + start - near, end - start) for other in shown]
        return list(dict.fromkeys(views))

    def free(self, address: int) -> None:
        with self._lock:
            allocation = self.find(address)
            if allocation is None or allocation.address != address:
                raise DeviceError(Code.INVALID_ARGUMENT, f"{address:#x} is not the start of an allocation")
            if not allocation.holes:  # Pages that were mapped have been dealt with, and others may still show them.
                self.discard(Span(address, allocation.size))
            self._region_of(address).live.remove(allocation)
            self._forget_checks()
            self.charge(allocation.card, -allocation.charged)

    def charge(self, card: int | None, size: int) -> None:
        if card is None:
            return
        with self._lock:
            left = self.available(card)
            require(size <= left, f"card {card} has {left} bytes left, not {size}", Code.OUT_OF_MEMORY)
            self._used[card] = self._used.get(card, 0) + size

    def available(self, card: int) -> int:
        return self.card_bytes - self._used.get(card, 0)

    def find(self, address: int) -> Allocation | None:
        with self._lock:
            return self._region_of(address).find(address)

    def check(self, span: Span) -> Allocation | None:
        address, size, _, _ = span
        if size == 0:
            return None
        found = self._checked_near.get(address >> _NEAR_BITS)
        if found is None or not 0 <= address - found.address < found.size:
            with self._lock:
                found = self._checked_near[address >> _NEAR_BITS] = self.find(address)
        if found is None or address + size > found.address + found.size:
            raise self._fault(span, "are not inside one live allocation")
        if found.holes and found.has_hole_in(address, size):
            raise self._fault(span, "are not mapped")
        return found

    def poison(self, span: Span) -> None:
        if self.poisons:
            self.fill(Span(span.address, min(span.size, POISON_LIMIT)), 0xFF)

    def discard(self, span: Span) -> None:
        """Give the pages back to the operating system."""
        self._window_at(span.address).discard(span.address, span.size)

    def fill(self, span: Span, byte: int) -> None:
        if not self.check(span):
            return
        start, end = span.address, span.address + span.size
        # An engine zeroes a cache that fills most of the card, and the host need not have that much memory.
        if byte == 0 and span.size >= _SPARSE_FROM:
            first_page, end_of_pages = round_up(start, mmap.PAGESIZE), end - end % mmap.PAGESIZE
            if self._window_at(start).discard(first_page, end_of_pages - first_page):
                ctypes.memset(self._local(start), 0, first_page - start)
                start = end_of_pages
        ctypes.memset(self._local(span.address) + start - span.address, byte, end - start)

    def copy(self, target: int, source: Span) -> None:
        if self.check(source) and self.check(Span(target, source.size)):
            ctypes.memmove(self._local(target), self._local(source.address), source.size)

    def read(self, span: Span) -> bytes:
        return ctypes.string_at(self._local(span.address), span.size) if self.check(span) else b""

    def write(self, address: int, data: bytes) -> None:
        if self.check(Span(address, len(data))):
            ctypes.memmove(self._local(address), data, len(data))

    def digest(self, span: Span) -> int:
        """Return a checksum of the bytes, or 0 if they are a program's own or their reservation is gone."""
        if not is_shared(span.address) or (span.address >= _FIRST_RESERVED and self.find(span.address) is None):
            return 0
        return zlib.crc32(numpy.ascontiguousarray(span.as_array(self._local(span.address))).data)

    def tensor(self, view: TensorView) -> torch.Tensor:
        return self.tensor_at(view.address, view.layout)

    def tensor_at(self, address: int, layout: Layout) -> torch.Tensor:
        """Return a CPU tensor over those bytes. Making one costs more than a small kernel, so some are kept."""
        tensor = self._tensors.get((address, layout))
        if tensor is None:
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False):  # One made in that mode could not be written outside it.
                    return self.tensor_at(address, layout)
            if len(self._tensors) >= _KEPT_TENSORS:
                self._tensors.clear()
            tensor = self._tensors[address, layout] = self._new_tensor(address, layout)
        return tensor

    @contextlib.contextmanager
    def logging_to(self, log: UndoLog) -> Iterator[None]:
        self.undo_log = log
        try:
            yield
        finally:
            self.undo_log = None

    def buffer(self, span: Span) -> ctypes.Array[ctypes.c_char]:
        self.check(span)
        window = self._window_at(span.address)
        return (ctypes.c_char * span.size).from_buffer(window.bytes, span.address - window.address)

    def array(self, span: Span) -> numpy.ndarray[tuple[int], numpy.dtype[numpy.uint8]]:
        self.check(span)
        window = self._window_at(span.address)
        return numpy.frombuffer(memoryview(window.bytes), numpy.uint8, span.size, span.address - window.address)

    def view_of(self, tensor: torch.Tensor) -> TensorView | None:
        """Return where a CPU tensor lies in this memory, or None if it is pageable."""
        for window in (self._window, *(each.window for each in self._reservations.live)):
            offset = tensor.data_ptr() - window.start
            if 0 <= offset < window.size and self.find(window.address + offset) is not None:
                return TensorView(window.address + offset, tensor.dtype, tuple(tensor.shape), tensor.stride())
        return None

    def _new_tensor(self, address: int, layout: Layout) -> torch.Tensor:
        if (allocation := self.check(tuple.__new__(Span, (address, layout.size, layout.steps, None)))) is None:
            return torch.empty(layout.shape, dtype=layout.dtype)
        window = allocation.window
        count, offset = layout.size // layout.dtype.itemsize, address - window.address
        flat = torch.frombuffer(window.bytes, dtype=layout.dtype, count=count, offset=offset)
        return flat if layout.strides == (1,) else flat.as_strided(layout.shape, layout.strides)

    def _region_of(self, address: int) -> Region:
        return self._allocations if address < _FIRST_RESERVED else self._reservations

    def _window_at(self, address: int) -> Window:
        if address < _FIRST_RESERVED:
            return self._window
        if (reservation := self.find(address)) is None:
            raise self._fault(Span(address, 1), "are not inside one live allocation")
        return reservation.window

    def _local(self, address: int) -> int:
        return self._window_at(address).local(address)

    def _forget_checks(self) -> None:
        self.frees += 1
        self._checked_near.clear()
        self._tensors.clear()

    def _fault(self, span: Span, state: str) -> MemoryFault:
        reason = f"{span.size} bytes at {span.address:#x} {state}"
        if how := next((how for released, how in reversed(list(self.releases)) if released.overlaps(span)), None):
            reason = f"the memory was {how}: {reason}"
        fault = MemoryFault(Code.INVALID_ARGUMENT, reason)
        fault.span = span
        return fault
