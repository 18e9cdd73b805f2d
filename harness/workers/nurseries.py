"""The nurseries of the environments that were used last."""

import contextlib
from collections.abc import Mapping

from ..targets import Target
from .process import NurseryProcess

_MAX_NURSERIES = 3


class Nurseries:
    def __init__(self, target: Target, mode: str) -> None:
        self._target, self._mode = target, mode
        self._by_environment: dict[frozenset[tuple[str, str]], NurseryProcess] = {}

    def started_with(self, environment: Mapping[str, str]) -> NurseryProcess:
        key = frozenset(environment.items())
        nursery = self._by_environment.pop(key, None)
        if nursery is not None and not nursery.running:
            nursery.close()
            nursery = None
        spare = [each for each, its in self._by_environment.items() if its.workers == 0]
        if spare and len(self._by_environment) >= _MAX_NURSERIES:
            self._by_environment.pop(spare[0]).close()
        self._by_environment[key] = nursery or NurseryProcess(self._target, self._mode, environment)
        return self._by_environment[key]

    def close(self) -> None:
        with contextlib.ExitStack() as everything:
            while self._by_environment:
                everything.callback(self._by_environment.popitem()[1].close)
