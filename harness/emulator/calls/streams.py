"""Streams, events and flags."""

from dataclasses import dataclass

from npu_cts.reference.device.errors import Code, DeviceError, require
from npu_cts.reference.device.host import Event
from npu_cts.reference.device.spans import Span
from npu_cts.reference.device.tasks import FLAG_BYTES, Comparison, Stream, ValueWait, ValueWrite

from ..clients import Caller, serves
from .memory import allocate

_EXTERNAL_EVENT, _INTERPROCESS_EVENT = 0x20, 0x40
_PROGRESS_EVENT = 0x02
"""The flags of the events of torch_npu's allocators, and of none that a program can ask for."""


@serves("aclrtCreateStream", "aclrtCreateStreamWithConfig")
def create_stream(caller: Caller) -> Stream:
    return caller.host.create_stream(caller.device)


@serves("aclrtGetStreamAvailableNum")
def available_streams(caller: Caller) -> int:
    return caller.host.available_streams(caller.device)


@serves("aclrtDestroyStream")
def destroy_stream(caller: Caller, stream: Stream) -> None:
    caller.host.synchronize_stream(stream)
    destroy_stream_now(caller, stream)


@serves("aclrtDestroyStreamForce")
def destroy_stream_now(caller: Caller, stream: Stream) -> None:
    caller.host.destroy_stream(stream)
    caller.process.handles.forget(stream)


@serves("aclrtStreamQuery")
def is_stream_busy(caller: Caller, stream: Stream) -> bool:
    return not caller.host.query_stream(stream)


@serves("aclrtSynchronizeStream", "aclrtSynchronizeStreamWithTimeout")
def synchronize_stream(caller: Caller, stream: Stream) -> None:
    caller.host.synchronize_stream(stream)


@dataclass(eq=False)
class _ExternalEvent:
    """What torch_npu asks for where there are no value waits: a flag that a record sets and a reset clears."""

    flag: int


@serves("aclrtCreateEventWithFlag", "aclrtCreateEventExWithFlag")
def create_event(caller: Caller, flags: int) -> Event | _ExternalEvent:
    require(not flags & _INTERPROCESS_EVENT, f"events with flags {flags:#x} are not emulated", Code.NOT_MODELLED)
    if not flags & _EXTERNAL_EVENT:
        return Event(housekeeping=flags == _PROGRESS_EVENT)
    flag = allocate(caller, FLAG_BYTES)
    caller.memory.fill(Span(flag, FLAG_BYTES), 0)
    return _ExternalEvent(flag)


@serves("aclrtDestroyEvent")
def destroy_event(caller: Caller, event: Event | _ExternalEvent) -> None:
    caller.process.handles.forget(event)


@serves("aclrtRecordEvent")
def record_event(caller: Caller, event: Event | _ExternalEvent, stream: Stream) -> None:
    if isinstance(event, Event):
        caller.host.record(event, stream)
    else:
        caller.host.launch(stream, ValueWrite(event.flag, 1))


@serves("aclrtResetEvent")
def reset_event(caller: Caller, event: Event | _ExternalEvent, stream: Stream) -> None:
    if isinstance(event, Event):
        raise DeviceError(Code.NOT_MODELLED, "resetting an ordinary event is not emulated")
    caller.host.launch(stream, ValueWrite(event.flag, 0))


@serves("aclrtStreamWaitEvent")
def wait_event(caller: Caller, stream: Stream, event: Event | _ExternalEvent) -> None:
    if isinstance(event, Event):
        caller.host.wait_event(stream, event)
    else:
        caller.host.launch(stream, ValueWait(event.flag, 1))


@serves("aclrtQueryEventStatus")
def is_event_complete(caller: Caller, event: Event, in_python: bool) -> bool:
    """torch_npu's own threads, such as HCCL's watchdog, ask whenever they happen to wake."""
    return caller.host.query_event(event, housekeeping=not in_python)


@serves("aclrtSynchronizeEvent")
def synchronize_event(caller: Caller, event: Event) -> None:
    caller.host.synchronize_event(event)


@serves("aclrtEventElapsedTime")
def elapsed_time(caller: Caller, start: Event, end: Event) -> float:
    return caller.host.elapsed_milliseconds(start, end)


@serves("aclrtValueWait")
def wait_for_value(caller: Caller, address: int, value: int, comparison: int, stream: Stream) -> None:
    caller.host.launch(stream, ValueWait(address, value, Comparison(comparison)))


@serves("aclrtValueWrite")
def write_value(caller: Caller, address: int, value: int, stream: Stream) -> None:
    require(address % FLAG_BYTES == 0, f"flag {address:#x} is not aligned")
    caller.host.launch(stream, ValueWrite(address, value))
