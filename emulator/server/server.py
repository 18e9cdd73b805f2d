"""The server process. It holds any number of machines, each behind a socket of its own.

Its parent opens and closes machines over a control connection. It ends when that connection does.
"""

import contextlib
import gc
import os
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable

import torch

from npu_cts.support.cards import visible_cards
from npu_cts.support.channel import Channel

from ..device.address_space import BASE_ADDRESS
from ..device.config import WHOLE_SPACE
from ..device.errors import DeviceError
from ..device.injections import CallRecord
from ..device.machine import Machine
from ..protocol.control import STILL_WORKING
from ..protocol.wire import ABSENT, Payload, Wire
from .caller import Caller
from .dispatch import answer, take_spool
from .injector import Injector
from .machines import machine_for
from .process import Process
from .spool import AREA_BYTES

_CREDENTIALS = struct.Struct("iII")
# More than a full queue holds. With Python's 700, the collector walks each queued task several times.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 5


class MachineServer:
    def __init__(self, listener: socket.socket, machine: Machine) -> None:
        self.machine = machine
        self.calls = CallRecord()
        self._listener = listener
        self._processes: dict[int, Process] = {}
        self._lifelines: dict[socket.socket, threading.Event] = {}
        """Each process's lifeline has an event, which is set when the process has gone and its work has run."""
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self.machine.close()

    def await_ended_processes(self, still_working: Callable[[], None]) -> None:
        """Return when the work of every process that has ended by now has run."""
        for lifeline, is_over in list(self._lifelines.items()):
            tasks_run = self.machine.tasks_run
            while _has_hung_up(lifeline) and not is_over.wait(_SECONDS_BETWEEN_SIGNS_OF_LIFE):
                if tasks_run < (tasks_run := self.machine.tasks_run):
                    still_working()

    def run_out(self) -> None:
        """Run what can be run of the work of the processes that are still alive."""
        for process in list(self._processes.values()):
            self.machine.run_out(process.host.track)

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        with contextlib.closing(Wire(connection)) as wire, contextlib.suppress(EOFError, ConnectionError):
            # An abstract socket has no permissions, so this is all that keeps other users out.
            if user != os.geteuid():
                return
            index, payload = wire.receive()
            if index == ABSENT:
                self._attend_process(pid, wire, payload)
            elif pid in self._processes:
                caller = Caller(self._processes[pid], wire)
                while True:
                    answer(caller, index, payload)
                    index, payload = wire.receive()

    def _attend_process(self, pid: int, lifeline: Wire, hello: Payload) -> None:
        cards, rank = visible_cards(hello.text(), self.machine.config.cards), hello.text()
        process = self._processes[pid] = Process(pid, self.machine, f"rank {rank}" if rank else f"process {pid}", cards)
        process.host.rank = int(rank) if rank and rank.isdecimal() else None
        config, is_checked = self.machine.config, self.machine.observer.is_checking
        if config.watches_calls:
            process.injector = Injector(process.host, self.calls)
        self._lifelines[lifeline.socket] = threading.Event()
        try:
            welcome = struct.pack("QQQQQ", BASE_ADDRESS, WHOLE_SPACE, is_checked, AREA_BYTES, config.watches_calls)
            socket.send_fds(lifeline.socket, [welcome], [self.machine.memory.file.fileno(), process.spool.fileno()])
            lifeline.receive()  # Nothing more comes: this raises when the process ends.
        finally:
            # After an exec, the same pid may have introduced itself again by now.
            if self._processes.get(pid) is process:
                del self._processes[pid]
            with contextlib.suppress(DeviceError):  # A launch may name a stream that has been destroyed since.
                take_spool(Caller(process, lifeline))
            process.spool.close()
            process.host.leave()
            self._lifelines.pop(lifeline.socket).set()


def _has_hung_up(lifeline: socket.socket) -> bool:
    poller = select.poll()
    with contextlib.suppress(ValueError):  # Its thread has closed it.
        poller.register(lifeline, select.POLLIN)
    return bool(poller.poll(0))


def main(control: Channel) -> None:
    # One thread gives the same sums on every machine, and leaves the other cores to the ranks.
    torch.set_num_threads(1)
    gc.freeze()  # Or every full collection would walk all of torch.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    servers: dict[str, MachineServer] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (command, address, argument), descriptors = control.receive_with_descriptors()
            if command == "open":
                servers[address] = MachineServer(socket.socket(fileno=descriptors[0]), machine_for(*argument))
            elif command == "close":
                servers.pop(address).close()
            elif command == "describe":
                control.send(servers[address].machine.describe())
            elif command == "run out":
                servers[address].run_out()
            elif command == "take findings":
                servers[address].await_ended_processes(lambda: control.send(STILL_WORKING))
                control.send(servers[address].machine.take_findings(with_warnings=argument))
            elif command == "peek findings":
                control.send(servers[address].machine.peek_findings())
            elif command == "calls":
                calls = servers[address].calls
                control.send(CallRecord(calls.made.copy(), calls.fired.copy()))
            elif command == "trace":
                control.send(servers[address].machine.trace())
            elif command == "clear trace":
                servers[address].machine.clear_trace()


if __name__ == "__main__":
    main(Channel(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)  # Client threads may be in the middle of a kernel, and there is nothing to save.
