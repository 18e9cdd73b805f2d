"""Capture, replay and task updates."""

import struct

from npu_cts.reference.device.errors import Code, require
from npu_cts.reference.device.graphs import CaptureMode, Graph, TaskGroup
from npu_cts.reference.device.tasks import Stream

from ..clients import Caller, serves

_MODE = struct.Struct("i")


@serves("aclmdlRICaptureBegin")
def begin_capture(caller: Caller, stream: Stream, mode: int) -> None:
    is_default = stream in caller.process.default_streams.values()
    require(not is_default, "CANN's default stream cannot be captured", Code.NOT_SUPPORTED)
    caller.host.begin_capture(stream, CaptureMode(mode))


@serves("aclmdlRICaptureGetInfo")
def capture_info(caller: Caller, stream: Stream) -> tuple[bool, Graph | None]:
    graph = caller.host.capture_of(stream)
    return graph is not None, graph


@serves("aclmdlRICaptureEnd")
def end_capture(caller: Caller, stream: Stream) -> Graph:
    return caller.host.end_capture(stream)


@serves("aclmdlRICaptureThreadExchangeMode")
def exchange_mode(caller: Caller, mode_address: int) -> None:
    (mode,) = _MODE.unpack(caller.wire.read(mode_address, _MODE.size))
    caller.wire.write(mode_address, _MODE.pack(caller.host.exchange_capture_mode(CaptureMode(mode))))


@serves("aclmdlRIExecuteAsync")
def replay(caller: Caller, graph: Graph, stream: Stream) -> None:
    caller.host.replay(graph, stream)


@serves("aclmdlRIDestroy")
def destroy_graph(caller: Caller, graph: Graph) -> None:
    caller.host.destroy_graph(graph)
    caller.process.handles.forget(graph)


@serves("aclmdlRICaptureTaskGrpBegin")
def begin_task_group(caller: Caller, stream: Stream) -> None:
    caller.host.begin_task_group(stream)


@serves("aclmdlRICaptureTaskGrpEnd")
def end_task_group(caller: Caller, stream: Stream) -> TaskGroup:
    return caller.host.end_task_group(stream)


@serves("aclmdlRICaptureTaskUpdateBegin")
def begin_update(caller: Caller, stream: Stream, group: TaskGroup) -> None:
    caller.host.begin_update(stream, group)


@serves("aclmdlRICaptureTaskUpdateEnd")
def end_update(caller: Caller, stream: Stream) -> None:
    caller.host.end_update(stream)
