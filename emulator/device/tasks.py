"""Streams, and the tasks that queue on them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any

from .blocks import Block
from .clocks import Capture, Stamp, Track
from .errors import Code, DeviceError
from .findings import Origin
from .memory import Memory
from .spans import Span

Footprint = tuple[Sequence[Span], Sequence[Span]]
"""It holds what a task reads, and then what it writes."""


@dataclass(eq=False, slots=True)
class Issue:
    """What the race checker notes when a task joins a stream."""

    number: int
    origin: Origin | None
    follows: Stamp
    """All that the host had done or waited for by then."""
    seen_by_housekeeping: Stamp
    heard: Sequence[Stamp] = ()
    """All that the hosts with which it shares memory had waited for by then. They may have told it so."""
    blocks: Sequence[Block] = ()
    known_to_process: Stamp | None = None
    """All that any thread had waited for by then, if that is more than the issuing thread knew."""
    ran: Stamp | None = None

    def is_before(self, *stamps: Stamp) -> bool:
        """Tell whether the task has run, and one of these moments is certain to follow it."""
        return self.ran is not None and any(each.follows(self.ran) for each in stamps)


@dataclass(eq=False, repr=False)
class Stream:
    """A queue of tasks that run in order. Nothing orders two streams but the waits in them."""

    track: Track
    replayed: str | None = None
    """Which graph and lane it runs, if it exists only for one replay."""
    queue: deque[Task] = field(default_factory=deque)
    issues: deque[Issue] = field(default_factory=deque)
    """One for each queued task, if the machine is checked."""
    completed: int = 0
    failure: DeviceError | None = None
    """Once set, the stream runs nothing more, and every wait for it raises this."""
    aborts: int = 0
    """This counts the times that its queued tasks were dropped at the host's request."""
    is_at_a_point: bool = False
    """Whether the last task that it completed brought it to a point that something may be waiting for."""
    _points_ahead: dict[int, Point] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.replayed or self.track.name

    @property
    def card(self) -> int:
        assert self.track.card is not None
        return self.track.card

    @property
    def end(self) -> Point:
        return self.point(self.completed + len(self.queue))

    def point(self, position: int) -> Point:
        """Return the point at a position that the stream has not yet passed."""
        if position == self.completed:
            return Point(self, position, self.track.now)
        return self._points_ahead.setdefault(position, Point(self, position))

    @property
    def tasks_before_a_point(self) -> int:
        """How many of its queued tasks complete before anything can learn of them."""
        return min(self._points_ahead, default=self.completed + len(self.queue)) - self.completed

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            # A new exception each time, or its traceback would grow and pin old frames.
            raise DeviceError(self.failure.code, self.failure.reason, self.failure.finding)

    def clear_failure(self) -> None:
        """Take new work again. The tasks that the failure has dropped count as done. A gap of the model stays."""
        if self.failure is not None and not (self.failure.finding and self.failure.finding.is_model_gap):
            self.failure, self.completed = None, max([self.completed, *self._points_ahead])
            while self._points_ahead:
                self._points_ahead.popitem()[1].stamp = self.track.now

    def drop_tasks(self) -> None:
        self.aborts += 1
        for point in self._points_ahead.values():
            point.was_aborted = True
        for issue in self.issues:
            issue.ran = self.track.now  # A task that never runs holds on to no memory.
        while self.queue:
            self.complete_task()

    def complete_task(self) -> None:
        self.queue.popleft()
        self.completed += 1
        if point := self._points_ahead.pop(self.completed, None):
            point.stamp = self.track.now
        self.is_at_a_point = point is not None


@dataclass(eq=False, slots=True)
class Point:
    """The moment at which a stream has completed `position` tasks."""

    stream: Stream
    position: int
    stamp: Stamp | None = None
    """Known once it is reached."""
    was_aborted: bool = False
    """Whether the stream got here only because its work was dropped."""

    @property
    def reached(self) -> bool:
        return self.stream.completed >= self.position


class Missing(Enum):
    """Work that a wait needs, and that no host has issued yet."""

    FLAG = "flag"
    PEER = "peer"


@dataclass(frozen=True)
class Wait:
    """Why the task at the head of a stream cannot run."""

    reason: str
    sources: tuple[Stream, ...]
    """The streams whose progress can end the wait."""
    missing: Missing | None = None


@dataclass(frozen=True)
class VectorCoreUse:
    """A collective runs on the card's vector cores, which is HCCL's mode AIV."""

    communicator: object
    is_certain: bool
    """HCCL may choose another mode for much data, or for deterministic sums."""


class Task:
    """One entry of a stream. As it is, it does nothing."""

    captured_at: Origin | None = None
    capture: Capture | None = None
    group: Span | None = None
    """Stands for the task group that it follows or patches, which the race checker treats as memory."""
    patches_group = False
    workspace: Span | None = None
    """The one of its writes that is scratch memory."""
    blocks: Sequence[Block] = ()
    """In a graph, these are the caching allocator's blocks that the program must keep for it."""
    used_blocks: Sequence[Block] = ()
    """In a graph, these are all the blocks that held its tensors when it was captured."""
    operands: object = None
    """Any nest of lists and dicts that has the TensorViews on which it computes. A mere copy of bytes has none."""
    narrow: Callable[[Memory], Mapping[Span, Sequence[Span]]] | None = None
    """Just before a run, this gives the parts that the task will touch of those spans that indices pick from."""
    outcome: object = None
    """What its last run gave the host besides bytes, such as the length of a result."""
    releases_memory = False
    vector_cores: VectorCoreUse | None = None
    is_collective = False
    time_limit: float | None = None
    """The seconds for which it may wait at the head of its stream, if the program has set a time-out."""
    only_orders = False
    """Whether it is an event's record or a wait for one. Where those fall among other tasks changes no result."""
    is_thread_safe = False
    """Whether it touches nothing but its spans, so that other tasks may run at the same time."""
    is_pure = False
    """Whether it is certain to leave torch's own random generator alone."""
    size = 0
    """The bytes of all its spans, once check() has seen them."""
    pinned: tuple[Span, ...] = ()
    """Those of its spans that check() found in host memory."""
    registered: tuple[Span, ...] = ()
    """Those of its spans that are in a program's own memory, which the machine does not have. They count as pinned."""
    follows_pointers = False
    """Whether only a run can tell which bytes it touches. It then leaves them in `touched`."""
    touched: Footprint = (), ()
    breakdown: Callable[[Stream], bool] | None = None
    """An injection sets this. It breaks the card as the task begins, and tells whether that has dropped the task."""
    _checked_after_frees = -1

    def __init__(self, name: str, reads: Iterable[Span] = (), writes: Iterable[Span] = ()) -> None:
        self.name = name
        self.reads = tuple(reads)
        self.writes = tuple(writes)

    @property
    def kernel(self) -> Task:
        """The task that does its work now. Only a place in a graph that updates can change is another."""
        return self

    def is_checked_in(self, memory: Memory) -> bool:
        """Tell whether `check` has passed, and would pass again."""
        return self._checked_after_frees == memory.frees

    def check(self, memory: Memory) -> None:
        """Raise unless all that it touches is allocated."""
        if self._checked_after_frees != (frees := memory.frees):
            spans, self.pinned, size = self.reads + self.writes, self.registered, 0
            for span in [each for each in spans if each not in self.registered] if self.registered else spans:
                size += span.size
                if (found := memory.check(span)) and found.card is None:
                    self.pinned += (span,)
            self.size, self._checked_after_frees = size, frees

    def participants(self, stream: Stream) -> Sequence[Stream]:
        """Return the streams whose first tasks all finish when this one runs."""
        return (stream,)

    def enqueued(self, stream: Stream, origin: Origin | None) -> None:
        """This is called each time that the task joins a stream: once, or once for each replay."""

    def has_lost_a_rank(self) -> bool:
        """Tell whether it is a collective that can only fail, as one of its ranks has ended or failed."""
        return False

    def has_all_parts(self) -> bool:
        """Tell whether every rank has issued its part of this task."""
        return True

    def ready(self, memory: Memory) -> bool:
        return True

    def wait(self, busy: Iterable[Stream]) -> Wait:
        """Say what it waits for. This is asked only of a task that is not ready."""
        raise AssertionError(f"{self.name} never waits")

    def run(self, memory: Memory) -> None:
        pass

    def compute(self, memory: Memory) -> None:
        """Do only what a run does to memory, so that the checker can try that on other bytes."""
        self.run(memory)


class Kernel(Task):
    """Work on memory: an operator, a copy or a fill."""

    def __init__(
        self,
        name: str,
        work: Callable[[Memory], Any],
        reads: Iterable[Span],
        writes: Iterable[Span],
        workspace: Span | None = None,
    ) -> None:
        super().__init__(name, reads, writes)
        self.workspace = workspace
        self._work = work

    def run(self, memory: Memory) -> None:
        self.outcome = self._work(memory)


class PointerKernel(Kernel):
    """A kernel that works out its own addresses. Its spans are those of the tensors that must stay alive for it.

    Its work must keep what it overwrites in the memory's undo log, if there is one.
    """

    follows_pointers = True

    def __init__(
        self, name: str, work: Callable[[Memory], Footprint], reads: Iterable[Span], writes: Iterable[Span]
    ) -> None:
        super().__init__(name, work, reads, writes)

    def run(self, memory: Memory) -> None:
        self.touched = self._work(memory)

    def compute(self, memory: Memory) -> None:
        self._work(memory)


class Timestamp(Task):
    """What recording an event puts on a stream."""

    only_orders = True

    def __init__(self) -> None:
        super().__init__("event record")
        self.seconds = 0.0

    def run(self, memory: Memory) -> None:
        self.seconds = time.monotonic()


class WaitFor(Task):
    only_orders = True

    def __init__(self, point: Point, awaited: str = "an event", time_limit: float | None = None) -> None:
        super().__init__(f"wait for {awaited}")
        self.time_limit = time_limit
        self._awaited = awaited
        self.point = point

    def ready(self, memory: Memory) -> bool:
        return self.point.reached or self.point.stream.failure is not None

    def wait(self, busy: Iterable[Stream]) -> Wait:
        return Wait(f"{self._awaited} on {self.point.stream.name}", (self.point.stream,))

    def run(self, memory: Memory) -> None:
        if not self.point.reached and self.point.stream.failure is not None:
            raise self.point.stream.failure


class WaitForAnotherCard(WaitFor):
    """An abort releases the waits on its own card. On another, a wait for a dropped record can only time out."""

    def run(self, memory: Memory) -> None:
        if self.point.was_aborted:
            reason = f"{self.name} timed out, as the work of card {self.point.stream.card} was dropped"
            raise DeviceError(Code.TASK_TIMEOUT, reason)
        super().run(memory)


FLAG_BYTES = 8
_FLAG_MASK = (1 << 64) - 1


class Comparison(IntEnum):
    """The conditions of aclrtValueWait."""

    AT_LEAST = 0
    EQUAL = 1
    AND = 2
    NOR = 3

    def holds(self, flag: int, value: int) -> bool:
        match self:
            case Comparison.AT_LEAST:
                return (flag - value) & _FLAG_MASK < 1 << 63
            case Comparison.EQUAL:
                return flag == value
            case Comparison.AND:
                return flag & value != 0
            case Comparison.NOR:
                return flag | value != _FLAG_MASK


class ValueWrite(Task):
    def __init__(self, address: int, value: int) -> None:
        super().__init__("value write", writes=[Span(address, FLAG_BYTES)])
        self.address = address
        self.value = value

    def changes(self, memory: Memory) -> bool:
        return int.from_bytes(memory.read(self.writes[0]), "little") != self.value

    def run(self, memory: Memory) -> None:
        memory.write(self.address, self.value.to_bytes(FLAG_BYTES, "little"))


class ValueWait(Task):
    def __init__(self, address: int, value: int, comparison: Comparison = Comparison.EQUAL) -> None:
        super().__init__("value wait", reads=[Span(address, FLAG_BYTES)])
        self.address = address
        self.value = value
        self.comparison = comparison

    def ready(self, memory: Memory) -> bool:
        flag = int.from_bytes(memory.read(self.reads[0]), "little")
        return self.comparison.holds(flag, self.value)

    def wait(self, busy: Iterable[Stream]) -> Wait:
        setters = tuple(stream for stream in busy if any(map(self._is_released_by, stream.queue)))
        reason = f"flag {self.address:#x} ({self.comparison.name.lower()} {self.value})"
        if not setters:
            return Wait(f"{reason}, which no queued task sets", (), Missing.FLAG)
        return Wait(f"{reason}, to be set by {' or '.join(each.name for each in setters)}", setters)

    def _is_released_by(self, task: Task) -> bool:
        return (
            isinstance(task, ValueWrite)
            and task.address == self.address
            and self.comparison.holds(task.value, self.value)
        )
