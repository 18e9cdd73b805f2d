"""Every bad ending of a sweep of the programs in suites/errors/ is a known defect. Run with -s to see each sweep."""

import fnmatch
from typing import NamedTuple

import pytest
import torch

from npu_cts.fixtures.sweeps import sweep
from npu_cts.harness.catalogue.expectations.defects import known_defects
from npu_cts.suites.errors import programs
from npu_cts.suites.errors.failing import KERNEL_FAULT, MEMORY_ERROR, queue_level

pytestmark = pytest.mark.long
ON_THE_QUEUE = (
    "aclnn*[!e] aclnn*Value aclrtRecordEvent aclrtStreamWaitEvent aclrtValue* aclrtMemcpyAsync* aclrtDestroyEvent"
)
"""The task queue's thread makes these calls. The first two patterns are the operators, without their sizing."""
WATCHDOG = "the watchdog ends a process whose device reports an error, as PyTorch's does"


class Cause(NamedTuple):
    defect: str
    results: str
    calls: str
    programs: str = "*"
    level: int | None = None


CAUSES = [
    Cause("second-start-aborts", "crash", "aclrtCreateStream*", level=1),
    Cause("pinned-memory-is-null", "crash wrong", "aclrtMallocHost*"),
    Cause("failed-query-loses-its-event", "crash", "aclrtQueryEventStatus", "side_stream"),
    Cause(WATCHDOG, "crash", "aclrtQueryEventStatus", "all_reduce transfer"),
    Cause("failed-free-aborts", "crash", "aclrtCreateEvent* aclrtRecordEvent", "side_stream pinned_copies transfer"),
    Cause("failed-free-aborts", "crash", ON_THE_QUEUE, "side_stream pinned_copies all_reduce transfer", level=1),
    # That thread makes the transfers too. Their error aborts only if it arrives between a wait and a free.
    Cause("failed-free-aborts", "crash", "HcclSend HcclRecv", "transfer", level=1),
    Cause("copy-follows-failed-wait", "finding", "aclrtSynchronizeStream*"),
    Cause("failed-batch-stays-open", "wrong", "Hccl* aclrtCreate* aclrtRecordEvent aclrtStreamWaitEvent", "transfer"),
    Cause("failed-batch-stays-open", "hang", "HcclGetRootInfo", "transfer"),
    Cause("event-wait-spins", "hang", ON_THE_QUEUE, "pinned_copies two_devices", level=1),
    Cause("queue-drops-work", "wrong finding", f"{ON_THE_QUEUE} HcclAllReduce", level=1),
    Cause("failed-call-leaves-work-running", "wrong finding", "aclrtCreateEvent* aclrtRecordEvent", "all_reduce"),
    Cause("failed-call-leaves-work-running", "finding", "*", "two_devices graph_tree"),
]


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def cause_of(run, program, level):
    for cause in CAUSES:
        is_there = matches(program.__name__, cause.programs) and cause.level in (None, level)
        if is_there and matches(run.result, cause.results) and matches(run.injection.calls, cause.calls):
            return cause.defect
    return None


def retried(npu, program):
    if len(errors := programs.tried_again(npu, program)) == programs.ATTEMPTS:
        raise errors[-1]


def restarted(npu, program):
    try:
        program(npu, 0)
    except RuntimeError:
        for device in range(npu.device_count()):
            torch.npu.stop_device(device)
            torch.npu.restart_device(device)
        program(npu, 1)


def test_the_causes_are_known_defects():
    assert {cause.defect for cause in CAUSES} - known_defects().keys() == {WATCHDOG}


@pytest.mark.parametrize(
    ("program", "level", "code"),
    [
        pytest.param(program, level, code, id=f"{program.__name__}-{level}-{code}")
        for program, options in programs.OPTIONS.items()
        for level, code in [(0, None), (1, None), (0, KERNEL_FAULT), (1, MEMORY_ERROR)]
        if code is None or "ranks" not in options  # Several ranks recover only together, as examples/recovery shows.
    ],
)
def test_each_bad_ending_has_a_known_cause(npu_fresh, program, level, code):
    options = {"env": queue_level(level), "races": "fail", "timeout": 3, **programs.OPTIONS[program]}
    swept = sweep(npu_fresh, restarted if code else retried, program, code=code, **options)
    print(f"\n{swept}")
    assert [str(run) for run in swept.runs if run.result == "gap"] == list(swept.left_out) == []
    assert [str(run) for run in swept.bad_runs if cause_of(run, program, level) is None] == []
