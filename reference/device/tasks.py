"""Streams, and the tasks that queue on them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import NamedTuple

from .errors import DeviceError
from .memory import Memory, Span


@dataclass(eq=False, repr=False)
class Stream:
    """A queue of tasks that run in order. Nothing orders two streams but the waits in them."""

    name: str
    queue: deque[Task] = field(default_factory=deque)
    completed: int = 0
    failure: DeviceError | None = None
    """Once set, the stream runs nothing more, and every wait for it raises this."""

    @property
    def end(self) -> Point:
        return Point(self, self.completed + len(self.queue))


class Point(NamedTuple):
    """The moment at which a stream has completed `position` tasks."""

    stream: Stream
    position: int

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


class Task:
    """One entry of a stream. As it is, it does nothing."""

    def __init__(self, name: str, reads: Iterable[Span] = (), writes: Iterable[Span] = ()) -> None:
        self.name = name
        self.reads = tuple(reads)
        self.writes = tuple(writes)

    def enqueued(self, stream: Stream) -> None:
        """Told each time that the task joins a stream: once, or once for each replay."""

    def ready(self, memory: Memory) -> bool:
        return True

    def wait(self, busy: Iterable[Stream]) -> Wait:
        """Asked only of a task that is not ready."""
        raise AssertionError(f"{self.name} never waits")

    def run(self, memory: Memory) -> None:
        pass


class Kernel(Task):
    """Work on memory: an operator, a copy or a fill."""

    def __init__(
        self, name: str, work: Callable[[Memory], None], reads: Iterable[Span], writes: Iterable[Span]
    ) -> None:
        super().__init__(name, reads, writes)
        self._work = work

    def run(self, memory: Memory) -> None:
        self._work(memory)


class Timestamp(Task):
    """What recording an event puts on a stream."""

    def __init__(self) -> None:
        super().__init__("event record")
        self.seconds = 0.0

    def run(self, memory: Memory) -> None:
        self.seconds = time.monotonic()


class WaitFor(Task):
    def __init__(self, point: Point, name: str = "an event") -> None:
        super().__init__(name)
        self.point = point

    def ready(self, memory: Memory) -> bool:
        return self.point.reached or self.point.stream.failure is not None

    def wait(self, busy: Iterable[Stream]) -> Wait:
        return Wait(f"{self.name} on {self.point.stream.name}", (self.point.stream,))

    def run(self, memory: Memory) -> None:
        if not self.point.reached and self.point.stream.failure is not None:
            raise self.point.stream.failure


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
