"""The last things that a machine did, in the Trace Event format that Perfetto opens."""

import itertools
import json
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from ..device.clocks import Stamp, Track
from ..device.findings import Origin
from .history import Operation, place_in_words
from .mistakes import Mistake

_MICROSECONDS_PER_TICK = 10


class Timeline:
    """Its time is the order of the run. Durations mean nothing."""

    def __init__(self, capacity: int) -> None:
        # Not the stamps, whose clocks would make a long timeline large.
        self._entries: deque[tuple[int, Track, str, Origin | None, Origin | None, Sequence[int], Sequence[Mistake]]]
        self._entries = deque(maxlen=capacity)
        self._added = 0

    def add(self, operation: Operation, awaited: Sequence[Stamp], mistakes: Sequence[Mistake]) -> None:
        self._added += 1
        if self._entries.maxlen == 0:
            return
        ticks = [each.tick for each in awaited] if awaited else ()
        track, tick, _ = operation.stamp
        self._entries.append((tick, track, operation.name, operation.origin, operation.captured_at, ticks, mistakes))

    def clear(self) -> None:
        self._entries.clear()
        self._added = 0

    def as_json(self, unfinished: Iterable[tuple[Track, str]]) -> str:
        """Return the timeline, with the `unfinished` tasks drawn after its end."""
        entries = list(self._entries)
        end = entries[-1][0] + 1 if entries else 0
        entries += [(end + index, track, name, None, None, (), ()) for index, (track, name) in enumerate(unfinished)]
        places = _places_of(track for _, track, *_ in entries)
        events: list[dict[str, Any]] = []
        for track, place in places.items():
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track.name}})
            if track is track.host:
                events.append({"ph": "M", "name": "process_name", **place, "args": {"name": track.name}})

        spots = {tick: {**places[track], "ts": tick * _MICROSECONDS_PER_TICK} for tick, track, *_ in entries}
        arrows = itertools.count(1)
        for tick, _, name, origin, captured_at, awaited, mistakes in entries:
            findings = [each.finding() for each in mistakes if each.is_reported]
            texts = "\n\n".join(each.text for each in findings)
            line = place_in_words(origin, captured_at)
            details = {key: text for key, text in (("line", line), ("finding", texts)) if text}
            label = f"{findings[0].kind.upper()}: {name}" if findings else name
            events.append({"ph": "X", "name": label, **spots[tick], "dur": _MICROSECONDS_PER_TICK - 1, "args": details})
            for source in filter(spots.__contains__, awaited):
                arrow = {"name": "wait", "cat": "wait", "id": next(arrows)}
                events += [{"ph": "s", **arrow, **spots[source]}, {"ph": "f", "bp": "e", **arrow, **spots[tick]}]
        return json.dumps({"traceEvents": events, "otherData": {"earlier tasks": self._added - len(self._entries)}})


def _places_of(tracks: Iterable[Track]) -> dict[Track, dict[str, int]]:
    """A host is a process, and each of its tracks a thread."""
    ordered = dict.fromkeys(each for track in tracks for each in (track.host, track))
    numbers = {track: number for number, track in enumerate(ordered, 1)}
    return {track: {"pid": numbers[track.host], "tid": number} for track, number in numbers.items()}
