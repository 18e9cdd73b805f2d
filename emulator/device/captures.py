"""One process's captures and task updates: which streams are in one, and what becomes of their tasks."""

import copy
import itertools
import threading
from collections.abc import Sequence

from .clocks import HostTrack
from .conditions import Branch
from .errors import Code, DeviceError, require
from .findings import Origin
from .graphs import CapturedPoint, CaptureMode, Graph, TaskGroup
from .machine import Machine
from .stream_supply import StreamSupply
from .tasks import Kernel, Stream, Task

_SECONDS_FOR_A_RUNNING_GRAPH = 10


class Captures:
    def __init__(self, machine: Machine, track: HostTrack, supply: StreamSupply) -> None:
        self._machine = machine
        self._track = track
        self._supply = supply
        self._graphs: dict[Stream, Graph] = {}
        self._updates: dict[Stream, tuple[TaskGroup, list[Kernel]]] = {}
        self._branches: dict[Graph, Branch] = {}
        """The graphs of conditional branches, until their captures end."""
        self._thread = threading.local()
        self._graph_numbers = itertools.count()

    @property
    def are_under_way(self) -> bool:
        """Whether any stream is in a capture or in an update."""
        return bool(self._graphs or self._updates)

    def graph_of(self, stream: Stream) -> Graph | None:
        return self._graphs.get(stream)

    def begin(self, stream: Stream, mode: CaptureMode) -> Graph:
        with self._machine.lock:
            self.refuse_if_capturing([stream])
            name = f"graph #{next(self._graph_numbers)} of {self._track.label}"
            graph = Graph(name, stream, mode, threading.get_ident())
            self._supply.take_for_lane(graph, stream.card)
            self._graphs[stream] = graph
            self._machine.observer.capture_began(graph)
            return graph

    def add_branch(self, stream: Stream, branch: Branch) -> Graph:
        """Return the graph into which the branch of a conditional task on this stream is to be captured."""
        with self._machine.lock:
            parent = self._active(stream)
            graph = Graph(f"a branch of {parent.name}", stream, parent.mode, parent.thread)
            self._branches[graph] = branch
            return graph

    def begin_branch(self, stream: Stream, graph: Graph, mode: CaptureMode) -> None:
        with self._machine.lock:
            self.refuse_if_capturing([stream])
            is_waiting = graph in self._branches and graph not in self._graphs.values()
            require(is_waiting, f"{graph.name} is not a branch that has yet to be captured")
            graph.origin, graph.lanes, graph.mode, graph.thread = stream, {stream: []}, mode, threading.get_ident()
            self._graphs[stream] = graph
            self._machine.observer.capture_began(graph)

    def join(self, stream: Stream, point: CapturedPoint) -> None:
        """Capture a wait for a point of a capture. A side stream joins the capture in this way."""
        if stream not in point.graph.lanes:
            self._supply.take_for_lane(point.graph, stream.card)
        graph = self._graphs.setdefault(stream, point.graph)
        require(graph is point.graph, "one capture cannot wait for another", Code.CAPTURE_CONFLICT)
        graph.add(stream, point)

    def end(self, stream: Stream) -> Graph:
        with self._machine.lock:
            graph = self._active(stream)
            require(graph.origin is stream, f"the capture began on {graph.origin.name}", Code.CAPTURE_UNMATCHED)
            same_thread = graph.mode is CaptureMode.RELAXED or graph.thread == threading.get_ident()
            require(same_thread, "the capture began on another thread", Code.CAPTURE_WRONG_THREAD)
            graph.capturing = False
            self._graphs = {other: its_graph for other, its_graph in self._graphs.items() if its_graph is not graph}
            self._machine.observer.capture_ended(graph)
            if graph.is_invalidated:
                self._supply.release(graph)
                raise DeviceError(Code.CAPTURE_INVALIDATED, "an earlier error has invalidated the capture")
            graph.check_complete()
            if branch := self._branches.pop(graph, None):
                branch.fill(graph)
            return graph

    def destroy(self, graph: Graph) -> None:
        """Give the graph's streams back. With pooled queues they stay in the pool, and its replays must end first."""
        with self._machine.lock:
            if self._machine.config.platform.pools_queues:
                ends = [end for end in graph.replays_end if end.stream.failure is None]
                has_ended = self._machine.wait_at_most(ends, _SECONDS_FOR_A_RUNNING_GRAPH)
                require(has_ended, f"{graph.name} is still running", Code.GRAPH_RUNNING)
                self._machine.seen_by(self._track, ends)
            self._supply.release(graph)

    def begin_task_group(self, stream: Stream) -> None:
        self._active(stream).begin_group(stream)

    def end_task_group(self, stream: Stream) -> TaskGroup:
        return self._active(stream).end_group(stream)

    def begin_update(self, stream: Stream, group: TaskGroup) -> None:
        with self._machine.lock:
            self.refuse_if_capturing([stream])
            require(stream not in self._updates, f"{stream.name} is already in an update", Code.TASK_GROUP)
            self._updates[stream] = group, []

    def end_update(self, stream: Stream) -> Task:
        """Return the task that patches the group, for the caller to launch on the stream."""
        with self._machine.lock:
            require(stream in self._updates, f"{stream.name} is not in an update", Code.TASK_GROUP)
            group, kernels = self._updates.pop(stream)
            return group.patch(kernels)

    def intercept(self, stream: Stream, task: Task, origin: Origin | None) -> bool:
        """Put a launched task into the stream's update or capture, and tell whether the stream is in one."""
        if stream in self._updates:
            if not isinstance(task, Kernel):
                raise DeviceError(Code.TASK_TYPE, f"an update takes only kernels, not {task.name}")
            (group, kernels), kernel = self._updates[stream], copy.copy(task)
            self._machine.observer.updated(stream, group, kernel)
            kernels.append(kernel)
        elif stream in self._graphs:
            captured = copy.copy(task)  # The caller may launch it again, from another line.
            captured.captured_at = origin
            self._machine.observer.captured(stream, captured, self._graphs[stream])
            self._graphs[stream].add(stream, captured)
        else:
            return False
        return True

    def add_side_by_side(self, stream: Stream, tasks: Sequence[tuple[Task, Origin | None]]) -> None:
        """Capture each task in a lane of its own, which forks from the stream and joins it again."""
        graph = self._active(stream)
        start = graph.end_of(stream)
        for index, (task, origin) in enumerate(tasks, 1):
            self.join(lane := Stream(stream.track.lane(index)), start)
            self.intercept(lane, task, origin)
            graph.add(stream, graph.end_of(lane))

    def exchange_mode(self, mode: CaptureMode) -> CaptureMode:
        previous, self._thread.mode = getattr(self._thread, "mode", CaptureMode.GLOBAL), mode
        return previous

    def refuse_if_capturing(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            if stream in self._graphs:
                raise DeviceError(Code.STREAM_CAPTURED, f"{stream.name} is capturing")

    def check_synchronous_call(self, card: int | None) -> None:
        """A synchronous copy or fill is not captured, so the modes decide whether it is allowed during a capture.

        Only the captures on the calling thread's card count. If that is None, all do.
        """
        mode = getattr(self._thread, "mode", CaptureMode.GLOBAL)
        for stream, graph in list(self._graphs.items()):
            if card in (None, stream.card):
                own = graph.thread == threading.get_ident() and CaptureMode.RELAXED not in (mode, graph.mode)
                everyones = mode is CaptureMode.GLOBAL and graph.mode is CaptureMode.GLOBAL
                require(not (own or everyones), "a synchronous copy or fill during a capture", Code.CAPTURE_MODE)

    def _active(self, stream: Stream) -> Graph:
        require(stream in self._graphs, f"{stream.name} is not capturing", Code.STREAM_NOT_CAPTURED)
        return self._graphs[stream]
