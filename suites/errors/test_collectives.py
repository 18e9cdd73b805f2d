"""A collective that fails on every rank raises there, holds no tensor, and leaves its group fit for the next."""

import contextlib
import gc

import pytest

from npu_cts.fixtures import torch
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.collectives.groups import ENVIRONMENT
from npu_cts.suites.errors import programs
from npu_cts.suites.errors.failing import assert_no_race_beside, injects, meet_an_error, queue_level
from npu_cts.suites.graphs.graphed import data

pytestmark = [
    pytest.mark.npu,
    pytest.mark.npu_needs("whole-api"),
    pytest.mark.npu_requirement("error.failed-collective"),
]


def allocated(npu):
    gc.collect()
    npu.synchronize()
    return npu.memory_stats().get("allocated_bytes.all.current", 0)


def fail_and_go_on(npu, reduction):
    dist, before = npu.distributed(), allocated(npu)
    meet_an_error(npu, lambda: dist.all_reduce(npu.to_device(torch.ones(8)), getattr(dist.ReduceOp, reduction)))
    assert allocated(npu) == before, "the failed collective still holds its tensor"
    programs.all_reduce(npu, 0)


def test_a_group_works_after_a_reduction_that_its_type_lacks(npu_fresh):
    npu_fresh(fail_and_go_on, "BAND", ranks=2, env={**ENVIRONMENT, **queue_level(0)})


@injects
@pytest.mark.parametrize("call", ["HcclAllReduce", "HcclCommInit*"], ids=["launch", "start"])
def test_a_group_works_after_a_call_of_hccl_has_failed(npu_fresh, call):
    npu_fresh(fail_and_go_on, "SUM", ranks=2, env={**ENVIRONMENT, **queue_level(0)}, inject=call)


@injects
@pytest.mark.parametrize("number", [1, 2])
def test_a_collective_that_raises_does_not_write_to_the_next_tensor(npu_fresh, number):
    def body(npu):
        with contextlib.suppress(RuntimeError):
            npu.distributed().all_reduce(npu.to_device(data(1)))
        later = npu.to_device(data(2))
        npu.synchronize()
        return later.cpu(), later.data_ptr()

    options = {"env": {**ENVIRONMENT, **queue_level(0)}, "schedule": "awaited-first", "races": "report"}
    results = npu_fresh(body, ranks=2, inject=f"aclrtRecordEvent:{number}", **options)
    # The other rank may not have replaced its own part yet.
    sums = [data(2) + data(step) for step in (1, 2)]
    wrong = [seen for seen, _ in (result.value for result in results) if not torch.equal(seen, data(2))]
    assert_no_race_beside(results[0], {result.value[1] for result in results if wrong})
    with symptom_of("failed-call-leaves-work-running", only_if=all(any(map(seen.equal, sums)) for seen in wrong)):
        for seen in wrong:
            programs.check(seen, data(2))


@injects
def test_a_batch_after_one_that_has_failed_is_right_or_raises(npu_fresh):
    def body(npu):
        with pytest.raises(RuntimeError):
            programs.swapped(npu)
        with contextlib.suppress(RuntimeError):
            seen = programs.swapped(npu).cpu()
            with symptom_of("failed-batch-stays-open", only_if=torch.equal(seen, data(-1))):
                programs.check(seen, data(1 - npu.rank))

    npu_fresh(body, ranks=2, env={**ENVIRONMENT, **queue_level(0)}, inject="Hccl*Send*")
