"""The calls on events that the shim puts in the spool and does not wait for. shim_posting.c says which those are."""

from ...device.errors import DeviceError
from ...device.tasks import Stream
from ..caller import Caller
from .streams import create_event

_MAKE, _DESTROY, _RECORD, _WAIT = range(4)
CALLS_THAT_END_A_PERMIT = frozenset(
    """
    aclrtSetDevice aclrtSetCurrentContext aclrtResetDevice aclrtDestroyStream aclrtDestroyStreamForce HcclCommDestroy
    """.split()
)
"""After one of these, a stream or a communicator that the server has accepted from a thread may be refused."""


def may_post(caller: Caller) -> bool:
    """Tell whether a call that names a live event and an accepted stream is certain to succeed."""
    machine = caller.host.machine
    return not (caller.host.captures.are_under_way or machine.has_had_a_failure or caller.process.injector)


def carry_out(caller: Caller, action: int, number: int, other: int) -> Stream | None:
    """`other` is the flags of a new event, or else a stream. Return the stream, if the call has one."""
    handles = caller.process.handles
    if action == _MAKE:
        handles.adopt(number, "event", create_event(caller, other))
        return None
    event = caller.lookup("event", number)
    if action == _DESTROY:
        handles.forget(event)
        return None
    stream: Stream = caller.lookup("stream", other)
    try:
        if action == _RECORD:
            caller.host.record(event, stream, may_block=False)
        else:
            caller.host.wait_event(stream, event, may_block=False)
    except DeviceError as error:
        # The stream has failed since the call returned. Whoever waits for the stream or for this record must hear so.
        caller.host.machine.abandon([stream], error)
        if action == _RECORD:
            event.point, event.stamp = stream.point(stream.completed + 1), None
    return stream
