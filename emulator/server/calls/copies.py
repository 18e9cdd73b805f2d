"""Copies, fills and prefetches."""

import struct
from typing import NamedTuple

from ...device.address_space import is_shared
from ...device.callbacks import Callback
from ...device.errors import Code, DeviceError, require
from ...device.spans import Span
from ...device.stacks import series_of
from ...device.tasks import Stream, Task
from ...operators import kernels
from ..caller import Caller, serves
from ..process import OWN_THREAD
from .memory import may_be_on_device

_HOST_TO_HOST, _HOST_TO_DEVICE, _DEVICE_TO_HOST, _BY_ADDRESS = 0, 1, 2, 4
_COPY_STEP = 4 << 20
"""A large copy goes in pieces, so that the server never holds all of it."""
_BATCH_ATTRIBUTES = struct.Struct("4xi4xi16x")
"""From an aclrtMemcpyBatchAttr: the type of the target's location, and that of the source's."""
_ON_DEVICE = 1
_NO_INDEX = (1 << 64) - 1


class RegisteredCopy(NamedTuple):
    """The server cannot map a program's own memory, so a thread of the client lends itself when the copy is due."""

    target: int
    source: int
    size: int

    def carry_out(self, caller: Caller) -> None:
        _move(caller, *self)


@serves("aclrtMemcpy")
def copy_now(caller: Caller, target: int, capacity: int, source: int, size: int, direction: int) -> None:
    """It waits for no stream, as on a card."""
    _check_copy(caller, target, capacity, source, size, direction)
    caller.host.access_now(_task_of(caller, "synchronous copy", target, source, size), caller.current_device)
    _move(caller, target, source, size)


@serves("aclrtMemcpyAsync", "aclrtMemcpyAsyncWithCondition")
def copy_later(
    caller: Caller, target: int, capacity: int, source: int, size: int, direction: int, stream: Stream
) -> None:
    """CANN corrects the direction if it knows where both ends lie, which it does not of pageable memory."""
    ends = source, target
    are_known = all(is_shared(end) or caller.host.holdings.is_registered(Span(end, size)) for end in ends)
    _check_copy(caller, target, capacity, source, size, _BY_ADDRESS if are_known else direction)
    reaches_device = any(may_be_on_device(caller, end) or _is_unallocated(caller, end) for end in ends)
    require(size == 0 or reaches_device, "an asynchronous copy cannot go from host to host", Code.NOT_SUPPORTED)
    _queue_copy(caller, target, source, size, stream)


def _queue_copy(caller: Caller, target: int, source: int, size: int, stream: Stream) -> None:
    if size == 0:
        return
    pageable = [Span(each, size) for each in (source, target) if not is_shared(each)]
    if not pageable:
        caller.host.launch(stream, kernels.copy(target, Span(source, size)))
    elif all(map(caller.host.holdings.is_registered, pageable)):
        callback = Callback(RegisteredCopy(target, source, size), is_the_programs=False)
        task = _task_of(caller, "copy", target, source, size)
        caller.process.callbacks.thread(OWN_THREAD).launch(stream, callback, blocks=True, like=task)
    else:
        # The device cannot reach pageable memory later, so CANN waits for the stream and then copies at once.
        caller.host.synchronize_stream(stream)
        copy_now(caller, target, size, source, size, _BY_ADDRESS)


@serves("aclrtMemcpyBatch", "aclrtMemcpyBatchAsync")
def copy_batch(
    caller: Caller, count: int, attribute_count: int, failed_at: int, stream: Stream | None = None, **arrays: int
) -> None:
    """CANN makes the copies one by one, and stops at the first that it refuses."""
    require(failed_at and all(arrays.values()), "a batch of copies lacks one of its arrays")
    caller.wire.write(failed_at, struct.pack("Q", _NO_INDEX))
    require(0 < attribute_count <= count, f"{count} copies cannot have {attribute_count} attributes")
    starts = caller.numbers(arrays["attribute_starts"], attribute_count)
    require(starts[0] == 0 and starts == sorted(set(starts)) and starts[-1] < count, f"attributes start at {starts}")
    listed = caller.wire.read(arrays["attributes"], attribute_count * _BATCH_ATTRIBUTES.size)
    attributes = dict(zip(starts, _BATCH_ATTRIBUTES.iter_unpack(listed), strict=True))
    columns = [caller.numbers(arrays[name], count) for name in ("targets", "capacities", "sources", "sizes")]
    locations = attributes[0]
    for index, (target, capacity, source, size) in enumerate(zip(*columns, strict=True)):
        locations = attributes.get(index, locations)
        try:
            require(size > 0, f"copy {index} of the batch has no bytes")
            require(locations.count(_ON_DEVICE) == 1, "a batch copies only between the host and a device")
            direction = _HOST_TO_DEVICE if locations[0] == _ON_DEVICE else _DEVICE_TO_HOST
            if stream is None:
                copy_now(caller, target, capacity, source, size, direction)
            else:
                _check_copy(caller, target, capacity, source, size, direction)
                _queue_copy(caller, target, source, size, stream)
        except DeviceError:
            caller.wire.write(failed_at, struct.pack("Q", index))
            raise


@serves("aclrtMemset")
def fill_now(caller: Caller, target: int, capacity: int, value: int, size: int) -> None:
    _check_fill(caller, size, capacity)
    caller.host.access_now(Task("synchronous fill", writes=[Span(target, size)]), caller.current_device)
    caller.memory.fill(Span(target, size), value & 0xFF)


@serves("aclrtMemsetAsync")
def fill_later(caller: Caller, target: int, capacity: int, value: int, size: int, stream: Stream) -> None:
    """CANN fills host memory itself, at once, whatever the stream still has to do."""
    _check_fill(caller, size, capacity)
    span, found = Span(target, size), caller.memory.find(target)
    if not is_shared(target):
        require(target or not size, "the pointer is null", Code.INVALID_PARAMETER)
        for done in range(0, size, _COPY_STEP):
            caller.wire.write(target + done, bytes([value & 0xFF]) * min(size - done, _COPY_STEP))
    elif found is not None and found.card is None:
        caller.host.touch(Task("fill of host memory", writes=[span]))
        caller.memory.fill(span, value & 0xFF)
    else:
        caller.host.launch(stream, kernels.fill(span, value & 0xFF))


@serves("aclrtCmoAsync")
def prefetch(caller: Caller, address: int, size: int, stream: Stream) -> None:
    """It only warms a cache, so it races with nothing. Programs run it beside the tensor's writers on purpose."""
    require(size > 0, "a prefetch needs at least one byte")
    caller.memory.check(Span(address, size))
    caller.host.launch(stream, Task("prefetch"))


def _task_of(caller: Caller, name: str, target: int, source: int, size: int) -> Task:
    """Return what a copy reads and writes of the machine's memory, and of the program's own that is registered."""
    ends = Span(source, size), Span(target, size)
    registered = tuple(end for end in ends if not is_shared(end.address) and caller.host.holdings.is_registered(end))
    reads, writes = ([end] if is_shared(end.address) or end in registered else [] for end in ends)
    task = Task(name, reads, writes)
    task.registered = registered
    return task


def _move(caller: Caller, target: int, source: int, size: int) -> None:
    for done in range(0, size, _COPY_STEP):
        piece = Span(source + done, min(size - done, _COPY_STEP))
        data = caller.memory.read(piece) if is_shared(source) else caller.wire.read(piece.address, piece.size)
        (caller.memory if is_shared(target) else caller.wire).write(target + done, data)


def _is_unallocated(caller: Caller, address: int) -> bool:
    """A copy of such memory fails with a better reason when it is launched."""
    return is_shared(address) and caller.memory.find(address) is None


def _check_fill(caller: Caller, size: int, capacity: int) -> None:
    require(size or series_of(caller.host.machine.config.cann) >= (9, 1), "before CANN 9.1 a fill needs some bytes")
    _check_fits(size, capacity)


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
        # Pinned memory that is registered has a device address too, and here that is the same number.
        is_both = found is not None and caller.host.holdings.is_registered(Span(address, size))
        require(on_host == wanted or is_both, f"{address:#x} is not {'host' if wanted else 'device'} memory")
