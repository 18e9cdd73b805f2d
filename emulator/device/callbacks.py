"""Work that a stream hands to a thread of its host, and waits for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from .clocks import Stamp
from .errors import DeviceError
from .findings import Origin
from .host import Host
from .memory import Memory
from .tasks import Missing, Point, Stream, Task, Wait, WaitFor


@dataclass(eq=False)
class Callback:
    """This is one launch of a callback. In a graph it is called once in each replay."""

    work: Hashable
    """It tells the host's thread what to do, and means nothing to the device."""
    is_the_programs: bool = True
    """The program's own code learns how far the stream has got. CANN's copy of registered memory tells it nothing."""
    running: int = 0
    returned_at: Stamp | None = None


class CallbackThread:
    """This holds the calls that are on their way to one thread of a host."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._machine = host.machine
        self._expected: list[tuple[Point, Callback]] = []
        self._current: Callback | None = None

    def launch(self, stream: Stream, callback: Callback, blocks: bool, like: Task | None = None) -> None:
        """If the callback is a copy of CANN's own, it has the name and the spans of `like`."""
        self._host.launch(stream, _Call(like or Task("host callback"), callback, self._expected))
        if blocks:
            self._host.launch(stream, _Return(callback, stream))

    def take(self, seconds: float | None) -> Callback | None:
        """Wait for the next call that a stream has reached. Call `finish` once it has been made."""
        with self._machine.lock:
            self._machine.news.wait_for(lambda: self._host.gone or self._due() is not None, seconds)
            if (due := self._due()) is None:
                return None
            self._expected.remove(due)
            point, self._current = due
            if self._current.is_the_programs:
                self._machine.seen_by(self._host.track, [point])
            return self._current

    def finish(self) -> None:
        with self._machine.lock:
            if self._current is not None:
                self._current.running -= 1
                if self._current.is_the_programs:
                    self._current.returned_at = self._host.track.now
                    self._machine.observer.callback_returned(self._host.track)
                self._current = None
                self._machine.news.notify_all()

    def _due(self) -> tuple[Point, Callback] | None:
        """A program may wait for its callback without calling CANN, so the wait of this thread moves the stream on."""
        self._expected[:] = [each for each in self._expected if each[0].stream.failure is None]
        for point, callback in self._expected:
            if point.reached or (callback.is_the_programs and self._has_reached(point)):
                return point, callback
        return None

    def _has_reached(self, point: Point) -> bool:
        try:
            return self._machine.poll([point])
        except DeviceError:
            return False  # The thread that waits for the stream is told of its failure.


class _Call(Task):
    def __init__(self, like: Task, callback: Callback, expected: list[tuple[Point, Callback]]) -> None:
        super().__init__(like.name, like.reads, like.writes)
        self.registered = like.registered
        self._callback = callback
        self._expected = expected

    def enqueued(self, stream: Stream, origin: Origin | None) -> None:
        self._expected.append((stream.end, self._callback))

    def run(self, memory: Memory) -> None:
        self._callback.running += 1


class _Return(WaitFor):
    """The stream goes on when the callback has returned, and so follows all that the host did in it."""

    def __init__(self, callback: Callback, stream: Stream) -> None:
        super().__init__(Point(stream, 0), "a host callback")
        self._callback = callback

    def ready(self, memory: Memory) -> bool:
        self.point = Point(self.point.stream, 0, self._callback.returned_at)
        return self._callback.running == 0

    def wait(self, busy: Iterable[Stream]) -> Wait:
        return Wait("a host callback to return", (), Missing.PEER)
