"""Which addresses are taken, and how this process reaches the bytes behind them."""

import bisect
import ctypes
import gc
import mmap
import os
import sys
import tempfile
import weakref
from dataclasses import dataclass, field
from typing import IO

from .config import WHOLE_SPACE
from .errors import Code, DeviceError

BASE_ADDRESS = 0x2000_0000_0000
ALIGNMENT = 2 << 20
_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def is_shared(address: int) -> bool:
    """Tell whether the address is in the machine's memory, and not in a client's own."""
    return BASE_ADDRESS <= address < BASE_ADDRESS + WHOLE_SPACE


def sparse_file(size: int) -> IO[bytes]:
    # Through libc, as conda's builds of Python lack os.memfd_create.
    memfd_create = getattr(_libc, "memfd_create", None)
    descriptor = memfd_create(b"npu-cts-memory", _MFD_CLOEXEC) if memfd_create else -1
    file = os.fdopen(descriptor, "r+b") if descriptor >= 0 else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    return file


class Window:
    """A range of the memory file, mapped into this process until the last tensor over it is gone.

    It goes through libc, as Python's mmap holds a descriptor for each mapping, and cannot map over another.
    """

    def __init__(self, file: IO[bytes], address: int, size: int) -> None:
        self._descriptor = file.fileno()
        self.address = address
        self.size = size
        self.start = self._map(None, size, address)
        if self.start == -1:
            gc.collect()  # The windows of dead machines may be waiting for the collector.
            self.start = self._map(None, size, address)
        if self.start == -1:
            raise OSError(ctypes.get_errno(), f"cannot map {size} bytes of device memory (is ulimit -v set?)")
        self.bytes = (ctypes.c_char * size).from_address(self.start)
        weakref.finalize(self.bytes, _libc.munmap, self.start, size).atexit = False
        if sys.platform == "linux":
            _libc.madvise(self.start, size, mmap.MADV_DONTDUMP)

    def local(self, address: int) -> int:
        return self.start + address - self.address

    def show(self, address: int, size: int, source: int) -> None:
        """Make these addresses show the bytes of those at `source`."""
        self._map(self.local(address), size, source)

    def discard(self, address: int, size: int) -> bool:
        """Give the pages back to the operating system, and tell whether it took them. They then read as zeros."""
        return sys.platform == "linux" and not _libc.madvise(self.local(address), size, mmap.MADV_REMOVE)

    def _map(self, at: int | None, size: int, address: int) -> int:
        flags = mmap.MAP_SHARED | (_MAP_FIXED if at else 0)
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        return int(_libc.mmap(at, size, protection, flags, self._descriptor, address - BASE_ADDRESS))


@dataclass(eq=False)
class Allocation:
    address: int
    size: int
    card: int | None
    """This is None for pinned host memory."""
    charged: int
    """The bytes counted against the card. A reservation has none of its own."""
    window: Window
    holes: list[tuple[int, int]] = field(default_factory=list)
    """The start and end of each range that has no pages behind it, in order."""
    holders: int = 1
    """How many processes have it open. It lasts until the last lets go."""

    def has_hole_in(self, address: int, size: int) -> bool:
        index = bisect.bisect_left(self.holes, (address + size,))
        return index > 0 and self.holes[index - 1][1] > address

    def fill_hole(self, address: int, size: int) -> None:
        index = bisect.bisect_left(self.holes, (address + 1,)) - 1
        if index < 0 or self.holes[index][1] < address + size:
            raise DeviceError(Code.INVALID_ARGUMENT, f"{size} bytes cannot be mapped at {address:#x}")
        start, end = self.holes[index]
        self.holes[index : index + 1] = [
            each for each in ((start, address), (address + size, end)) if each[0] < each[1]
        ]

    def make_hole(self, address: int, size: int) -> None:
        start, end = address, address + size
        first = last = bisect.bisect_left(self.holes, (address,))
        if first > 0 and self.holes[first - 1][1] == start:
            first -= 1
            start = self.holes[first][0]
        if last < len(self.holes) and self.holes[last][0] == end:
            end = self.holes[last][1]
            last += 1
        self.holes[first:last] = [(start, end)]


class Region:
    """A region hands out the addresses of one range. Each is reused as late as can be, so a use after free fails."""

    def __init__(self, start: int, end: int) -> None:
        self.live: list[Allocation] = []
        self._start = self._cursor = start
        self._end = end

    def find(self, address: int) -> Allocation | None:
        index = bisect.bisect_right(self.live, address, key=lambda each: each.address) - 1
        if index >= 0 and address < self.live[index].address + self.live[index].size:
            return self.live[index]
        return None

    def room_for(self, size: int) -> int:
        address = self._gap(self._cursor, size) or self._gap(self._start, size)
        if address is None:
            raise DeviceError(Code.OUT_OF_MEMORY, f"no {size} contiguous bytes of address space are left")
        return address

    def add(self, allocation: Allocation) -> None:
        bisect.insort(self.live, allocation, key=lambda each: each.address)
        self._cursor = allocation.address + allocation.size

    def _gap(self, start: int, size: int) -> int | None:
        address = round_up(start, ALIGNMENT)
        first = max(bisect.bisect_right(self.live, address, key=lambda each: each.address) - 1, 0)
        for taken in self.live[first:]:
            if address + size <= taken.address:
                break
            address = max(address, round_up(taken.address + taken.size, ALIGNMENT))
        return address if address + size <= self._end else None


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
