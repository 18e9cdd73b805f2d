"""The nodes of the graph tree. A path from a root is the sequence of calls in one generation."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..storage import Storage
from ..streams import Stream
from ..tensors import DeviceTensor, empty_like
from . import update_plan
from .capture import NPUGraph, capturing
from .deferred_update import replay_with_update
from .log import log

Model = Callable[[list[Any]], Sequence[Any]]
"""It takes tensors and ints in a list, which it empties."""
MOVED_INPUTS = MOVED_STATIC_INPUT, MOVED_OUTPUT = "StaticInputIdx", "CudagraphManagedIdx"


class Mode(Enum):
    INFERENCE = "inference"
    FORWARD = "forward"
    """A forward pass whose backward pass is still to come."""
    BACKWARD = "backward"


@dataclass(eq=False)
class Function:
    """A model, for one key."""

    id: int
    model: Model
    static_inputs: frozenset[int]
    """Those, such as parameters, that a graph reads in place. The others are copied in."""
    mutated_inputs: frozenset[int]
    mode: Mode

    @property
    def plan(self) -> update_plan.Plan:
        return getattr(self.model, update_plan.ATTRIBUTE, None) or []


class Node:
    def __init__(self, number: int, parent: Node | None) -> None:
        self.id = number
        self.parent = parent
        self.children: defaultdict[Function, list[RecordedNode]] = defaultdict(list)
        self._handed_out: dict[int, weakref.ref[Storage]] = {}
        """By address: the outputs of this node's latest run."""

    def __str__(self) -> str:
        return f"GraphID(id={self.id})"

    def path(self) -> Iterator[Node]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def live_outputs(self) -> list[Storage]:
        """Those of the whole path that the caller still holds."""
        return [live for node in self.path() for ref in node._handed_out.values() if (live := ref())]

    def dead_addresses(self) -> set[int]:
        return {address for node in self.path() for address, ref in node._handed_out.items() if ref() is None}

    def owns(self, value: Any) -> bool:
        return isinstance(value, DeviceTensor) and value.backing in self.live_outputs()

    def _hand_out(self, outputs: Sequence[Any], borrowed: dict[int, Storage]) -> list[Any]:
        """Lend the outputs to the caller. One that is a view of an input stays a view of that input."""
        tensors = [each for each in outputs if isinstance(each, DeviceTensor) and each.backing.size]
        own = {each.backing.address: each.backing.lend() for each in tensors if each.backing.address not in borrowed}
        self._handed_out = {address: weakref.ref(storage) for address, storage in own.items()}
        storages = own | borrowed
        return [
            DeviceTensor(storages.get(each.backing.address, each.backing), each)
            if isinstance(each, DeviceTensor)
            else each
            for each in outputs
        ]


def _storages(values: Sequence[Any]) -> dict[int, Storage]:
    return {each.backing.address: each.backing for each in values if isinstance(each, DeviceTensor)}


class WarmUpNode(Node):
    """One eager run, on the stream that captures will use. It is never run again."""

    def run(self, function: Function, inputs: list[Any], stream: Stream) -> list[Any]:
        streams, borrowed = stream.registry, _storages(inputs)
        streams.synchronize()
        with streams.using(stream):
            outputs = function.model(inputs)
        streams.current().wait_stream(stream)
        return self._hand_out(outputs, borrowed)


class RecordedNode(Node):
    """A captured graph, and the conditions under which replaying it is right.

    Each node keeps a memory pool to itself. torch_npu shares one among all paths, which only saves memory.
    """

    def __init__(
        self, number: int, parent: Node | None, function: Function, inputs: Sequence[Any], graph: NPUGraph
    ) -> None:
        super().__init__(number, parent)
        self._function = function
        self._graph = graph
        self._fixed_addresses = {
            index: each.data_ptr()
            for index, each in enumerate(inputs)
            if isinstance(each, DeviceTensor)
            and (index in function.static_inputs or (parent is not None and parent.owns(each)))
        }
        self._buffers = {
            index: empty_like(graph.core, each, each.backing.device)
            for index, each in enumerate(inputs)
            if isinstance(each, DeviceTensor) and index not in self._fixed_addresses
        }
        self._expected_dead = parent.dead_addresses() if parent else set()
        self._outputs: list[Any] = []

    def mismatch(self, inputs: Sequence[Any]) -> str | None:
        """Why this recording cannot serve the call, if it cannot."""
        for index, address in self._fixed_addresses.items():
            if inputs[index].data_ptr() != address:
                return MOVED_STATIC_INPUT if index in self._function.static_inputs else MOVED_OUTPUT
        # With a shared pool, the graph writes where outputs that were dead at its recording used to be.
        if self.parent is not None and not self._expected_dead <= self.parent.dead_addresses():
            return "ExpectedDeadIndicesBeforeGraph"
        return None

    def record(self, inputs: list[Any], stream: Stream) -> list[Any]:
        """Capturing computes nothing, so it is followed by an update and a first replay."""
        plan, graph, borrowed = self._function.plan, self._graph, self._borrowed(inputs)
        updates = update_plan.resolve(plan, inputs)
        captured_inputs = [self._buffers.get(index, each) for index, each in enumerate(inputs)]
        self._copy_in(inputs)
        with capturing(graph, stream=stream, auto_dispatch_capture=True, capture_error_mode="thread_local"):
            outputs = self._function.model(captured_inputs)
        update_plan.check_against(plan, [record.call for record in graph.records])
        self._outputs = [_unowned(each) if _address(each) in borrowed else each for each in outputs]
        if updates:
            graph.update(updates)
        log.debug("NPUGRAPH-TREE Node Record node=%s recorded: outputs=%d", self, len(outputs))
        graph.replay()
        return self._hand_out(self._outputs, borrowed)

    def replay(self, inputs: list[Any]) -> list[Any]:
        """The outputs are at the addresses of the last run's, which are overwritten without notice."""
        log.debug("NPUGRAPH-TREE Node Run node=%s", self)
        # Both are taken first, because copying empties the list.
        updates, borrowed = update_plan.resolve(self._function.plan, inputs), self._borrowed(inputs)
        replay_with_update(self._graph, updates, lambda: self._copy_in(inputs))
        return self._hand_out(self._outputs, borrowed)

    def _borrowed(self, inputs: Sequence[Any]) -> dict[int, Storage]:
        return _storages([inputs[index] for index in self._fixed_addresses])

    def _copy_in(self, inputs: list[Any]) -> None:
        for index, buffer in self._buffers.items():
            buffer.copy_(inputs[index])
        inputs.clear()


def _address(value: Any) -> int | None:
    return value.backing.address if isinstance(value, DeviceTensor) else None


def _unowned(tensor: DeviceTensor) -> DeviceTensor:
    """The tensor's place and shape, without keeping the caller's input alive."""
    backing = tensor.backing
    return DeviceTensor(Storage(backing.core, backing.device, backing.address, backing.size), tensor)
