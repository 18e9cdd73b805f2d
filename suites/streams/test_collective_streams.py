"""get_coll_stream_id names the stream that a group's collectives run on, whenever it is asked."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_cts.fixtures import EXACT, NOT_BLOCKING, SCHEDULES, assert_close, gate, torch
from npu_cts.fixtures.properties import across_processes

pytestmark = [pytest.mark.npu, pytest.mark.npu_needs("coll-stream-id")]
either_order = pytest.mark.parametrize("ask_first", [True, False], ids=["asked-first", "collective-first"])


def share_of(rank, scale=1):
    return torch.arange(1.0, 9.0) * 10**rank * scale


def total(scale=1):
    return share_of(0, scale) + share_of(1, scale)


def check_all_reduce(npu, group, scale=1):
    tensor = npu.to_device(share_of(npu.rank, scale))
    group.all_reduce(tensor)
    assert_close(tensor, total(scale), EXACT, "the sum over ranks")


@either_order
@pytest.mark.npu_requirement("collective.one-id")
def test_the_id_never_changes(npu_ranks, ask_first):
    def body(npu):
        group = npu.new_group()
        ids = [group.get_coll_stream_id(npu.device) for _ in range(2 if ask_first else 0)]
        for _ in range(2):
            check_all_reduce(npu, group)
            ids += [group.get_coll_stream_id(npu.device), group.get_coll_stream_id(npu.device)]

        assert ids == [ids[0]] * len(ids)
        assert ids[0] not in (-1, npu.default_stream().stream_id)

    npu_ranks(body, ranks=2)


@pytest.mark.npu_requirement("collective.one-id")
def test_asking_again_draws_no_stream(npu_ranks):
    def body(npu):
        group = npu.new_group()
        first = npu.Stream()
        group.get_coll_stream_id(npu.device)
        pool = [npu.Stream() for _ in range(64)]
        period = pool[1:].index(pool[0]) + 1
        assert pool[period - 2] == first, "control: the first request takes one stream from this pool"

        group.get_coll_stream_id(npu.device)
        assert npu.Stream() == pool[64 % period]

    npu_ranks(body, ranks=2, env={"TORCH_HCCL_HIGH_PRIORITY": None})


@either_order
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.npu_requirement("collective.runs-on-its-stream")
def test_collectives_run_on_the_stream_of_that_id(npu_ranks, ask_first, schedule):
    def body(npu):
        group = npu.new_group()
        if not ask_first:
            check_all_reduce(npu, group)
        its_stream = npu.stream_with_id(group.get_coll_stream_id(npu.device))
        tensor, late_share = npu.to_device(torch.full((8,), -1.0)), npu.to_device(share_of(npu.rank))

        # Nothing but being on this stream puts the collective after the copy and before the clone.
        with gate(npu, its_stream):
            with npu.stream(its_stream):
                tensor.copy_(late_share)
            work = group.all_reduce(tensor, async_op=True)
            with npu.stream(its_stream):
                seen_on_its_stream = tensor.clone()
        its_stream.synchronize()
        work.wait()

        assert_close(seen_on_its_stream, total(), EXACT, "the tensor, as later work on that stream saw it")
        assert_close(tensor, total(), EXACT, "the sum of what earlier work on that stream wrote")

    npu_ranks(body, ranks=2, schedule=schedule, env=NOT_BLOCKING)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.npu_requirement("collective.ordered-with-caller")
def test_a_collective_is_ordered_with_the_callers_stream(npu_ranks, schedule):
    def body(npu):
        group = npu.new_group()
        check_all_reduce(npu, group)
        tensor, late_share = npu.to_device(torch.full((8,), -1.0)), npu.to_device(share_of(npu.rank))

        with gate(npu):
            tensor.copy_(late_share)
            group.all_reduce(tensor, async_op=True).wait()
            doubled = tensor * 2

        assert_close(doubled, total(scale=2), EXACT)

    npu_ranks(body, ranks=2, schedule=schedule, env=NOT_BLOCKING)


@pytest.mark.npu_requirement("collective.transfers-have-own-stream")
def test_transfers_with_one_peer_share_a_stream_of_their_own(npu_ranks):
    def body(npu):
        group, peer = npu.new_group(), 1 - npu.rank
        assert group.get_p2p_stream_id(npu.device, peer, 0) == -1
        ids = []
        for sender in (0, 1):
            tensor = npu.to_device(share_of(npu.rank))
            (group.send if npu.rank == sender else group.recv)(tensor, peer)
            assert_close(tensor, share_of(sender), EXACT)
            ids.append(group.get_p2p_stream_id(npu.device, peer, 0))

        assert ids[0] == ids[1]
        assert ids[0] not in (-1, group.get_coll_stream_id(npu.device))

    npu_ranks(body, ranks=2, env={"P2P_HCCL_BUFFSIZE": None})


# Few enough that even a pool of eight streams does not wrap: two for each group, and the draws.
STEPS = st.lists(st.tuples(st.sampled_from(["ask", "all_reduce"]), st.integers(0, 2)), min_size=1, max_size=8)


@pytest.mark.npu_requirement("collective.one-id", "collective.groups-differ")
@across_processes(max_examples=15)
@given(steps=STEPS, draws_between=st.sets(st.integers(0, 7), max_size=2))
def test_each_group_keeps_its_own_id_in_any_order(npu_ranks, steps, draws_between):
    def body(npu):
        groups = [npu.new_group() for _ in range(3)]
        ids = [set() for _ in groups]
        for position, (action, which) in enumerate([*steps, ("ask", 0), ("ask", 1), ("ask", 2)]):
            if position in draws_between:
                npu.Stream()
            if action == "ask":
                ids[which].add(groups[which].get_coll_stream_id(npu.device))
            else:
                check_all_reduce(npu, groups[which], scale=position + 1)

        assert [len(each) for each in ids] == [1, 1, 1]
        assert len(set.union(*ids)) == 3

    npu_ranks(body, ranks=2)
