"""Allocation, mapping, copies and fills."""

import struct

from npu_cts.reference.device.address_space import ALIGNMENT, BASE_ADDRESS
from npu_cts.reference.device.config import WHOLE_SPACE
from npu_cts.reference.device.errors import Code, require
from npu_cts.reference.device.kernels import kernels
from npu_cts.reference.device.spans import Span
from npu_cts.reference.device.tasks import Stream, Task

from ..clients import Caller, Pages, PagesHandle, serves

_HOST_TO_HOST, _HOST_TO_DEVICE, _DEVICE_TO_HOST, _BY_ADDRESS = 0, 1, 2, 4
_ON_HOST, _ON_DEVICE, _UNREGISTERED = range(3)
_COPY_STEP = 4 << 20
"""A large copy goes in pieces, so that the server never holds all of it."""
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


@serves("aclrtMallocHost")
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
    found = caller.memory.find(address)
    if found is None or found.card is None:
        device, place = 0, _ON_HOST if found else _UNREGISTERED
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


@serves("aclrtMemcpy")
def copy_now(caller: Caller, target: int, capacity: int, source: int, size: int, direction: int) -> None:
    """It waits for no stream, as on a card."""
    _check_copy(caller, target, capacity, source, size, direction)
    reads, writes = ([Span(each, size)] if _is_shared(each) else [] for each in (source, target))
    caller.host.access_now(Task("synchronous copy", reads, writes), caller.current_device)
    for done in range(0, size, _COPY_STEP):
        piece = Span(source + done, min(size - done, _COPY_STEP))
        data = caller.memory.read(piece) if _is_shared(source) else caller.wire.read(piece.address, piece.size)
        (caller.memory if _is_shared(target) else caller.wire).write(target + done, data)


@serves("aclrtMemcpyAsync")
def copy_later(
    caller: Caller, target: int, capacity: int, source: int, size: int, direction: int, stream: Stream
) -> None:
    _check_copy(caller, target, capacity, source, size, direction)
    if size == 0:
        return
    if _is_shared(source) and _is_shared(target):
        caller.host.launch(stream, kernels.copy(target, Span(source, size)))
        return
    # The device cannot reach pageable memory later, so CANN waits for the stream and then copies at once.
    caller.host.synchronize_stream(stream)
    copy_now(caller, target, capacity, source, size, direction)


@serves("aclrtMemset")
def fill_now(caller: Caller, target: int, capacity: int, value: int, size: int) -> None:
    _check_fits(size, capacity)
    caller.host.access_now(Task("synchronous fill", writes=[Span(target, size)]), caller.current_device)
    caller.memory.fill(Span(target, size), value & 0xFF)


@serves("aclrtMemsetAsync")
def fill_later(caller: Caller, target: int, capacity: int, value: int, size: int, stream: Stream) -> None:
    _check_fits(size, capacity)
    caller.host.launch(stream, kernels.fill(Span(target, size), value & 0xFF))


def _is_shared(address: int) -> bool:
    return BASE_ADDRESS <= address < BASE_ADDRESS + WHOLE_SPACE


def _check_fits(size: int, capacity: int) -> None:
    require(size <= capacity, f"{size} bytes do not fit in {capacity}")


def _check_copy(caller: Caller, target: int, capacity: int, source: int, size: int, direction: int) -> None:
    _check_fits(size, capacity)
    if size == 0 or direction == _BY_ADDRESS:
        return
    for address, host_directions in ((source, _HOST_TO_DEVICE), (target, _DEVICE_TO_HOST)):
        found = caller.memory.find(address)
        on_host = found is None or found.card is None
        wanted = direction in (_HOST_TO_HOST, host_directions)
        require(on_host == wanted, f"{address:#x} is not {'host' if wanted else 'device'} memory")
