"""Device and pinned memory: one sparse file, which other processes can map too."""

import bisect
import contextlib
import ctypes
import gc
import mmap
import os
import sys
import tempfile
import threading
import weakref
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import IO

import numpy
import torch

from .config import ADDRESS_SPACE
from .errors import Code, DeviceError, require
from .kernels.rounding import Rounding
from .spans import Span, strided_span

BASE_ADDRESS = 0x2000_0000_0000
# Expandable segments reserve more than a whole card for each stream and pool.
ALIGNMENT = 2 << 20
POISON_LIMIT = 2 << 20
"""How much of each fresh allocation is filled with 0xFF, a NaN in every floating-point type."""
_MFD_CLOEXEC = 1
_KEPT_TENSORS = 4096


@dataclass(frozen=True)
class TensorView:
    """A tensor as a kernel sees it. It keeps no memory alive."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @cached_property
    def span(self) -> Span:
        return strided_span(self.address, self.dtype.itemsize, self.shape, self.strides)


@dataclass
class Allocation:
    address: int
    size: int
    card: int | None
    """None for pinned host memory."""
    charged: int
    """The bytes counted against the card. A reservation has none of its own."""


def _sparse_file() -> IO[bytes]:
    # Through libc, as conda's builds of Python lack os.memfd_create.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = memfd_create(b"npu-cts-memory", _MFD_CLOEXEC) if memfd_create else -1
    return os.fdopen(descriptor, "r+b") if descriptor >= 0 else tempfile.TemporaryFile()


def _map(file: IO[bytes]) -> mmap.mmap:
    try:
        return mmap.mmap(file.fileno(), ADDRESS_SPACE)
    except OSError:
        # A process has room for about thirty of these, and dead ones may be waiting for the collector.
        gc.collect()
        return mmap.mmap(file.fileno(), ADDRESS_SPACE)


class Memory:
    def __init__(self, card_bytes: int, perturbed: bool = False) -> None:
        self.card_bytes = card_bytes
        self.rounded = Rounding(perturbed)
        """What a kernel stores, given what it has computed."""
        self.file = _sparse_file()
        self.file.truncate(ADDRESS_SPACE)
        weakref.finalize(self, self.file.close)
        self._bytes = _map(self.file)
        if sys.platform == "linux":
            self._bytes.madvise(mmap.MADV_DONTDUMP)
        self._mapped_at = ctypes.addressof(ctypes.c_char.from_buffer(self._bytes))
        self._lock = threading.RLock()
        self._live: list[Allocation] = []
        self._used: dict[int, int] = {}
        self._cursor = BASE_ADDRESS
        self._tensors: dict[TensorView, torch.Tensor] = {}
        self.frees = 0
        """While this stays the same, a span that passed the check would pass it again."""

    def allocate(self, size: int, card: int | None) -> int:
        with self._lock:
            self.charge(card, size)
            try:
                address = self._place(size, card, charged=size)
            except DeviceError:
                self.charge(card, -size)
                raise
        self.poison(Span(address, size))
        return address

    def reserve(self, size: int, card: int | None) -> int:
        """Take addresses only. The caller charges for the pages that it maps there."""
        with self._lock:
            return self._place(size, card, charged=0)

    def free(self, address: int) -> None:
        with self._lock:
            allocation = self.find(address)
            if allocation is None or allocation.address != address:
                raise DeviceError(Code.INVALID_ARGUMENT, f"{address:#x} is not the start of an allocation")
            self._live.remove(allocation)
            self.frees += 1
            self._tensors.clear()
            self.charge(allocation.card, -allocation.charged)
            self.discard(Span(address, allocation.size))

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
            index = bisect.bisect_right(self._live, address, key=lambda each: each.address) - 1
            if index >= 0 and address < self._live[index].address + self._live[index].size:
                return self._live[index]
            return None

    def check(self, span: Span) -> Allocation | None:
        if span.size == 0:
            return None
        found = self.find(span.address)
        if found is None or span.address + span.size > found.address + found.size:
            reason = f"{span.size} bytes at {span.address:#x} are not inside one live allocation"
            raise DeviceError(Code.INVALID_ARGUMENT, reason)
        return found

    def poison(self, span: Span) -> None:
        self.fill(Span(span.address, min(span.size, POISON_LIMIT)), 0xFF)

    def discard(self, span: Span) -> None:
        """Give the pages back to the operating system."""
        if sys.platform == "linux":
            self._bytes.madvise(mmap.MADV_REMOVE, span.address - BASE_ADDRESS, span.size)

    def fill(self, span: Span, byte: int) -> None:
        self.check(span)
        ctypes.memset(self._local(span.address), byte, span.size)

    def copy(self, target: int, source: Span) -> None:
        self.check(source)
        self.check(Span(target, source.size))
        ctypes.memmove(self._local(target), self._local(source.address), source.size)

    def read(self, span: Span) -> bytes:
        self.check(span)
        return ctypes.string_at(self._local(span.address), span.size)

    def write(self, address: int, data: bytes) -> None:
        self.check(Span(address, len(data)))
        ctypes.memmove(self._local(address), data, len(data))

    def digest(self, span: Span) -> int:
        """Freed memory stays mapped, so this needs no check."""
        return zlib.crc32(numpy.ascontiguousarray(span.as_array(self._local(span.address))).data)

    def tensor(self, view: TensorView) -> torch.Tensor:
        """A CPU tensor over the bytes of `view`. Making one costs more than a small kernel, so some are kept."""
        tensor = self._tensors.get(view)
        if tensor is None:
            if len(self._tensors) >= _KEPT_TENSORS:
                self._tensors.clear()
            # One made in inference mode could not be written outside it.
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                tensor = self._tensors[view] = self._new_tensor(view)
        return tensor

    def buffer(self, span: Span) -> ctypes.Array[ctypes.c_char]:
        self.check(span)
        return (ctypes.c_char * span.size).from_buffer(self._bytes, span.address - BASE_ADDRESS)

    def view_of(self, tensor: torch.Tensor) -> TensorView | None:
        """Where a CPU tensor lies in this memory, or None if it is pageable."""
        address = tensor.data_ptr() - self._mapped_at + BASE_ADDRESS
        if self.find(address) is None:
            return None
        return TensorView(address, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def _new_tensor(self, view: TensorView) -> torch.Tensor:
        span = view.span
        if span.size == 0:
            return torch.empty(view.shape, dtype=view.dtype)
        self.check(span)
        count, offset = span.size // view.dtype.itemsize, span.address - BASE_ADDRESS
        flat = torch.frombuffer(self._bytes, dtype=view.dtype, count=count, offset=offset)
        return flat.as_strided(view.shape, view.strides)

    def _local(self, address: int) -> int:
        return self._mapped_at + address - BASE_ADDRESS

    def _place(self, size: int, card: int | None, charged: int) -> int:
        require(size > 0, "an allocation needs at least one byte")
        # Addresses are reused as late as possible, so that a use after free is an error.
        address = self._gap(self._cursor, size) or self._gap(BASE_ADDRESS, size)
        if address is None:
            raise DeviceError(Code.OUT_OF_MEMORY, f"no {size} contiguous bytes of address space are left")
        bisect.insort(self._live, Allocation(address, size, card, charged), key=lambda each: each.address)
        self._cursor = address + size
        return address

    def _gap(self, start: int, size: int) -> int | None:
        address = round_up(start, ALIGNMENT)
        first = max(bisect.bisect_right(self._live, address, key=lambda each: each.address) - 1, 0)
        for taken in self._live[first:]:
            if address + size <= taken.address:
                break
            address = max(address, round_up(taken.address + taken.size, ALIGNMENT))
        return address if address + size <= BASE_ADDRESS + ADDRESS_SPACE else None


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
