"""The server process. It holds any number of machines, each behind a socket of its own.

Its parent opens and closes machines over a control connection. It ends when that connection does.
"""

import contextlib
import gc
import os
import socket
import struct
import sys
import threading
from collections.abc import Hashable

import torch

from npu_cts.reference.device.address_space import BASE_ADDRESS
from npu_cts.reference.device.collectives import Communicator
from npu_cts.reference.device.config import WHOLE_SPACE, MachineConfig
from npu_cts.reference.device.host import Host
from npu_cts.reference.device.machine import Machine
from npu_cts.reference.device.rehearsal import RehearsalMachine

from ..support.cards import visible_cards
from ..support.channel import Channel
from .clients import Caller, CurrentCall, Export, Process
from .dispatch import answer
from .wire import ABSENT, Payload, Wire

_CREDENTIALS = struct.Struct("iII")
# More than a full queue holds. With Python's 700, the collector walks each queued task several times.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class MachineServer:
    def __init__(self, listener: socket.socket, config: MachineConfig) -> None:
        self.machine = RehearsalMachine(config) if config.rehearsed else Machine(config)
        self._listener = listener
        self._processes: dict[int, Process] = {}
        self._communicators: dict[Hashable, Communicator] = {}
        self._exports: dict[int, Export] = {}
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self.machine.close()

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
        current = CurrentCall()
        host = Host(self.machine, f"rank {rank}" if rank else f"process {pid}", cards, lambda: current.line)
        process = self._processes[pid] = Process(pid, host, current, self._communicators, self._exports)
        try:
            welcome = struct.pack("QQQ", BASE_ADDRESS, WHOLE_SPACE, self.machine.config.checked)
            socket.send_fds(lifeline.socket, [welcome], [self.machine.memory.file.fileno()])
            lifeline.receive()  # Nothing more comes: this raises when the process ends.
        finally:
            # After an exec, the same pid may have introduced itself again by now.
            if self._processes.get(pid) is process:
                del self._processes[pid]
            process.end()


def main(control: Channel) -> None:
    # One thread gives the same sums on every machine, and leaves the other cores to the ranks.
    torch.set_num_threads(1)
    gc.freeze()  # Or every full collection would walk all of torch.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    servers: dict[str, MachineServer] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            (command, address, config), descriptors = control.receive_with_descriptors()
            if command == "open":
                servers[address] = MachineServer(socket.socket(fileno=descriptors[0]), config)
            elif command == "close":
                servers.pop(address).close()
            elif command == "describe":
                control.send(servers[address].machine.describe())
            elif command in ("findings", "findings and warnings"):
                control.send(servers[address].machine.take_findings(with_warnings=command != "findings"))
            elif command == "trace":
                control.send(servers[address].machine.trace())
            elif command == "clear trace":
                servers[address].machine.clear_trace()


if __name__ == "__main__":
    main(Channel(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)  # Client threads may be in the middle of a kernel, and there is nothing to save.
