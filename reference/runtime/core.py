"""The state of one process's runtime."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from ..device.host import Host
from . import alloc_conf
from .allocators.device import DeviceAllocator
from .allocators.pinned import PinnedAllocator
from .finalizers import Finalizers
from .generators import Generator
from .options import Options
from .streams import Pool, Stream, StreamRegistry

if TYPE_CHECKING:
    from .graphs.updatable import Interceptor


class _ThreadState(threading.local):
    interceptor: Interceptor | None = None
    """Sees each updatable operator that this thread calls."""


class Core:
    """Nothing is read from the environment until it is first needed, and nothing is read twice."""

    def __init__(self, host: Host, environment: Mapping[str, str], dialect: alloc_conf.Dialect) -> None:
        self.host = host
        self.environment = environment
        self.dialect = dialect
        self.finalizers = Finalizers()
        self.thread = _ThreadState()
        self._allocators: dict[int, DeviceAllocator] = {}
        self._generators: dict[int, Generator] = {}
        self.streams_by_buffer: dict[tuple[str, int], Stream] = {}
        """Process groups that share an HCCL buffer on a device share its stream."""

    @property
    def is_initialised(self) -> bool:
        return "streams" in vars(self)

    @cached_property
    def settings(self) -> alloc_conf.AllocatorSettings:
        return alloc_conf.from_environment(self.environment, self.dialect)

    @cached_property
    def streams(self) -> StreamRegistry:
        return StreamRegistry(self.host, Options.from_environment(self.environment))

    def update_stream(self, device: int) -> Stream:
        """The updates of all graphs on a device go through it. No user can draw it, and replay on it."""
        return self.streams.draw(Pool.SECONDARY, device)

    @cached_property
    def capture_stream(self) -> Stream:
        """For captures that name no stream."""
        return self.streams.draw_by_priority()

    def allocator(self, device: int | None = None) -> DeviceAllocator:
        self.finalizers.run_postponed()
        device = self.streams.current_device() if device is None else device
        if device not in self._allocators:
            self._allocators.setdefault(device, DeviceAllocator(self.streams, device, self.settings))
        return self._allocators[device]

    def set_allocator_settings(self, text: str) -> None:
        """A refused text changes nothing."""
        self.settings = alloc_conf.change(self.settings, text, self.dialect)
        for allocator in self._allocators.values():
            allocator.configure(self.settings)

    def generator(self, device: int) -> Generator:
        return self._generators.setdefault(device, Generator(self.streams, device))

    def pinned_allocator(self) -> PinnedAllocator:
        self.finalizers.run_postponed()
        return self._pinned_allocator

    def empty_cache(self) -> None:
        for device in list(self._allocators):
            self.allocator(device).empty_cache()

    @cached_property
    def _pinned_allocator(self) -> PinnedAllocator:
        return PinnedAllocator(self.host.memory, self.settings)
