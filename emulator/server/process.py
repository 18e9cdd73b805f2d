"""What the server remembers of one client process, beyond what the device model does."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..device.callbacks import CallbackThread
from ..device.collectives import Member
from ..device.findings import Origin
from ..device.host import Host
from ..device.machine import Machine
from ..device.tasks import Kernel, Stream
from ..operators.forms import Forms
from .handles import Handles
from .injector import Injector
from .journal import Journal
from .queries import Queries
from .spool import Spool
from .watches import Watches

_KEPT_KERNELS = 4096
OWN_THREAD = 0
"""Among the ids of threads that make callbacks, this stands for the one that CANN starts for host functions."""


class CurrentCall(threading.local):
    line: Origin | None = None
    """The client's line of Python behind the call that this thread is serving."""


class Devices:
    """The devices that the process has opened."""

    def __init__(self, host: Host) -> None:
        self.default: int | None = None
        """The device of threads that have set none, if aclInit's configuration names one."""
        self.default_streams: dict[int, Stream] = {}
        """CANN's default stream on each device that is in use."""
        self.with_pooled_streams: set[int] = set()
        """The devices on which torch_npu has begun to make its streams."""
        self.are_settled = False
        """Whether CANN has read ASCEND_RT_VISIBLE_DEVICES, which it does once, when it is first asked about devices."""
        self._host = host
        self._lock = threading.Lock()

    def open(self, device: int) -> int:
        with self._lock:
            if device not in self.default_streams:
                self.default_streams[device] = self._host.create_stream(device, "CANN's default stream")
        return device


@dataclass
class Settings:
    """The settings that change only speed on a card. They are kept so that the process can read them back."""

    options: dict[int, int] = field(default_factory=dict)
    core_limits: defaultdict[Stream | int | None, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """A stream or a card may have a limit on each kind of core."""
    overflow_switches: dict[Stream, int] = field(default_factory=dict)


@dataclass
class Operators:
    kernels: dict[bytes, Kernel] = field(default_factory=dict)
    """The kernels that have been made, by their calls."""
    forms: Forms = field(default_factory=Forms)
    result_shapes: dict[int, torch.Size] = field(default_factory=dict)

    def kernel_for(self, call: bytes) -> Kernel | None:
        """Return a kernel if the call, or its form, has been seen before."""
        if (kernel := self.kernels.get(call)) is None and (kernel := self.forms.kernel_for(call)):
            self.keep(call, kernel)
        return kernel

    def keep(self, call: bytes, kernel: Kernel) -> None:
        if len(self.kernels) >= _KEPT_KERNELS:
            self.kernels.clear()
        self.kernels[call] = kernel


class Callbacks:
    def __init__(self, host: Host) -> None:
        self.subscriptions: dict[Stream, int] = {}
        """For each subscribed stream, the id of the thread that makes its callbacks."""
        self.with_host_functions: set[Stream] = set()
        self._host = host
        self._threads: dict[int, CallbackThread] = {}

    def thread(self, thread: int) -> CallbackThread:
        return self._threads.setdefault(thread, CallbackThread(self._host))


class Process:
    def __init__(self, pid: int, machine: Machine, name: str, cards: Sequence[int]) -> None:
        self.pid = pid
        self.current = current = CurrentCall()
        self.host = host = Host(machine, name, cards, lambda: current.line)
        self.handles = Handles()
        self.spool = Spool()
        self.journal = Journal(host, self.handles)
        self.watches = Watches(host.declarations)
        self.queries = Queries(host)
        self.devices = Devices(host)
        self.settings = Settings()
        self.operators = Operators()
        self.callbacks = Callbacks(host)
        self.injector: Injector | None = None
        self.members: dict[str, Member] = {}
        """The process's ends of communicators, by name."""
