"""Ordinary events, which follow a record, and external events, which are flags."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..device import host as device_host
from ..device.spans import Span
from ..device.tasks import FLAG_BYTES, ValueWait, ValueWrite

if TYPE_CHECKING:
    from .streams import Stream, StreamRegistry


def _check_device(device: int, stream: Stream) -> None:
    if device != stream.device_index:
        raise RuntimeError(f"Event device {device} does not match recording stream's device")


class Event:
    """Until it is recorded it is complete, and holds nothing up."""

    def __init__(self, registry: StreamRegistry, enable_timing: bool = False, housekeeping: bool = False) -> None:
        self._registry = registry
        self._host = registry.host
        self._event = device_host.Event(housekeeping=housekeeping)
        self._timed = enable_timing
        self._device: int | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or self._registry.current()
        if self._device is None:
            self._device = stream.device_index
        _check_device(self._device, stream)
        self._host.record(self._event, stream.queue)

    def wait(self, stream: Stream | None = None) -> None:
        self._host.wait_event((stream or self._registry.current()).queue, self._event)

    def query(self) -> bool:
        return self._host.query_event(self._event)

    def synchronize(self) -> None:
        self._host.synchronize_event(self._event)

    def elapsed_time(self, end: Event) -> float:
        if self._device is None or end._device is None:
            raise RuntimeError("Both events must be recorded first")
        if not (self._timed and end._timed):
            raise RuntimeError("both events need enable_timing=True")
        self.synchronize()
        end.synchronize()
        return self._host.elapsed_milliseconds(self._event, end._event)


class ExternalEvent:
    """A word of device memory. A record sets it; a wait holds its stream until it is set, and clears it.

    So a wait may come before its record, and two records with no wait between them count as one.
    """

    def __init__(self, registry: StreamRegistry) -> None:
        self._registry = registry
        self._host = registry.host
        self._device = registry.current_device()
        # Never freed: a captured wait may outlive this object.
        self._flag = self._host.memory.allocate(FLAG_BYTES, self._host.card(self._device))
        self._host.memory.fill(Span(self._flag, FLAG_BYTES), 0)
        self._awaited = False

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or self._registry.current()
        _check_device(self._device, stream)
        self._host.launch(stream.queue, ValueWrite(self._flag, 1))
        self._awaited = False

    def wait(self, stream: Stream | None = None) -> None:
        if self._awaited:
            raise RuntimeError("one record of an external event cannot serve multiple wait operations")
        queue = (stream or self._registry.current()).queue
        self._host.launch(queue, ValueWait(self._flag, 1))
        self._host.launch(queue, ValueWrite(self._flag, 0))
        self._awaited = True

    def reset(self, stream: Stream | None = None) -> None:
        """There is nothing to do: the wait has cleared the flag."""
