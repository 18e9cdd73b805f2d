"""Streams: their ids, their pools, and which one is current."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from ..device import host as device_host
from ..device import tasks
from .events import Event, ExternalEvent
from .options import Options

_SYNC_LAUNCH_STREAMS = 4


class Pool(IntEnum):
    """A stream's id is its pool times the pool size, plus its slot."""

    DEFAULT = 0
    SECONDARY = 1
    SYNC_LAUNCH = 2
    NORMAL = 3
    HIGH = 4


@dataclass(frozen=True)
class Stream:
    """A name for one of the registry's streams. Equal names are the same stream."""

    registry: StreamRegistry = field(repr=False)
    device_index: int
    stream_id: int

    @property
    def queue(self) -> tasks.Stream:
        return self.registry.queue_of(self)

    @property
    def pool(self) -> Pool:
        return Pool(self.stream_id // self.registry.options.streams_per_pool)

    def query(self) -> bool:
        return self.registry.host.query_stream(self.queue)

    def synchronize(self) -> None:
        self.registry.host.synchronize_stream(self.queue)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self.registry)
        event.record(self)
        return event

    def record_for_allocator(self) -> Event:
        return self.record_event(Event(self.registry, housekeeping=True))

    def wait_event(self, event: Event | ExternalEvent) -> None:
        event.wait(self)

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())


class _Selection(threading.local):
    """A new thread starts on the default stream, whatever its parent chose."""

    def __init__(self) -> None:
        self.device: int | None = None
        self.streams: dict[int, Stream] = {}


class StreamRegistry:
    def __init__(self, host: device_host.Host, options: Options) -> None:
        self.host = host
        self.options = options
        self._lock = threading.Lock()
        self._queues: dict[Stream, tasks.Stream] = {}
        self._draws: Counter[tuple[int, Pool]] = Counter()
        self._selection = _Selection()

    def draw(self, pool: Pool, device: int | None = None) -> Stream:
        """The pool's next stream. Streams are never freed, so after a full round it is one already in use."""
        device = self._resolve(device)
        with self._lock:
            slot = self._draws[device, pool] % self._size_of(pool)
            self._draws[device, pool] += 1
        return Stream(self, device, pool * self.options.streams_per_pool + slot)

    def draw_by_priority(self, priority: int = 0, device: int | None = None) -> Stream:
        return self.draw(Pool.HIGH if priority < 0 else Pool.NORMAL, device)

    def queue_of(self, stream: Stream) -> tasks.Stream:
        """An id is checked here, when it is used, and not when a stream is built from it."""
        pool, slot = divmod(stream.stream_id, self.options.streams_per_pool)
        if not 0 <= pool < len(Pool) or slot >= self._size_of(Pool(pool)):
            raise RuntimeError(f"Unrecognized stream {stream.stream_id}")
        with self._lock:
            if stream not in self._queues:
                label = f"stream {stream.stream_id}"
                self._queues[stream] = self.host.create_stream(stream.device_index, label)
            return self._queues[stream]

    def default(self, device: int | None = None) -> Stream:
        return Stream(self, self._resolve(device), Pool.DEFAULT.value)

    def current(self, device: int | None = None) -> Stream:
        return self._selection.streams.get(self._resolve(device)) or self.default(device)

    def current_device(self) -> int:
        return self._selection.device or 0

    def set_device(self, device: int) -> None:
        self._selection.device = self._resolve(device)

    def set_stream(self, stream: Stream | None) -> None:
        if stream is not None:
            self.queue_of(stream)
            self.set_device(stream.device_index)
            self._selection.streams[stream.device_index] = stream

    @contextlib.contextmanager
    def using(self, stream: Stream | None) -> Iterator[None]:
        if stream is None:
            yield
            return
        on_its_device, on_this_device = self.current(stream.device_index), self.current()
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(on_its_device)
            self.set_stream(on_this_device)

    def launch(self, task: tasks.Task, device: int) -> None:
        """Issue an operator on the device's current stream."""
        stream = self.current(device)
        self.host.launch(stream.queue, task)
        self.block_if_asked(stream)

    def block_if_asked(self, stream: Stream) -> None:
        if self.options.launch_blocking and self.host.capture_of(stream.queue) is None:
            stream.synchronize()

    def synchronize(self, device: int | None = None) -> None:
        self.host.synchronize_device(self._resolve(device))

    def _resolve(self, device: int | None) -> int:
        device = self.current_device() if device is None else device
        self.host.card(device)
        return device

    def _size_of(self, pool: Pool) -> int:
        if pool in (Pool.NORMAL, Pool.HIGH):
            return self.options.streams_per_pool
        return _SYNC_LAUNCH_STREAMS if pool is Pool.SYNC_LAUNCH else 1
