"""CANN's API, as one host process sees it. The emulator and the reference runtime both call this."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakSet

from .captures import Captures
from .clocks import HostTrack, Track
from .declarations import Declarations
from .errors import Code, DeviceError, require
from .findings import Origin
from .graphs import CapturedPoint, Graph
from .health import Health
from .holdings import Holdings
from .machine import Machine
from .sharing import Sharing
from .stream_supply import StreamSupply
from .tasks import Point, Stream, Task, Timestamp, WaitFor, WaitForAnotherCard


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
    tells_of_waits: bool = False
    """Only an event of CANN's older kind answers whether the waits for it have passed."""
    waits: dict[Stream, Point] = field(default_factory=dict)
    """Each stream that has waited for it has the end of its latest such wait."""


class Host:
    def __init__(
        self,
        machine: Machine,
        name: str,
        cards: Sequence[int] | None = None,
        locate: Callable[[], Origin | None] = lambda: None,
    ) -> None:
        """`locate` gives the line of Python behind the call that is being made."""
        self.machine = machine
        self.memory = machine.memory
        self.name = name
        self.cards = list(range(machine.config.cards) if cards is None else cards)
        """The card behind each of this process's device indices."""
        self.rank: int | None = None
        """The process's rank in its job, if that is known."""
        self.event_wait_seconds: float | None = None
        """How long a stream may wait for an event, if the process has set that."""
        self.gone = False
        self.launches = 0
        """How many times the process has given a stream work."""
        self.track = HostTrack(name)
        self._last_failure: DeviceError | None = None
        self._observer = machine.observer
        self._locate = locate if machine.observer.is_checking else lambda: None
        self._devices: dict[Stream, int] = {}
        self._supply = StreamSupply(machine)
        self._lanes: WeakSet[Stream] = WeakSet()
        self._stream_numbers = itertools.count()
        self.captures = Captures(machine, self.track, self._supply)
        self.health = Health(machine, self.track, self._streams_on)
        self.holdings = Holdings(machine, self.track, self._locate)
        self.sharing = Sharing(machine, self.track, self.holdings)
        self.declarations = Declarations(machine, self.track, self._locate)
        with machine.lock:
            self._observer.host_came(self.track)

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
        """The process has ended. A card may have run all of its queued work by then, so the model does."""
        with self.machine.lock:
            if self.gone:
                return
            self.machine.run_out(self.track)
            self._last_failure = self.failure
            self.gone = True
            self.machine.pass_over_the_rest(self.track, streams := [*self._devices, *self._lanes])
            ended = DeviceError(Code.TASK_FAILED, f"{self.name} has ended")
            self.machine.abandon(streams, ended, is_orderly=True)
            self._supply.release_all()
            self._observer.host_left(self.track)
            self.sharing.close_all()
            self.holdings.release_all()

    # Streams

    def create_stream(self, device: int, label: str | None = None) -> Stream:
        stream = Stream(Track(label or f"stream #{next(self._stream_numbers)}", self.track, self.card(device)))
        stream.track.is_anonymous = label is None
        with self.machine.lock:
            self._supply.take(stream, self.card(device))
            self._devices[stream] = device
        return stream

    def available_streams(self, device: int) -> int:
        return self._supply.available(self.card(device))

    def reserve_stream(self, user: Hashable, card: int) -> None:
        """Take one of the card's streams for a library's own use, until `release_streams`."""
        with self.machine.lock:
            self._supply.take(user, card)

    def release_streams(self, user: Hashable) -> None:
        with self.machine.lock:
            self._supply.release(user)

    def destroy_stream(self, stream: Stream) -> None:
        with self.machine.lock:
            self.machine.abandon(
                [stream], DeviceError(Code.TASK_FAILED, f"{stream.name} was destroyed"), is_orderly=True
            )
            del self._devices[stream]
            self._supply.release(stream)

    def launch(self, stream: Stream, task: Task, may_block: bool = True) -> None:
        self._launch(stream, task, self._locate(), may_block)

    def launch_all(
        self, stream: Stream, tasks: Iterable[tuple[Task, Origin | None]]
    ) -> Iterator[tuple[Task, Exception]]:
        """Launch tasks that each come with their place, and never block. Yield each that is refused, and go on."""
        machine, memory, arrived = self.machine, self.memory, self._observer.call_arrived
        with machine.lock:
            is_plain = not (self.health.is_armed or self.captures.are_under_way)
            for task, origin in tasks:
                try:
                    if is_plain:
                        task.check(memory)
                        self.launches += 1
                        arrived(stream, task, origin)
                        machine.enqueue_quietly(stream, task, origin)
                    else:
                        self._launch(stream, task, origin, may_block=False)
                except Exception as error:
                    yield task, error
            machine.news.notify_all()

    def launch_side_by_side(self, stream: Stream, tasks: Sequence[Task]) -> None:
        """Launch tasks of which none waits for another. The stream goes on when all are done."""
        for task in tasks:
            task.check(self.memory)
        with self.machine.lock:
            if self.captures.graph_of(stream):
                self.captures.add_side_by_side(stream, [(task, self._arrive(stream, task)) for task in tasks])
                return
            self.machine.make_room(stream)
            stream.raise_if_failed()
            start = stream.end
            for index, task in enumerate(tasks, 1):
                line, track = self._arrive(stream, task), stream.track.lane(index)
                self._lanes.add(lane := Stream(track, track.name))
                self.machine.enqueue(lane, [WaitFor(start, "earlier work"), task], line)
                self.machine.enqueue(stream, [WaitFor(lane.end, f"the end of {task.name}")], line)

    def query_stream(self, stream: Stream, runs_work: bool = True) -> bool:
        self.captures.refuse_if_capturing([stream])
        with self.machine.lock:
            if reached := self.machine.poll(points := [stream.end], runs_work):
                self.machine.seen_by(self.track, points, self._locate())
            return reached

    def synchronize_stream(self, stream: Stream, seconds: float | None = None) -> None:
        self.captures.refuse_if_capturing([stream])
        with self.machine.lock:
            self._observer.task_queue_emptied(self.track, stream.card)
            self._wait([stream.end], seconds=seconds)

    def synchronize_device(self, device: int, seconds: float | None = None) -> None:
        with self.machine.lock:
            streams = [stream for stream, its_device in self._devices.items() if its_device == device]
            self.captures.refuse_if_capturing(streams)
            self._observer.task_queue_emptied(self.track, self.card(device))
            # torch_npu makes its streams by the dozen, and most never get a task.
            used = (stream for stream in streams if stream.completed or stream.queue or stream.failure)
            self._wait([stream.end for stream in used], seconds=seconds)

    def abort_tasks(self, device: int) -> None:
        """Drop the work that is queued on a device, and leave its streams fit for new work, even after a failure."""
        self.health.abort_tasks(self.card(device))

    # Events

    def record(self, event: Event, stream: Stream, may_block: bool = True) -> None:
        with self.machine.lock:
            self._refuse_in_capture(event, stream)
            if graph := self.captures.graph_of(stream):
                if event.is_awaitable:
                    event.point, event.stamp = graph.record(stream), None
            else:
                stamp = Timestamp()
                self.launch(stream, stamp, may_block)
                event.point, event.stamp = stream.end, stamp
                if event.housekeeping:
                    self._observer.allocator_recorded_event(stream)

    def wait_event(self, stream: Stream, event: Event, may_block: bool = True) -> None:
        require(event.is_awaitable, "no stream can wait for an event that lacks ACL_EVENT_SYNC", Code.NOT_SUPPORTED)
        with self.machine.lock:
            self._refuse_in_capture(event, stream)
            point = event.point
            if isinstance(point, Point):
                reason = f"{stream.name} is capturing, and cannot wait for an event from outside the capture"
                require(self.captures.graph_of(stream) is None, reason, Code.CAPTURE_DEPENDENCY)
                is_from_another_card = point.stream.card != stream.card
                can_wait = self.machine.config.platform.has_cross_card_waits or event.is_interprocess
                if can_wait or not is_from_another_card:
                    wait = WaitForAnotherCard if is_from_another_card else WaitFor
                    self.launch(stream, wait(point, time_limit=self.event_wait_seconds), may_block)
                    event.waits[stream] = stream.end
            elif point is not None and point.graph.capturing:
                self.captures.join(stream, point)

    def query_event(self, event: Event, housekeeping: bool = False, runs_work: bool = True) -> bool:
        """Without `runs_work`, the answer is "not yet" for as long as a task that does work comes before the event."""
        points = self._points_of(event)
        with self.machine.lock:
            if not self.machine.poll(points, runs_work):
                return False
            if housekeeping or event.housekeeping:
                self._observer.housekeeping_saw(self.track, points, by_allocator=event.housekeeping)
            else:
                self.machine.seen_by(self.track, points, self._locate())
            return True

    def synchronize_event(self, event: Event) -> None:
        self._wait(self._points_of(event), is_for_event=True)

    def seconds_of(self, event: Event) -> float:
        """Return when the event was reached. CANN does not wait for that, so asking runs no work."""
        if event.stamp is None:
            raise DeviceError(Code.INVALID_ARGUMENT, "the event has not been recorded")
        require(self.query_event(event, runs_work=False), "the event has not been reached", Code.NO_TIMESTAMP)
        return event.stamp.seconds

    def elapsed_milliseconds(self, start: Event, end: Event) -> float:
        return (self.seconds_of(end) - self.seconds_of(start)) * 1000

    # Graphs

    def replay(self, graph: Graph, stream: Stream) -> None:
        with self.machine.lock:
            self.captures.refuse_if_capturing([stream])
            require(not graph.capturing, f"{graph.name} is still being captured", Code.GRAPH_CAPTURING)
            self.machine.make_room(stream)
            stream.raise_if_failed()
            lanes, line = graph.instantiate(stream.end), self._arrive(stream, None)
            self._observer.replayed(stream, graph, line)
            origin, tasks = next(iter(lanes.items()))
            finished = WaitFor(origin.point(len(tasks)), "the end of a replay")
            self._lanes.update(lanes)
            graph.note_replay(finished.point)
            for lane, tasks in lanes.items():
                self.machine.enqueue(lane, tasks, line)
            self.machine.enqueue(stream, [finished], line)

    def end_update(self, stream: Stream) -> None:
        self.launch(stream, self.captures.end_update(stream))

    # Memory

    def access_now(self, task: Task, device: int | None = None) -> None:
        """Begin a synchronous copy or fill, which the caller then makes. `device` is the calling thread's."""
        self.captures.check_synchronous_call(None if device is None else self.card(device))
        self.touch(task)

    def touch(self, task: Task) -> None:
        """Begin an access that the host's own processor makes, which no capture forbids."""
        task.check(self.memory)
        with self.machine.lock:
            self._observer.host_touched(self.track, task, self._locate())

    def _launch(self, stream: Stream, task: Task, origin: Origin | None, may_block: bool) -> None:
        task.check(self.memory)
        if self.health.is_armed:
            task = self.health.with_breakdown(task)
        with self.machine.lock:
            self.launches += 1
            self._observer.call_arrived(stream, task, origin)
            if not self.captures.intercept(stream, task, origin):
                if may_block:
                    self.machine.make_room(stream)
                self.machine.enqueue(stream, [task], origin)

    def _streams_on(self, card: int) -> list[Stream]:
        return [stream for stream in (*self._devices, *self._lanes) if stream.card == card]

    def _arrive(self, stream: Stream, task: Task | None) -> Origin | None:
        """Return the place of the call that is giving the stream work."""
        origin = self._locate()
        self.launches += 1
        self._observer.call_arrived(stream, task, origin)
        return origin

    def _wait(self, points: Sequence[Point], is_for_event: bool = False, seconds: float | None = None) -> None:
        try:
            self.machine.wait(points, is_for_event, seconds)
        except DeviceError as error:
            if error.code is Code.TASKS_ABORTED:
                self.machine.seen_by(self.track, points, self._locate())  # The work that it waited for will never run.
            raise
        self.machine.seen_by(self.track, points, self._locate())

    def _refuse_in_capture(self, event: Event, stream: Stream) -> None:
        is_refused = event.is_interprocess and self.captures.graph_of(stream)
        require(not is_refused, f"{stream.name} is capturing, and cannot use an interprocess event", Code.NOT_SUPPORTED)

    def _points_of(self, event: Event) -> list[Point]:
        if isinstance(event.point, CapturedPoint):
            require(not event.point.graph.capturing, "the event is part of a capture", Code.EVENT_CAPTURED)
        return [event.point] if isinstance(event.point, Point) else []
