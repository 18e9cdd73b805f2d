"""Communicators, and the tasks in which several ranks meet."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

import torch

from .errors import Code, DeviceError, require
from .host import Host
from .memory import Memory, TensorView
from .tasks import Missing, Stream, Task, Wait

Exchange = Callable[[dict[int, torch.Tensor], Memory], dict[int, torch.Tensor]]
"""From what each rank sends to what each rank receives."""


class Reduction(IntEnum):
    SUM = 0
    PRODUCT = 1
    MAX = 2
    MIN = 3

    def apply(self, parts: Iterable[torch.Tensor]) -> torch.Tensor:
        reduce = (torch.sum, torch.prod, torch.amax, torch.amin)[self]
        return reduce(torch.stack(list(parts)), 0)


class Communicator:
    def __init__(self, size: int) -> None:
        self.size = size
        self.hosts: dict[int, Host] = {}
        self.issued: defaultdict[tuple[tuple[int, ...], int], deque[tuple[_Part, Stream]]] = defaultdict(deque)
        """For some ranks and one of them: its unfinished parts, which match the others' in order of issue."""

    def join(self, host: Host, rank: int, size: int) -> Member:
        """Returns when every rank has joined, as HCCL does."""
        with host.machine.lock:
            require(size == self.size, f"rank {rank} expects {size} ranks, and another expects {self.size}")
            require(0 <= rank < size and rank not in self.hosts, f"rank {rank} is out of range or taken")
            self.hosts[rank] = host
            host.machine.wait_for_peers(
                lambda: len(self.hosts) == size,
                lambda: f"{host.name} waits for ranks {self._absent()} to join a communicator",
            )
        return Member(self, rank)

    def _absent(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.hosts]


class Member:
    """One rank's end of a communicator. Each method gives that rank's task."""

    def __init__(self, communicator: Communicator, rank: int) -> None:
        self.communicator = communicator
        self.rank = rank
        self.everyone = tuple(range(communicator.size))

    def all_reduce(self, source: TensorView, target: TensorView, reduction: Reduction) -> Task:
        def exchange(sent: dict[int, torch.Tensor], memory: Memory) -> dict[int, torch.Tensor]:
            return dict.fromkeys(sent, memory.rounded(reduction.apply(sent.values())))

        return _Part(self, f"all_reduce {reduction.name.lower()}", self.everyone, exchange, source, target)

    def all_gather(self, source: TensorView, target: TensorView) -> Task:
        def exchange(sent: dict[int, torch.Tensor], memory: Memory) -> dict[int, torch.Tensor]:
            return dict.fromkeys(sent, torch.stack(list(sent.values())))

        return _Part(self, "all_gather", self.everyone, exchange, source, target)

    def broadcast(self, buffer: TensorView, root: int) -> Task:
        require(root in self.everyone, f"root {root} is not a rank")
        return self._hand_over(f"broadcast from {root}", self.everyone, buffer, root)

    def send(self, buffer: TensorView, peer: int) -> Task:
        return self._hand_over(f"transfer from {self.rank} to {peer}", self._pair(peer), buffer, self.rank)

    def receive(self, buffer: TensorView, peer: int) -> Task:
        return self._hand_over(f"transfer from {peer} to {self.rank}", self._pair(peer), buffer, peer)

    def _pair(self, peer: int) -> tuple[int, ...]:
        require(peer in self.everyone and peer != self.rank, f"{peer} is not another rank")
        return (peer, self.rank) if peer < self.rank else (self.rank, peer)

    def _hand_over(self, name: str, ranks: tuple[int, ...], buffer: TensorView, sender: int) -> Task:
        def exchange(sent: dict[int, torch.Tensor], memory: Memory) -> dict[int, torch.Tensor]:
            return dict.fromkeys(ranks, sent[sender])

        source, target = (buffer, None) if self.rank == sender else (None, buffer)
        return _Part(self, name, ranks, exchange, source, target)


class _Part(Task):
    """One rank's part in a collective. It runs when every part is at the head of its stream."""

    def __init__(
        self,
        member: Member,
        name: str,
        ranks: tuple[int, ...],
        exchange: Exchange,
        source: TensorView | None,
        target: TensorView | None,
    ) -> None:
        data = source or target
        assert data is not None
        super().__init__(
            f"{name} of {data.span.size // data.dtype.itemsize} x {data.dtype}",
            reads=[source.span] if source else [],
            writes=[target.span] if target else [],
        )
        self._hosts = member.communicator.hosts
        self._queues = {rank: member.communicator.issued[ranks, rank] for rank in ranks}
        self._rank = member.rank
        self._exchange = exchange
        self._source = source
        self._target = target

    def enqueued(self, stream: Stream) -> None:
        self._queues[self._rank].append((self, stream))

    def ready(self, memory: Memory) -> bool:
        return bool(self._lost()) or not self._late()

    def wait(self, busy: Iterable[Stream]) -> Wait:
        late = self._late()
        sources = tuple(self._queues[rank][0][1] for rank in late if self._queues[rank])
        reason = f"ranks {late} to reach {self.name}"
        if len(sources) < len(late):
            return Wait(f"{reason}, which not all of them have issued", sources, Missing.PEER)
        return Wait(reason, sources)

    def run(self, memory: Memory) -> None:
        if lost := self._lost():
            raise DeviceError(Code.INVALID_ARGUMENT, f"ranks {lost} have ended or failed")
        parts = {rank: queue[0][0] for rank, queue in self._queues.items()}
        names = {rank: part.name for rank, part in parts.items()}
        require(len(set(names.values())) == 1, f"the ranks disagree: {names}")
        sent = {rank: memory.tensor(part._source) for rank, part in parts.items() if part._source}
        received = self._exchange(sent, memory)
        for rank, part in parts.items():
            if part._target:
                memory.tensor(part._target).copy_(received[rank].reshape(part._target.shape))
            _, stream = self._queues[rank].popleft()
            stream.queue[0] = Task(f"the end of {self.name}")

    def _late(self) -> Sequence[int]:
        return [rank for rank in self._queues if not self._has_arrived(rank)]

    def _has_arrived(self, rank: int) -> bool:
        if not self._queues[rank]:
            return False
        part, stream = self._queues[rank][0]
        return bool(stream.queue) and stream.queue[0] is part and (rank != self._rank or part is self)

    def _lost(self) -> Sequence[int]:
        return [
            rank
            for rank, queue in self._queues.items()
            if self._hosts[rank].gone or (queue and queue[0][1].failure is not None)
        ]
