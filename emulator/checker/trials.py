"""Runs a task that reads doubtful bytes again with other contents in them, to learn which of its results they decide.

Each *world* is a whole run of the program in which unwritten memory held one kind of value. A result keeps what it is
in each world, so later tasks compute on true values: what a mask or a clamp takes out of play is sound again.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch

from npu_cts.support.free_memory import available_bytes

from ..device.errors import is_model_gap
from ..device.memory import Memory, TensorView
from ..device.spans import Span
from ..device.tasks import Task
from ..device.undoing import UndoLog
from .history import Access, Operation
from .shadow import COMPUTED, UNWRITTEN, Bytes, Mask, Shadow, Stretch, mask_of, pieces_of
from .unwritten_mistakes import Decided, Source, UnwrittenBytes

WORLDS = 4
_ZEROS = WORLDS - 1
_SIGNALLING_NANS = {
    torch.float16: 0x7DA5,
    torch.bfloat16: 0x7FA5,
    torch.float32: 0x7FA5A5A5,
    torch.float64: 0x7FF5A5A5A5A5A5A5,
}
"""Arithmetic changes such a NaN and a copy does not, which tells the two apart."""
_UNEQUAL = [0.5, 1.0, 0.25, 0.75, 0.375]
_LARGE_INTEGERS = {1: 123, 2: 0x7B7B, 4: 0x0100007B, 8: 0x010000007B7B}
_CASTING = re.compile("(Inplace|Foreach)Copy|Cast$|fused__to_copy_[0-9]+$")
_CHOOSING = re.compile("(?i)max|min|median|sort|topk|mode|kth|unique|pool|any|all$|sum|reduce")
"""These compute a result that may equal one of their inputs."""
_DIVIDING = re.compile("Div|Remainder|Fmod|Pow")
"""On some integers the CPU raises an error, where a card goes on."""
_ROUNDING = 0.02
_SPARE_STEPS = 2000
_SMALL_BYTES = 1 << 20
_HOST_BYTES_PER_BYTE = 40
"""A trial holds about ten copies of its bytes, and must leave most of the host's memory to the program."""


class Doubt(NamedTuple):
    """Some doubtful bytes of an input."""

    stretch: Stretch
    dtype: torch.dtype
    access: Access

    def has(self, state: int) -> bool:
        return state == UNWRITTEN if self.stretch.states is None else bool((self.stretch.states == state).any())


@dataclass
class TrialPart:
    """One process's part of a task. Only a collective has several."""

    shadow: Shadow
    task: Task
    doubts: Sequence[Doubt]
    writes: Sequence[Span]
    suspect: Callable[[UnwrittenBytes], None]


def doubts_in(shadow: Shadow, task: Task, operation: Operation, reads: Sequence[Span]) -> list[Doubt]:
    return [
        Doubt(stretch, _dtype_of(span, task), Access(operation, span, writes=False))
        for span in reads
        for stretch in shadow.within(span)
    ]


def may_try(parts: Sequence[TrialPart], participants: int) -> bool:
    """Tell whether there is anything to try, and whether that can be undone and fits in the host's memory."""
    doubts = [doubt for part in parts for doubt in part.doubts]
    if not doubts:
        return False
    size = sum(doubt.stretch.end - doubt.stretch.start for doubt in doubts)
    size += sum(piece.size for part in parts for span in part.writes for piece in pieces_of(span))
    fits = size < _SMALL_BYTES or size * _HOST_BYTES_PER_BYTE < available_bytes()
    if fits and len(parts) == participants:
        return True
    for part in parts:
        part.shadow.forget_computed()
        if part.doubts and not fits:
            part.suspect(UnwrittenBytes(part.doubts[0].stretch.source, part.doubts[0].access, Decided.UNKNOWN))
    return False


def _views_in(operands: object) -> Iterator[TensorView]:
    if isinstance(operands, TensorView):
        yield operands
    elif isinstance(operands, list | tuple | dict):
        for member in operands.values() if isinstance(operands, dict) else operands:
            yield from _views_in(member)


def _dtype_of(span: Span, task: Task) -> torch.dtype:
    """The span is a whole operand, or a part of one that an index has picked. A workspace is neither."""
    dtype = torch.uint8
    for view in _views_in(task.operands):
        if view.span == span:
            return view.dtype
        if 0 <= span.address - view.address <= view.span.size - span.size:
            dtype = view.dtype
    return dtype


@functools.cache
def _contents(dtype: torch.dtype) -> Bytes:
    """Return the bytes of a few unwritten elements in each world: NaN or negative, large, very negative, and zero.

    The large floats differ from each other, or nothing would change the position of a row's maximum.
    """
    if dtype.is_complex:
        return numpy.tile(_contents(dtype.to_real()), 2)
    if dtype in _SIGNALLING_NANS:
        factors = [[0.0] * len(_UNEQUAL), _UNEQUAL, [-1.0] * len(_UNEQUAL), [0.0] * len(_UNEQUAL)]
        floats = torch.tensor(factors, dtype=torch.float64) * (torch.finfo(dtype).max / 4)
        rows = floats.to(dtype).view(torch.uint8).numpy()
        rows[0] = list(_SIGNALLING_NANS[dtype].to_bytes(dtype.itemsize, "little")) * len(_UNEQUAL)
        return rows
    large = _LARGE_INTEGERS[dtype.itemsize]
    values = [1, 0, 0, 0] if dtype == torch.bool else [-large, large, 0, 0]
    return numpy.array(values, f"<i{dtype.itemsize}").view(numpy.uint8).reshape(WORLDS, -1)


class _Input:
    """The bytes of a doubt in memory, as they really are and as they are in each world."""

    def __init__(self, memory: Memory, doubt: Doubt) -> None:
        stretch = doubt.stretch
        self.bytes = memory.array(Span(stretch.start, stretch.end - stretch.start))
        self.real = self.bytes.copy()
        self.mask: Mask | bool = True if stretch.states is None or stretch.states.all() else stretch.states != 0
        if stretch.worlds is not None and stretch.states is not None and not doubt.has(UNWRITTEN):
            self.worlds = stretch.worlds
            return
        element = _contents(doubt.dtype)
        skipped = (stretch.start - doubt.access.span.address) % element.shape[1]
        count = -(-(skipped + len(self.real)) // element.shape[1])
        self.worlds = numpy.tile(element, count)[:, skipped : skipped + len(self.real)]
        if stretch.states is not None:
            if stretch.worlds is not None:
                numpy.copyto(self.worlds, stretch.worlds, where=stretch.states == COMPUTED)
            numpy.copyto(self.worlds, self.real, where=stretch.states == 0)


class _Output:
    def __init__(self, memory: Memory, part: TrialPart, piece: Span, dtype: torch.dtype) -> None:
        self.part, self.piece, self.dtype = part, piece, dtype
        self.bytes = memory.array(Span(piece.address, piece.size))
        self.before = self.bytes.copy()
        self.mask: Mask | bool = True if (mask := mask_of(piece)) is None else mask
        self.worlds: Bytes = numpy.empty((WORLDS, piece.size), numpy.uint8)


def _put(target: Bytes, source: Bytes, mask: Mask | bool) -> None:
    if mask is True:
        target[:] = source
    else:
        numpy.copyto(target, source, where=mask)


class Trial:
    def __init__(self, memory: Memory, task: Task, parts: Sequence[TrialPart], real_steps: int = 0) -> None:
        """`real_steps` is how many steps the loops of a kernel that follows pointers take on the real bytes."""
        self._memory = memory
        self._most_steps = _SPARE_STEPS + 2 * real_steps
        self._task = task
        self._doubts = [doubt for part in parts for doubt in part.doubts]
        self._suspect = next(part.suspect for part in parts if part.doubts)
        self._inputs = [_Input(memory, doubt) for doubt in self._doubts]
        self._outputs = [
            _Output(memory, part, piece, _dtype_of(span, part.task))
            for part in parts
            for span in part.writes
            for piece in pieces_of(span)
        ]
        self._integers = [
            doubt for doubt in self._doubts if not (doubt.dtype.is_floating_point or doubt.dtype.is_complex)
        ]

    def run(self, work: Callable[[Memory], None]) -> None:
        """The real run comes last, so that it alone leaves anything behind."""
        outcomes: dict[int, object] = {}
        has_refused = False
        for world in range(WORLDS):
            # After a refused index, a huge one could take for ever. Zeros show whether the bytes were the cause.
            if not has_refused or world == _ZEROS:
                has_refused |= not self._try(world, outcomes) and self._may_refuse_indices()
        try:
            work(self._memory)
        except Exception:
            if outcomes and self._may_refuse_indices():
                self._report_index(self._integers)
            raise
        if has_refused or any(outcome != self._task.outcome for outcome in outcomes.values()):
            return self._report_index(self._integers or self._doubts)
        for output in self._outputs:
            for world in set(range(WORLDS)) - set(outcomes):
                output.worlds[world] = output.bytes
            if output.piece != output.part.task.workspace and (stretch := self._decided_in(output)):
                output.part.shadow.paint(output.piece, stretch)

    def _may_refuse_indices(self) -> bool:
        return bool(self._integers) and not _DIVIDING.search(self._task.name)

    def _try(self, world: int, outcomes: dict[int, object]) -> bool:
        """Run the task in one world and undo that. Tell whether it went as far as the emulator could take it."""
        for like in outcomes if self._integers else ():  # Only narrow types have worlds that are alike.
            if all(numpy.array_equal(given.worlds[world], given.worlds[like]) for given in self._inputs):
                for output in self._outputs:
                    output.worlds[world] = output.worlds[like]
                outcomes[world] = outcomes[like]
                return True
        memory, task = self._memory, self._task
        rounded, generator = memory.rounded, None if task.is_pure else torch.get_rng_state()
        try:
            memory.rounded = rounded.fork()
            for given in self._inputs:
                _put(given.bytes, given.worlds[world], given.mask)
            if task.follows_pointers:
                self._compute_and_undo(world)
            else:
                self._compute(world)
            outcomes[world] = task.outcome
        except Exception as error:
            return is_model_gap(error)
        finally:
            memory.rounded = rounded
            if generator is not None:
                torch.set_rng_state(generator)
            for output in self._outputs:
                _put(output.bytes, output.before, output.mask)
            for given in self._inputs:
                _put(given.bytes, given.real, given.mask)
        return True

    def _compute(self, world: int) -> None:
        self._task.compute(self._memory)
        for output in self._outputs:
            output.worlds[world] = output.bytes

    def _compute_and_undo(self, world: int) -> None:
        """A kernel that follows pointers may write elsewhere in this world."""
        with self._memory.logging_to(log := UndoLog(self._most_steps)):
            try:
                self._compute(world)
            finally:
                log.undo()

    def _report_index(self, doubts: Sequence[Doubt]) -> None:
        self._suspect(UnwrittenBytes(doubts[0].stretch.source, doubts[0].access, Decided.INDEX))

    def _decided_in(self, output: _Output) -> Stretch | None:
        size = output.dtype.itemsize
        unit = f"u{min(size, 8)}"
        worlds, real = output.worlds.view(unit), output.bytes.view(unit)
        differs = (worlds != real).any(0) & (
            output.mask if isinstance(output.mask, bool) else output.mask[:: min(size, 8)]
        )
        if self._integers and output.dtype in _SIGNALLING_NANS and differs.any():
            differs &= _beyond_rounding(output)
        if not differs.any():
            return None
        is_copy = self._copies_in(output, worlds)
        states = (differs * numpy.uint8(COMPUTED) - (differs & is_copy)).repeat(min(size, 8))
        has_computed = bool((states == COMPUTED).any())
        start = output.piece.address
        whole = Stretch(
            start, start + len(states), self._source(has_computed), states, output.worlds if has_computed else None
        )
        if output.mask is not True:
            return whole
        # Padding mostly lies in one run. A stretch of just that run needs no mask, and no read beside it meets it.
        first, last = int(differs.argmax()), len(differs) - int(differs[::-1].argmax())
        return whole.part(start + first * min(size, 8), start + last * min(size, 8))

    def _copies_in(self, output: _Output, worlds: Bytes) -> Mask | bool:
        """Return which elements are mere copies of unwritten ones, and so are unwritten themselves."""
        if _CASTING.search(self._task.name) and not any(doubt.has(COMPUTED) for doubt in self._doubts):
            return True
        has_original = any(doubt.dtype == output.dtype and doubt.has(UNWRITTEN) for doubt in self._doubts)
        if not has_original or _CHOOSING.search(self._task.name):
            return False
        # The Triton interpreter holds some floats in a wider type, which changes a NaN even in a mere copy.
        first = int(self._task.follows_pointers)
        contents = _contents(output.dtype).view(worlds.dtype)
        unchanged: Mask = (worlds[first] == contents[first, :, None]).any(0)
        if unchanged.any():
            unchanged &= (worlds[first + 1 :, None] == contents[first + 1 :, :, None]).any(1).all(0)
        return unchanged

    def _source(self, has_computed: bool) -> Source:
        """Bytes that a task has already computed from are the likelier cause."""
        doubt = next((doubt for doubt in self._doubts if has_computed and doubt.has(COMPUTED)), self._doubts[0])
        source = doubt.stretch.source
        if has_computed and not doubt.has(COMPUTED):
            return source._replace(first_use=doubt.access)
        return source if source.first_copy or has_computed else source._replace(first_copy=doubt.access)


def _beyond_rounding(output: _Output) -> Mask:
    """Padded rows that go to other experts change the sizes of products, and with them how live rows are rounded."""
    worlds, real = (torch.from_numpy(values).view(output.dtype).double() for values in (output.worlds, output.bytes))
    scale = real.abs().nan_to_num(0, 0, 0).median()
    is_close = torch.isclose(worlds, real, _ROUNDING, _ROUNDING * float(scale))
    differs: Mask = (~is_close.all(0)).numpy()
    return differs
