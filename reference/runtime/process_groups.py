"""Process groups, and the streams on which their collectives and transfers run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from ..device.collectives import Communicator, Member, Reduction
from ..device.memory import TensorView
from ..device.tasks import Task
from .core import Core
from .events import Event
from .streams import Pool, Stream
from .tensors import DeviceTensor

Key = int | tuple[int, int]
"""A device for collectives, or two ranks, lower first, for the transfers between them."""
NO_STREAM = -1


@dataclass(frozen=True)
class Work:
    done: Event
    device: int
    core: Core

    def wait(self) -> None:
        """Order the current stream after the work. The host goes on."""
        self.done.wait(self.core.streams.current(self.device))


class ProcessGroup:
    def __init__(self, core: Core, rendezvous: dict[Hashable, Communicator], name: str, rank: int, size: int) -> None:
        """The ranks of one group share `rendezvous` and `name`."""
        self.rank = rank
        self.size = size
        self._core = core
        self._rendezvous = rendezvous
        self._name = name
        self._members: dict[Key, Member] = {}
        # An entry is never replaced or removed, so an id that was given out stays true.
        self._streams: dict[Key, Stream] = {}

    def get_coll_stream_id(self, device: torch.device) -> int:
        """The stream that collectives run on, chosen now if there has been none."""
        index = self._core.streams.current_device() if device.index is None else device.index
        if index not in self._streams:
            self._streams[index] = self._draw(index)
        return self._streams[index].stream_id

    def get_p2p_stream_id(self, device: torch.device, peer: int, is_batched: int) -> int:
        """NO_STREAM until there has been such a transfer."""
        stream = self._streams.get(device.index if is_batched == 1 else self._p2p_key(device.index, peer))
        return stream.stream_id if stream else NO_STREAM

    def all_reduce(self, tensor: DeviceTensor, async_op: bool = False) -> Work | None:
        work = self._issue(
            tensor.backing.device, tensor, lambda member, view: member.all_reduce(view, view, Reduction.SUM)
        )
        return work if async_op else work.wait()  # type: ignore[func-returns-value]

    def send(self, tensor: DeviceTensor, peer: int) -> None:
        self._transfer(tensor, peer, Member.send)

    def recv(self, tensor: DeviceTensor, peer: int) -> None:
        self._transfer(tensor, peer, Member.receive)

    def _transfer(self, tensor: DeviceTensor, peer: int, make: Callable[[Member, TensorView, int], Task]) -> None:
        key = self._p2p_key(tensor.backing.device, peer)
        their_rank = key.index(peer) if isinstance(key, tuple) else peer
        self._issue(key, tensor, lambda member, view: make(member, view, their_rank)).wait()

    def _p2p_key(self, device: int, peer: int) -> Key:
        if not self._core.streams.options.separate_p2p_streams:
            return device
        return min(self.rank, peer), max(self.rank, peer)

    def _issue(self, key: Key, tensor: DeviceTensor, make: Callable[[Member, TensorView], Task]) -> Work:
        streams, device = self._core.streams, tensor.backing.device
        if key not in self._members:
            self._members[key] = self._connect(key)
            # A stream is drawn even when asking for its id has already stored one, which then stays.
            self._streams.setdefault(key, self._draw(device))
        stream = self._streams[key]
        stream.wait_stream(streams.current(device))
        with streams.using(stream):
            streams.launch(make(self._members[key], tensor.kernel_view()), device)
        tensor.record_stream(stream)
        return Work(stream.record_event(), device, self._core)

    def _connect(self, key: Key) -> Member:
        pair = key if isinstance(key, tuple) else None
        rank, size = (pair.index(self.rank), len(pair)) if pair else (self.rank, self.size)
        communicator = self._rendezvous.setdefault((self._name, pair), Communicator(size))
        return communicator.join(self._core.host, rank, size)

    def _draw(self, device: int) -> Stream:
        streams = self._core.streams
        return streams.draw(Pool.HIGH if streams.options.high_priority_collectives else Pool.NORMAL, device)
