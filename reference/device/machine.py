"""The scheduler: it runs queued tasks on the threads that wait for them, and says why it is stuck."""

import contextlib
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from .checker.checker import Checker
from .checker.clocks import HostTrack, Track
from .config import MachineConfig
from .errors import Code, DeviceError, MemoryFault, is_model_gap
from .findings import Finding, Origin, RacingAccess
from .memory import Memory
from .schedules import Schedule, schedule_for
from .tasks import Kernel, Missing, Point, Stream, Task, Wait

_SECONDS_BETWEEN_LOOKS = 0.1
_LARGE_BYTES = 1 << 18
"""A kernel on fewer bytes ends before another thread could make use of the lock."""


class Machine:
    """Some cards, and everything queued on them by every host process."""

    def __init__(self, config: MachineConfig | None = None, schedule: Schedule | None = None) -> None:
        self.config = config or MachineConfig()
        self.memory = Memory(self.config.card_bytes, self.config.perturbed)
        self.streams_taken: Counter[int] = Counter()
        """How many streams of each card are in use."""
        self.lock = threading.Condition(lock := threading.RLock())
        self._peers_came = threading.Condition(lock)
        """Hosts that wait only for other ranks sleep on this, or each call of each rank would wake them all."""
        self._findings: dict[Finding, None] = {}
        self._schedule = schedule or schedule_for(self.config.schedule)
        self._busy: dict[Stream, None] = {}
        self._computing: set[Stream] = set()
        """The first task of each of these streams is running, on a thread that has let go of the lock."""
        self._stuck: list[tuple[Track, str]] = []
        self.checker = Checker(self.memory, self.config.timeline_tasks) if self.config.checked else None

    def close(self) -> None:
        """This machine runs only on the threads of its hosts, so it has nothing to stop."""

    def is_full(self, stream: Stream) -> bool:
        return len(stream.queue) >= self.config.queue_depth

    def make_room(self, stream: Stream) -> None:
        """Block while the stream's queue is full. A program cannot count on that, so it orders nothing."""
        if self.is_full(stream):
            self.wait([Point(stream, stream.completed + len(stream.queue) - self.config.queue_depth + 1)])

    def enqueue(self, stream: Stream, tasks: Sequence[Task], origin: Origin | None = None) -> None:
        """Queue tasks without regard to the queue's depth."""
        with self.lock:
            stream.raise_if_failed()
            for task in tasks:
                stream.queue.append(task)
                task.enqueued(stream)
                self._busy[stream] = None
                if self.checker:
                    self.checker.issue(stream, task, origin)
                if task.is_collective and task.has_all_parts():
                    self._peers_came.notify_all()
            while chosen := self._schedule.runs_after_launch(self._runnable(self._busy)):
                self._step(chosen)
            self.lock.notify_all()

    def seen_by(self, host: HostTrack, points: Sequence[Point]) -> None:
        """Note that the host has learnt that the points were reached."""
        with self.lock:
            if self.checker:
                self.checker.host_saw(host, points, self._busy)

    def poll(self, points: Sequence[Point]) -> bool:
        """Run only what the points need, as far as it goes, and tell whether they were reached."""
        with self.lock:
            while pending := self._pending(points):
                chosen = next(self._runnable(self._needed_by(pending)), None)
                if chosen is None:
                    return False
                self._step(chosen)
            return True

    def wait_at_most(self, points: Sequence[Point], seconds: float) -> bool:
        """Tell whether the points were reached in time. Unlike `wait`, this gives up on no stream."""
        with self.lock:
            return self.lock.wait_for(lambda: self.poll(points), seconds)

    def wait(self, points: Sequence[Point]) -> None:
        with self.lock:
            deadlines: dict[Missing, float] = {}
            aborts = [each.stream.aborts for each in points]
            while pending := self._pending(points):
                chosen = self._schedule.runs_during_wait(
                    self._runnable(self._needed_by(pending)), self._runnable_besides(pending)
                )
                if chosen is not None:
                    self._run_on(chosen, points)
                    deadlines.clear()
                else:
                    self._sit_out(pending, deadlines)
            if aborts != [each.stream.aborts for each in points]:
                raise DeviceError(Code.TASKS_ABORTED, "the device's tasks were aborted")

    def wait_for_peers(self, arrived: Callable[[], bool], describe: Callable[[], str]) -> None:
        with self.lock:
            self.lock.notify_all()
            if not self.lock.wait_for(arrived, self.config.peer_seconds):
                raise self._report(Finding("stall", describe()))

    def abandon(self, streams: Iterable[Stream], failure: DeviceError, is_orderly: bool = False) -> None:
        """Drop the streams' work. Whoever waits for it gets `failure`. It is orderly if nothing went wrong."""
        with self.lock:
            for stream in self._at_rest(streams):
                stream.failure = stream.failure or failure
                stream.queue.clear()
                self._busy.pop(stream, None)
                if self.checker:
                    self.checker.abandon(stream, has_failed=not is_orderly)
            self.lock.notify_all()
            self._peers_came.notify_all()

    def abort(self, streams: Iterable[Stream]) -> None:
        """Pass over the streams' work without doing it. Only those who are waiting for it now get an error."""
        with self.lock:
            for stream in [each for each in self._at_rest(streams) if each.queue]:
                stream.aborts += 1
                while stream.queue:
                    stream.complete_task()
                del self._busy[stream]
                if self.checker:
                    self.checker.abandon(stream, has_failed=False)
            self.lock.notify_all()
            self._peers_came.notify_all()

    def note(self, finding: Finding) -> None:
        with self.lock:
            self._findings[finding] = None

    def take_findings(self, with_warnings: bool = False) -> list[Finding]:
        """Return those made since the last time of asking, each once."""
        with self.lock:
            taken, self._findings = self._findings, {}
            checked = self.checker.take_findings() if self.checker else []
            return [*(each for each in checked if with_warnings or each.kind != "warning"), *taken]

    def trace(self) -> str | None:
        """Return the timeline as JSON, if the machine is checked."""
        with self.lock:
            waiting = [(stream.track, f"not run: {self._state_of(stream)}") for stream in self._busy]
            return self.checker.trace([*self._stuck, *waiting]) if self.checker else None

    def clear_trace(self) -> None:
        with self.lock:
            self._stuck.clear()
            if self.checker:
                self.checker.timeline.clear()

    def describe(self) -> str:
        """Say what each stream that has work is waiting for."""
        with self.lock:
            return (
                "; ".join(f"{each.name} {self._state_of(each)}" for each in self._busy) or "no stream has work queued"
            )

    def _pending(self, points: Sequence[Point]) -> list[Stream]:
        for point in points:
            point.stream.raise_if_failed()
        return [point.stream for point in points if not point.reached]

    def _wait_of(self, stream: Stream) -> Wait | None:
        return None if self._is_ready(stream) else stream.queue[0].wait(self._busy)

    def _is_ready(self, stream: Stream) -> bool:
        try:
            return stream.queue[0].ready(self.memory)
        except DeviceError:
            return True  # It is ready to fail.

    def _needed_by(self, streams: Sequence[Stream]) -> Iterator[Stream]:
        """Yield the streams, then those that they wait for, and so on."""
        seen = set(streams)
        frontier = deque(streams)
        while frontier:
            stream = frontier.popleft()
            yield stream
            if wait := self._wait_of(stream):
                unseen = [source for source in wait.sources if source not in seen]
                seen.update(unseen)
                frontier.extend(unseen)

    def _runnable(self, streams: Iterable[Stream]) -> Iterator[Stream]:
        return filter(self._is_ready, streams)

    def _runnable_besides(self, pending: Sequence[Stream]) -> Iterator[Stream]:
        needed = set(self._needed_by(pending))
        yield from self._runnable(stream for stream in self._busy if stream not in needed)

    def _at_rest(self, streams: Iterable[Stream]) -> list[Stream]:
        """Return the streams once no kernel of theirs is running, as its memory may be freed next."""
        streams = list(streams)
        self.lock.wait_for(lambda: self._computing.isdisjoint(streams))
        return streams

    def _run_on(self, stream: Stream, points: Sequence[Point]) -> None:
        """Run the stream's next task, and then those kernels after it that the schedule would choose anyway."""
        may_unlock, queue = self._schedule.lets_cards_overlap, stream.queue
        stays = self._schedule.stays_on_a_stream and isinstance(queue[0], Kernel) and stream not in self._computing
        end = min((each.position for each in points if each.stream is stream and not each.reached), default=math.inf)
        self._step(stream, may_unlock)
        while stays and queue and isinstance(queue[0], Kernel) and not stream.is_at_a_point and stream.completed < end:
            self._step(stream, may_unlock)

    def _step(self, stream: Stream, may_unlock: bool = False) -> None:
        """Run the stream's next task. If another thread is running it, wait for news, so that the caller asks again."""
        if stream in self._computing:
            self.lock.wait()
            return
        task = stream.queue[0]
        try:
            company = task.company(stream)
            for each in company:
                each.queue[0].check(self.memory)
            is_large = may_unlock and task.is_thread_safe and task.size >= _LARGE_BYTES and not task.pinned
            work = (lambda memory: self._run_unlocked(stream, task)) if is_large else task.run
            if self.checker:
                self.checker.run(company, work)
            else:
                work(self.memory)
        except Exception as error:
            self._stuck.append((stream.track, f"failed: {task.name}"))
            self.abandon([stream], self._failure_of(task, stream, error))
            return
        for each in company:
            each.complete_task()
            if not each.queue:
                del self._busy[each]
        self.lock.notify_all()

    def _run_unlocked(self, stream: Stream, task: Task) -> None:
        """Let other hosts go on meanwhile, so that their cards compute at the same time."""
        # If the program frees this memory too early, the kernel must still find addresses behind it.
        kept_mapped = [self.memory.find(span.address) for span in (*task.reads, *task.writes)]
        self._computing.add(stream)
        depth = 0
        try:
            # The lock is reentrant, and says only by an error that this thread no longer holds it.
            with contextlib.suppress(RuntimeError):
                while True:
                    self.lock.release()
                    depth += 1
            task.run(self.memory)
        finally:
            for _ in range(depth):
                self.lock.acquire()
            self._computing.remove(stream)
            kept_mapped.clear()

    def _failure_of(self, task: Task, stream: Stream, error: Exception) -> DeviceError:
        if isinstance(error, DeviceError) and error.code in (Code.TASK_FAILED, Code.SYNC_TIMEOUT):
            return error  # Passed on from the stream that this one waited for.
        cause = error.reason if isinstance(error, MemoryFault) else error
        lines = [f"{task.name} on {stream.name} failed: {cause}", *_places_of(stream)]
        if not isinstance(error, MemoryFault):
            return self._report(Finding("failure", "\n  ".join(lines), is_model_gap=is_model_gap(error)))
        origin, span = stream.issues[0].origin if stream.issues else None, error.span
        access = RacingAccess(task.name, stream.name, origin, task.captured_at, *span[:2], span in task.writes)
        finding = Finding("failure", "\n  ".join(lines), (access,))
        if self.checker and self.checker.explain_fault(stream):
            return DeviceError(Code.TASK_FAILED, str(finding))
        return self._report(finding)

    def _sit_out(self, pending: Sequence[Stream], deadlines: dict[Missing, float]) -> None:
        """Nothing that the wait needs can run: let other hosts issue what is missing, or give up."""
        stuck = list(self._needed_by(pending))
        missing = {wait.missing for stream in stuck if (wait := self._wait_of(stream))} - {None}
        # Any task that writes memory may turn out to set a flag.
        if missing != {Missing.PEER} and (other := next(self._runnable(self._busy), None)):
            self._step(other)
            return
        if not missing:
            self._give_up(stuck, Finding("deadlock", f"streams wait for one another{self._describe(stuck)}"))
            return
        # Each has its own clock: a long wait for a rank says nothing about a flag that the rank then waits for.
        awaited = Missing.PEER if Missing.PEER in missing else Missing.FLAG
        patience = self.config.peer_seconds if awaited is Missing.PEER else self.config.stall_seconds
        left = deadlines.setdefault(awaited, time.monotonic() + patience) - time.monotonic()
        if left > 0 and missing == {Missing.PEER}:
            # Now and then it looks anyway, to run what the ranks that have come so far have queued.
            self._peers_came.wait(min(left, _SECONDS_BETWEEN_LOOKS))
        elif left > 0:
            self.lock.wait(left)
        else:
            self._give_up(stuck, Finding("stall", f"no progress for {patience:g} s{self._describe(stuck)}"))

    def _give_up(self, stuck: Sequence[Stream], finding: Finding) -> None:
        self._stuck += [(stream.track, f"{finding.kind}: {self._state_of(stream)}") for stream in stuck]
        self.abandon(stuck, self._report(finding))

    def _describe(self, streams: Iterable[Stream]) -> str:
        """Give each stream a paragraph, with the place of the task that it is stuck at."""
        paragraphs = ("\n    ".join([each.name, self._state_of(each), *_places_of(each)]) for each in streams)
        return "".join(f"\n  {each}" for each in paragraphs)

    def _state_of(self, stream: Stream) -> str:
        wait = self._wait_of(stream)
        return f"waits for {wait.reason}" if wait else f"is ready to run {stream.queue[0].name}"

    def _report(self, finding: Finding) -> DeviceError:
        self.note(finding)
        return DeviceError(Code.TASK_FAILED if finding.kind == "failure" else Code.SYNC_TIMEOUT, str(finding))


def _places_of(stream: Stream) -> Iterator[str]:
    """Yield the lines of Python behind the stream's next task. Only a checked machine knows them."""
    captured_at = stream.queue[0].captured_at
    if captured_at:
        yield f"captured at {captured_at.line}"
    if stream.issues and (origin := stream.issues[0].origin):
        yield f"{'replayed at' if captured_at else 'at'} {origin.line}"
