"""The scheduler: it runs queued tasks on the threads that wait for them, and says why it is stuck."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from . import hangs
from .clocks import HostTrack, Track
from .config import MachineConfig
from .errors import Code, DeviceError, MemoryFault, RankLost, RanksDisagree, is_model_gap
from .findings import Audience, Finding, Kind, Origin, RacingAccess, RankPosition
from .memory import Memory
from .observer import Observer
from .schedules import Schedule, schedule_for
from .tasks import Kernel, Missing, Point, Stream, Task, ValueWrite, Wait
from .time_outs import Stopwatch

if TYPE_CHECKING:
    from .collectives import Communicator, Member
    from .host import Host
    from .sharing import Export

_SECONDS_BETWEEN_LOOKS = 0.1
_LARGE_BYTES = 1 << 18
"""A kernel on fewer bytes ends before another thread could make use of the lock."""


class News(threading.Condition):
    """Every task is news, and mostly nobody is waiting. So that case is quick."""

    _waiters: deque[object]

    def notify_all(self) -> None:
        if self._waiters:
            super().notify_all()


class Machine:
    """Some cards, and everything queued on them by every host process."""

    def __init__(
        self,
        config: MachineConfig | None = None,
        observe: Callable[[Memory], Observer] = Observer,
        schedule: Schedule | None = None,
    ) -> None:
        """`observe` makes the machine's observer."""
        self.config = config or MachineConfig()
        self.memory = Memory(self.config.card_bytes, self.config.perturbed)
        self.streams_taken: Counter[int] = Counter()
        """How many streams of each card are in use."""
        self.communicators: dict[Hashable, Communicator] = {}
        """The key is a root id, or what the communicator was made from."""
        self.meetings: dict[Host, RankPosition] = {}
        """The hosts that are blocked inside a call of HCCL's, where they wait for other ranks."""
        self.exports: dict[int, Export] = {}
        self.lost_cards: dict[int, DeviceError] = {}
        self.observer = observe(self.memory)
        self.schedule = schedule or schedule_for(self.config.schedule, self.config.queue_depth)
        self.tasks_run = 0
        self.has_had_a_failure = False
        self.lock = threading.RLock()
        """This guards the whole device. Nothing outside this package takes it."""
        self.news = News(self.lock)
        """This is notified of every change for which a host may be waiting."""
        self._peers_came = threading.Condition(self.lock)
        """Hosts that wait only for other ranks sleep on this, or each call of each rank would wake them all."""
        self._findings: dict[Finding, Audience] = {}
        """The device's own findings, each with who has had it as an error."""
        self._has_new_finding = False
        self._busy: dict[Stream, None] = {}
        self._computing: set[Stream] = set()
        """The first task of each of these streams is running, on a thread that has let go of the lock."""
        self._stuck: list[tuple[Track, str]] = []
        self._stopwatch = Stopwatch()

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
            for task in tasks:
                self._add(stream, task, origin)
            if self.schedule.follows_launches:
                self._run_after_launch()
            self.news.notify_all()

    def enqueue_quietly(self, stream: Stream, task: Task, origin: Origin | None) -> None:
        """This is `enqueue` for one of many tasks. The caller holds the lock, and notifies `news` after the last."""
        self._add(stream, task, origin)
        if self.schedule.follows_launches:
            self._run_after_launch()

    def seen_by(self, host: HostTrack, points: Sequence[Point], origin: Origin | None = None) -> None:
        """Note that the host has learnt that the points were reached."""
        with self.lock:
            self.observer.host_saw(host, points, self._busy, origin)

    def poll(self, points: Sequence[Point], runs_work: bool = True) -> bool:
        """Run only what the points need, as far as it goes, and tell whether they were reached.

        Without `runs_work` only event records and waits run.
        """
        with self.lock:
            while pending := self._pending(points):
                runnable = self._runnable(self._needed_by(pending))
                chosen = next((stream for stream in runnable if runs_work or stream.queue[0].only_orders), None)
                if chosen is not None:
                    self._step(chosen)
                elif not (runs_work and self._fail_overdue(self._needed_by(pending))):
                    return False
            return True

    def wait_at_most(self, points: Sequence[Point], seconds: float) -> bool:
        """Tell whether the points were reached in time. Unlike `wait`, this gives up on no stream."""
        with self.lock:
            return self.news.wait_for(lambda: self.poll(points), seconds)

    def wait(self, points: Sequence[Point], is_for_event: bool = False, seconds: float | None = None) -> None:
        """Return when the points are reached. After `seconds` raise, and leave the streams as they are."""
        with self.lock:
            deadlines: dict[Missing, float] = {}
            own_deadline = math.inf if seconds is None else self._stopwatch.now() + seconds
            aborts = [each.stream.aborts for each in points]
            while pending := self._pending(points):
                others = self.schedule.rivals(self._runnable_besides(pending), points, is_for_event)
                chosen = self.schedule.runs_during_wait(self._runnable(self._needed_by(pending)), others)
                if chosen is not None:
                    self._run_on(chosen, points)
                    deadlines.clear()
                elif self._stopwatch.now() >= own_deadline and not self._computing:
                    stuck = list(self._needed_by(pending))
                    raise DeviceError(
                        Code.SYNC_TIMEOUT, f"the wait timed out after {seconds:g} s{self._explain(stuck)}"
                    )
                elif not self._fail_overdue(self._needed_by(pending)):
                    self._sit_out(pending, deadlines)
            if aborts != [each.stream.aborts for each in points]:
                raise DeviceError(Code.TASKS_ABORTED, "the device's tasks were aborted")

    def wait_for_peers(self, arrived: Callable[[], bool], stall: Callable[[], Finding], seconds: float | None) -> None:
        """Wait for `seconds`, if the program has set a time-out, and otherwise for as long as the model's patience."""
        with self.lock:
            self.news.notify_all()
            patience = self.config.peer_seconds if seconds is None else min(seconds, self.config.peer_seconds)
            if self.news.wait_for(arrived, patience):
                return
            if seconds is not None and seconds > patience:
                self.note(replace(stall(), kind="warning"))
                if self.news.wait_for(arrived, seconds - patience):
                    return
            raise self._report(stall())

    def position_of(self, member: Member) -> RankPosition:
        """Return where a rank stands for which another is waiting."""
        return hangs.position_outside(member, self._busy, self.meetings)

    def run_out(self, host: HostTrack) -> None:
        """Run as much of the host's work as needs nothing more from any host. Report a cycle of waits in the rest."""
        with self.lock:
            while own := self._streams_of(host):
                runnable = self._runnable(self._needed_by(own))
                if chosen := next((stream for stream in runnable if not stream.queue[0].has_lost_a_rank()), None):
                    self._step(chosen)
                elif stuck := next(filter(self._is_cycle, (list(self._needed_by([stream])) for stream in own)), None):
                    self._give_up_on_cycle(stuck)
                else:
                    return

    def pass_over_the_rest(self, host: HostTrack, streams: Sequence[Stream]) -> None:
        """Show the observer the tasks that an ended process has left behind waits which can never end.

        What they would compute on has not been computed, so they do no work. `streams` are all of the host's.
        """
        with self.lock:
            while self.observer.follows_dead_host(host) and (blocked := self._at_rest(self._streams_of(host))):
                ready = next((stream for stream in self._runnable(blocked) if not stream.queue[0].is_collective), None)
                stream = ready or min(blocked, key=lambda stream: stream.issues[0].number)
                task = stream.queue[0]
                if isinstance(task, ValueWrite):
                    self._step(stream)
                    continue
                self.observer.run([stream], lambda memory: None)
                if not ready:
                    self.observer.wait_passed_over(stream, streams)
                self._complete([stream])

    def abandon(self, streams: Iterable[Stream], failure: DeviceError, is_orderly: bool = False) -> None:
        """Drop the streams' work. Whoever waits for it gets `failure`. It is orderly if nothing went wrong."""
        with self.lock:
            for stream in self._at_rest(streams):
                stream.failure = stream.failure or failure
                self.has_had_a_failure |= not is_orderly
                stream.queue.clear()
                self._busy.pop(stream, None)
                self.observer.abandoned(stream, has_failed=not is_orderly)
            self.news.notify_all()
            self._peers_came.notify_all()

    def abort(self, streams: Iterable[Stream]) -> None:
        """Pass over the streams' work without doing it. Only those who are waiting for it now get an error."""
        with self.lock:
            for stream in [each for each in self._at_rest(streams) if each.queue]:
                stream.drop_tasks()
                del self._busy[stream]
                self.observer.abandoned(stream, has_failed=False)
            self.news.notify_all()
            self._peers_came.notify_all()

    def note(self, finding: Finding) -> None:
        with self.lock:
            self._findings.setdefault(finding, "nobody")
            self._has_new_finding = True

    def note_reached(self, finding: Finding, audience: Audience) -> None:
        with self.lock:
            if self._findings.get(finding) in ("nobody", "torch_npu"):
                self._findings[finding], self._has_new_finding = audience, True

    def take_findings(self, with_warnings: bool = False) -> list[Finding]:
        """Return the findings since the last call, each once."""
        with self.lock:
            own, self._findings = self._own_findings(), {}
            return [
                found for found in (*self.observer.take_findings(), *own) if with_warnings or found.kind != "warning"
            ]

    def peek_findings(self) -> list[Finding]:
        """Return any findings that have come since the last call, among older ones. A busy machine returns none."""
        if not self.lock.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
            return []
        try:
            has_new, self._has_new_finding = self._has_new_finding, False
            return [*self.observer.peek_findings(), *(self._own_findings() if has_new else ())]
        finally:
            self.lock.release()

    def trace(self) -> str | None:
        """Return the timeline as JSON, if the observer keeps one."""
        with self.lock:
            waiting = [(stream.track, f"not run: {self._state_of(stream)}") for stream in self._busy]
            return self.observer.trace([*self._stuck, *waiting])

    def clear_trace(self) -> None:
        with self.lock:
            self._stuck.clear()
            self.observer.clear_trace()

    def describe(self) -> str:
        """Say what each stream that has work is waiting for."""
        with self.lock:
            states = "; ".join(f"{stream.name} {self._state_of(stream)}" for stream in self._busy)
            return states + hangs.table_of(self._positions_at(self._busy)) if states else "no stream has work queued"

    def _add(self, stream: Stream, task: Task, origin: Origin | None) -> None:
        if stream.failure:
            stream.raise_if_failed()
        stream.queue.append(task)
        task.enqueued(stream, origin)
        self._busy[stream] = None
        if self.schedule.follows_launches:
            self.schedule.note_launch(stream, task)
        self.observer.issued(stream, task, origin)
        if task.is_collective and task.has_all_parts():
            self._peers_came.notify_all()

    def _run_after_launch(self) -> None:
        while chosen := self.schedule.runs_after_launch(self._runnable(self._busy)):
            self._step(chosen)

    def _own_findings(self) -> list[Finding]:
        """Ranks that are killed together end one by one. The loss of a peer counts if the host lived to hear."""
        findings = (replace(finding, reached=audience) for finding, audience in self._findings.items())
        return [finding for finding in findings if not (finding.follows_lost_rank and finding.reached == "nobody")]

    def _pending(self, points: Sequence[Point]) -> list[Stream]:
        for point in points:
            point.stream.raise_if_failed()
        return [point.stream for point in points if not point.reached]

    def _streams_of(self, host: HostTrack) -> list[Stream]:
        return [stream for stream in self._busy if stream.track.host is host]

    def _is_cycle(self, streams: Sequence[Stream]) -> bool:
        return all((wait := self._wait_of(stream)) and wait.missing is None for stream in streams)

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
        self.news.wait_for(lambda: self._computing.isdisjoint(streams))
        return streams

    def _run_on(self, stream: Stream, points: Sequence[Point]) -> None:
        """Run the stream's next task, and then those kernels after it that the schedule would choose anyway."""
        may_unlock, queue = self.schedule.lets_cards_overlap, stream.queue
        stays = self.schedule.stays_on_a_stream and isinstance(queue[0], Kernel) and stream not in self._computing
        end = min((each.position for each in points if each.stream is stream and not each.reached), default=math.inf)
        self._step(stream, may_unlock)
        if stays:
            self._run_kernels(stream, end, may_unlock)

    def _run_kernels(self, stream: Stream, end: float, may_unlock: bool) -> None:
        """Do what `_step` does, for a run of kernels. Most are smaller than the cost of a step's generality."""
        queue, memory, run, alone, began = stream.queue, self.memory, self.observer.run, (stream,), time.monotonic()
        looks_ahead, cleared = self.observer.is_checking and stream.replayed is not None, -1
        while queue and isinstance(task := queue[0], Kernel) and not stream.is_at_a_point and stream.completed < end:
            if task.breakdown:
                break
            try:
                if looks_ahead and cleared < 0:
                    count = min(stream.tasks_before_a_point, end - stream.completed, len(queue))
                    cleared = self.observer.run_ahead(stream, int(count))
                task.check(memory)
                work = task.run if task.size < _LARGE_BYTES else self._work_of(stream, task, may_unlock)
                if cleared > 0:
                    work(memory)
                    stream.issues.popleft()
                else:
                    run(alone, work)
                cleared -= 1
            except Exception as error:
                self._fail(stream, task, error)
                break
            stream.complete_task()
            self.tasks_run += 1
            if not queue:
                del self._busy[stream]
            if task.size >= _LARGE_BYTES:
                self.news.notify_all()
        self._stopwatch.seconds_computed += time.monotonic() - began
        self.news.notify_all()

    def _step(self, stream: Stream, may_unlock: bool = False) -> None:
        """Run the stream's next task. If another thread is running it, wait for news, so that the caller asks again."""
        if stream in self._computing:
            self.news.wait()
            return
        task, began = stream.queue[0], time.monotonic()
        try:
            participants = task.participants(stream)
            is_dropped = False
            for participant in participants:
                if not participant.queue:
                    continue  # The breakdown of another participant on its card has dropped its work.
                (part := participant.queue[0]).check(self.memory)
                if part.breakdown and part.breakdown(participant):
                    is_dropped = True
            if is_dropped:
                return
            self.observer.run(participants, self._work_of(stream, task, may_unlock))
        except Exception as error:
            self._fail(stream, task, error)
            return
        self._stopwatch.seconds_computed += time.monotonic() - began
        self._complete(participants)

    def _work_of(self, stream: Stream, task: Task, may_unlock: bool) -> Callable[[Memory], None]:
        is_large = may_unlock and task.size >= _LARGE_BYTES and task.is_thread_safe and not task.pinned
        return functools.partial(self._run_unlocked, stream, task) if is_large else task.run

    def _fail(self, stream: Stream, task: Task, error: Exception) -> None:
        self._stuck.append((stream.track, f"failed: {task.name}"))
        self.abandon([stream], self._failure_of(task, stream, error))

    def _complete(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            stream.complete_task()
            if not stream.queue:
                del self._busy[stream]
        self.tasks_run += 1
        self.news.notify_all()

    def _run_unlocked(self, stream: Stream, task: Task, memory: Memory) -> None:
        """Let other hosts go on meanwhile, so that their cards compute at the same time."""
        # If the program frees this memory too early, the kernel must still find addresses behind it.
        kept_mapped = list(map(memory.check, task.reads + task.writes))
        self._computing.add(stream)
        depth = 0
        try:
            # The lock is reentrant, and says only by an error that this thread no longer holds it.
            with contextlib.suppress(RuntimeError):
                while True:
                    self.lock.release()
                    depth += 1
            task.run(memory)
        finally:
            for _ in range(depth):
                self.lock.acquire()
            self._computing.remove(stream)
            kept_mapped.clear()

    def _failure_of(self, task: Task, stream: Stream, error: Exception) -> DeviceError:
        if isinstance(error, DeviceError) and error.code in (Code.TASK_FAILED, Code.TASK_TIMEOUT, Code.SYNC_TIMEOUT):
            return error  # Passed on from the stream that this one waited for.
        cause = error.reason if isinstance(error, MemoryFault) else error
        lines = [f"{task.name} on {stream.name} failed: {cause}", *_places_of(stream)]
        if not isinstance(error, MemoryFault):
            ranks = self._positions_at([stream]) if isinstance(error, RankLost | RanksDisagree) else ()
            text = "\n  ".join(lines) + hangs.table_of(ranks)
            finding = Finding("failure", text, is_model_gap=is_model_gap(error), ranks=ranks)
            return self._report(replace(finding, follows_lost_rank=isinstance(error, RankLost)))
        origin, span = stream.issues[0].origin if stream.issues else None, error.span
        access = RacingAccess(task.name, stream.name, origin, task.captured_at, *span[:2], span in task.writes)
        finding = Finding("failure", "\n  ".join(lines), (access,))
        if self.observer.explains_fault(stream):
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
            self._give_up_on_cycle(stuck)
            return
        # Each has its own clock: a long wait for a rank says nothing about a flag that the rank then waits for.
        awaited = Missing.PEER if Missing.PEER in missing else Missing.FLAG
        patience = self.config.peer_seconds if awaited is Missing.PEER else self.config.stall_seconds
        left = deadlines.setdefault(awaited, time.monotonic() + patience) - time.monotonic()
        if left > 0 and missing == {Missing.PEER}:
            # Now and then it looks anyway, to run what the ranks that have come so far have queued.
            self._peers_came.wait(min(left, _SECONDS_BETWEEN_LOOKS))
        elif left > 0:
            self.news.wait(min(left, _SECONDS_BETWEEN_LOOKS))
        elif awaited is Missing.PEER and (limit := self._limit_on_ranks(stuck)):
            # The program has said how late a rank may be. The user still learns why nothing moves.
            self.note(self._hang("warning", f"no progress for {patience:g} s, of the {limit:g} s allowed", stuck))
            deadlines[awaited] = math.inf
        else:
            self._give_up(stuck, self._hang("stall", f"no progress for {patience:g} s", stuck))

    def _limit_on_ranks(self, stuck: Sequence[Stream]) -> float | None:
        """Return the time-out that will end the wait for another rank, if there is one."""
        limits = (stream.queue[0].time_limit for stream in stuck if stream.queue[0].is_collective)
        return min(filter(None, limits), default=None)

    def _fail_overdue(self, held: Iterable[Stream]) -> bool:
        """None of these streams can go on. Fail the first whose time is up, and tell whether there was one."""
        if self._computing or (stream := self._stopwatch.overdue(held)) is None:
            return False
        task, stuck = stream.queue[0], list(self._needed_by([stream]))
        finding = self._hang("failure", f"{task.name} on {stream.name} timed out after {task.time_limit:g} s", stuck)
        self._stuck.append((stream.track, f"timed out: {self._state_of(stream)}"))
        self.abandon([stream], self._report(replace(finding, is_time_out=True)))
        return True

    def _give_up_on_cycle(self, stuck: Sequence[Stream]) -> None:
        self._give_up(stuck, self._hang("deadlock", "streams wait for one another", stuck))

    def _hang(self, kind: Kind, headline: str, stuck: Sequence[Stream]) -> Finding:
        return Finding(kind, headline + self._explain(stuck), ranks=self._positions_at(stuck))

    def _explain(self, stuck: Sequence[Stream]) -> str:
        return hangs.table_of(self._positions_at(stuck)) + self._describe(stuck)

    def _positions_at(self, held: Iterable[Stream]) -> tuple[RankPosition, ...]:
        return hangs.positions_at(held, self._busy, self.meetings)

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
        code = Code.TASK_FAILED if finding.kind == "failure" else Code.SYNC_TIMEOUT
        return DeviceError(Code.TASK_TIMEOUT if finding.is_time_out else code, str(finding), finding)


def _places_of(stream: Stream) -> Iterator[str]:
    """Yield the lines of Python behind the stream's next task. Only a checked machine knows them."""
    captured_at = stream.queue[0].captured_at
    if captured_at:
        yield f"captured at {captured_at.line}"
    if stream.issues and (origin := stream.issues[0].origin):
        yield f"{'replayed at' if captured_at else 'at'} {origin.line}"
