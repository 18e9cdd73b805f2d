"""Allocation, mapping and registration."""

import struct

from npu_cts.reference.device.address_space import ALIGNMENT, BASE_ADDRESS
from npu_cts.reference.device.config import WHOLE_SPACE
from npu_cts.reference.device.errors import Code, require
from npu_cts.reference.device.spans import Span

from ..clients import Caller, Pages, PagesHandle, serves

_ON_HOST, _ON_DEVICE, _UNREGISTERED = range(3)
_PAGE_PROPERTIES = struct.Struct("8xiIi")
"""From an aclrtPhysicalMemProp: the kind of page, and the id and the type of its location."""
_GRANULARITY = {4: 2 << 20, 5: 2 << 20, 10: 1 << 30}
"""For ACL_HBM_MEM_HUGE, ACL_HBM_MEM_NORMAL and ACL_HBM_MEM_HUGE1G. CANN answers for no other kind of page."""


@serves("aclrtGetMemInfo")
def memory_info(caller: Caller) -> tuple[int, int]:
    return caller.memory.available(caller.card), caller.memory.card_bytes


@serves("aclrtMalloc", "aclrtMallocAlign32")
def allocate(caller: Caller, size: int) -> int:
    return _owned(caller, caller.memory.allocate(size, caller.card))


@serves("aclrtMallocHost", "aclrtMallocHostWithCfg")
def allocate_pinned(caller: Caller, size: int) -> int:
    return _owned(caller, caller.memory.allocate(size, None))


@serves("aclrtReserveMemAddress")
def reserve(caller: Caller, size: int) -> int:
    # Whether it is device or host memory is settled by the first pages mapped there.
    return _owned(caller, caller.memory.reserve(size, None, needs_mapping=True))


def _owned(caller: Caller, address: int) -> int:
    caller.process.allocations.add(address)
    return address


@serves("aclrtFree", "aclrtFreeHost", "aclrtReleaseMemAddress")
def free(caller: Caller, address: int) -> None:
    require(address in caller.process.allocations, f"{address:#x} is not an allocation of this process")
    with caller.host.machine.lock:
        allocation = caller.memory.find(address)
        if allocation and allocation.holders == 1 and allocation.charged:
            caller.host.releasing(Span(address, allocation.size), unmaps=False)
        caller.process.allocations.remove(address)
        caller.process.let_go(address)


@serves("aclrtPointerGetAttributes")
def locate(caller: Caller, address: int) -> bytes:
    require(address, "the pointer is null", Code.INVALID_PARAMETER)
    found = caller.memory.find(address)
    if found is None or found.card is None:
        device, place = 0, _ON_HOST if found or caller.process.is_registered(Span(address, 1)) else _UNREGISTERED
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
def allocate_pages(caller: Caller, size: int, properties: int) -> PagesHandle:
    _, device, place = _PAGE_PROPERTIES.unpack(caller.wire.read(properties, _PAGE_PROPERTIES.size))
    pages = Pages(size, caller.host.card(device) if place == _ON_DEVICE else None)
    caller.memory.charge(pages.card, size)
    return caller.process.hold(pages)


@serves("aclrtFreePhysical")
def free_pages(caller: Caller, handle: PagesHandle) -> None:
    caller.process.handles.forget(handle)
    with caller.host.machine.lock:
        caller.process.drop(handle)


@serves("aclrtMapMem")
def map_pages(caller: Caller, address: int, size: int, handle: PagesHandle) -> None:
    pages, reservation = handle.pages, caller.memory.find(address)
    is_own = reservation is not None and reservation.address in caller.process.allocations
    require(is_own and size == pages.size, f"{size} bytes cannot be mapped at {address:#x}")
    with caller.host.machine.lock:
        is_modelled = pages.card is not None or pages.home in (None, address)
        require(is_modelled, "pinned pages at two addresses are not emulated", Code.NOT_MODELLED)
        caller.memory.map(Span(address, size), pages.card, pages.home)
        caller.process.mappings[address] = pages
        pages.home, pages.mappings = pages.home or address, pages.mappings + 1


@serves("aclrtUnmapMem")
def unmap_pages(caller: Caller, address: int) -> None:
    """It does not wait for the tasks that use the memory, and those that are still queued will fail."""
    require(address in caller.process.mappings, f"nothing is mapped at {address:#x}")
    with caller.host.machine.lock:
        pages = caller.process.mappings[address]
        caller.host.releasing(Span(address, pages.size), unmaps=True, is_last=pages.mappings == 1)
        caller.process.unmap(address)


@serves("npu_cts_host_touched")
def touched_by_host(caller: Caller, address: int, writes: bool) -> None:
    caller.host.trapped(address, writes)


@serves("aclrtHostRegisterV2")
def register(caller: Caller, address: int, size: int) -> None:
    require(address and size, "a registration needs an address and some bytes")
    found, span = caller.memory.find(address), Span(address, size)
    require(found is None or found.card is None, f"{address:#x} is device memory")
    is_new = not any(map(span.overlaps, caller.process.registered.values()))
    require(is_new, f"{size} bytes at {address:#x} overlap registered memory", Code.ALREADY_REGISTERED)
    caller.process.registered[address] = span


@serves("aclrtHostRegister")
def register_and_map(caller: Caller, address: int, size: int) -> int:
    """Return the address at which kernels find the memory."""
    require(is_shared(address), "a device address for pageable memory is not emulated", Code.NOT_MODELLED)
    register(caller, address, size)
    return address


@serves("aclrtHostUnregister")
def unregister(caller: Caller, address: int) -> None:
    require(caller.process.registered.pop(address, None), f"{address:#x} is not registered", Code.NOT_REGISTERED)


def is_shared(address: int) -> bool:
    """Tell whether the address is in the machine's memory, and not in the client's own."""
    return BASE_ADDRESS <= address < BASE_ADDRESS + WHOLE_SPACE
