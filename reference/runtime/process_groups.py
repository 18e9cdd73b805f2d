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
NO_STREAM = NO_PEER = -1


@dataclass(frozen=True)
class Work:
    done: Event
    device: int
    core: Core

    def wait(self) -> None:
        """Order the current stream after the work. The host goes on."""
        self.done.wait(self.core.streams.current(self.device))


class ProcessGroup:
    def __init__(
        self,
        core: Core,
        rendezvous: dict[Hashable, Communicator],
        name: Hashable,
        rank: int,
        size: int,
        buffer_name: str | None = None,
    ) -> None:
        """The ranks of one group share `rendezvous` and `name`."""
        self.rank = rank
        self.size = size
        self._core = core
        self._rendezvous = rendezvous
        self._name = name
        self._buffer_name = buffer_name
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
        return self._id_at(device.index if is_batched else self._p2p_key(device.index, peer))

    def get_stream_id(self, p2p: bool = False, peer: int = NO_PEER) -> int:
        """For the current device. NO_STREAM until there has been such a collective or transfer."""
        device = self._core.streams.current_device()
        key = self._p2p_key(device, peer) if p2p else device
        if isinstance(key, tuple) and peer < 0:
            raise RuntimeError(f"peer {peer}: expected value >= 0")
        return self._id_at(key)

    def abort_hccl_comm(self) -> None:
        """The next collective makes a new communicator, and runs on the stream that the old one had."""
        self._members.clear()
        self._name = self._name, "after an abort"

    def all_reduce(self, tensor: DeviceTensor, async_op: bool = False) -> Work | None:
        work = self._issue(
            tensor.backing.device, tensor, lambda member, view: member.all_reduce(view, view, Reduction.SUM)
        )
        return work if async_op else work.wait()  # type: ignore[func-returns-value]

    def send(self, tensor: DeviceTensor, peer: int) -> None:
        self._transfer(tensor, peer, Member.send)

    def recv(self, tensor: DeviceTensor, peer: int) -> None:
        self._transfer(tensor, peer, Member.receive)

    def _id_at(self, key: Key) -> int:
        return self._streams[key].stream_id if key in self._streams else NO_STREAM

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
        if key not in self._streams:
            self._streams[key] = self._draw(device)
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
        if self._buffer_name is None:
            return self._draw_from_pool(device)
        shared, key = self._core.streams_by_buffer, (self._buffer_name, device)
        if key not in shared:
            shared[key] = self._draw_from_pool(device)
        return shared[key]

    def _draw_from_pool(self, device: int) -> Stream:
        streams = self._core.streams
        if streams.current(device).pool is Pool.SYNC_LAUNCH:
            return streams.draw(Pool.SYNC_LAUNCH, device)
        return streams.draw(Pool.HIGH if streams.options.high_priority_collectives else Pool.NORMAL, device)
