"""Fresh workers that are started before a case asks for them, so that their start overlaps the cases before."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

_MAX_WAITING, _MAX_REMEMBERED = 3, 1024


class _Started(Protocol):
    resources: contextlib.ExitStack


_Group = TypeVar("_Group", bound=_Started)


class HeadStarts(Generic[_Group]):
    """Most settings are used once. So a group is started ahead only for those that have been asked for twice."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, _Group] = {}
        self._seen: set[Hashable] = set()

    def take(self, settings: Hashable) -> _Group | None:
        return self._waiting.pop(settings, None)

    def prepare(self, settings: Hashable, start: Callable[[], _Group]) -> None:
        """A case with these settings is beginning."""
        if settings in self._seen:
            if len(self._waiting) >= _MAX_WAITING:
                self._waiting.pop(next(iter(self._waiting))).resources.close()
            self._waiting[settings] = start()
        elif len(self._seen) >= _MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add(settings)

    def close(self) -> None:
        with contextlib.ExitStack() as everything:
            while self._waiting:
                everything.push(self._waiting.popitem()[1].resources)
