"""Counting replays and updates without relying on logs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from ..targets.runtime import Runtime


@dataclass
class GraphCalls:
    order: list[str] = field(default_factory=list)
    """"replay" or "update", for each such call of an NPUGraph."""
    _replayed: dict[int, object] = field(default_factory=dict, repr=False)

    @property
    def replays(self) -> int:
        return self.order.count("replay")

    @property
    def updates(self) -> int:
        return self.order.count("update")

    @property
    def graphs(self) -> int:
        """Return how many different graphs were replayed."""
        return len(self._replayed)


@contextlib.contextmanager
def watch_graphs(npu: Runtime) -> Iterator[GraphCalls]:
    """Sees this rank's calls, the graph tree's included, and passes each on unchanged."""
    calls = GraphCalls()

    def watched(name: str) -> Callable[..., Any]:
        original = getattr(npu.NPUGraph, name)

        def method(graph: object, /, *args: Any, **kwargs: Any) -> Any:
            calls.order.append(name)
            if name == "replay":
                calls._replayed[id(graph)] = graph  # Kept, or another graph could take its id.
            return original(graph, *args, **kwargs)

        return method

    with mock.patch.multiple(npu.NPUGraph, replay=watched("replay"), update=watched("update")):
        yield calls
