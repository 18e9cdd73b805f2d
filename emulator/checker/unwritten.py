"""Follows the bytes of one process that nothing has written, through copies and computations, to where they matter.

The allocator runs ahead of the device. So a block's bytes become unwritten when the first task that names it runs.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy

from ..device.blocks import Block, Blocks
from ..device.spans import Span
from ..device.tasks import Issue, Task
from .folding import Mistakes
from .history import Access, Operation
from .shadow import COMPUTED, Shadow, Stretch
from .trials import TrialPart, doubts_in
from .unwritten_mistakes import Decided, Source, UnwrittenBytes

_NO_SOURCE = Source(Block(0, 0, None, None, 0))


class UnwrittenMemory:
    def __init__(self, blocks: Blocks, mistakes: Mistakes) -> None:
        self.is_on = False
        self._has_given_up = False
        self._first_moment = 0
        """Blocks that were made before this moment are taken to be written."""
        self._blocks = blocks
        self._mistakes = mistakes
        self._shadow = Shadow()
        self._strays = Shadow()
        """Bytes that were written under no known block, as through a weak reference. The next block keeps them."""
        self._suspects: dict[Hashable, UnwrittenBytes] = {}

    def begin(self) -> None:
        """The allocator tells of its blocks, without which nothing is known to be unwritten."""
        self.is_on = not self._has_given_up

    def give_up(self) -> None:
        """From now on not every write will be seen."""
        self.is_on, self._has_given_up, self._shadow = False, True, Shadow()

    def start_afresh(self) -> None:
        """Some writes will never be seen, but they are all to blocks that have been made by now."""
        moments = (event.moment for events in self._blocks.pending.values() for event in events)
        self._shadow, self._first_moment = Shadow(), max([self._blocks.latest_moment, *moments]) + 1

    def written_by_a_peer(self, spans: Iterable[Span]) -> None:
        """Another process has written these bytes, perhaps before any task of ours has named their block."""
        for span in spans:
            if any(stretch.worlds is not None for stretch in self._shadow.within(span)):
                self._shadow.forget_computed()  # What stays would not fit what the other worlds have computed.
            self._shadow.make_sound(span)
            self._note_stray(span)

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def suspect(self, mistake: UnwrittenBytes) -> None:
        self._suspects.setdefault(mistake.identity, mistake)

    def judge(self, oldest_pending: Issue | None = None) -> None:
        """Report a suspect once all earlier work has run. A writer that it had overtaken has its race by then."""
        for identity, mistake in list(self._suspects.items()):
            if oldest_pending is None or oldest_pending.number > mistake.access.operation.issued:
                self._mistakes.add(self._suspects.pop(identity))

    def host_touched(self, operation: Operation, task: Task) -> None:
        if task.releases_memory:
            for shadow in (self._shadow, self._strays):
                shadow.make_sound(task.writes[0])
        elif self.is_on:
            # The call has overtaken torch_npu's queue if the allocator's news of its block still waits there.
            unknown = self._blocks.not_yet_known(None, 0)
            is_early = any(span.overlaps(block) for span in (*task.reads, *task.writes) for block in unknown)
            self.began(replace(operation, origin=None) if is_early else operation, task, task.reads, task.writes)

    def began(
        self, operation: Operation, task: Task, reads: Sequence[Span], writes: Sequence[Span]
    ) -> TrialPart | None:
        """Take the task's writes for sound. If it computes on doubtful bytes, return what a trial of it needs."""
        shadow = self._shadow
        moment = operation.origin.moment if operation.origin else 0
        blocks = task.used_blocks if operation.capture else operation.blocks
        for block in blocks:
            if (block.opened is None or block.is_temporary) and block.moment < moment and block.opened != moment:
                # Most blocks are a result's, whose first task fills them from their start and reads nothing there.
                is_filled = len(writes) == 1 and writes[0].address == block.address and blocks.count(block) == 1
                is_filled = is_filled and not (writes[0].steps or writes[0].picks or writes[0] in task.reads)
                self._open(block, operation, moment, writes[0].size if is_filled else 0)
        if not moment or task.follows_pointers or task.group or len(blocks) < len(task.reads) + len(task.writes):
            self._note_strays(task.kernel, blocks if moment else (), writes)
        if not (shadow.touched_among((*reads, *writes)) or task.is_collective):
            return None
        doubtful = [span for span in shadow.touched_among(reads) if span not in task.pinned]
        if doubtful or task.is_collective:
            return self._follow(operation, task.kernel, doubtful, writes)
        for span in shadow.touched_among(writes):
            shadow.make_sound(span)
        return None

    def _open(self, block: Block, operation: Operation, moment: int, written: int) -> None:
        """Weak references, and the graph trees' restored pools, name memory that was written under another block."""
        if block.is_of_a_capture:
            is_own = operation.capture is not None and operation.capture.graph == block.graph
        else:
            is_own = not self._blocks.pools or self._blocks.pool_of(block.address) is None
        # A task that a race has delayed must not make unwritten what the block's next tensor already holds.
        heir = self._blocks.live.get(block.address, block)
        is_replaced = (block.freed is not None and block.freed <= operation.issued) or (
            heir is not block and heir.opened is not None
        )
        is_followed = is_own and (block.is_temporary or (not is_replaced and block.moment >= self._first_moment))
        block.opened, strays = moment, []
        if self._strays and self._strays.touches(whole := Span(block.address, block.size)):
            spans = [Span(stray.start, stray.end - stray.start) for stray in self._strays.within(whole)]
            strays = [(span, list(self._shadow.within(span))) for span in spans]
            self._strays.make_sound(whole)
        if is_followed:
            start, end = block.address + written, block.address + block.size
            self._shadow.replace(block.address, end, [Stretch(start, end, Source(block))] if start < end else [])
        for span, stretches in strays:
            self._shadow.replace(span.address, span.address + span.size, stretches)

    def _note_strays(self, task: Task, blocks: Sequence[Block], writes: Sequence[Span]) -> None:
        for span in writes:
            is_held = any(block.holds(span) for block in blocks)
            if span.size and not (is_held or span in task.pinned or span is task.workspace):
                self._note_stray(span)

    def _note_stray(self, span: Span) -> None:
        start, end = span.address, span.address + span.size
        self._strays.replace(start, end, [Stretch(start, end, _NO_SOURCE)])

    def _follow(
        self, operation: Operation, task: Task, reads: Sequence[Span], writes: Sequence[Span]
    ) -> TrialPart | None:
        shadow = self._shadow
        if task.operands is not None and not task.pinned:
            doubts = doubts_in(shadow, task, operation, reads)
            if task.narrow and any(not doubt.dtype.is_floating_point for doubt in doubts):
                # Other indices would pick other elements. Those that it does not write keep what they have.
                writes = task.writes
                doubts = doubts_in(shadow, task, operation, list(dict.fromkeys([*task.reads, *writes])))
            for span in shadow.touched_among(writes):
                shadow.make_sound(span)
            return TrialPart(shadow, task, doubts, writes, self.suspect)
        copied = []
        if _is_plain_copy(task):
            copied = self._copied(operation, task) if reads else []
        elif any(stretch.worlds is not None for span in reads for stretch in shadow.within(span)):
            # Its results will pass for sound, and so would not fit what the other worlds have computed beside them.
            shadow.forget_computed()
        for span in shadow.touched_among(writes):
            shadow.make_sound(span)
        if copied:
            shadow.replace(writes[0].address, writes[0].address + writes[0].size, copied)
        return None

    def _copied(self, operation: Operation, task: Task) -> list[Stretch]:
        """Return the stretches that a plain copy makes on the device. One to the host is a read of what it copies."""
        (source,) = task.reads
        stretches, access = list(self._shadow.within(source)), Access(operation, source, writes=False)
        if not task.writes or task.writes[0] in task.pinned:
            self._reached_host(stretches, access)
            return []
        shift = task.writes[0].address - source.address
        return [
            Stretch(
                stretch.start + shift,
                stretch.end + shift,
                stretch.source._replace(first_copy=stretch.source.first_copy or access),
                stretch.states,
                stretch.worlds,
            )
            for stretch in stretches
        ]

    def _reached_host(self, stretches: Sequence[Stretch], access: Access) -> None:
        counts = [0 if part.states is None else numpy.count_nonzero(part.states == COMPUTED) for part in stretches]
        if any(counts):
            decided = Decided.RESULT if sum(counts) == access.span.size else Decided.PART
            self.suspect(UnwrittenBytes(stretches[counts.index(max(counts))].source, access, decided))


def _is_plain_copy(task: Task) -> bool:
    """A copy to pageable memory writes nothing that the machine has."""
    if task.operands is not None or task.follows_pointers or len(task.reads) != 1 or len(task.writes) > 1:
        return False
    return all(span.size == task.reads[0].size and not span.steps for span in (*task.reads, *task.writes))
