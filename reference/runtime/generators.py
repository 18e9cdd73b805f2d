"""A device's random generator: a seed, and an offset that each random operator moves on."""

from dataclasses import dataclass

import torch

from ..device.graphs import Graph
from ..device.kernels import kernels
from ..device.memory import Memory, TensorView
from .streams import StreamRegistry

_COUNTER = torch.int64


@dataclass
class GraphCounters:
    """A graph reads the seed and the offset from device memory, which each replay fills first."""

    seed: TensorView
    offset: TensorView
    used: int = 0


class Generator:
    def __init__(self, streams: StreamRegistry, device: int) -> None:
        self._streams = streams
        self._device = device
        self._seed = torch.initial_seed()
        self._offset = 0
        self._graphs: dict[Graph, GraphCounters] = {}

    def manual_seed(self, seed: int) -> None:
        if self._capture() is None:
            self._seed, self._offset = seed, 0
        elif seed != self._seed:
            raise RuntimeError("during a capture, a new seed must be the same as the original seed")

    def take(self) -> tuple[int, int] | tuple[TensorView, TensorView, int]:
        """The counters for one operator on the current stream."""
        graph = self._capture()
        if graph is None:
            return self._advance(1)
        if graph not in self._graphs:
            memory, card = self._streams.host.memory, self._streams.host.card(self._device)
            self._graphs[graph] = GraphCounters(_counter(memory, card), _counter(memory, card))
        counters = self._graphs[graph]
        ahead, counters.used = counters.used, counters.used + 1
        return counters.seed, counters.offset, ahead

    def prepare_replay(self, graph: Graph) -> None:
        if counters := self._graphs.get(graph):
            for target, value in zip((counters.seed, counters.offset), self._advance(counters.used), strict=True):
                self._streams.launch(kernels.operator("fill", torch.fill, (target, value), {}, [target]), self._device)

    def _advance(self, operators: int) -> tuple[int, int]:
        offset, self._offset = self._offset, self._offset + operators
        return self._seed % (torch.iinfo(_COUNTER).max), offset

    def _capture(self) -> Graph | None:
        return self._streams.host.capture_of(self._streams.current(self._device).queue)


def _counter(memory: Memory, card: int) -> TensorView:
    return TensorView(memory.allocate(_COUNTER.itemsize, card), _COUNTER, (), ())
