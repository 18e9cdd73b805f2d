"""What a collective costs a whole node, beside two ranks."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from measuring import by_turns, new_session

from npu_cts.harness.workers.runner import Runner
from npu_cts.support.lazy import torch

ROUNDS, NODE = 5, 16
ELEMENTS, PARTS = 1024, 3200
"""Both sizes make as many parts in all, so that each lasts for several rounds of torch_npu's watchdog."""


class Reducer:
    def __init__(self, npu: Any) -> None:
        self._npu, self._group = npu, npu.new_group()
        self._group.all_reduce(torch.ones(1).to("npu"))
        npu.synchronize()

    def seconds_per_collective(self) -> float:
        """Each is waited for, so that the ranks must meet each time."""
        collectives = PARTS // int(self._npu.world_size)
        tensor, began = torch.ones(ELEMENTS).to("npu"), time.perf_counter()
        for _ in range(collectives):
            self._group.all_reduce(tensor.fill_(1))
            self._npu.synchronize()
        seconds = time.perf_counter() - began
        assert tensor.cpu().eq(self._npu.world_size).all()
        return seconds / collectives


def collectives(fresh: Runner) -> None:
    def on(ranks: int) -> Callable[[], float]:
        def measure() -> float:
            with fresh.remote(Reducer, ranks=ranks, timeout=600) as reducer:
                return float(max(each.value for each in reducer.call("seconds_per_collective")))

        return measure

    two, node = by_turns({"two": on(2), "node": on(NODE)}, ROUNDS).values()
    print(f"an all-reduce: 2 ranks {two * 1e3:.2f} ms, {NODE} ranks {node * 1e3:.2f} ms ({node / two:.1f} times)")


def main() -> None:
    with closing((session := new_session("A3")).pool):
        collectives(session.started.fresh)


if __name__ == "__main__":
    main()
