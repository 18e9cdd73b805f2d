"""What the cases of errors share: the task queue's levels, ways to cause an error, and a limit on a hang."""

import contextlib
import signal

import pytest

from npu_cts.fixtures import NOT_BLOCKING, torch
from npu_cts.harness.assertions.symptoms import error_of
from npu_cts.suites.errors.programs import ATTEMPTS, tried_again
from npu_cts.suites.refusals import is_refusal

injects = pytest.mark.npu_needs("injection")
KERNEL_FAULT, KERNEL_TIMEOUT, MEMORY_ERROR, ECC_ERROR, LINK_ERROR, LOST_CARD = (
    507035,
    507014,
    507053,
    507054,
    507056,
    507010,
)
_SECONDS_FOR_A_SMALL_STEP = 2


def queue_level(level):
    """At level 0 a call fails in its caller. At 1 a launch fails on the queue's thread, and at 2 any refusal does."""
    return {**NOT_BLOCKING, "TASK_QUEUE_ENABLE": str(level)}


def meet_an_error(npu, action):
    """Do what must fail, and wait for it, since the task queue raises an error only at a later call."""
    with pytest.raises(RuntimeError):  # noqa: PT012
        action()
        npu.synchronize()


def refused_operator(npu):
    """Return an action that PyTorch and CANN both forbid, so that it fails on a card with no injection."""
    return npu.to_device(torch.ones(8)).bitwise_not


def empty_cache_after_a_failed_capture(npu):
    with error_of("failed-capture-blocks-the-cache", RuntimeError, only_if=is_refusal):
        npu.empty_cache()


def works_in_the_end(npu, program):
    errors = tried_again(npu, program)
    assert len(errors) < ATTEMPTS, f"the program still fails after the error has passed: {errors[-1]}"


@contextlib.contextmanager
def killed_if_it_hangs():
    """A thread that spins in C++ runs no handler of Python's, so the signal's own action must end the worker."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_FOR_A_SMALL_STEP)
    try:
        yield
    finally:
        signal.alarm(0)


def assert_no_race_beside(result, addresses):
    """The checker sees a defect too, as a race on the tensors that it spoils. Any other race is another fault."""
    others = [race for race in result.race_findings if not {access.address for access in race.accesses} <= addresses]
    assert not others, f"a race is not about the spoilt tensor: {others[0].text}"
