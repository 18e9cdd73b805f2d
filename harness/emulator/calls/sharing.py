"""Memory and events that several processes share."""

import secrets
import struct

from npu_cts.reference.device.errors import Code, DeviceError, require
from npu_cts.reference.device.spans import Span

from ..clients import Caller, Export, Pages, PagesHandle, serves
from .streams import InterprocessEvent

_KEY_BYTES = 65
_EVENT_HANDLE_BYTES = 64
_ANYONE_MAY_IMPORT = 1
"""The flag with which an exporter does without a list of the processes that may import."""


def _export(caller: Caller, thing: object, flags: int) -> int:
    require(flags <= _ANYONE_MAY_IMPORT, f"{flags:#x} is not a flag of an export")
    key, importers = secrets.randbits(63) + 1, None if flags == _ANYONE_MAY_IMPORT else set[int]()
    caller.process.exports[key] = Export(thing, caller.process, importers)
    return key


def _exported(caller: Caller, key: int, kind: type) -> Export:
    export = caller.process.exports.get(key)
    if export is None or not isinstance(export.thing, kind):
        raise DeviceError(Code.INVALID_ARGUMENT, f"nothing is shared as {key:#x}: its process may have ended")
    return export


def _import(caller: Caller, key: int, kind: type) -> Export:
    export, pid = _exported(caller, key, kind), caller.process.pid
    require(export.importers is None or pid in export.importers, f"the exporter has not allowed process {pid}")
    caller.host.share_memory_with(export.users)
    export.users.append(caller.host)
    return export


def _allow(caller: Caller, export: Export, pids: int, count: int) -> None:
    if export.importers is not None:
        export.importers.update(struct.unpack(f"{count}i", caller.wire.read(pids, 4 * count)))


def _number_of(key: str) -> int:
    try:
        return int(key, 16)
    except (TypeError, ValueError):
        raise DeviceError(Code.INVALID_ARGUMENT, f"{key!r} is not a key of shared memory") from None


@serves("aclrtDeviceGetBareTgid")
def process_id(caller: Caller) -> int:
    return caller.process.pid


# Allocations. An importer gets the exporter's own address, which CANN neither promises nor rules out.


@serves("aclrtIpcMemGetExportKey")
def export_memory(caller: Caller, address: int, size: int, room: int, flags: int) -> bytes:
    require(size > 0 and room >= _KEY_BYTES, f"an export needs some bytes, and a key of {_KEY_BYTES}")
    found = caller.memory.check(Span(address, size))
    is_own = found is not None and found.card is not None and found.address in caller.process.allocations
    require(is_own, f"{address:#x} is not device memory of this process")
    return f"{_export(caller, Span(address, size), flags):x}".encode().ljust(_KEY_BYTES, b"\0")


@serves("aclrtIpcMemSetImportPid")
def allow_memory(caller: Caller, key: str, pids: int, count: int) -> None:
    _allow(caller, _exported(caller, _number_of(key), Span), pids, count)


@serves("aclrtIpcMemImportByKey")
def import_memory(caller: Caller, key: str) -> int:
    with caller.host.machine.lock:
        span: Span = _import(caller, _number_of(key), Span).thing
        allocation = caller.memory.check(span)
        assert allocation is not None
        allocation.holders += 1
        caller.process.imports.append((key, allocation.address))
        return span.address


@serves("aclrtIpcMemClose")
def close_memory(caller: Caller, key: str) -> None:
    """The importer gives up the memory with this, and the exporter the key."""
    process = caller.process
    with caller.host.machine.lock:
        if held := next((each for each in process.imports if each[0] == key), None):
            process.imports.remove(held)
            process.let_go(held[1])
        else:
            require(_exported(caller, _number_of(key), Span).owner is process, "this process has not opened the key")
            del process.exports[_number_of(key)]


# The pages of expandable segments


@serves("aclrtMemExportToShareableHandle")
def export_pages(caller: Caller, handle: PagesHandle, flags: int) -> int:
    return _export(caller, handle.pages, flags)


@serves("aclrtMemSetPidToShareableHandle")
def allow_pages(caller: Caller, key: int, pids: int, count: int) -> None:
    _allow(caller, _exported(caller, key, Pages), pids, count)


@serves("aclrtMemImportFromShareableHandle")
def import_pages(caller: Caller, key: int, device: int) -> PagesHandle:
    caller.host.card(device)
    with caller.host.machine.lock:
        require(_exported(caller, key, Pages).thing.holders, "the pages have been freed")
        return caller.process.hold(_import(caller, key, Pages).thing)


# Events


@serves("aclrtIpcGetEventHandle")
def export_event(caller: Caller, event: object) -> bytes:
    require(isinstance(event, InterprocessEvent), "the event was not made with ACL_EVENT_IPC")
    return _export(caller, event, _ANYONE_MAY_IMPORT).to_bytes(_EVENT_HANDLE_BYTES, "little")


@serves("npu_cts_open_event")
def open_event(caller: Caller, key: int) -> InterprocessEvent:
    return InterprocessEvent(_exported(caller, key, InterprocessEvent).thing.shared)
