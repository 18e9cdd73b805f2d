"""The ways to make a communicator, and the collectives that only some chips take, on torch_npu in forked workers."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

FLOAT32, FLOAT64, INT16, SUM, PRODUCT = 4, 10, 1, 0, 1


def pointer(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def numbers(*values):
    return (ctypes.c_uint64 * len(values))(*values)


def by_rank_table(path, rank):
    communicator = ctypes.c_void_p()
    status = ctypes.CDLL("libhccl.so").HcclCommInitClusterInfoConfig(
        str(path).encode(), rank, None, ctypes.byref(communicator)
    )
    return status, communicator


def ends_of(path, rank):
    """Give the last two arguments of a collective."""
    stream = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
    status, communicator = by_rank_table(path, rank)
    assert status == 0
    return communicator, stream


def write_rank_table(folder, size):
    devices = [{"device_id": str(rank), "rank_id": str(rank)} for rank in range(size)]
    table = {"status": "completed", "version": "1.0", "server_count": "1", "server_list": [{"device": devices}]}
    (path := folder / "ranks.json").write_text(json.dumps(table))
    return path


def test_a_group_of_a_rank_tables_ranks_has_a_communicator_with_its_name(npu_fresh, tmp_path):
    def body(npu):
        npu.new_group()
        pair, total = dist.new_group([0, 2], backend="hccl"), torch.tensor([npu.rank + 1.0]).npu()
        if npu.rank == 1:
            dist.barrier()
            return None
        dist.barrier()
        dist.all_reduce(total, group=pair)
        return total.item(), pair._get_backend(torch.device("npu")).get_hccl_comm_name(npu.rank)

    env = {"RANK_TABLE_FILE": str(write_rank_table(tmp_path, 3)), "HCCL_CONNECT_TIMEOUT": "300"}
    first, _, last = npu_fresh(body, ranks=3, races="fail", env=env)
    assert first.value == last.value
    assert first.value[0] == 4
    assert first.value[1].startswith("group_name_")


def test_a_part_of_a_communicator_is_made_without_meeting_and_checks_its_ranks(npu_fresh, tmp_path):
    def body(npu, table):
        hccl, data, part = ctypes.CDLL("libhccl.so"), torch.full((2,), npu.rank + 1.0).npu(), ctypes.c_void_p()
        whole, stream = ends_of(table, npu.rank)
        ranks = (ctypes.c_uint32 * 2)(2, 1)
        place, key = max(2 - npu.rank, 0) % 2, ctypes.c_uint64(5)
        if status := hccl.HcclCreateSubCommConfig(ctypes.byref(whole), 2, ranks, key, place, None, ctypes.byref(part)):
            return status
        assert hccl.HcclBroadcast(pointer(data), ctypes.c_uint64(2), FLOAT32, 0, part, stream) == 0
        return data.tolist()

    results = npu_fresh(body, write_rank_table(tmp_path, 3), ranks=3, races="fail")
    assert [each.value for each in results] == [1, [3, 3], [3, 3]]


def test_a_file_that_is_no_rank_table_is_refused(npu_fresh, tmp_path):
    def body(npu, path):
        torch.npu.current_stream()
        return by_rank_table(path, 0)[0]

    (path := tmp_path / "ranks.json").write_text("[]")
    assert npu_fresh(body, path)[0].value == 1


def test_uneven_collectives_put_each_piece_at_its_offset(npu_fresh, tmp_path):
    def body(npu, table):
        hccl, mine = ctypes.CDLL("libhccl.so"), ctypes.c_uint64(npu.rank + 1)
        source = (torch.arange(4.0) + 10 * (npu.rank + 1)).npu()
        gathered, reduced, exchanged = (torch.zeros(4).npu() for _ in range(3))
        ends, layout = ends_of(table, npu.rank), (numbers(1, 2), numbers(3, 0))
        assert hccl.HcclAllGatherV(pointer(source), mine, pointer(gathered), *layout, FLOAT32, *ends) == 0
        assert hccl.HcclReduceScatterV(pointer(source), *layout, pointer(reduced), mine, FLOAT32, SUM, *ends) == 0
        matrix = numbers(1, 3, 2, 0)
        assert hccl.HcclAlltoAllVC(pointer(source), matrix, FLOAT32, pointer(exchanged), FLOAT32, *ends) == 0
        return [each.tolist() for each in (gathered, reduced, exchanged)]

    first, second = npu_fresh(body, write_rank_table(tmp_path, 2), ranks=2, races="fail")
    assert first.value == [[20, 21, 0, 10], [36, 0, 0, 0], [10, 20, 21, 0]]
    assert second.value == [[20, 21, 0, 10], [30, 32, 0, 0], [11, 12, 13, 0]]


def test_in_a_group_both_ranks_may_send_first(npu_fresh, tmp_path):
    def body(npu, table):
        hccl, mine, theirs = ctypes.CDLL("libhcomm.so"), torch.full((1,), npu.rank + 1.0).npu(), torch.zeros(1).npu()
        rest = ctypes.c_uint64(1), FLOAT32, 1 - npu.rank, *ends_of(table, npu.rank)
        statuses = hccl.HcclGroupStart(), hccl.HcclSend(pointer(mine), *rest), hccl.HcclRecv(pointer(theirs), *rest)
        return *statuses, hccl.HcclGroupEnd(), hccl.HcclGroupEnd(), theirs.item()

    results = npu_fresh(body, write_rank_table(tmp_path, 2), ranks=2, races="fail")
    assert [each.value for each in results] == [(0, 0, 0, 0, 1, 2), (0, 0, 0, 0, 1, 1)]


@pytest.mark.parametrize(("dtype", "reduction", "status"), [(FLOAT64, SUM, 5), (INT16, PRODUCT, 5), (INT16, SUM, 0)])
def test_a_reduction_that_the_chip_lacks_is_refused(npu_fresh, tmp_path, dtype, reduction, status):
    def body(npu, table):
        data = torch.zeros(4).npu()
        arguments = pointer(data), pointer(data), ctypes.c_uint64(2), dtype, reduction, *ends_of(table, 0)
        return ctypes.CDLL("libhccl.so").HcclAllReduce(*arguments), torch.npu.synchronize()

    assert npu_fresh(body, write_rank_table(tmp_path, 1))[0].value[0] == status


def test_one_process_can_hold_every_rank(npu_fresh):
    def body(npu):
        hccl, communicators = ctypes.CDLL("libhccl.so"), (ctypes.c_void_p * 2)()
        data = [torch.full((2,), card + 1.0).to(f"npu:{card}") for card in range(2)]
        assert hccl.HcclCommInitAll(2, (ctypes.c_int32 * 2)(0, 1), communicators) == 0

        def reduce_on(card, each):
            torch.npu.set_device(card)
            ends = map(ctypes.c_void_p, (communicators[card], torch.npu.current_stream().npu_stream))
            assert hccl.HcclAllReduce(pointer(each), pointer(each), ctypes.c_uint64(2), FLOAT32, SUM, *ends) == 0
            return each.tolist()

        # A rank's first collective returns only when the others have issued theirs, so each needs a thread.
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(reduce_on, range(2), data))

    assert npu_fresh(body, cards=2)[0].value == [[3, 3], [3, 3]]
