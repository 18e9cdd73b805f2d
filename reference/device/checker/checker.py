"""The race checker. It follows a run, and finds the accesses that another legal order would swap."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..findings import Finding, Origin
from ..memory import Memory
from ..spans import Span
from ..tasks import Issue, Point, Stream, Task, ValueWait, ValueWrite, WaitFor
from .clocks import HostTrack, Stamp
from .history import Access, History, Operation
from .races import Race, rewritten_while_pending
from .timeline import Timeline

MAX_RACES = 100
"""Different ones that are reported. One missing wait in a loop can make any number."""


class Checker:
    def __init__(self, memory: Memory, note: Callable[[Finding], None], timeline_tasks: int) -> None:
        self.timeline = Timeline(timeline_tasks)
        self._memory = memory
        self._note = note
        self._ticks = itertools.count(1)
        self._issues = itertools.count()
        # Processes share no memory, so each can forget its past by itself.
        self._histories: defaultdict[HostTrack, History] = defaultdict(History)
        self._pinned_readers: dict[Issue, None] = {}
        self._reported: set[object] = set()

    def issue(self, stream: Stream, task: Task, origin: Origin | None) -> None:
        host = stream.track.host
        issue = Issue(next(self._issues), origin, host.now, host.glimpsed)
        stream.issues.append(issue)
        if task.pinned:
            issue.digests = {span: self._memory.digest(span) for span in task.pinned if span in task.reads}
            self._pinned_readers[issue] = None
        if isinstance(task, ValueWrite):
            # A host may hold a copy at a flag, fill its source, and only then set the flag.
            for reader in self._pinned_readers:
                now = {span: self._memory.digest(span) for span in reader.digests}
                reader.rewrites += [(span, now[span], issue) for span in now if now[span] != reader.digests[span]]

    def run(self, company: Sequence[Stream], work: Callable[[Memory], None]) -> None:
        """Do the work of the tasks at the head of these streams. Only a collective has more than one."""
        overwritten = self._pinned_reads_about_to_change(company) if self._pinned_readers else ()
        stamps = [self._begin(stream) for stream in company]
        work(self._memory)
        for issue, span in overwritten:
            issue.digests[span] = self._memory.digest(span)
        for stream in company:
            self._pinned_readers.pop(stream.issues.popleft(), None)
            for stamp in stamps:
                stream.track.now = stream.track.now.after(stamp)

    def abandon(self, stream: Stream) -> None:
        while stream.issues:
            self._pinned_readers.pop(stream.issues.pop(), None)

    def host_saw(self, host: HostTrack, points: Sequence[Point], busy: Iterable[Stream]) -> None:
        """What the host issues from now on follows these points."""
        news = [point.stamp for point in points if point.stamp and not host.now.follows(point.stamp)]
        if not news:
            return
        for stamp in news:
            host.now = host.now.after(stamp)
        host.now = host.now.at(next(self._ticks))
        self.timeline.add(Operation("wait", None, 0, host.now), news, ())
        if (history := self._histories[host]).has_grown:
            pending = [stream.issues[0] for stream in busy if stream.track.host is host]
            history.forget_until(min(pending, key=lambda each: each.number).follows if pending else host.now)

    def host_glimpsed(self, host: HostTrack, points: Sequence[Point]) -> None:
        for point in points:
            host.glimpsed = host.glimpsed.after(point.stamp) if point.stamp else host.glimpsed

    def host_touched(self, host: HostTrack, task: Task, origin: Origin | None) -> None:
        host.now = host.now.at(next(self._ticks))
        operation = Operation(task.name, origin, next(self._issues), host.now)
        self.timeline.add(operation, (), self._touch(operation, task.reads, task.writes, task.pinned, host.glimpsed))

    def host_left(self, host: HostTrack) -> None:
        self._histories.pop(host, None)

    def report_again(self) -> None:
        self._reported.clear()

    def _begin(self, stream: Stream) -> Stamp:
        task, issue, track = stream.queue[0], stream.issues[0], stream.track
        stamp = track.now.after(issue.follows)
        awaited = self._awaited_by(task, stamp)
        for each in awaited:
            stamp = stamp.after(each)
        track.now = issue.ran = stamp = stamp.at(next(self._ticks))

        operation = Operation(task.name, issue.origin, issue.number, stamp, task.captured_at)
        findings = self._touch(operation, *self._footprint(task), task.pinned, issue.glimpsed)
        for span, digest in issue.digests.items():
            in_time = [new for its, new, flag in issue.rewrites if its == span and flag.ran and stamp.follows(flag.ran)]
            if self._memory.digest(span) not in (digest, *in_time):
                identity = (operation.name, operation.place, track)
                findings += self._report(identity, functools.partial(rewritten_while_pending, operation, span))
        self.timeline.add(operation, awaited, findings)
        return stamp

    def _awaited_by(self, task: Task, stamp: Stamp) -> Sequence[Stamp]:
        if isinstance(task, WaitFor):
            return [task.point.stamp] if task.point.stamp and task.point.stamp.track is not stamp.track else ()
        if isinstance(task, ValueWait):
            writes = self._histories[stamp.track.host].unordered(task.reads[0], stamp, with_reads=False)
            return sorted((each.operation.stamp for each in writes), key=lambda each: each.tick)[-1:]
        return ()

    def _footprint(self, task: Task) -> tuple[Sequence[Span], Sequence[Span]]:
        if isinstance(task, ValueWait):
            return (), ()
        if isinstance(task, ValueWrite) and not task.changes(self._memory):
            # It releases nothing: a wait could as well have gone on after the write that set this value.
            return task.writes, ()
        if task.group is None:
            return task.reads, task.writes
        return ((), (task.group,)) if task.patches_group else ((*task.reads, task.group), task.writes)

    def _touch(
        self,
        operation: Operation,
        reads: Sequence[Span],
        writes: Sequence[Span],
        pinned: Sequence[Span],
        glimpsed: Stamp,
    ) -> list[str]:
        history, findings = self._histories[operation.stamp.track.host], []
        for spans, writing in ((writes, True), (reads, False)):
            for span in spans:
                if span.size == 0 or (not writing and span in writes):
                    continue
                access = Access(operation, span, writing)
                for earlier in history.unordered(span, operation.stamp, with_reads=writing):
                    # An allocator hands a block on once it has seen its last use finish. The new tensor is written
                    # first: by a task, or in pinned memory by the host, which we do not see.
                    if (writing or earlier.recycled or span in pinned) and glimpsed.follows(earlier.operation.stamp):
                        earlier.recycled = True
                    else:
                        race = Race.between(earlier, access)
                        findings += self._report(race.identity, race.finding)
                history.add(access)
        return findings

    def _pinned_reads_about_to_change(self, company: Sequence[Stream]) -> list[tuple[Issue, Span]]:
        """A task may fill a pinned buffer that a later copy reads. That is not the host rewriting it."""
        tasks = [stream.queue[0] for stream in company]
        written = [span for task in tasks for span in task.pinned if span in task.writes]
        return [
            (issue, span)
            for issue in (self._pinned_readers if written else ())
            for span, digest in issue.digests.items()
            if any(map(span.overlaps, written)) and digest == self._memory.digest(span)
        ]

    def _report(self, identity: object, make_finding: Callable[[], Finding]) -> list[str]:
        """Note a race the first time that it is met. A loop meets it again and again, so it is worded only then."""
        if identity in self._reported:
            return []
        if len(self._reported) >= MAX_RACES:
            self._note(Finding("race", f"there are more than these {MAX_RACES}"))
            return []
        self._reported.add(identity)
        self._note(finding := make_finding())
        return [finding.text]
