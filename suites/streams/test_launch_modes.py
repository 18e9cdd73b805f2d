"""TASK_QUEUE_ENABLE and ASCEND_LAUNCH_BLOCKING, which are read once and by their leading integer."""

import pytest

from npu_cts.fixtures import NOT_BLOCKING, torch

pytestmark = pytest.mark.npu


def seen_from_another_stream(npu):
    """What the default stream reads right after an operator on a side stream, with no wait between them."""
    counter = npu.to_device(torch.zeros(1, dtype=torch.int32))
    with npu.stream(npu.Stream()):
        counter += 1
    return counter.item()


@pytest.mark.parametrize("queue", ["3", "-1", "12"])
@pytest.mark.npu_requirement("queue.levels")
def test_another_queue_level_is_refused(npu_fresh, queue):
    with pytest.raises(RuntimeError, match="should be 0, 1 or 2"):
        npu_fresh(seen_from_another_stream, env={"TASK_QUEUE_ENABLE": queue, **NOT_BLOCKING})


@pytest.mark.parametrize(("blocking", "queue"), [("1", None), ("1", "3"), (" 1x", "true")])
@pytest.mark.npu_requirement("queue.launch-blocking", "queue.levels")
def test_a_blocking_operator_has_finished_when_it_returns(npu_fresh, blocking, queue):
    env = {"ASCEND_LAUNCH_BLOCKING": blocking, "TASK_QUEUE_ENABLE": queue}
    (result,) = npu_fresh(seen_from_another_stream, env=env, schedule="awaited-first")
    assert result.value == 1


@pytest.mark.parametrize("blocking", ["0", "true"])
@pytest.mark.npu_needs("value-wait")
@pytest.mark.npu_requirement("queue.launch-blocking")
def test_without_a_leading_integer_other_than_0_nothing_blocks(npu_fresh, blocking):
    def body(npu):
        counter, latch, side = npu.to_device(torch.zeros(1, dtype=torch.int32)), npu.ExternalEvent(), npu.Stream()
        latch.wait()
        counter += 1
        held = not npu.current_stream().query()
        latch.record(side)
        assert (held, counter.item()) == (True, 1)

    npu_fresh(body, env={"ASCEND_LAUNCH_BLOCKING": blocking})
