"""What the race checker adds to training and to steps that make it work hardest, and whether its memory grows."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import psutil
from measuring import by_turns, new_session, own_mebibytes, server

from npu_cts.harness.workers.runner import Runner
from npu_cts.support.lazy import torch

ROUNDS, STEPS = 5, 300
SLOTS, WIDTH, BATCH, LIVE = 1 << 10, 128, 8, 5
TASKS_PER_STEP, MANY_TASKS, SECONDS = 10, 1_000_000, 1800
Steps = Callable[[Any], Iterator[None]]


def training(npu: Any) -> Iterator[None]:
    """Each step has an upload from pinned memory, a backward pass, and a download that the host reads."""
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).to("npu")
    optimiser = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    while True:
        loss = model(torch.ones(8, 64).pin_memory().to("npu", non_blocking=True)).square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        on_host = loss.detach().to("cpu", non_blocking=True)
        npu.synchronize()
        assert on_host.isfinite()
        yield


def indexing(npu: Any) -> Iterator[None]:
    """Each step writes new slots of a cache, and gathers 128 others."""
    cache, rows = torch.zeros(SLOTS, WIDTH, device="npu"), torch.ones(BATCH, WIDTH, device="npu")
    written, read = torch.randperm(SLOTS)[:BATCH].to("npu"), torch.randperm(SLOTS)[:128].to("npu")
    while True:
        written, read = ((slots + 7) % SLOTS for slots in (written, read))
        cache.index_copy_(0, written, rows)
        (rows @ cache.index_select(0, read).T).softmax(1).sum().item()
        yield


def padding(npu: Any) -> Iterator[None]:
    """Each step runs three layers on a batch whose last rows nothing wrote, and drops those rows."""
    weight = torch.ones(WIDTH, WIDTH, device="npu") / WIDTH
    while True:
        hidden = torch.empty(BATCH, WIDTH, device="npu")
        hidden[:LIVE] = 1
        for _ in range(3):
            hidden = (hidden @ weight).relu()
        hidden[:LIVE].sum().item()
        yield


def delivering(npu: Any) -> Iterator[None]:
    """Each step has ten tasks, with indices and a buffer that is written in part. A second thread reads its result."""
    downloads: queue.Queue[Any] = queue.Queue(2)

    def deliver() -> None:
        npu.set_device(0)
        while True:
            on_host, event = downloads.get()
            event.synchronize()
            on_host.tolist()

    threading.Thread(target=deliver, daemon=True).start()
    cache, slots = torch.empty(SLOTS, WIDTH, device="npu"), torch.randperm(SLOTS)[:LIVE].to("npu")
    while True:
        slots, hidden = (slots + 7) % SLOTS, torch.empty(BATCH, WIDTH, device="npu")
        cache.index_copy_(0, slots, hidden[:LIVE].fill_(1))
        result = cache.index_select(0, slots).neg_().relu_().sum(1)
        downloads.put((result.to("cpu", non_blocking=True), npu.current_stream().record_event()))
        yield


class Stepper:
    def __init__(self, npu: Any, steps: Steps, server_pid: int) -> None:
        self._npu, self._steps, self._server = npu, steps(npu), psutil.Process(server_pid)

    def cpu_seconds(self, count: int) -> float:
        """The time is the program's and the server's. They wait for each other, so a clock would mislead."""
        began = self._spent()
        for _ in range(count):
            next(self._steps)
        self._npu.synchronize()
        return self._spent() - began

    def memory(self) -> float:
        return own_mebibytes(psutil.Process())

    def _spent(self) -> float:
        return time.process_time() + float(sum(self._server.cpu_times()[:2]))


def overhead(fresh: Runner, steps: Steps) -> None:
    def seconds(races: str | None) -> float:
        with fresh.remote(Stepper, steps, server().pid, races=races) as stepper:
            stepper.call("cpu_seconds", 10)
            return float(stepper.call("cpu_seconds", STEPS)[0].value)

    contenders: dict[str, Callable[[], float]] = {str(its): functools.partial(seconds, its) for its in (None, "fail")}
    plain, checked = by_turns(contenders, ROUNDS).values()
    print(f"{steps.__name__}: {plain / STEPS * 1e3:.2f} ms of CPU a step, checked {checked / plain:.2f} times that")


def memory(fresh: Runner) -> None:
    with fresh.remote(Stepper, delivering, server().pid, races="fail", timeout=SECONDS) as stepper:
        for tenth in range(1, 11):
            stepper.call("cpu_seconds", MANY_TASKS // 10 // TASKS_PER_STEP)
            if tenth in (1, 5, 10):
                print(f"delivering, checked, after {tenth * MANY_TASKS // 10:>9,} tasks: ", end="")
                print(f"server {own_mebibytes(server()):.1f} MiB, program {stepper.call('memory')[0].value:.1f} MiB")


def main() -> None:
    with closing((session := new_session()).pool):
        fresh = session.started.fresh
        memory(fresh)
        for steps in (training, indexing, delivering, padding):
            overhead(fresh, steps)


if __name__ == "__main__":
    main()
