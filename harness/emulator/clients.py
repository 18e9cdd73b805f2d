"""What the server remembers of each client process and thread, and the registry of call handlers."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from npu_cts.reference.device.collectives import Communicator
from npu_cts.reference.device.errors import Code, DeviceError
from npu_cts.reference.device.findings import Origin
from npu_cts.reference.device.host import Host
from npu_cts.reference.device.spans import Span
from npu_cts.reference.device.tasks import Kernel, Stream

from .wire import Wire


class Handles:
    """The numbers by which a client names objects. None is ever reused, so a stale one is an error."""

    _FIRST, _STEP = 0x7A00_0000, 0x10

    def __init__(self) -> None:
        self._numbers = itertools.count(self._FIRST, self._STEP)
        self._objects: dict[int, tuple[str, object]] = {}
        self._by_identity: dict[int, int] = {}

    def number_of(self, kind: str, thing: object) -> int:
        if id(thing) not in self._by_identity:
            number = self._by_identity[id(thing)] = next(self._numbers)
            self._objects[number] = kind, thing
        return self._by_identity[id(thing)]

    def lookup(self, kind: str, number: int) -> object:
        its_kind, thing = self._objects.get(number, (None, None))
        if its_kind != kind:
            raise DeviceError(Code.INVALID_ARGUMENT, f"{number:#x} is not a live {kind}")
        return thing

    def forget(self, thing: object) -> None:
        del self._objects[self._by_identity.pop(id(thing))]


@dataclass(eq=False)
class Pages:
    """Physical memory, to be mapped into a reserved range."""

    size: int
    card: int | None


class CurrentCall(threading.local):
    line: Origin | None = None
    """The client's line of Python behind the call that this thread is serving."""


@dataclass
class Process:
    host: Host
    current: CurrentCall
    communicators: dict[str, Communicator]
    """By root id. Shared by every process of the machine."""
    handles: Handles = field(default_factory=Handles)
    default_device: int | None = None
    """The device of threads that have set none, if aclInit's configuration names one."""
    default_streams: dict[int, Stream] = field(default_factory=dict)
    """Keyed by the devices in use."""
    options: dict[int, int] = field(default_factory=dict)
    allocations: set[int] = field(default_factory=set)
    pages: set[Pages] = field(default_factory=set)
    mappings: dict[int, Span] = field(default_factory=dict)
    kernels: dict[tuple[int, bytes], Kernel] = field(default_factory=dict)
    """By operator and arguments."""
    result_shapes: dict[int, torch.Size] = field(default_factory=dict)

    def open_device(self, device: int) -> int:
        with self.host.machine.lock:
            if device not in self.default_streams:
                self.default_streams[device] = self.host.create_stream(device, "the default stream")
        return device

    def end(self) -> None:
        self.host.leave()
        while self.allocations:
            self.host.memory.free(self.allocations.pop())
        while self.pages:
            pages = self.pages.pop()
            self.host.memory.charge(pages.card, -pages.size)


class Caller:
    """One thread of a client."""

    def __init__(self, process: Process, wire: Wire) -> None:
        self.process = process
        self.host = process.host
        self.memory = process.host.memory
        self.wire = wire
        self.chosen_device: int | None = None

    @property
    def device(self) -> int:
        if self.chosen_device is None:
            if self.process.default_device is None:
                raise DeviceError(Code.NO_CONTEXT, "this thread has set no device")
            self.chosen_device = self.process.open_device(self.process.default_device)
        return self.chosen_device

    @property
    def card(self) -> int:
        return self.host.card(self.device)

    @property
    def default_stream(self) -> Stream:
        return self.process.default_streams[self.process.open_device(self.device)]

    def lookup(self, kind: str, number: int) -> Any:
        return self.default_stream if (kind, number) == ("stream", 0) else self.process.handles.lookup(kind, number)


Handler = TypeVar("Handler", bound=Callable[..., Any])
HANDLERS: dict[str, Callable[..., Any]] = {}


def serves(*names: str) -> Callable[[Handler], Handler]:
    """Register a handler. It takes the Caller and the signature's named parameters, and returns its results."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register
