"""Happens-before, as vector clocks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Stamp(NamedTuple):
    """A moment on a track, with the last moment on each other track that is certain to have come before it."""

    track: Track
    tick: int
    """Ticks count everything that the machine has done, so they also give the order of this run."""
    others: Mapping[Track, int]

    def knows_of(self, track: Track) -> int:
        return self.tick if track is self.track else self.others.get(track, 0)

    def follows(self, earlier: Stamp) -> bool:
        return earlier.tick <= self.knows_of(earlier.track)

    def after(self, earlier: Stamp) -> Stamp:
        if self.follows(earlier):
            return self
        others = {**self.others, earlier.track: earlier.tick}
        for track, tick in earlier.others.items():
            if tick > others.get(track, 0):
                others[track] = tick
        return Stamp(self.track, self.tick, others)

    def at(self, tick: int) -> Stamp:
        return Stamp(self.track, tick, self.others)


class Track:
    """Things that happen one after another: a stream's tasks, or a host's own copies and waits."""

    def __init__(self, name: str, host: HostTrack) -> None:
        self.name = name
        self.host = host
        self.now = Stamp(self, 0, {})
        self._lanes: dict[int, Track] = {0: self}

    def lane(self, index: int) -> Track:
        """For work that forks here and joins again, such as a replay. Each ends before the next, so all share these."""
        if index not in self._lanes:
            self._lanes[index] = Track(f"lane {index} of {self.name}", self.host)
        return self._lanes[index]


class HostTrack(Track):
    def __init__(self, name: str) -> None:
        super().__init__(name, self)
        self.glimpsed = self.now
        """What housekeeping has seen finish, such as an allocator. The program cannot count on it."""
