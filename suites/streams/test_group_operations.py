"""What a process group does with the tensors, the devices and the streams around its operations."""

import threading

import pytest

from npu_cts.fixtures import EXACT, NOT_BLOCKING, assert_close, gate, torch
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.allocators.conf import state_at
from npu_cts.suites.streams.shares import share_of

pytestmark = [pytest.mark.npu, pytest.mark.npu_needs("whole-api")]
SHUTDOWN_SECONDS = 20
"""A card may take some seconds to destroy a communicator."""


def distributed(npu):
    """Return torch.distributed, with its default group started."""
    npu.new_group()
    return torch.distributed


@pytest.mark.npu_requirement("collective.batch-keeps-tensors")
def test_no_tensor_of_a_batch_of_transfers_is_reused_before_it_is_sent(npu_fresh):
    def body(npu):
        dist, peer = distributed(npu), 1 - npu.rank

        def exchange(tensors):
            operation = dist.isend if npu.rank == 0 else dist.irecv
            return dist.batch_isend_irecv([dist.P2POp(operation, each, peer) for each in tensors])

        def new_tensors():
            return [npu.to_device(share_of(each) * peer) for each in range(3)]

        for work in exchange(new_tensors()):  # It makes the communicator, which blocks the host.
            work.wait()
        npu.synchronize()
        tensors = new_tensors()
        addresses = [each.data_ptr() for each in tensors]
        with gate(npu):
            works = exchange(tensors)
            if npu.rank == 0:
                tensors.clear()
            npu.current_stream().query()  # It lets torch_npu's own queue drain.
            states = [state_at(npu, each) for each in addresses]
        for work in works:
            work.wait()
        npu.synchronize()
        with symptom_of("batch-keeps-one-tensor"):
            assert "inactive" not in states, f"the blocks were {states} before the transfers had begun"
        for index, each in enumerate(tensors):
            assert_close(each, share_of(index), EXACT)

    npu_fresh(body, ranks=2, env=NOT_BLOCKING)


@pytest.mark.npu_needs("default-device")
@pytest.mark.npu_requirement("collective.subgroup-device")
def test_a_subgroup_touches_no_device_but_its_ranks_own(npu_fresh):
    def body(npu):
        import torch_npu

        dist = distributed(npu)
        group = dist.new_group([1, 2])
        if npu.rank > 0:
            dist.all_reduce(value := npu.to_device(share_of(npu.rank)), group=group)
            assert_close(value, share_of(1) + share_of(2), EXACT)
        assert npu.current_device() == npu.rank
        if is_in_use := getattr(torch_npu._C, "_npu_hasPrimaryContext", None):
            used = [device for device in range(3) if is_in_use(device)]
            assert used == [npu.rank], f"rank {npu.rank} has started devices {used}"

    npu_fresh(body, ranks=3)


@pytest.mark.npu_needs("value-wait")
@pytest.mark.npu_requirement("collective.shutdown-is-local")
def test_destroying_a_group_does_not_wait_for_the_work_of_other_streams(npu_fresh):
    def body(npu):
        dist, held = distributed(npu), npu.Stream()
        dist.all_reduce(npu.to_device(share_of(0)), group=(group := dist.new_group()))
        npu.synchronize()
        latch, opener = npu.ExternalEvent(), npu.Stream()
        latch.wait(held)
        # A shutdown that waits for the held stream is let go by this, so that it cannot hang a card.
        rescue = threading.Timer(SHUTDOWN_SECONDS, latch.record, [opener])
        rescue.start()
        group.shutdown()
        is_still_held = not held.query()
        rescue.cancel()
        rescue.join()
        if not held.query():
            latch.record(opener)
        assert is_still_held, "the shutdown waited for a stream that is not the group's"

    npu_fresh(body, ranks=2, env=NOT_BLOCKING)


@pytest.mark.parametrize("mistake", ["scalars", "short-list"])
@pytest.mark.npu_requirement("collective.all-to-all-arguments")
def test_an_all_to_all_that_cannot_be_split_is_refused_with_the_reason(npu_fresh, mistake):
    def body(npu):
        dist, value = distributed(npu), npu.to_device(share_of(npu.rank))
        dist.all_to_all_single(result := torch.empty_like(value), value)
        assert_close(result, torch.cat([share_of(each).chunk(2)[npu.rank] for each in range(2)]), EXACT)
        try:
            if mistake == "scalars":
                dist.all_to_all_single(result[0], value[0])
            else:
                dist.all_to_all([result], [value])
            message = "nothing"
        except (RuntimeError, IndexError) as error:
            message = str(error)
        with symptom_of("all-to-all-of-scalars", only_if="Dimension specified" in message):
            assert ("0-dim" if mistake == "scalars" else "size of output_tensors") in message, f"it raised {message}"

    npu_fresh(body, ranks=2)


@pytest.mark.npu_requirement("collective.average")
def test_an_average_of_floats_keeps_its_fraction(npu_fresh):
    def body(npu):
        dist, value = distributed(npu), npu.to_device(torch.full([4], float(npu.rank)))
        dist.reduce_scatter_tensor(part := npu.empty([2]), value, dist.ReduceOp.AVG)
        dist.all_reduce(value, dist.ReduceOp.AVG)
        assert_close(part, torch.full([2], 0.5), what="the scattered average")
        assert_close(value, torch.full([4], 0.5), what="the average")

    npu_fresh(body, ranks=2)
