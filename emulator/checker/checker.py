"""The checker. It follows a run, and finds the accesses that another legal order would swap, or that come too late."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from ..device.address_space import is_shared
from ..device.blocks import BlockEvent
from ..device.clocks import Capture, HostTrack, Stamp, Track
from ..device.findings import Finding, Origin
from ..device.graphs import Graph, TaskGroup
from ..device.memory import Memory
from ..device.observer import Observer, WatchChange
from ..device.spans import Span
from ..device.tasks import Footprint, Issue, Kernel, Point, Stream, Task, ValueWait, ValueWrite, WaitFor
from ..device.undoing import UndoLog
from .folding import ExcuseOf, Mistakes, no_excuse
from .history import Access, History, Operation
from .lifetimes import Lifetimes
from .mistakes import Mistake, Race, UnwatchedCopy
from .pinned import MAX_WATCHES, PinnedMemory
from .plain_variables import may_tell_by_variable
from .threads import Threads
from .timeline import Timeline
from .trials import Trial, TrialPart, may_try
from .unwritten import UnwrittenMemory
from .vector_cores import VectorCores


@dataclass(eq=False)
class HostState:
    """What the checker remembers of one process."""

    track: HostTrack
    lifetimes: Lifetimes
    pinned: PinnedMemory
    history: History
    threads: Threads
    unwritten: UnwrittenMemory
    vector_cores: VectorCores = field(default_factory=VectorCores)
    peers: list["HostState"] = field(default_factory=list)
    """The processes with which it shares memory."""
    failed_at: float = math.inf
    """From this place in the order of issue on its waits fail, so its races merely follow from that failure."""


class Checker(Observer):
    is_checking = True

    def __init__(
        self, memory: Memory, timeline_tasks: int = 0, excuse_of: ExcuseOf = no_excuse, tells_lines_apart: bool = False
    ) -> None:
        """If excuses can differ from one line to the next, `tells_lines_apart` keeps an access of each line."""
        super().__init__(memory)
        self._timeline = Timeline(timeline_tasks)
        self._ticks = itertools.count(1)
        self._issues = itertools.count()
        self._hosts: dict[HostTrack, HostState] = {}
        self._mistakes = Mistakes(excuse_of)
        self._tells_lines_apart = tells_lines_apart
        self._trial_ahead: dict[Stream, list[TrialPart]] = {}
        """The last task of a stream that has been judged ahead may need a trial when its turn comes."""

    def take_findings(self) -> list[Finding]:
        for host in self._hosts.values():
            host.lifetimes.judge_the_rest()
            host.unwritten.judge()
        return self._mistakes.take()

    def peek_findings(self) -> list[Finding]:
        return self._mistakes.peek()

    def trace(self, unfinished: Iterable[tuple[Track, str]]) -> str:
        self._mistakes.choose()
        return self._timeline.as_json(unfinished)

    def clear_trace(self) -> None:
        self._timeline.clear()

    def has_watch_changes(self, track: HostTrack) -> bool:
        return bool((host := self._hosts.get(track)) and host.pinned.changes)

    def take_watch_changes(self, track: HostTrack) -> list[WatchChange]:
        if (host := self._hosts.get(track)) is None:
            return []
        changes, host.pinned.changes = host.pinned.changes, {}
        return list(changes.values())

    # What a host does

    def host_came(self, track: HostTrack) -> None:
        lifetimes, history = Lifetimes(track, self._mistakes), History(self._tells_lines_apart)
        unwritten = UnwrittenMemory(lifetimes.blocks, self._mistakes)
        self._hosts[track] = HostState(track, lifetimes, PinnedMemory(self._memory), history, Threads(track), unwritten)

    def host_left(self, track: HostTrack) -> None:
        """Its peers keep its history, as their tasks can still race with what it never waited for."""
        host = self._hosts.pop(track)
        host.lifetimes.judge_the_rest()
        host.unwritten.judge()

    def call_arrived(self, stream: Stream, task: Task | None, origin: Origin | None) -> None:
        if task and task.is_collective and stream.track.is_anonymous:
            stream.track.rename("a process group's stream", is_process_groups=True)
        if origin and origin.moment:
            track = stream.track
            self._hosts[track.host].lifetimes.catch_up(track.card, next(self._issues), origin.moment)

    def task_queue_emptied(self, track: HostTrack, card: int | None) -> None:
        self._hosts[track].lifetimes.catch_up(card, next(self._issues))

    def allocator_recorded_event(self, stream: Stream) -> None:
        self._lifetimes_of(stream).allocator_recorded_event(stream, next(self._issues))

    def callback_returned(self, track: HostTrack) -> None:
        self._hosts[track].pinned.callback_returned(track.now)

    def capture_began(self, graph: Graph) -> None:
        self.task_queue_emptied(graph.origin.track.host, graph.origin.card)
        self._lifetimes_of(graph.origin).capture_began(graph)

    def captured(self, stream: Stream, task: Task, graph: Graph) -> None:
        task.capture = Capture(stream.track, next(self._issues), graph.name)
        self._lifetimes_of(stream).captured(stream, task, task.capture.number)

    def capture_ended(self, graph: Graph) -> None:
        self.task_queue_emptied(graph.origin.track.host, graph.origin.card)
        self._lifetimes_of(graph.origin).capture_ended(graph)

    def replayed(self, stream: Stream, graph: Graph, origin: Origin | None) -> None:
        self._lifetimes_of(stream).shared_pools.replayed(graph, origin, next(self._issues), stream.track.now)

    def updated(self, stream: Stream, group: TaskGroup, kernel: Kernel) -> None:
        replaced = [block for old in group.kernels for block in old.blocks]
        self._lifetimes_of(stream).updated(group.graph, kernel, replaced)

    def blocks_changed(self, track: HostTrack, events: Iterable[tuple[int, BlockEvent]]) -> None:
        pending = self._hosts[track].lifetimes.blocks.pending
        self._hosts[track].unwritten.begin()
        for card, event in events:
            pending[card].append(event)

    def pinned_block_changed(self, track: HostTrack, event: BlockEvent) -> None:
        self._hosts[track].lifetimes.pinned_block_changed(event, next(self._issues))

    def pools_listed(self, track: HostTrack, segments: Iterable[tuple[Span, Hashable]]) -> None:
        self._hosts[track].lifetimes.blocks.pools = sorted(segments, key=lambda segment: segment[0])

    def capture_pool_chosen(self, track: HostTrack, pool: Hashable) -> None:
        self._hosts[track].lifetimes.pools_of_next_capture = frozenset({pool} - {None})

    def memory_shared(self, track: HostTrack, others: Iterable[HostTrack]) -> None:
        host = self._hosts[track]
        for other in filter(None, map(self._hosts.get, others)):
            if other is not host and other not in host.peers:
                host.peers.append(other)
                other.peers.append(host)

    def issued(self, stream: Stream, task: Task, origin: Origin | None) -> None:
        host = self._hosts[stream.track.host]
        issue = Issue(next(self._issues), origin, host.track.now, host.track.seen_by_housekeeping)
        stream.issues.append(issue)
        if origin and origin.thread and origin.thread.known:
            issue.known_to_process = issue.follows
            issue.follows = host.threads.known_to(origin.thread)
        if host.peers:
            issue.heard = [each.track.now for each in host.peers]
        if host.lifetimes.blocks.live and stream.replayed is None:
            host.lifetimes.issued(stream, task, issue)
        # A flag is there to be polled and set while work is queued.
        if isinstance(task, ValueWrite):
            host.pinned.flag_issued(issue)
        elif task.pinned and not isinstance(task, ValueWait):
            self._report_rewrites(host, host.pinned.issued(stream.track, task, issue))
            while len(host.pinned.watches) > MAX_WATCHES:
                watch, oldest = host.pinned.drop_oldest()
                copy = Operation("copy", oldest.origin, oldest.number, watch.track.now)
                self._report([UnwatchedCopy(Access(copy, watch.span, watch.bars_reads), MAX_WATCHES)])

    def host_saw(
        self, track: HostTrack, points: Sequence[Point], busy: Iterable[Stream], origin: Origin | None
    ) -> None:
        """The host's own clock has what any of its threads has waited for."""
        if (host := self._hosts.get(track)) is None:
            return
        thread = host.threads.waited([point.stamp for point in points if point.stamp], origin)
        news = [point.stamp for point in points if point.stamp and not track.now.follows(point.stamp)]
        if not news:
            return
        for stamp in news:
            track.now = track.now.after(stamp)
        track.now = track.now.at(next(self._ticks))
        self._timeline.add(Operation("wait", None, 0, track.now), news, ())
        if host.pinned.watches:
            self._report_rewrites(host, host.pinned.release(track.now, thread))
        host.lifetimes.judge()
        if host.unwritten.has_suspects:
            host.unwritten.judge(_oldest_issue(busy, track))
        if host.history.has_grown:
            self._forget(host, list(busy))

    def housekeeping_saw(self, track: HostTrack, points: Sequence[Point], by_allocator: bool) -> None:
        for stamp in filter(None, (point.stamp for point in points)):
            track.seen_by_housekeeping = track.seen_by_housekeeping.after(stamp)
            if by_allocator and (host := self._hosts.get(track)):
                # The pinned allocator may now hand the memory to another tensor.
                self._report_rewrites(host, host.pinned.release(stamp))

    def host_touched(self, track: HostTrack, task: Task, origin: Origin | None) -> None:
        """The host has CANN copy, fill or release memory at once."""
        host = self._hosts[track]
        for span in task.pinned:
            host.pinned.touched(span, span in task.writes)
        operation = self._touch_from_host(host, task, origin, track.seen_by_housekeeping)
        host.lifetimes.shared_pools.host_touched(operation, task)
        host.unwritten.host_touched(operation, task)

    def host_trapped(self, track: HostTrack, span: Span, writes: bool, origin: Origin | None) -> None:
        """A load or a store is taken to go on to the rest of the copy whose bytes it meets."""
        host = self._hosts[track]
        touched = Span(span.address, span.size or 1)
        watched = host.pinned.touched(touched, writes)
        if watched and not span.size:
            touched = min(watched, key=lambda its: its.size)
        task = Task("write", writes=[touched]) if writes else Task("read", reads=[touched])
        # With no watch, some thread has waited. The pinned allocator may have seen that too, and reused the block.
        task.pinned = () if watched else (touched,)
        self._touch_from_host(host, task, origin, None if watched else track.seen_by_housekeeping)

    # What the device does

    def run_ahead(self, stream: Stream, count: int) -> int:
        """Between a model's kernels, whose weights push all else out of the caches, judging takes twice as long."""
        parts: list[TrialPart] = []
        for judged, (task, issue) in enumerate(itertools.islice(zip(stream.queue, stream.issues, strict=True), count)):
            if not _needs_no_memory_to_judge(task, self._memory):
                return judged
            self._begin(stream, task, issue, None, parts)
            if parts:
                self._trial_ahead[stream] = parts
                return judged
        return count

    def run(self, participants: Sequence[Stream], work: Callable[[Memory], None]) -> None:
        """Do the work of the tasks at the head of these streams. Only a collective has more than one."""
        first = participants[0]
        task = first.queue[0]
        parts: list[TrialPart] = []
        if task.follows_pointers and not task.pinned:
            return self._run_and_then_judge(first, work)
        if first.issues[0].ran:
            parts = self._trial_ahead.pop(first)
        elif len(participants) == 1:
            self._begin(first, task, first.issues[0], None, parts)
        else:
            stamps = [self._begin(its, its.queue[0], its.issues[0], None, parts) for its in participants]
            # The last stamp is the latest. Once it has taken in all the others, it can stand for them.
            participants[-1].track.now = everyones = functools.reduce(Stamp.after, reversed(stamps))
            for stream in participants[:-1]:
                stream.track.now = stream.track.now.after(everyones)
        if task.pinned:
            pinned = self._hosts[participants[0].track.host].pinned
            intact = pinned.intact_under([span for span in task.pinned if span in task.writes])
            work(self._memory)
            pinned.renew(intact)
        elif parts and may_try(parts, len(participants)):
            # Unlike `work`, this keeps the machine's lock, so no other kernel sees the bytes of another world.
            Trial(self._memory, task.kernel, parts).run(task.run)
        else:
            work(self._memory)
        for stream in participants:
            stream.issues.popleft()

    def explains_fault(self, stream: Stream) -> bool:
        """The stream's next task touches memory that is gone. Tell whether a freed block accounts for that."""
        host, task, issue = self._hosts[stream.track.host], stream.queue[0], stream.issues[0]
        operation = Operation(task.name, issue.origin, issue.number, stream.track.now, task.captured_at)
        self._report(freed := host.lifetimes.freed_blocks(operation, task))
        return bool(freed)

    def follows_dead_host(self, track: HostTrack) -> bool:
        """A peer that waits for such a task would go on, and read what the task never wrote."""
        self._hosts[track].unwritten.give_up()
        return not self._hosts[track].peers

    def wait_passed_over(self, stream: Stream, streams: Iterable[Stream]) -> None:
        """Whatever would have ended the wait might have followed all that the host and its streams have done so far."""
        for track in (stream.track.host, *(other.track for other in streams)):
            stream.track.now = stream.track.now.after(track.now)

    def abandoned(self, stream: Stream, has_failed: bool) -> None:
        host = self._hosts.get(stream.track.host)
        # What the dropped tasks would have written is no fault of those that read it.
        for each in (host, *host.peers) if host and stream.issues else ():
            if has_failed:
                each.unwritten.give_up()
            else:
                each.unwritten.start_afresh()
        stream.issues.clear()
        self._trial_ahead.pop(stream, None)
        if host and has_failed:
            host.failed_at = min(host.failed_at, next(self._issues))
            host.pinned.clear()

    def _run_and_then_judge(self, stream: Stream, work: Callable[[Memory], None]) -> None:
        """Only a run tells what such a task touches. If that includes doubtful bytes, the run is taken back."""
        task, parts = stream.queue[0], list[TrialPart]()
        with self._memory.logging_to(log := UndoLog()):
            work(self._memory)
        self._begin(stream, task, stream.issues[0], task.touched, parts)
        if may_try(parts, 1):
            log.undo()
            Trial(self._memory, task.kernel, parts, log.steps).run(task.run)
        stream.issues.popleft()

    def _lifetimes_of(self, stream: Stream) -> Lifetimes:
        return self._hosts[stream.track.host].lifetimes

    def _begin(
        self, stream: Stream, task: Task, issue: Issue, touched: Footprint | None, parts: list[TrialPart]
    ) -> Stamp:
        """Judge a task, once those before it have been. If it may compute on unwritten bytes, add it to `parts`."""
        track = stream.track
        host = self._hosts[track.host]

        # The task follows its stream, what its host knew when it issued it, and what it waits for.
        stamp = track.now.after(issue.follows)
        is_plain = isinstance(task, Kernel) and task.group is None
        awaited = () if is_plain else self._awaited_by(host, task, stamp)
        for each in awaited:
            stamp = stamp.after(each)
        track.now = issue.ran = stamp = stamp.at(next(self._ticks))

        # Whatever else has touched its bytes races with it.
        blocks = issue.blocks or task.blocks
        operation = Operation(task.name, issue.origin, issue.number, stamp, task.captured_at, blocks, task.capture)
        freed = host.lifetimes.freed_blocks(operation, task) if task.blocks else ()
        reads, writes = touched or (task.reads, task.writes)
        narrow, has_picks = (task if is_plain else task.kernel).narrow, False
        if narrow and not task.pinned and (picked := narrow(self._memory)):
            reads, writes = ([part for span in its for part in picked.get(span, (span,))] for its in (reads, writes))
        if narrow or touched:
            has_picks = any(span.picks for span in (*reads, *writes))
        follows_bytes = host.unwritten.is_on and not task.only_orders
        if follows_bytes and (part := host.unwritten.began(operation, task, () if freed else reads, writes)):
            parts.append(part)
        if not is_plain:
            reads, writes = self._footprint(task, reads, writes)
        if freed:
            # That is the bug, and races with the block's next tensors would only repeat it.
            reads, writes = ([s for s in its if not any(e.block.holds(s) for e in freed)] for its in (reads, writes))
        found: Sequence[Mistake] = ()
        if not host.peers and host.history.is_all_before(stamp):
            host.history.add(operation, reads, writes, not has_picks)
        else:
            # A task group is no allocator's memory, so an update cannot be a reuse.
            reusable_after = stamp if task.patches_group else issue.seen_by_housekeeping
            found = self._touch(
                host, operation, reads, writes, task.pinned, reusable_after, issue.heard, issue.known_to_process
            )
        if task.vector_cores and issue.number < host.failed_at:
            found = [*found, *self._report(host.vector_cores.began(operation, task, task.vector_cores))]
        if freed:
            found = [*found, *self._report(freed)]
        if task.pinned:
            found = [*found, *self._report_rewrites(host, host.pinned.began(issue, operation))]
        if issue in host.lifetimes.suspects_of_task and issue.number < host.failed_at:
            host.lifetimes.began(issue, stamp)
        self._timeline.add(operation, awaited, found)
        return stamp

    def _awaited_by(self, host: HostState, task: Task, stamp: Stamp) -> Sequence[Stamp]:
        if isinstance(task, WaitFor):
            return [task.point.stamp] if task.point.stamp and task.point.stamp.track is not stamp.track else ()
        if isinstance(task, ValueWait):
            flag = self._memory.original(task.reads[0])
            writes = (w for each in (host, *host.peers) for w in each.history.unordered(flag, stamp, with_reads=False))
            return sorted((each.operation.stamp for each in writes), key=lambda each: each.tick)[-1:]
        return ()

    def _footprint(self, task: Task, reads: Sequence[Span], writes: Sequence[Span]) -> Footprint:
        """Return what the task reads and what it writes, as far as races are concerned."""
        if isinstance(task, ValueWait):
            return (), ()
        if isinstance(task, ValueWrite) and not task.changes(self._memory):
            # It releases nothing: a wait could as well have gone on after the write that set this value.
            return writes, ()
        if task.group is None:
            return reads, writes
        return ((), (task.group,)) if task.patches_group else ((*reads, task.group), writes)

    def _touch_from_host(
        self, host: HostState, task: Task, origin: Origin | None, reusable_after: Stamp | None
    ) -> Operation:
        track = host.track
        track.now = stamp = track.now.at(next(self._ticks))
        # Allocators release memory on any thread, once one of them has waited.
        if origin and origin.thread and origin.thread.known and not task.releases_memory:
            stamp = host.threads.known_to(origin.thread)
        blocks = list(filter(None, map(host.lifetimes.blocks.holding, (*task.reads, *task.writes))))
        operation = Operation(task.name, origin, next(self._issues), stamp, blocks=blocks)
        heard = [peer.track.now for peer in host.peers]
        found = self._touch(
            host, operation, task.reads, task.writes, task.pinned, reusable_after or stamp, heard, track.now
        )
        self._timeline.add(operation, (), found)
        return operation

    def _touch(
        self,
        host: HostState,
        operation: Operation,
        reads: Sequence[Span],
        writes: Sequence[Span],
        pinned: Sequence[Span],
        reusable_after: Stamp,
        heard: Sequence[Stamp],
        known_to_process: Stamp | None,
    ) -> list[Mistake]:
        """Add the accesses to the history, and report the races with those that are there."""
        if host.peers:
            self._tell_peers_of(host, writes)
            reads, writes = (list(map(self._memory.original, spans)) for spans in (reads, writes))
        accesses = [Access(operation, span, True) for span in writes]
        accesses += [Access(operation, span, False) for span in reads if span not in writes]
        races = []
        for access in accesses:
            for earlier in host.history.unordered(access.span, operation.stamp, with_reads=access.writes):
                # An allocator hands a block on once it has seen its last use finish. The new tensor is written
                # first: by a task, or in pinned memory by the host, which we do not see.
                is_recycled = earlier.span in earlier.operation.recycled
                is_one_tensor = access.block is not None and access.block is earlier.block
                may_be_reuse = (access.writes or is_recycled or access.span in pinned) and not is_one_tensor
                if may_be_reuse and reusable_after.follows(earlier.operation.stamp):
                    earlier.operation.recycled += () if is_recycled else (earlier.span,)
                elif not (known_to_process and known_to_process.follows(earlier.operation.stamp)):
                    races.append(Race.between(earlier, access))
                elif race := self._race_between_threads(host, earlier, access):
                    races.append(race)
            for peer in host.peers if is_shared(access.span.address) else ():
                # Processes talk through pipes, which we do not see. So all that a peer had waited for counts.
                for earlier in peer.history.unordered(access.span, operation.stamp, with_reads=access.writes):
                    if not any(each.follows(earlier.operation.stamp) for each in heard):
                        races.append(Race.between(earlier, access))
        host.history.add(operation, reads, writes, may_wait=False)
        if not races:
            return []
        failed_at = min(each.failed_at for each in (host, *host.peers))
        return self._report([each for each in races if each.second.operation.issued < failed_at])

    def _tell_peers_of(self, host: HostState, writes: Sequence[Span]) -> None:
        shared = [shown for span in writes for shown in self._memory.shared_views(span)]
        for peer in host.peers:
            peer.unwritten.written_by_a_peer(shared)

    def _race_between_threads(self, host: HostState, earlier: Access, access: Access) -> Race | None:
        """Another thread has waited for the earlier access. An allocator's lock is a hand-over too, for its block."""
        allocation = self._memory.find(earlier.span.address)
        if allocation and allocation.card is None:
            block = host.lifetimes.pinned_blocks.holding(earlier.span)
        else:
            block = host.lifetimes.blocks.holding(earlier.span) if earlier.operation.capture else earlier.block
        if block and not block.made <= earlier.operation.issued < access.operation.issued < (block.freed or math.inf):
            return None
        waited_at = host.threads.waiter_for(earlier.operation.stamp)
        is_uncertain = block is None and earlier.span.address >= 0 and bool(host.lifetimes.blocks.pending)
        is_uncertain = is_uncertain or may_tell_by_variable(waited_at, access.operation.origin)
        return Race(earlier, access, waited_at, is_harmless=is_uncertain)

    def _report_rewrites(self, host: HostState, reads: Sequence[Access]) -> list[Mistake]:
        """Report what a digest has shown: the host wrote there at some time after the copy was issued."""
        if not reads:
            return []
        rewrite = Operation("write", None, next(self._issues), host.track.now)
        races = [Race(each, Access(rewrite, each.span, writes=True)) for each in reads]
        return self._report(races if rewrite.issued < host.failed_at else ())

    def _report(self, mistakes: Sequence[Mistake]) -> list[Mistake]:
        """Return those that are new, for the timeline."""
        return [each for each in mistakes if self._mistakes.add(each)]

    def _forget(self, host: HostState, busy: Sequence[Stream]) -> None:
        """Drop the accesses that all queued and future work must follow."""
        peers = [each.track for each in host.peers]
        if any(stream.track.host in peers for stream in busy):
            return
        oldest = _oldest_issue(busy, host.track)
        host.history.forget_until([oldest.follows if oldest else host.track.now, *host.threads.horizon()])


def _needs_no_memory_to_judge(task: Task, memory: Memory) -> bool:
    is_plain = isinstance(task, Kernel) and not (task.group or task.narrow or task.follows_pointers or task.breakdown)
    return is_plain and task.is_checked_in(memory) and not task.pinned


def _oldest_issue(busy: Iterable[Stream], host: HostTrack) -> Issue | None:
    pending = (stream.issues[0] for stream in busy if stream.track.host is host)
    return min(pending, key=lambda issue: issue.number, default=None)
