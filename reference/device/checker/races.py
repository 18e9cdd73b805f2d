"""What a race is called, and which wait would end it."""

from typing import NamedTuple

from ..findings import Finding, RacingAccess
from ..spans import Span
from .clocks import HostTrack
from .history import Access, Operation


class Race(NamedTuple):
    """Two accesses to the same bytes, at least one a write, that nothing orders. `first` was issued first."""

    first: Access
    second: Access

    @classmethod
    def between(cls, one: Access, other: Access) -> "Race":
        return cls(one, other) if one.operation.issued < other.operation.issued else cls(other, one)

    @property
    def identity(self) -> tuple[object, ...]:
        """The same each time round a loop."""
        return tuple(
            (each.operation.name, each.operation.place, each.operation.stamp.track, each.writes) for each in self
        )

    def finding(self) -> Finding:
        return Finding("race", str(self), (self.first.described(), self.second.described()))

    def __str__(self) -> str:
        first, second = self
        if first.span.address < 0:
            both = f"{first.operation} and {second.operation}"
            clash = f"{both} can run in either order, so a replay can get another's update"
        else:
            clash = (
                f"{first.operation} {_verb(first)} {_bytes(first.span)}, and {second.operation} {_verb(second)} "
                f"{'them' if first.span == second.span else _bytes(second.span)}, in either order"
            )
        return f"{clash}. {self._remedy()}"

    def _remedy(self) -> str:
        awaited, waiting = (each.operation.stamp.track for each in self)
        if isinstance(waiting, HostTrack):
            return f"Synchronise {awaited.name} first."
        wait = f"Make {waiting.name} wait for {awaited.name} before its {self.second.operation.name}"
        if self.second.writes and self.second.span.address >= 0:
            return f"{wait}; or, if a freed tensor's block was used again, call record_stream on that tensor."
        return f"{wait}."


def rewritten_while_pending(operation: Operation, span: Span) -> Finding:
    track = operation.stamp.track
    text = (
        f"{operation} reads {_bytes(span)} of pinned memory, which {track.host.name} rewrote while that was pending. "
        f"Synchronise {track.name}, or an event recorded after the {operation.name}, before writing there."
    )
    rewrite = RacingAccess("write", track.host.name, None, None, span.address, span.size, writes=True)
    return Finding("race", text, (Access(operation, span, writes=False).described(), rewrite))


def _verb(access: Access) -> str:
    return "writes" if access.writes else "reads"


def _bytes(span: Span) -> str:
    return f"{'parts of ' * bool(span.steps)}{span.size} bytes at {span.address:#x}"
