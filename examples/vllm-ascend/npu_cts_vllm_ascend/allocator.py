"""The allocator of sleep mode. Its addresses stay reserved while their pages are given back to the card."""

import ctypes
import importlib.util
import struct
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p

Allocation = tuple[int, int, int, int]
"""It holds the device, the size, the address, and a number that vLLM-Ascend only hands back."""
_HUGE_PAGES, _ON_DEVICE, _SMALLEST_GRANULE = 4, 1, 0

_cann = ctypes.CDLL("libascendcl.so")
_hooks = ctypes.CDLL(importlib.util.find_spec(f"{__package__}.vllm_ascend_C_hooks").origin)
_pages_at: dict[int, c_void_p] = {}
_callbacks: list[object] = []
"""C holds only their addresses, so they must be kept alive here."""


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_cann, function)(*arguments):
        raise RuntimeError(f"{function} failed with error code {status}")


def _properties(device: int) -> bytes:
    """Return an aclrtPhysicalMemProp."""
    return struct.pack("iiiIiQ", 0, 0, _HUGE_PAGES, device, _ON_DEVICE, 0)


def python_create_and_map(device: int, size: int, address: int, number: int) -> None:
    pages = _pages_at[address] = c_void_p()
    _call("aclrtMallocPhysical", byref(pages), c_size_t(size), _properties(device), c_size_t(0))
    _call("aclrtMapMem", c_void_p(address), c_size_t(size), c_size_t(0), pages, c_size_t(0))


def python_unmap_and_release(device: int, size: int, address: int, number: int) -> None:
    """Like the original, it waits for no stream."""
    _call("aclrtUnmapMem", c_void_p(address))
    _call("aclrtFreePhysical", _pages_at.pop(address))


def init_module(on_allocation: Callable[[Allocation], None], on_release: Callable[[int], Allocation]) -> None:
    @ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int)
    def allocate(size: int, device: int) -> int:
        granule, address = c_size_t(), c_void_p()
        _call("aclrtMemGetAllocationGranularity", _properties(device), _SMALLEST_GRANULE, byref(granule))
        size += -size % granule.value
        _call("aclrtReserveMemAddress", byref(address), c_size_t(size), c_size_t(0), None, c_size_t(0))
        on_allocation(allocation := (device, size, address.value, 0))
        python_create_and_map(*allocation)
        return address.value

    @ctypes.CFUNCTYPE(None, c_void_p)
    def release(address: int) -> None:
        python_unmap_and_release(*on_release(address))
        _call("aclrtReleaseMemAddress", c_void_p(address))

    for name, callback in (("allocate", allocate), ("release", release)):
        _callbacks.append(callback)
        c_void_p.in_dll(_hooks, name).value = ctypes.cast(callback, c_void_p).value
