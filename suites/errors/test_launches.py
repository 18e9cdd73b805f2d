"""After a launch or a task has failed, every call gives a right result or raises. None hangs, or ends the process."""

import contextlib

import pytest

from npu_cts.fixtures import torch
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.crashes import crash_of
from npu_cts.suites.errors.failing import (
    ECC_ERROR,
    KERNEL_FAULT,
    KERNEL_TIMEOUT,
    LOST_CARD,
    MEMORY_ERROR,
    assert_no_race_beside,
    injects,
    killed_if_it_hangs,
    meet_an_error,
    queue_level,
    refused_operator,
)
from npu_cts.suites.errors.programs import check
from npu_cts.suites.graphs.graphed import data

pytestmark = [pytest.mark.npu, pytest.mark.npu_needs("whole-api")]


def check_later_work(npu, counter):
    with contextlib.suppress(RuntimeError):
        seen = counter.add_(1).cpu()
        with symptom_of("queue-drops-work", only_if=torch.equal(seen, data(0))):
            check(seen, data(0) + 1)


@pytest.mark.parametrize("level", [0, pytest.param(1, marks=pytest.mark.smoke), 2])
@pytest.mark.npu_requirement("error.never-silent")
def test_work_after_a_refused_operator_is_right_or_raises(npu_fresh, level):
    def body(npu):
        counter = npu.to_device(data(0))
        meet_an_error(npu, refused_operator(npu))
        check_later_work(npu, counter)

    npu_fresh(body, env=queue_level(level))


@injects
@pytest.mark.parametrize("level", [0, 1])
@pytest.mark.npu_requirement("error.never-silent")
def test_work_after_a_failed_launch_is_right_or_raises(npu_fresh, level):
    def body(npu):
        counter = npu.to_device(data(0))
        meet_an_error(npu, counter.neg)
        check_later_work(npu, counter)

    npu_fresh(body, env=queue_level(level), inject="aclnnNeg")


@injects
@pytest.mark.parametrize("code", [KERNEL_FAULT, KERNEL_TIMEOUT, MEMORY_ERROR, ECC_ERROR, LOST_CARD])
@pytest.mark.npu_requirement("error.never-silent")
def test_every_kind_of_wait_raises_for_a_card_that_has_broken(npu_fresh, code):
    def body(npu):
        negated, stream = npu.to_device(data(0)).neg(), npu.current_stream()
        event = stream.record_event()
        for wait in (npu.synchronize, stream.synchronize, event.synchronize, negated.cpu, negated.tolist):
            with pytest.raises(RuntimeError):
                wait()

    npu_fresh(body, env=queue_level(1), schedule="awaited-first", inject=f"aclnnNeg={code}")


@injects
@pytest.mark.npu_requirement("error.never-silent")
def test_a_copy_whose_wait_fails_does_not_overtake_earlier_work(npu_fresh):
    def body(npu):
        source = npu.empty([8], torch.int32).fill_(1)
        npu.synchronize()
        doubled = source * 2
        with contextlib.suppress(RuntimeError):
            source.copy_(data(0))
        return doubled.cpu(), source.data_ptr()

    (result,) = npu_fresh(body, schedule="awaited-first", races="report", inject="aclrtSynchronizeStream*")
    seen, address = result.value
    has_overtaken = torch.equal(seen, data(0) * 2)
    assert_no_race_beside(result, {address} if has_overtaken else set())
    with symptom_of("copy-follows-failed-wait", only_if=has_overtaken):
        check(seen, torch.full([8], 2, dtype=torch.int32))


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.npu_requirement("error.process-survives")
def test_a_wait_for_an_event_ends_after_a_refused_operator(npu_fresh, level):
    def body(npu, reached):
        """The queue's thread forgets all pending records as it ends, which can end the first wait but no later one."""
        npu.current_stream().record_event().synchronize()
        meet_an_error(npu, refused_operator(npu))
        for _ in range(2):
            with contextlib.suppress(RuntimeError), killed_if_it_hangs():
                event = npu.current_stream().record_event()
                reached()
                event.synchronize()

    with crash_of("event-wait-spins") as reached:
        npu_fresh(body, reached, env=queue_level(level))


@injects
@pytest.mark.npu_requirement("error.process-survives")
def test_a_wait_for_an_event_on_a_broken_card_raises(npu_fresh):
    def body(npu):
        npu.to_device(data(0)).neg()
        meet_an_error(npu, npu.current_stream().record_event().synchronize)

    npu_fresh(body, env=queue_level(0), schedule="awaited-first", inject=f"aclnnNeg={KERNEL_FAULT}")


def used_on_another_stream(npu):
    (tensor := npu.to_device(data(0))).record_stream(npu.Stream())
    return tensor


@injects
@pytest.mark.npu_requirement("error.process-survives")
def test_a_tensor_can_be_freed_on_a_broken_card(npu_fresh):
    def body(npu, reached):
        shared = used_on_another_stream(npu)
        meet_an_error(npu, shared.neg)
        reached()
        del shared

    with crash_of("failed-free-aborts") as reached:
        npu_fresh(body, reached, env=queue_level(0), inject=f"aclnnNeg={KERNEL_FAULT}")


@injects
@pytest.mark.npu_requirement("error.process-survives")
def test_memory_can_be_asked_for_twice_on_a_broken_card(npu_fresh):
    def body(npu, reached):
        source = npu.to_device(data(0))
        used_on_another_stream(npu)
        for _ in range(2):
            with contextlib.suppress(RuntimeError):
                torch.empty_like(source)
            reached()

    with crash_of("failed-query-loses-its-event") as reached:
        npu_fresh(body, reached, env=queue_level(0), inject=f"aclrtQueryEvent*={KERNEL_FAULT}")
