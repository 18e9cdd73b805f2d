"""The device as one host process sees it. The emulator and the reference runtime both call this."""

import copy
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

from .checker.blocks import BlockEvent
from .checker.clocks import Capture, HostTrack, Stamp, Track
from .checker.origins import calling_line
from .checker.pinned import PinnedMemory
from .errors import Code, DeviceError, require
from .findings import Origin
from .graphs import CapturedPoint, CaptureMode, Graph, TaskGroup
from .machine import Machine
from .spans import Span
from .stream_supply import StreamSupply
from .tasks import Kernel, Point, Stream, Task, Timestamp, WaitFor

_SECONDS_FOR_A_RUNNING_GRAPH = 10


@dataclass(eq=False)
class Event:
    """An event remembers its latest record. A wait follows the record that was latest when the wait was issued."""

    point: Point | CapturedPoint | None = None
    stamp: Timestamp | None = None
    housekeeping: bool = False
    """It is an allocator's, whose queries tell the program nothing."""
    is_awaitable: bool = True
    """One that only marks progress or time is not, and CANN leaves its records out of a capture."""
    is_interprocess: bool = False
    """Such an event is a flag in memory, for which any card can wait."""
    waits: dict[Stream, Point] = field(default_factory=dict)
    """Each stream that has waited for it has the end of its latest such wait."""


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
        self._last_failure: DeviceError | None = None
        self._track = HostTrack(name)
        with machine.lock:
            self._checked = machine.checker.host_came(self._track) if machine.checker else None
        self._locate = locate if machine.checker else lambda: None
        self._devices: dict[Stream, int] = {}
        self._supply = StreamSupply(machine)
        self._unnamed: set[Stream] = set()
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

    @property
    def failure(self) -> DeviceError | None:
        """The error of a stream that failed or was stuck, which has had its finding."""
        if self.gone:
            return self._last_failure
        return next((stream.failure for stream in self._devices if stream.failure), None)

    def leave(self) -> None:
        """The process has ended: its queued work goes with it."""
        with self.machine.lock:
            if self.gone:
                return
            self._last_failure = self.failure
            self.gone = True
            ended = DeviceError(Code.TASK_FAILED, f"{self.name} has ended")
            self.machine.abandon([*self._devices, *self._lanes], ended, is_orderly=True)
            self._supply.release_all()
            if self.machine.checker:
                self.machine.checker.host_left(self._track)

    # Streams

    def create_stream(self, device: int, label: str | None = None) -> Stream:
        stream = Stream(Track(label or f"stream #{next(self._stream_numbers)}", self._track, self.card(device)))
        with self.machine.lock:
            self._supply.take(stream, self.card(device))
            self._devices[stream] = device
            if label is None:
                self._unnamed.add(stream)
        return stream

    def name_stream(self, stream: Stream, label: str, is_process_groups: bool = False) -> None:
        """Give a stream of a pool the name by which the user knows it, now that it has been handed out."""
        self._unnamed.discard(stream)
        stream.track.label, stream.track.is_process_groups = label, is_process_groups

    def available_streams(self, device: int) -> int:
        return self._supply.available(self.card(device))

    def destroy_stream(self, stream: Stream) -> None:
        with self.machine.lock:
            self.machine.abandon(
                [stream], DeviceError(Code.TASK_FAILED, f"{stream.name} was destroyed"), is_orderly=True
            )
            self._unnamed.discard(stream)
            del self._devices[stream]
            self._supply.release(stream)

    def launch(self, stream: Stream, task: Task, may_block: bool = True) -> None:
        task.check(self.memory)
        with self.machine.lock:
            origin = self._prepare(stream, task)
            if stream in self._updates:
                self._add_to_update(stream, task)
            elif stream in self._captures:
                self._add_to_capture(stream, task, origin)
            else:
                if may_block:
                    self.machine.make_room(stream)
                self.machine.enqueue(stream, [task], origin)

    def launch_side_by_side(self, stream: Stream, tasks: Sequence[Task]) -> None:
        """Launch tasks of which none waits for another. The stream goes on when all are done."""
        for task in tasks:
            task.check(self.memory)
        with self.machine.lock:
            require(
                stream not in self._captures, "a batch of transfers in a capture is not modelled", Code.NOT_MODELLED
            )
            self.machine.make_room(stream)
            stream.raise_if_failed()
            start = stream.end
            for index, task in enumerate(tasks, 1):
                line, track = self._prepare(stream, task), stream.track.lane(index)
                self._lanes.add(lane := Stream(track, track.name))
                self.machine.enqueue(lane, [WaitFor(start, "earlier work"), task], line)
                self.machine.enqueue(stream, [WaitFor(lane.end, f"the end of {task.name}")], line)

    def query_stream(self, stream: Stream) -> bool:
        self._refuse_if_capturing([stream])
        with self.machine.lock:
            return self._poll([stream.end])

    def synchronize_stream(self, stream: Stream) -> None:
        self._refuse_if_capturing([stream])
        with self.machine.lock:
            self._catch_up(stream.track.card)
            self._wait([stream.end])

    def synchronize_device(self, device: int) -> None:
        with self.machine.lock:
            streams = [stream for stream, its_device in self._devices.items() if its_device == device]
            self._refuse_if_capturing(streams)
            self._catch_up(self.card(device))
            self._wait([stream.end for stream in streams])

    def abort_tasks(self, device: int) -> None:
        """Drop the work that is queued on a device. Unlike a failure, this leaves its streams fit for new work."""
        with self.machine.lock:
            self.machine.abort(each for each in (*self._devices, *self._lanes) if each.track.card == self.card(device))

    # Events

    def record(self, event: Event, stream: Stream) -> None:
        with self.machine.lock:
            if stream in self._captures:
                if event.is_awaitable:
                    event.point, event.stamp = self._captures[stream].record(stream), None
            else:
                stamp = Timestamp()
                self.launch(stream, stamp)
                event.point, event.stamp = stream.end, stamp
                if event.housekeeping and self._checked:
                    self._checked.lifetimes.allocator_recorded_event(stream, self._next_number())

    def wait_event(self, stream: Stream, event: Event) -> None:
        with self.machine.lock:
            point = event.point
            if isinstance(point, Point):
                reason = f"{stream.name} is capturing, and cannot wait for an event from outside the capture"
                require(stream not in self._captures, reason, Code.CAPTURE_DEPENDENCY)
                is_from_another_card = point.stream.track.card != stream.track.card and not event.is_interprocess
                if self.machine.config.platform.has_cross_card_waits or not is_from_another_card:
                    self.launch(stream, WaitFor(point))
                    event.waits[stream] = stream.end
            elif point is not None and point.graph.capturing:
                # This is how a side stream joins a capture.
                if stream not in point.graph.lanes:
                    self._supply.take_for_lane(point.graph, self.card(self._devices[stream]))
                graph = self._captures.setdefault(stream, point.graph)
                require(graph is point.graph, "one capture cannot wait for another", Code.CAPTURE_CONFLICT)
                graph.add(stream, point)

    def query_event(self, event: Event, housekeeping: bool = False) -> bool:
        points = self._points_of(event)
        if not (housekeeping or event.housekeeping):
            return self._poll(points)
        with self.machine.lock:
            if (reached := self.machine.poll(points)) and self.machine.checker:
                self.machine.checker.host_glimpsed(self._track, points, by_allocator=event.housekeeping)
            return reached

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
            self._supply.take_for_lane(graph, self.card(self._devices[stream]))
            self._captures[stream] = graph
            if self._checked:
                self._catch_up(stream.track.card)
                self._checked.lifetimes.capture_began(graph)
            return graph

    def end_capture(self, stream: Stream) -> Graph:
        with self.machine.lock:
            graph = self._active_capture(stream)
            require(graph.origin is stream, f"the capture began on {graph.origin.name}", Code.CAPTURE_UNMATCHED)
            same_thread = graph.mode is CaptureMode.RELAXED or graph.thread == threading.get_ident()
            require(same_thread, "the capture began on another thread", Code.CAPTURE_WRONG_THREAD)
            graph.capturing = False
            self._captures = {each: its for each, its in self._captures.items() if its is not graph}
            if self._checked:
                self._catch_up(stream.track.card)
                self._checked.lifetimes.capture_ended(graph)
            graph.check_complete()
            return graph

    def destroy_graph(self, graph: Graph) -> None:
        """Give its streams back. With pooled queues they stay in the pool, and its replays must end first."""
        with self.machine.lock:
            if self.machine.config.platform.pools_queues:
                ends = [each for each in graph.replays_end if each.stream.failure is None]
                has_ended = self.machine.wait_at_most(ends, _SECONDS_FOR_A_RUNNING_GRAPH)
                require(has_ended, f"{graph.name} is still running", Code.GRAPH_RUNNING)
                self.machine.seen_by(self._track, ends)
            self._supply.release(graph)

    def replay(self, graph: Graph, stream: Stream) -> None:
        with self.machine.lock:
            self._refuse_if_capturing([stream])
            require(not graph.capturing, f"{graph.name} is still being captured", Code.GRAPH_CAPTURING)
            self.machine.make_room(stream)
            stream.raise_if_failed()
            lanes, line = graph.instantiate(stream.end), self._arrive(stream.track.card)
            origin, tasks = next(iter(lanes.items()))
            finished = WaitFor(origin.point(len(tasks)), "the end of a replay")
            self._lanes.update(lanes)
            graph.note_replay(finished.point)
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

    def access_now(self, task: Task, device: int | None = None) -> None:
        """Declare a synchronous copy or fill. It is not captured, so a capture's mode decides if it is allowed.

        Only the captures on the calling thread's `device` count. If that is not given, all do.
        """
        mode = getattr(self._thread, "mode", CaptureMode.GLOBAL)
        for stream, graph in list(self._captures.items()):
            if device not in (None, self._devices.get(stream)):
                continue
            own = graph.thread == threading.get_ident() and CaptureMode.RELAXED not in (mode, graph.mode)
            everyones = mode is CaptureMode.GLOBAL and graph.mode is CaptureMode.GLOBAL
            require(not (own or everyones), "a synchronous copy or fill during a capture", Code.CAPTURE_MODE)
        task.check(self.memory)
        if self.machine.checker:
            with self.machine.lock:
                self.machine.checker.host_touched(self._track, task, self._locate())

    # What the checker needs to know, beyond CANN's work

    @property
    def now(self) -> Stamp:
        """This is all that the host has done or waited for."""
        return self._track.now

    def learn(self, point: Point) -> None:
        """Declare that a callback has told the host that the point was reached."""
        self.machine.seen_by(self._track, [point])

    @property
    def pinned(self) -> PinnedMemory | None:
        return self._checked.pinned if self._checked else None

    def releasing(self, span: Span, unmaps: bool, is_last: bool = True) -> None:
        """Declare that memory is about to be freed or unmapped. Neither waits for the tasks that use it.

        Unless this is its last mapping, other processes may go on using the memory.
        """
        with self.machine.lock:
            origin = self._locate()
            place = f" at {origin.line}" if origin else ""
            self.memory.releases.append((span, f"{'unmapped' if unmaps else 'freed'}{place}"))
            if self.machine.checker and is_last:
                task = Task("unmapping" if unmaps else "free", writes=[span])
                self.machine.checker.host_touched(self._track, task, origin)

    def trapped(self, address: int, writes: bool) -> None:
        """Declare a load or a store of the host's own."""
        with self.machine.lock:
            if self.machine.checker:
                self.machine.checker.host_trapped(self._track, address, writes, self._locate())

    def share_memory_with(self, others: Iterable["Host"]) -> None:
        with self.machine.lock:
            if self.machine.checker:
                self.machine.checker.share(self._track, [each._track for each in others])

    def note_block(self, device: int, event: BlockEvent) -> None:
        """Declare an allocation or a free of the caching allocator. It counts from the first later call on."""
        if self._checked:
            self._checked.lifetimes.blocks.pending[self.cards[device]].append(event)

    def note_pools(self, segments: Iterable[tuple[Span, Hashable]]) -> None:
        """Declare all the segments that belong to private pools, each with its pool."""
        if self._checked:
            self._checked.lifetimes.blocks.pools = sorted(segments, key=lambda each: each[0])

    def note_pool_of_next_capture(self, pool: Hashable) -> None:
        """Declare the private pool that the capture is to share, or None if it gets a new one."""
        if self._checked:
            self._checked.lifetimes.pools_of_next_capture = frozenset({pool} - {None})

    def _prepare(self, stream: Stream, task: Task) -> Origin | None:
        if task.is_collective and stream in self._unnamed and self._checked:
            self.name_stream(stream, "a process group's stream", is_process_groups=True)
        return self._arrive(stream.track.card)

    def _arrive(self, card: int | None) -> Origin | None:
        """Return the place of the call that is being made, once the checker knows the blocks as they were there."""
        origin = self._locate()
        if origin and origin.moment and self._checked and self.machine.checker:
            self._checked.lifetimes.catch_up(card, self.machine.checker.next_number(), origin.moment)
        return origin

    def _catch_up(self, card: int | None) -> None:
        """This is for calls before which torch_npu empties its task queue, so that no task is still on its way."""
        if self._checked:
            self._checked.lifetimes.catch_up(card, self._next_number())

    def _next_number(self) -> int:
        return self.machine.checker.next_number() if self.machine.checker else 0

    def _add_to_capture(self, stream: Stream, task: Task, origin: Origin | None) -> None:
        captured = copy.copy(task)  # The caller may launch it again, from another line.
        captured.captured_at = origin
        if self._checked:
            captured.capture = Capture(stream.track, self._next_number())
            self._checked.lifetimes.captured(stream, captured, captured.capture.number)
        self._captures[stream].add(stream, captured)

    def _add_to_update(self, stream: Stream, task: Task) -> None:
        if not isinstance(task, Kernel):
            raise DeviceError(Code.TASK_TYPE, f"an update takes only kernels, not {task.name}")
        (group, kernels), kernel = self._updates[stream], copy.copy(task)
        if self._checked:
            self._checked.lifetimes.updated(group.graph, kernel, [each for old in group.kernels for each in old.blocks])
        kernels.append(kernel)

    def _wait(self, points: Sequence[Point]) -> None:
        self.machine.wait(points)
        self.machine.seen_by(self._track, points)

    def _poll(self, points: Sequence[Point]) -> bool:
        if reached := self.machine.poll(points):
            self.machine.seen_by(self._track, points)
        return reached

    def _active_capture(self, stream: Stream) -> Graph:
        require(stream in self._captures, f"{stream.name} is not capturing", Code.STREAM_NOT_CAPTURED)
        return self._captures[stream]

    def _refuse_if_capturing(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            if stream in self._captures:
                raise DeviceError(Code.STREAM_CAPTURED, f"{stream.name} is capturing")

    def _points_of(self, event: Event) -> list[Point]:
        if isinstance(event.point, CapturedPoint):
            require(not event.point.graph.capturing, "the event is part of a capture", Code.EVENT_CAPTURED)
        return [event.point] if isinstance(event.point, Point) else []
