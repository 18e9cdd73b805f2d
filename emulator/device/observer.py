"""The one way in which the device tells of what happens on it. The race checker is such an observer."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from .blocks import BlockEvent
from .clocks import HostTrack, Track
from .findings import Finding, Origin, ThreadClock
from .graphs import Graph, TaskGroup
from .memory import Memory
from .spans import Span
from .tasks import Kernel, Point, Stream, Task


class Watch(NamedTuple):
    """Pinned memory that a host must leave alone, because it has not yet waited for a copy to or from it."""

    span: Span
    bars_reads: bool
    """Reads are barred if the device writes there. Otherwise only the host's writes are."""
    track: Track


class WatchChange(NamedTuple):
    watch: Watch
    begins: bool
    ended_by: ThreadClock | None = None
    """The thread whose wait has ended it. For threads that do not know of that wait, it still holds."""


class Observer:
    """This base class ignores everything. The device holds its lock during each call but `has_watch_changes`."""

    is_checking = False
    """Finding the line of Python behind a call is slow, so hosts do it only for an observer that checks."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    # What the observer has to tell

    def take_findings(self) -> list[Finding]:
        """Return the findings since the last call, and forget them."""
        return []

    def peek_findings(self) -> list[Finding]:
        """Return the findings so far, if any has come since the last call."""
        return []

    def trace(self, unfinished: Iterable[tuple[Track, str]]) -> str | None:
        """Return the timeline as JSON, with the unfinished tasks after its end."""
        return None

    def clear_trace(self) -> None:
        pass

    def has_watch_changes(self, track: HostTrack) -> bool:
        return False

    def take_watch_changes(self, track: HostTrack) -> list[WatchChange]:
        """Return what has changed since the last call."""
        return []

    # What a host does

    def host_came(self, track: HostTrack) -> None:
        pass

    def host_left(self, track: HostTrack) -> None:
        pass

    def call_arrived(self, stream: Stream, task: Task | None, origin: Origin | None) -> None:
        """A call that gives the stream work has come. A replay has no one task."""

    def task_queue_emptied(self, track: HostTrack, card: int | None) -> None:
        """A call has come before which torch_npu empties its task queue, so no task is still on its way."""

    def issued(self, stream: Stream, task: Task, origin: Origin | None) -> None:
        pass

    def allocator_recorded_event(self, stream: Stream) -> None:
        pass

    def host_saw(
        self, track: HostTrack, points: Sequence[Point], busy: Iterable[Stream], origin: Origin | None
    ) -> None:
        """A thread has learnt that the points were reached, so what it issues from now on follows them."""

    def housekeeping_saw(self, track: HostTrack, points: Sequence[Point], by_allocator: bool) -> None:
        """An allocator or a watchdog has learnt that the points were reached. The program cannot count on that."""

    def host_touched(self, track: HostTrack, task: Task, origin: Origin | None) -> None:
        """The host has CANN copy, fill or release memory at once."""

    def callback_returned(self, track: HostTrack) -> None:
        pass

    def memory_shared(self, track: HostTrack, others: Iterable[HostTrack]) -> None:
        pass

    def capture_began(self, graph: Graph) -> None:
        pass

    def captured(self, stream: Stream, task: Task, graph: Graph) -> None:
        pass

    def capture_ended(self, graph: Graph) -> None:
        pass

    def replayed(self, stream: Stream, graph: Graph, origin: Origin | None) -> None:
        """The graph's tasks are about to be issued."""

    def updated(self, stream: Stream, group: TaskGroup, kernel: Kernel) -> None:
        pass

    # What a host does without calling CANN

    def host_trapped(self, track: HostTrack, span: Span, writes: bool, origin: Origin | None) -> None:
        """The host itself reads or writes watched memory. Of a load or a store only the address is known: no size."""

    def pinned_block_changed(self, track: HostTrack, event: BlockEvent) -> None:
        pass

    def blocks_changed(self, track: HostTrack, events: Iterable[tuple[int, BlockEvent]]) -> None:
        """The caching allocator has made or freed blocks on these cards."""

    def pools_listed(self, track: HostTrack, segments: Iterable[tuple[Span, Hashable]]) -> None:
        pass

    def capture_pool_chosen(self, track: HostTrack, pool: Hashable) -> None:
        pass

    # What the device does

    def run_ahead(self, stream: Stream, count: int) -> int:
        """So many of the stream's tasks are about to run. Return how many at its head can run without `run`."""
        return 0

    def run(self, participants: Sequence[Stream], work: Callable[[Memory], None]) -> None:
        """Do the work of the tasks at the head of these streams. Only a collective has more than one."""
        work(self._memory)

    def explains_fault(self, stream: Stream) -> bool:
        """The stream's next task touches memory that is gone. Tell whether the observer will report the cause."""
        return False

    def follows_dead_host(self, track: HostTrack) -> bool:
        """Tell whether to go through the tasks that an ended process has left blocked, without doing their work."""
        return False

    def wait_passed_over(self, stream: Stream, streams: Iterable[Stream]) -> None:
        """The wait that the stream has just passed could never end. `streams` are all those of its host."""

    def abandoned(self, stream: Stream, has_failed: bool) -> None:
        pass
