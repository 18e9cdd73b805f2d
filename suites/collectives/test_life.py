"""Groups are made, split, destroyed and made again."""

import gc

import psutil
import pytest

from npu_cts.fixtures import torch
from npu_cts.harness.assertions.symptoms import error_of, symptom_of
from npu_cts.harness.targets import cann
from npu_cts.suites.collectives.calls import Call
from npu_cts.suites.collectives.groups import CANN_WITH_GROUPS, ENVIRONMENT, everyone, on_every_card, on_few_cards
from npu_cts.suites.collectives.strategies import forms_of
from npu_cts.suites.collectives.trials import Trial, check_call
from npu_cts.suites.crashes import crash_of
from npu_cts.suites.refusals import refusal_of

pytestmark = pytest.mark.npu
GROUPS = 100
PADDED = "all_gather", "gather"
"""torch_npu pads the tensors of these forms to a multiple of 512 bytes."""
_SECONDS_FOR_ALL_GROUPS = 280
"""A card takes a second or two to make a communicator."""


def check_group(npu, group, members):
    """An all-gather shows who is in a group, and in which order."""
    dist = npu.distributed()
    assert dist.get_rank(group) == members.index(npu.rank)
    assert dist.get_world_size(group) == len(members)
    (trial := Trial(npu, Call("all_gather_into_tensor", tuple(members), seed=len(members)), group)).run()
    trial.check()


@pytest.mark.npu_requirement("group.subgroups")
def test_overlapping_subgroups_work_at_once(npu_ranks):
    def body(npu):
        dist, ranks = npu.distributed(), everyone(npu)
        groups = {members: dist.new_group(members[::-1]) for members in dict.fromkeys([ranks[1:], ranks[::2], ranks])}
        own = {members: group for members, group in groups.items() if npu.rank in members}
        for members, group in own.items():
            check_group(npu, group, members)
        trials = [Trial(npu, Call("all_reduce", members, is_async=True), group) for members, group in own.items()]
        works = [work for trial in trials for work in trial.issue()]
        for work in reversed(works):
            work.wait()
        for trial in trials:
            trial.check()
        for group in groups.values():
            dist.destroy_process_group(group)

    npu_ranks(body, **on_every_card(npu_ranks))


@pytest.mark.npu_requirement("group.subgroups")
def test_a_call_does_nothing_on_a_rank_outside_its_group(npu_ranks):
    def body(npu):
        dist = npu.distributed()
        group, tensor = dist.new_group(everyone(npu)[1:]), npu.to_device(torch.ones(2, dtype=torch.int32))
        work = dist.all_reduce(tensor, group=group, async_op=True)
        if npu.rank == 0:
            assert work is None
            assert dist.get_rank(group) == -1
        else:
            work.wait()
        assert tensor.cpu().tolist() == [npu.world_size - 1 if npu.rank else 1] * 2
        dist.destroy_process_group(group)

    npu_ranks(body, **on_few_cards(npu_ranks))


@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.splitting")
def test_a_group_is_split_into_the_parts_that_were_asked_for(npu_ranks):
    def body(npu):
        dist, ranks = npu.distributed(), list(everyone(npu))
        parts = [ranks[::2], ranks[1::2]]
        own, every_part = dist.new_subgroups_by_enumeration(parts)
        check_group(npu, own, parts[npu.rank % 2])
        # split_group is for backends that can derive a communicator from another. The others must refuse it.
        if not refusal_of(lambda: every_part.append(dist.split_group(split_ranks=parts))):
            check_group(npu, every_part[-1], parts[npu.rank % 2])
        for group in every_part:
            dist.destroy_process_group(group)

    npu_ranks(body, **on_every_card(npu_ranks))


@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.mesh")
def test_each_dimension_of_a_device_mesh_is_a_group_of_its_ranks(npu_fresh):
    def body(npu):
        from torch.distributed.device_mesh import init_device_mesh

        npu.distributed()
        rows = 2 - npu.world_size % 2
        layout = torch.arange(npu.world_size).view(rows, -1)
        mesh = init_device_mesh("npu", tuple(layout.shape), mesh_dim_names=("data", "tensor"))
        row, column = divmod(npu.rank, layout.shape[1])
        check_group(npu, mesh.get_group("data"), layout[:, column].tolist())
        check_group(npu, mesh["tensor"].get_group(), layout[row].tolist())

    npu_fresh(body, ranks=min(on_every_card(npu_fresh)["ranks"], 4), env=ENVIRONMENT)


def swap_devices(npu):
    npu.current_stream()  # The worker returns to the default stream of its first device afterwards.
    npu.set_device(device := 1 - npu.rank)
    npu.distributed().barrier()
    return device


@pytest.mark.npu_requirement("group.any-device")
def test_a_ranks_device_need_not_have_its_number(npu_fresh, npu_stack):
    def body(npu):
        device = swap_devices(npu)
        for form in names:
            check_call(npu, Call(form, everyone(npu)))
            assert npu.current_device() == device, f"{form} has changed the current device"

    names = [form for form in forms_of(npu_stack) if not form.startswith("batch")]
    npu_fresh(body, ranks=2, env=ENVIRONMENT)


def run_from_the_other_device(npu, call):
    """Return the trial, or None if the call was refused. With one rank, a refusal leaves no peer waiting."""
    trial = Trial(npu, call)
    npu.synchronize()
    npu.set_device(1)
    refusal = refusal_of(trial.run)
    npu.set_device(0)
    return None if refusal else trial


@pytest.mark.npu_disturbing  # A faulty build launches a kernel on one card with the memory of another.
@pytest.mark.npu_requirement("group.any-device")
def test_the_tensors_need_not_be_on_the_current_device(npu_fresh, npu_stack):
    def body(npu):
        for form in names:
            if trial := run_from_the_other_device(npu, Call(form, everyone(npu))):
                trial.check()

    names = [
        form for form in forms_of(npu_stack) if form not in (*PADDED, "send_and_recv", "batch", "batch_with_oneself")
    ]
    npu_fresh(body, cards=2, env=ENVIRONMENT)


@pytest.mark.parametrize("form", PADDED)
@pytest.mark.npu_disturbing
@pytest.mark.npu_requirement("group.any-device")
def test_the_tensors_of_a_gather_need_not_be_on_the_current_device(npu_fresh, form):
    def body(npu, shape):
        trial = run_from_the_other_device(npu, Call(form, everyone(npu), shape=shape))
        return not trial or torch.equal(trial.output.cpu(), trial.expected[0])

    (aligned,) = npu_fresh(body, (128,), cards=2, env=ENVIRONMENT)
    assert aligned.value, "the output of 512 bytes is wrong"
    (padded,) = npu_fresh(body, (3,), cards=2, env=ENVIRONMENT, races="report")
    is_of_the_gather = all(any("gather" in its.task for its in race.accesses) for race in padded.race_findings)
    with symptom_of("all-gather-pads-on-current-device", only_if=is_of_the_gather):
        assert padded.value, "the output of 12 bytes is wrong"
        assert not padded.race_findings


@pytest.mark.npu_requirement("group.any-device")
def test_a_batch_of_transfers_works_on_a_device_of_another_number(npu_fresh):
    def body(npu):
        swap_devices(npu)
        # Only one rank sends. With the defect the transfers are not batched, and two sends would wait for each other.
        dist, tensor = npu.distributed(), npu.to_device(torch.full([4], npu.rank + 1))
        transfer = dist.P2POp(dist.irecv if npu.rank else dist.isend, tensor, 1 - npu.rank)
        with error_of("batch-starts-on-another-device", RuntimeError, lambda error: "hcclGroupEnd" in str(error)):
            for work in dist.batch_isend_irecv([transfer]):
                work.wait()
            assert tensor.cpu().tolist() == [1] * 4

    npu_fresh(body, ranks=2, env=ENVIRONMENT, cann=CANN_WITH_GROUPS)


@pytest.mark.npu_needs("whole-api")
@pytest.mark.parametrize("per_stream_queue", ["0", "1"])
@pytest.mark.npu_requirement("group.batch-with-any-queues")
def test_a_batch_is_one_batch_with_any_host_queues(npu_fresh, per_stream_queue):
    def body(npu, reached):
        # A rank can send to itself only in a batch. Two ranks whose sends were not batched would hang instead.
        dist, sent = npu.distributed(), npu.to_device(torch.arange(4, dtype=torch.int32))
        received = npu.to_device(torch.zeros(4, dtype=torch.int32))
        dist.all_reduce(received)
        reached()
        with error_of("batch-spans-two-queues", RuntimeError, lambda error: "HcclSend" in str(error)):
            for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, 0), dist.P2POp(dist.irecv, received, 0)]):
                work.wait()
            npu.synchronize()
        assert received.cpu().tolist() == [0, 1, 2, 3]

    environment = {**ENVIRONMENT, "PER_STREAM_QUEUE": per_stream_queue, "TASK_QUEUE_ENABLE": None}
    with crash_of("batch-spans-two-queues") as reached:
        npu_fresh(body, reached, env=environment, cann=CANN_WITH_GROUPS)


@pytest.mark.npu_requirement("group.destroy-with-work")
def test_destroying_a_group_finishes_its_queued_work(npu_fresh):
    def body(npu):
        dist = npu.distributed()
        trial = Trial(npu, Call("all_reduce", everyone(npu), is_async=True), group := dist.new_group())
        trial.issue()
        dist.destroy_process_group(group)
        trial.check()

    npu_fresh(body, ranks=2, env=ENVIRONMENT)


@pytest.mark.npu_requirement("group.restart")
def test_the_default_group_can_be_destroyed_and_started_again(npu_fresh):
    def body(npu):
        for start in range(3):
            dist = npu.distributed()
            for form in ("all_reduce", "send_and_recv"):
                for group in (None, dist.new_group()):
                    (trial := Trial(npu, Call(form, everyone(npu), seed=start), group)).run()
                    trial.check()
            dist.destroy_process_group()
            assert not dist.is_initialized()

    npu_fresh(body, ranks=2, env=ENVIRONMENT)


@pytest.mark.npu_requirement("group.no-leak")
def test_a_hundred_groups_leave_nothing_behind(npu_fresh, npu_stack):
    def body(npu):
        def use_a_group(form):
            group = npu.distributed().new_group()
            (trial := Trial(npu, Call(form, everyone(npu)), group)).run()
            trial.check()
            npu.distributed().destroy_process_group(group)

        def in_use():
            npu.synchronize()
            gc.collect()
            npu.empty_cache()
            counts = {
                "streams": -npu.available_streams(),
                "blocks of the allocator": npu.memory_stats()["active.all.current"],
                "of the card's memory, in steps of 16 MiB": -npu.mem_get_info()[0] >> 24,
                "threads": psutil.Process().num_threads(),
            }
            return counts | ({"events": -cann.result_of("aclrtGetEventAvailNum", ...)} if has_cann else {})

        # The streams of the pool are made on first use, and are meant to stay.
        for _ in range(32):
            npu.Stream().synchronize()
        use_a_group("all_reduce")
        before = in_use()
        for number in range(GROUPS):
            use_a_group("all_reduce" if number % 2 else "send_and_recv")
        # Others may use the card too, so only a loss that grows with the groups counts.
        leaked = {name: count - before[name] for name, count in in_use().items() if count - before[name] >= GROUPS // 3}
        assert not leaked

    has_cann = "whole-api" in npu_stack.features
    npu_fresh(body, ranks=2, env=ENVIRONMENT, timeout=_SECONDS_FOR_ALL_GROUPS)
