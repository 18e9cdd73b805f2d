"""The device as one host process sees it. The emulator and the reference runtime both call this."""

import copy
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from .checker.clocks import HostTrack, Track
from .checker.origins import calling_line
from .errors import Code, DeviceError, require
from .findings import Origin
from .graphs import CapturedPoint, CaptureMode, Graph, TaskGroup
from .machine import Machine
from .tasks import Kernel, Point, Stream, Task, Timestamp, WaitFor


@dataclass(eq=False)
class Event:
    """Remembers its latest record. A wait follows the record that was latest when the wait was issued."""

    point: Point | CapturedPoint | None = None
    stamp: Timestamp | None = None
    housekeeping: bool = False
    """It is an allocator's, whose queries tell the program nothing."""


class Host:
    def __init__(
        self,
        machine: Machine,
        name: str,
        cards: Sequence[int] | None = None,
        locate: Callable[[], Origin | None] = calling_line,
    ) -> None:
        """`locate` gives the line of Python behind the call that is being made."""
        self.machine = machine
        self.memory = machine.memory
        self.name = name
        self.cards = list(range(machine.config.cards) if cards is None else cards)
        """The card behind each of this process's device indices."""
        self.gone = False
        self._track = HostTrack(name)
        self._locate = locate if machine.checker else lambda: None
        self._devices: dict[Stream, int] = {}
        self._stream_users: dict[Stream | Graph, tuple[int, int]] = {}
        """The card of each, and how many of that card's streams it holds."""
        self._lanes: WeakSet[Stream] = WeakSet()
        self._captures: dict[Stream, Graph] = {}
        self._updates: dict[Stream, tuple[TaskGroup, list[Kernel]]] = {}
        self._thread = threading.local()
        self._stream_numbers = itertools.count()
        self._graph_numbers = itertools.count()

    def card(self, device: int) -> int:
        reason = f"device {device} is not one of the {len(self.cards)} visible"
        require(0 <= device < len(self.cards), reason, Code.INVALID_DEVICE)
        return self.cards[device]

    def leave(self) -> None:
        """The process has ended: its queued work goes with it."""
        with self.machine.lock:
            self.gone = True
            ended = DeviceError(Code.TASK_FAILED, f"{self.name} has ended")
            self.machine.abandon([*self._devices, *self._lanes], ended)
            for user in list(self._stream_users):
                self._release_streams(user)
            if self.machine.checker:
                self.machine.checker.host_left(self._track)

    # Streams

    def create_stream(self, device: int, label: str | None = None) -> Stream:
        label = label or f"stream #{next(self._stream_numbers)}"
        name = f"{label} of {self.name} on card {self.card(device)}"
        stream = Stream(name, Track(name, self._track))
        with self.machine.lock:
            self._take_stream(stream, device)
            self._devices[stream] = device
        return stream

    def available_streams(self, device: int) -> int:
        return self.machine.config.streams_per_card - self.machine.streams_taken[self.card(device)]

    def destroy_stream(self, stream: Stream) -> None:
        with self.machine.lock:
            self.machine.abandon([stream], DeviceError(Code.TASK_FAILED, f"{stream.name} was destroyed"))
            del self._devices[stream]
            self._release_streams(stream)

    def launch(self, stream: Stream, task: Task, may_block: bool = True) -> None:
        task.check(self.memory)
        with self.machine.lock:
            if stream in self._updates:
                if not isinstance(task, Kernel):
                    raise DeviceError(Code.TASK_GROUP, f"an update takes only kernels, not {task.name}")
                self._updates[stream][1].append(task)
            elif stream in self._captures:
                captured = copy.copy(task)  # The caller may launch it again, from another line.
                captured.captured_at = self._locate()
                self._captures[stream].add(stream, captured)
            else:
                if may_block:
                    self.machine.make_room(stream)
                self.machine.enqueue(stream, [task], self._locate())

    def launch_side_by_side(self, stream: Stream, tasks: Sequence[Task]) -> None:
        """None of them waits for another, and the stream goes on when all are done."""
        for task in tasks:
            task.check(self.memory)
        with self.machine.lock:
            require(
                stream not in self._captures, "a batch of transfers in a capture is not modelled", Code.NOT_MODELLED
            )
            self.machine.make_room(stream)
            stream.raise_if_failed()
            start, line = stream.end, self._locate()
            for index, task in enumerate(tasks, 1):
                track = stream.track.lane(index)
                self._lanes.add(lane := Stream(track.name, track))
                self.machine.enqueue(lane, [WaitFor(start, "earlier work"), task], line)
                self.machine.enqueue(stream, [WaitFor(lane.end, f"the end of {task.name}")], line)

    def query_stream(self, stream: Stream) -> bool:
        self._refuse_if_capturing([stream])
        with self.machine.lock:
            return self._poll([stream.end])

    def synchronize_stream(self, stream: Stream) -> None:
        self._refuse_if_capturing([stream])
        with self.machine.lock:
            self._wait([stream.end])

    def synchronize_device(self, device: int) -> None:
        with self.machine.lock:
            streams = [stream for stream, its_device in self._devices.items() if its_device == device]
            self._refuse_if_capturing(streams)
            self._wait([stream.end for stream in streams])

    # Events

    def record(self, event: Event, stream: Stream) -> None:
        with self.machine.lock:
            if stream in self._captures:
                event.point, event.stamp = self._captures[stream].end_of(stream), None
            else:
                stamp = Timestamp()
                self.launch(stream, stamp)
                event.point, event.stamp = stream.end, stamp

    def wait_event(self, stream: Stream, event: Event) -> None:
        with self.machine.lock:
            point = event.point
            if isinstance(point, Point):
                reason = f"{stream.name} is capturing, and cannot wait for an event from outside the capture"
                require(stream not in self._captures, reason, Code.CAPTURE_DEPENDENCY)
                self.launch(stream, WaitFor(point))
            elif point is not None and point.graph.capturing:
                # This is how a side stream joins a capture.
                if stream not in point.graph.lanes:
                    self._take_stream(point.graph, self._devices[stream])
                graph = self._captures.setdefault(stream, point.graph)
                require(graph is point.graph, "one capture cannot wait for another", Code.CAPTURE_DEPENDENCY)
                graph.add(stream, point)

    def query_event(self, event: Event, housekeeping: bool = False) -> bool:
        return self._poll(self._points_of(event), housekeeping or event.housekeeping)

    def synchronize_event(self, event: Event) -> None:
        self._wait(self._points_of(event))

    def elapsed_milliseconds(self, start: Event, end: Event) -> float:
        if start.stamp is None or end.stamp is None or not all(map(self.query_event, (start, end))):
            raise DeviceError(Code.INVALID_ARGUMENT, "both events must have been recorded and reached")
        return (end.stamp.seconds - start.stamp.seconds) * 1000

    # Graphs

    def capture_of(self, stream: Stream) -> Graph | None:
        return self._captures.get(stream)

    def begin_capture(self, stream: Stream, mode: CaptureMode) -> Graph:
        with self.machine.lock:
            self._refuse_if_capturing([stream])
            name = f"graph #{next(self._graph_numbers)} of {self.name}"
            graph = Graph(name, stream, mode, threading.get_ident())
            self._take_stream(graph, self._devices[stream])
            self._captures[stream] = graph
            return graph

    def end_capture(self, stream: Stream) -> Graph:
        with self.machine.lock:
            graph = self._active_capture(stream)
            require(graph.origin is stream, f"the capture began on {graph.origin.name}", Code.CAPTURE_UNMATCHED)
            same_thread = graph.mode is CaptureMode.RELAXED or graph.thread == threading.get_ident()
            require(same_thread, "the capture began on another thread", Code.CAPTURE_WRONG_THREAD)
            graph.capturing = False
            self._captures = {each: its for each, its in self._captures.items() if its is not graph}
            graph.check_complete()
            return graph

    def destroy_graph(self, graph: Graph) -> None:
        """Until now it has held a stream of the card for each of its lanes."""
        with self.machine.lock:
            self._release_streams(graph)

    def replay(self, graph: Graph, stream: Stream) -> None:
        with self.machine.lock:
            self._refuse_if_capturing([stream])
            require(not graph.capturing, f"{graph.name} is still being captured", Code.STREAM_CAPTURED)
            self.machine.make_room(stream)
            stream.raise_if_failed()
            lanes, line = graph.instantiate(stream.end), self._locate()
            origin, tasks = next(iter(lanes.items()))
            finished = WaitFor(origin.point(len(tasks)), "the end of a replay")
            self._lanes.update(lanes)
            for lane, tasks in lanes.items():
                self.machine.enqueue(lane, tasks, line)
            self.machine.enqueue(stream, [finished], line)

    def begin_task_group(self, stream: Stream) -> None:
        self._active_capture(stream).begin_group(stream)

    def end_task_group(self, stream: Stream) -> TaskGroup:
        return self._active_capture(stream).end_group(stream)

    def begin_update(self, stream: Stream, group: TaskGroup) -> None:
        with self.machine.lock:
            self._refuse_if_capturing([stream])
            require(stream not in self._updates, f"{stream.name} is already in an update", Code.TASK_GROUP)
            self._updates[stream] = group, []

    def end_update(self, stream: Stream) -> None:
        with self.machine.lock:
            require(stream in self._updates, f"{stream.name} is not in an update", Code.TASK_GROUP)
            group, kernels = self._updates.pop(stream)
            self.launch(stream, group.patch(kernels))

    def exchange_capture_mode(self, mode: CaptureMode) -> CaptureMode:
        previous, self._thread.mode = getattr(self._thread, "mode", CaptureMode.GLOBAL), mode
        return previous

    def access_now(self, task: Task) -> None:
        """Declares a synchronous copy or fill. It is not captured, so a capture's mode decides if it is allowed."""
        mode = getattr(self._thread, "mode", CaptureMode.GLOBAL)
        for graph in list(self._captures.values()):
            own = graph.thread == threading.get_ident() and CaptureMode.RELAXED not in (mode, graph.mode)
            everyones = mode is CaptureMode.GLOBAL and graph.mode is CaptureMode.GLOBAL
            require(not (own or everyones), "a synchronous copy or fill during a capture", Code.CAPTURE_MODE)
        task.check(self.memory)
        if self.machine.checker:
            with self.machine.lock:
                self.machine.checker.host_touched(self._track, task, self._locate())

    def _wait(self, points: Sequence[Point]) -> None:
        self.machine.wait(points)
        self.machine.seen_by(self._track, points)

    def _poll(self, points: Sequence[Point], housekeeping: bool = False) -> bool:
        if reached := self.machine.poll(points):
            self.machine.seen_by(self._track, points, housekeeping)
        return reached

    def _take_stream(self, user: Stream | Graph, device: int) -> None:
        require(self.available_streams(device) > 0, "the card has no stream left", Code.OUT_OF_STREAMS)
        card, held = self._stream_users.get(user, (self.card(device), 0))
        self._stream_users[user] = card, held + 1
        self.machine.streams_taken[card] += 1

    def _release_streams(self, user: Stream | Graph) -> None:
        card, held = self._stream_users.pop(user, (0, 0))
        self.machine.streams_taken[card] -= held

    def _active_capture(self, stream: Stream) -> Graph:
        require(stream in self._captures, f"{stream.name} is not capturing", Code.STREAM_NOT_CAPTURED)
        return self._captures[stream]

    def _refuse_if_capturing(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            require(stream not in self._captures, f"{stream.name} is capturing", Code.STREAM_CAPTURED)

    def _points_of(self, event: Event) -> list[Point]:
        if isinstance(event.point, CapturedPoint):
            require(not event.point.graph.capturing, "the event is part of a capture", Code.EVENT_CAPTURED)
        return [event.point] if isinstance(event.point, Point) else []
