"""Each kind of thing that can go wrong beside an excused symptom. None waits for the work that it queues."""

import os
import signal
import threading

from npu_cts.fixtures import torch

_kept = []


def nothing():
    pass


def race():
    doubled = torch.ones(8, device="npu") * 2
    with torch.npu.stream(torch.npu.Stream()):
        _kept.append((doubled, doubled.sum()))


def deadlock():
    flags = torch.npu.ExternalEvent(), torch.npu.ExternalEvent()
    for awaited, own in (flags, flags[::-1]):
        awaited.wait(stream := torch.npu.Stream())
        own.record(stream)
    _kept.append(flags)


def failed_task():
    with torch.npu.stream(torch.npu.Stream()):
        _kept.append(torch.ones(4, 4, device="npu").index_select(0, torch.full((1,), 99, device="npu")))


def crash():
    os.kill(os.getpid(), signal.SIGKILL)  # No known defect ends a worker with this signal.


def wrong_numbers():
    def check():
        total = torch.ones(8).sum().item()
        assert total == 16, f"the sum is {total}"

    (thread := threading.Thread(target=check)).start()
    thread.join()


def another_ranks_error():
    raise KeyError("unrelated")


ON_THE_DEVICE = race, deadlock, failed_task
EVERY = *ON_THE_DEVICE, crash, wrong_numbers, another_ranks_error


def beside(wrong, body, place="last"):
    """Return a body that also does the wrong thing. Another rank's error needs one more rank than `body` does."""

    def both(npu, *args):
        if wrong is another_ranks_error:
            return wrong() if npu.rank == npu.world_size - 1 else body(npu, *args)
        if place != "last":
            wrong()
            _ = torch.npu.current_stream().npu_stream  # This empties torch_npu's task queue, which a crash would lose.
            if place == "first and awaited":
                torch.npu.synchronize()
            return body(npu, *args)
        try:
            return body(npu, *args)
        finally:
            wrong()

    return both
