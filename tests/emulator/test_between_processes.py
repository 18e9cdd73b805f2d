"""Memory and events that processes share, and HCCL's rules, on torch_npu in forked workers."""

import contextlib
import ctypes
from multiprocessing.connection import Client, Listener

import pytest
import torch
import torch.distributed as dist

from npu_cts.harness.workers.failures import circumstances_of


def share_weights(npu, address, cure):
    """Rank 0 fills a bucket, and rank 1 sums it. They talk through a socket, as a trainer and an engine do."""
    from torch.multiprocessing.reductions import reduce_tensor

    torch.npu.current_stream()  # The worker returns to the default stream of its own device afterwards.
    torch.npu.set_device(0)
    meeting = dist.FileStore(f"{address}.store", 2)
    if npu.rank == 1:
        meeting.get("listening")
        with Client(address) as trainer:
            (rebuild, arguments), handle = trainer.recv()
            bucket = rebuild(*arguments)
            if cure == "event":
                torch.npu.Event.from_ipc_handle(0, handle).wait()
            total = bucket.sum().item()  # read
            del bucket
            trainer.send("done")
        return total
    bucket, event = torch.zeros(1024, device="npu"), torch.npu.Event(interprocess=True)
    shared = reduce_tensor(bucket)
    with Listener(address) as listener:
        meeting.set("listening", "")
        with listener.accept() as engine:
            bucket.fill_(1)  # written
            if cure == "synchronize":
                torch.npu.synchronize()
            if cure == "event":
                event.record()
            engine.send((shared, event.ipc_handle() if cure == "event" else None))
            engine.recv()
    torch.npu.synchronize()


@pytest.mark.parametrize(
    ("cure", "schedule", "settings"),
    [
        (None, "awaited-first", ""),
        (None, "at-once", "expandable_segments:True"),
        ("synchronize", "awaited-first", "expandable_segments:True"),
        ("event", "awaited-first", ""),
    ],
)
def test_shared_memory_needs_a_wait_before_another_process_reads_it(
    npu_fresh, tmp_path_factory, mark_at, cure, schedule, settings
):
    address, env = str(tmp_path_factory.mktemp("ipc") / "s"), {"PYTORCH_NPU_ALLOC_CONF": settings or None}
    _, engine = npu_fresh(share_weights, address, cure, ranks=2, races="report", schedule=schedule, env=env)
    marks = [[mark_at(each.issued_at) for each in found.accesses] for found in engine.race_findings]
    assert marks == ([] if cure else [["written", "read"]])
    assert engine.value == (1024 if cure or schedule == "at-once" else 0)


def test_only_the_processes_that_an_exporter_lists_may_import(npu_fresh):
    def body(npu):
        cann, key, address = ctypes.CDLL("libascendcl.so"), ctypes.create_string_buffer(65), ctypes.c_void_p()
        size, no_flags, pid = ctypes.c_size_t(512), ctypes.c_uint64(0), ctypes.c_int32()
        data = torch.ones(4).npu()
        assert (
            cann.aclrtIpcMemGetExportKey(ctypes.c_void_p(data.data_ptr()), size, key, ctypes.c_size_t(65), no_flags)
            == 0
        )
        before = cann.aclrtIpcMemImportByKey(ctypes.byref(address), key, no_flags)
        cann.aclrtDeviceGetBareTgid(ctypes.byref(pid))
        cann.aclrtIpcMemSetImportPid(key, ctypes.byref(pid), ctypes.c_size_t(1))
        return before, cann.aclrtIpcMemImportByKey(ctypes.byref(address), key, no_flags)

    assert npu_fresh(body)[0].value == (107000, 0)


def test_two_ranks_of_a_communicator_cannot_share_a_card(npu_fresh):
    def body(npu):
        npu.new_group()
        with pytest.raises(RuntimeError, match=r"(?s)error code is 1\b.*on the same card"):
            dist.all_reduce(torch.ones(4, device="npu:0"))

    npu_fresh(body, ranks=2)


def test_ranks_that_disagree_get_an_error_with_its_code_from_the_collective_itself(npu_fresh):
    def body(npu):
        npu.new_group()
        with pytest.raises(RuntimeError, match=r"(?s)HcclReduce: the ranks disagree .* \(error code is 1\)"):
            dist.reduce(torch.tensor([1.0, 0][npu.rank], device="npu"), dst=0), torch.npu.synchronize()

    npu_fresh(body, ranks=2)


def test_two_stages_that_both_send_first_are_a_deadlock_and_nothing_else(npu_fresh):
    def body(npu):
        npu.new_group()
        mine, theirs = torch.ones(4).npu(), torch.ones(4).npu()
        for work in (dist.isend(mine, 1 - npu.rank), dist.irecv(theirs, 1 - npu.rank)):
            work.wait()
        with contextlib.suppress(RuntimeError):
            theirs.cpu()

    with pytest.raises(RuntimeError, match="streams wait for one another") as failure:
        npu_fresh(body, ranks=2, races="fail")
    assert [each.kind for each in circumstances_of(failure.value).findings] == ["deadlock"]


def test_ranks_that_take_two_groups_in_two_orders_get_a_table_of_where_each_is(npu_fresh):
    def body(npu):
        groups, data = [npu.distributed().new_group(), npu.distributed().new_group()], torch.ones(2, 4).npu()
        for order in (groups, groups[::-1] if npu.rank == 2 else groups):
            for group in order:
                dist.all_reduce(data, group=group)
            with contextlib.suppress(RuntimeError):
                data.cpu()

    with pytest.raises(RuntimeError, match=r"(?m)^ +\* +rank 2 .* all_reduce sum of 8 x") as failure:
        npu_fresh(body, ranks=3, races="fail")
    (finding,) = circumstances_of(failure.value).findings
    waiting = [position for position in finding.ranks if position.state == "waiting"]
    assert [(position.job_rank, position.number, position.sent, position.differs) for position in waiting] == [
        (rank, 2, (8,), rank == 2) for rank in range(3)
    ]
    assert waiting[0].group == waiting[1].group != waiting[2].group
    assert all(__file__.rpartition("/")[2] in position.line for position in waiting)


def fill_for_another(npu, address, filled):
    """Rank 1 fills some of a tensor of rank 0's, before any task of rank 0 has touched it."""
    from torch.multiprocessing.reductions import reduce_tensor

    torch.npu.current_stream()
    torch.npu.set_device(0)
    meeting = dist.FileStore(f"{address}.store", 2)
    if npu.rank == 1:
        meeting.get("listening")
        with Client(address) as owner:
            rebuild, arguments = owner.recv()
            rebuild(*arguments)[:filled] = 1
            torch.npu.synchronize()
            return owner.send("done")
    bucket = torch.empty(1024, device="npu")  # made
    with Listener(address) as listener:
        meeting.set("listening", "")
        with listener.accept() as writer:
            writer.send(reduce_tensor(bucket))
            writer.recv()
    bucket.sum().item()


@pytest.mark.parametrize("settings", [None, "expandable_segments:True"])
def test_unwritten_bytes_are_followed_in_shared_memory_and_a_peers_write_counts(
    npu_fresh, tmp_path_factory, mark_at, settings
):
    found, env = [], {"PYTORCH_NPU_ALLOC_CONF": settings}
    for filled in (1024, 1000):
        address = str(tmp_path_factory.mktemp("ipc") / "s")
        owner, _ = npu_fresh(fill_for_another, address, filled, ranks=2, races="report", env=env)
        found.append([(finding.kind, mark_at(finding.made_at)) for finding in owner.race_findings])
    assert found == [[], [("unwritten", "made")]]
