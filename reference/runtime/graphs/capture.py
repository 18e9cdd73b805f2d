"""NPUGraph: capture, replay and update."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...device.graphs import CaptureMode, Graph, TaskGroup
from ..core import Core
from ..events import ExternalEvent
from ..streams import Stream
from .log import log
from .updatable import UpdatableCall

PoolHandle = tuple[int, int]
_pool_numbers = itertools.count(1)


def graph_pool_handle() -> PoolHandle:
    return 0, next(_pool_numbers)


@dataclass(frozen=True)
class DispatchRecord:
    call: UpdatableCall
    group: TaskGroup
    updated: ExternalEvent


@dataclass(frozen=True)
class _Captured:
    graph: Graph
    stream: Stream
    pool: PoolHandle
    destroy: Callable[[], object]


class NPUGraph:
    """Empty, then capturing, then captured, and empty again after reset()."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.update_stream = core.update_stream(core.streams.current_device())
        self.auto_dispatch_capture = False
        self.records: list[DispatchRecord] = []
        self._captured: _Captured | None = None

    def capture_begin(self, pool: PoolHandle | None = None, capture_error_mode: str = "global") -> None:
        streams = self.core.streams
        stream = streams.current()
        if capture_error_mode not in [mode.name.lower() for mode in CaptureMode]:
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode!r}")
        if streams.options.queue_level == 2:
            raise RuntimeError("a graph cannot be captured with TASK_QUEUE_ENABLE = 2")
        if self._captured is not None:
            raise RuntimeError("this NPUGraph already owns a captured graph")
        if stream == streams.default():
            raise RuntimeError("a graph must be captured on a non-default stream")
        graph = self.core.host.begin_capture(stream.queue, CaptureMode[capture_error_mode.upper()])
        allocator, own_pool = self.core.allocator(), pool or graph_pool_handle()
        self.update_stream = self.core.update_stream(stream.device_index)
        allocator.begin_capture(graph, own_pool)
        host = self.core.host

        def destroy() -> None:
            allocator.release_pool(own_pool)
            host.destroy_graph(graph)

        self._captured = _Captured(graph, stream, own_pool, self.core.finalizers.when_dead(self, destroy))

    def capture_end(self) -> None:
        if self._captured is None or self.core.streams.current() != self._captured.stream:
            raise RuntimeError("a capture must end on the same stream it began on")
        graph = self._captured.graph
        try:
            self.core.host.end_capture(self._captured.stream.queue)
        except RuntimeError:
            if not graph.capturing:
                self.core.allocator().end_capture(graph)
                self.reset()
            raise
        self.core.allocator().end_capture(graph)

    def replay(self) -> None:
        """Run on the current stream, reading whatever the inputs hold by then."""
        log.debug("NPUGRAPH Replay graph_id=%s", id(self))
        captured = self._finished("replay")
        stream = self.core.streams.current(captured.stream.device_index)
        if self.core.host.capture_of(stream.queue) is not None:
            raise RuntimeError("a graph cannot be replayed during NPU graph capture")
        self.core.generator(stream.device_index).prepare_replay(captured.graph)
        self.core.host.replay(captured.graph, stream.queue)
        self.core.streams.block_if_asked(stream)

    def pool(self) -> PoolHandle:
        return self._finished("pool").pool

    def reset(self) -> None:
        if self._captured is not None:
            self._captured.destroy()
        self._captured = None
        self.records.clear()

    def capture_updatable(self, call: UpdatableCall) -> None:
        """Capture the call behind a flag. From now on every replay stops there until it gets an update."""
        host, stream = self.core.host, self.core.streams.current()
        # Copied, so that editing a list afterwards changes nothing.
        call = replace(call, keywords=copy.deepcopy(call.keywords))
        kernel = call.build(call.keywords)
        updated = ExternalEvent(self.core.streams)
        updated.wait(stream)
        host.begin_task_group(stream.queue)
        host.launch(stream.queue, kernel)
        self.records.append(DispatchRecord(call, host.end_task_group(stream.queue), updated))

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Patch each record and then set its flag, which releases one replay. There is no fence here."""
        log.debug("NPUGraph: updating graph (%s inputs)...", len(cpu_update_input))
        if not self.auto_dispatch_capture:
            raise RuntimeError("a graph captured without auto_dispatch_capture does not support update")
        changes = list(cpu_update_input) * (len(self.records) if len(cpu_update_input) == 1 else 1)
        if len(changes) != len(self.records):
            raise RuntimeError(
                f"{len(self.records)} operators need to be updated by capture, not {len(cpu_update_input)}"
            )
        host, queue = self.core.host, self.update_stream.queue
        # Unknown keys are ignored, and omitted ones keep their last value.
        merged = [
            {name: change.get(name, last) for name, last in record.call.keywords.items()}
            for record, change in zip(self.records, changes, strict=True)
        ]
        # All are built first, so that a value which is refused releases nothing.
        patches = [(record, each, record.call.build(each)) for record, each in zip(self.records, merged, strict=True)]
        for record, keywords, kernel in patches:
            record.call.keywords = keywords
            host.begin_update(queue, record.group)
            host.launch(queue, kernel)
            host.end_update(queue)
            record.updated.record(self.update_stream)

    def _finished(self, action: str) -> _Captured:
        if self._captured is None or self._captured.graph.capturing:
            raise RuntimeError(f"NPUGraph.{action} was called without a preceding successful capture")
        return self._captured


@contextlib.contextmanager
def capturing(
    graph: NPUGraph,
    pool: PoolHandle | None = None,
    stream: Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """torch.npu.graph."""
    core = graph.core
    stream, device = stream or core.capture_stream, core.streams.current_device()
    graph.auto_dispatch_capture = auto_dispatch_capture
    log.debug(
        "NPUGRAPH Capture device=%s, pool=%s, mode=%s, auto_dispatch=%s",
        *(device, (pool,) if pool else (), capture_error_mode, auto_dispatch_capture),
    )
    core.streams.synchronize()
    core.empty_cache()
    with core.streams.using(stream):
        graph.capture_begin(pool, capture_error_mode)
        core.thread.interceptor = graph.capture_updatable if auto_dispatch_capture else None
        try:
            yield
        except BaseException as error:
            log.error("NPUGraph: ERROR in capture: %r, graph_id=%s", error, id(graph))
            raise
        else:
            log.debug("NPUGraph: capture completed, graph_id=%s, device=%s", id(graph), device)
        finally:
            core.thread.interceptor = None
            graph.capture_end()
