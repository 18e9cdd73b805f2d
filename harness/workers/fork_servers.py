"""The fork servers of the environments that were used last."""

import contextlib
from collections.abc import Mapping

from ..targets import Target
from .process import ForkServerProcess

_MAX_FORK_SERVERS = 3


class ForkServers:
    def __init__(self, target: Target, mode: str) -> None:
        self._target, self._mode = target, mode
        self._by_environment: dict[frozenset[tuple[str, str]], ForkServerProcess] = {}

    def started_with(self, environment: Mapping[str, str]) -> ForkServerProcess:
        key = frozenset(environment.items())
        fork_server = self._by_environment.pop(key, None)
        if fork_server is not None and not fork_server.running:
            fork_server.close()
            fork_server = None
        spare = [each for each, its in self._by_environment.items() if its.workers == 0]
        if spare and len(self._by_environment) >= _MAX_FORK_SERVERS:
            self._by_environment.pop(spare[0]).close()
        self._by_environment[key] = fork_server or ForkServerProcess(self._target, self._mode, environment)
        return self._by_environment[key]

    def close(self) -> None:
        with contextlib.ExitStack() as everything:
            while self._by_environment:
                everything.callback(self._by_environment.popitem()[1].close)
