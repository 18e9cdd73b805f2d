"""The numbers by which a client names streams, events, graphs and communicators."""

import itertools
from typing import Any

from ..device.errors import Code, DeviceError


class Handles:
    """No number is ever reused, so a stale one is an error."""

    _FIRST, _STEP = 0x7A00_0000, 0x10

    def __init__(self) -> None:
        self._numbers = itertools.count(self._FIRST, self._STEP)
        self._objects: dict[int, tuple[str, object]] = {}
        self._by_identity: dict[int, int] = {}

    def number_of(self, kind: str, thing: object) -> int:
        if id(thing) not in self._by_identity:
            self.adopt(next(self._numbers), kind, thing)
        return self._by_identity[id(thing)]

    def adopt(self, number: int, kind: str, thing: object) -> None:
        """The shim numbers some events itself, far above the server's numbers."""
        self._by_identity[id(thing)], self._objects[number] = number, (kind, thing)

    def index_of(self, kind: str, thing: object) -> int:
        """Return a small number that no other object of the process has."""
        return (self.number_of(kind, thing) - self._FIRST) // self._STEP

    def lookup(self, kind: str, number: int) -> object:
        its_kind, thing = self._objects.get(number, (None, None))
        if its_kind != kind:
            raise DeviceError(Code.INVALID_ARGUMENT, f"{number:#x} is not a live {kind}")
        return thing

    def count(self, kind: str) -> int:
        return sum(its_kind == kind for its_kind, _ in list(self._objects.values()))

    def get(self, number: int) -> Any:
        return self._objects.get(number, (None, None))[1]

    def forget(self, thing: object) -> None:
        del self._objects[self._by_identity.pop(id(thing))]
