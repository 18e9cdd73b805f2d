"""What the server remembers of each client process and thread, and the registry of call handlers."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from npu_cts.reference.device.callbacks import CallbackThread
from npu_cts.reference.device.checker.pinned import Watch
from npu_cts.reference.device.collectives import Communicator, Member
from npu_cts.reference.device.errors import Code, DeviceError
from npu_cts.reference.device.findings import Origin
from npu_cts.reference.device.host import Host
from npu_cts.reference.device.spans import Span
from npu_cts.reference.device.tasks import Kernel, Stream, Task

from .wire import Wire

OWN_THREAD = 0
"""Among the ids of threads that make callbacks, this stands for the one that CANN starts for host functions."""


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

    def index_of(self, kind: str, thing: object) -> int:
        """Return a small number that no other object of the process has."""
        return (self.number_of(kind, thing) - self._FIRST) // self._STEP

    def lookup(self, kind: str, number: int) -> object:
        its_kind, thing = self._objects.get(number, (None, None))
        if its_kind != kind:
            raise DeviceError(Code.INVALID_ARGUMENT, f"{number:#x} is not a live {kind}")
        return thing

    def get(self, number: int) -> Any:
        return self._objects.get(number, (None, None))[1]

    def forget(self, thing: object) -> None:
        del self._objects[self._by_identity.pop(id(thing))]


@dataclass(eq=False)
class Pages:
    """Physical memory, to be mapped into a reserved range."""

    size: int
    card: int | None
    holders: int = 0
    """How many handles there are to them, in all processes."""
    mappings: int = 0
    home: int | None = None
    """The address at which they were first mapped. Further mappings show the bytes that are there."""


@dataclass(eq=False)
class PagesHandle:
    pages: Pages


@dataclass
class Export:
    """Memory or an event that a process has offered to others."""

    thing: Any
    owner: "Process"
    importers: set[int] | None
    """The ids of the processes that may import it, or None if any may."""
    users: list[Host] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.users.append(self.owner.host)


class CurrentCall(threading.local):
    line: Origin | None = None
    """The client's line of Python behind the call that this thread is serving."""


@dataclass(eq=False)
class Process:
    pid: int
    host: Host
    current: CurrentCall
    communicators: dict[Hashable, Communicator]
    """The key is a root id, or what it was made from. Every process of the machine shares this and `exports`."""
    exports: dict[int, Export]
    handles: Handles = field(default_factory=Handles)
    default_device: int | None = None
    """The device of threads that have set none, if aclInit's configuration names one."""
    default_streams: dict[int, Stream] = field(default_factory=dict)
    """Keyed by the devices in use."""
    options: dict[int, int] = field(default_factory=dict)
    allocations: set[int] = field(default_factory=set)
    imports: list[tuple[str, int]] = field(default_factory=list)
    """The key and the address of each allocation of another process that it has open."""
    pages: set[PagesHandle] = field(default_factory=set)
    mappings: dict[int, Pages] = field(default_factory=dict)
    has_pooled_streams: set[int] = field(default_factory=set)
    """The devices on which torch_npu has begun to make its streams."""
    pool_segments: list[tuple[Span, Hashable]] = field(default_factory=list)
    """Those that the journal has listed so far."""
    watches: set[Watch] = field(default_factory=set)
    """The pinned memory that the shim is protecting."""
    watches_version: int = 0
    watches_lock: threading.Lock = field(default_factory=threading.Lock)
    kernels: dict[tuple[int, bytes], Kernel] = field(default_factory=dict)
    """By operator and arguments."""
    result_shapes: dict[int, torch.Size] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    """These are its ends of communicators, by name."""
    registered: dict[int, Span] = field(default_factory=dict)
    """This is the host memory that it has registered, by address."""
    subscriptions: dict[Stream, int] = field(default_factory=dict)
    """Each of these streams has the id of the thread that makes its callbacks."""
    callback_threads: dict[int, CallbackThread] = field(default_factory=dict)
    core_limits: defaultdict[Stream | int | None, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """A stream or a card may have a limit on each kind of core."""
    overflow_switches: dict[Stream, int] = field(default_factory=dict)

    def callback_thread(self, thread: int) -> CallbackThread:
        return self.callback_threads.setdefault(thread, CallbackThread(self.host))

    def is_registered(self, span: Span) -> bool:
        end = span.address + span.size
        return any(
            each.address <= span.address and end <= each.address + each.size for each in list(self.registered.values())
        )

    def open_device(self, device: int) -> int:
        with self.host.machine.lock:
            if device not in self.default_streams:
                self.default_streams[device] = self.host.create_stream(device, "CANN's default stream")
        return device

    def let_go(self, address: int) -> None:
        """Free an allocation, unless another process still has it open."""
        allocation = self.host.memory.find(address)
        assert allocation is not None
        for start in [each for each in self.mappings if address <= each < address + allocation.size]:
            self.unmap(start)
        allocation.holders -= 1
        if allocation.holders == 0:
            self.host.memory.free(address)

    def hold(self, pages: Pages) -> PagesHandle:
        pages.holders += 1
        self.pages.add(handle := PagesHandle(pages))
        return handle

    def drop(self, handle: PagesHandle) -> None:
        self.pages.remove(handle)
        handle.pages.holders -= 1
        if handle.pages.holders == 0:
            self.host.memory.charge(handle.pages.card, -handle.pages.size)

    def unmap(self, address: int) -> None:
        pages = self.mappings.pop(address)
        pages.mappings -= 1
        self.host.memory.unmap(Span(address, pages.size), keeps_bytes=pages.mappings > 0)
        if pages.mappings == 0:
            pages.home = None

    def end(self) -> None:
        with self.host.machine.lock:
            self.host.leave()
            for address in (*self.allocations, *(address for _, address in self.imports)):
                self.let_go(address)
            for handle in list(self.pages):
                self.drop(handle)
            for key in [key for key, export in self.exports.items() if export.owner is self]:
                del self.exports[key]


class Caller:
    """One thread of a client."""

    def __init__(self, process: Process, wire: Wire) -> None:
        self.process = process
        self.host = process.host
        self.memory = process.host.memory
        self.wire = wire
        self.chosen_device: int | None = None
        self.limiting_stream: Stream | None = None
        """The operators of this thread keep to that stream's limits on cores."""
        self.open_groups = 0
        self.grouped: dict[Stream, list[Task]] = {}
        """These transfers wait for the end of HCCL's group."""

    @property
    def current_device(self) -> int | None:
        """Unlike `device`, this opens none."""
        return self.process.default_device if self.chosen_device is None else self.chosen_device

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

    def done(self, status: int, text: str) -> None:
        """End the call. First the shim is told of any pinned memory that the host may now touch, or may not."""
        process, pinned = self.process, self.host.pinned
        if pinned is not None and pinned.version != process.watches_version:
            with process.watches_lock:
                with self.host.machine.lock:
                    version, wanted = pinned.version, set(pinned.watches)
                changes = [
                    (each.span.address, each.span.size, each.bars_reads, each in wanted)
                    for each in wanted ^ process.watches
                    if not each.span.steps
                ]
                if changes:
                    self.wire.change_watches(changes)
                process.watches, process.watches_version = wanted, version
        self.wire.done(status, text)

    def numbers(self, address: int, count: int) -> list[int]:
        """Return an array of 64-bit numbers from the client's own memory."""
        return list(memoryview(self.wire.read(address, 8 * count)).cast("Q"))

    def path(self, name: str) -> Path:
        """A relative name starts from the client's folder, and not from the server's."""
        return Path(psutil.Process(self.process.pid).cwd(), name)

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
