"""Allocation, mapping and registration."""

import struct

from ...device.address_space import ALIGNMENT, is_shared
from ...device.errors import Code, require
from ...device.holdings import PagesHandle
from ...device.spans import Span
from ...device.stacks import series_of
from ..caller import Caller, serves

_ON_HOST, _ON_DEVICE, _UNREGISTERED = range(3)
_MAPPED, _PINNED, _FOR_IO_OR_READING = 0x2, 0x10000000, 0x4 | 0x8
"""The flags of a registration."""
_HOST_PAGE = 4096
_PAGE_PROPERTIES = struct.Struct("8xiIi")
"""From an aclrtPhysicalMemProp: the kind of page, and the id and the type of its location."""
_GRANULARITY = {4: 2 << 20, 5: 2 << 20, 10: 1 << 30}
"""For ACL_HBM_MEM_HUGE, ACL_HBM_MEM_NORMAL and ACL_HBM_MEM_HUGE1G. CANN answers for no other kind of page."""


@serves("aclrtGetMemInfo")
def memory_info(caller: Caller) -> tuple[int, int]:
    return caller.memory.available(caller.card), caller.memory.card_bytes


@serves("aclrtMalloc", "aclrtMallocAlign32")
def allocate(caller: Caller, size: int) -> int:
    return caller.host.holdings.allocate(size, caller.card)


@serves("aclrtMallocHost", "aclrtMallocHostWithCfg")
def allocate_pinned(caller: Caller, size: int) -> int:
    return caller.host.holdings.allocate(size, None)


@serves("aclrtReserveMemAddress")
def reserve(caller: Caller, size: int, flags: int) -> int:
    require(flags in (0, 1), f"the flags must be 0 or 1, and are {flags:#x}", Code.INVALID_PARAMETER)
    return caller.host.holdings.reserve(size)


@serves("aclrtFree", "aclrtFreeHost", "aclrtReleaseMemAddress")
def free(caller: Caller, address: int) -> None:
    caller.host.holdings.free(address)


@serves("aclrtPointerGetAttributes")
def locate(caller: Caller, address: int) -> bytes:
    require(address, "the pointer is null", Code.INVALID_PARAMETER)
    found = caller.memory.find(address)
    if found is None or found.card is None:
        device, place = 0, _ON_HOST if found or caller.host.holdings.is_registered(Span(address, 1)) else _UNREGISTERED
    else:
        device, place = (
            caller.host.cards.index(found.card) if found.card in caller.host.cards else caller.device,
            _ON_DEVICE,
        )
    return struct.pack("IiI16x", device, place, ALIGNMENT)


@serves("aclrtMemGetAllocationGranularity")
def granularity(caller: Caller, properties: int) -> int:
    kind, _, _ = _PAGE_PROPERTIES.unpack(caller.wire.read(properties, _PAGE_PROPERTIES.size))
    require(kind in _GRANULARITY, f"memory attribute {kind} is not one of HBM's", Code.INVALID_PARAMETER)
    return _GRANULARITY[kind]


@serves("aclrtMallocPhysical")
def allocate_pages(caller: Caller, size: int, properties: int, flags: int) -> PagesHandle:
    require(flags == 0, f"the flags must be 0, and are {flags:#x}", Code.INVALID_PARAMETER)
    _, device, place = _PAGE_PROPERTIES.unpack(caller.wire.read(properties, _PAGE_PROPERTIES.size))
    return caller.host.holdings.allocate_pages(size, caller.host.card(device) if place == _ON_DEVICE else None)


@serves("aclrtFreePhysical")
def free_pages(caller: Caller, handle: PagesHandle) -> None:
    caller.process.handles.forget(handle)
    caller.host.holdings.drop(handle)


@serves("aclrtMapMem")
def map_pages(caller: Caller, address: int, size: int, handle: PagesHandle, flags: int) -> None:
    require(flags == 0, f"the flags must be 0, and are {flags:#x}", Code.INVALID_PARAMETER)
    caller.host.holdings.map(Span(address, size), handle.pages)


@serves("aclrtUnmapMem")
def unmap_pages(caller: Caller, address: int) -> None:
    caller.host.holdings.unmap(address)


@serves("npu_cts_host_touched")
def touched_by_host(caller: Caller, address: int, size: int, writes: bool) -> None:
    caller.host.declarations.access(address, writes, size)


@serves("aclrtHostRegisterV2")
def register(caller: Caller, address: int, size: int, flags: int) -> None:
    is_recent = series_of(caller.host.machine.config.cann) >= (9, 0)
    known = _MAPPED | _PINNED | (_FOR_IO_OR_READING if is_recent else 0)
    require(flags and not flags & ~known, f"the flags must be some of {known:#x}, and are {flags:#x}")
    require(address % _HOST_PAGE == 0, f"{address:#x} is not aligned to a page of {_HOST_PAGE} bytes")
    caller.host.holdings.register(Span(address, size))


@serves("aclrtHostRegister")
def register_and_map(caller: Caller, address: int, size: int, kind: int) -> int:
    """Return the address at which kernels find the memory."""
    require(is_shared(address), "a device address for pageable memory is not emulated", Code.NOT_MODELLED)
    require(kind == 0, f"a registration of type {kind} is not emulated", Code.NOT_MODELLED)
    register(caller, address, size, _MAPPED)
    return address


@serves("aclrtHostUnregister")
def unregister(caller: Caller, address: int) -> None:
    caller.host.holdings.unregister(address)


def may_be_on_device(caller: Caller, address: int) -> bool:
    """Pinned memory that is registered has a device address too, and here that is the same number."""
    found = caller.memory.find(address)
    return found is not None and (found.card is not None or caller.host.holdings.is_registered(Span(address, 1)))
