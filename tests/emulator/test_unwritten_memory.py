"""Bytes that nothing wrote are a finding where they decide a result, an index or a length, and nowhere else."""

import ctypes
import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npu_cts.emulator.triton.imports import has_triton_ascend

TYPES = "float32 float16 bfloat16 float64 int8 uint8 int16 int32 int64 bool complex64".split()
LIVE, PADDED = 5, 8


def padded(width=16, dtype=torch.float32):
    buffer = torch.empty(PADDED, width, dtype=dtype, device="npu")  # made
    buffer[:LIVE] = 1
    return buffer


def ones(*shape):
    return torch.ones(shape, device="npu")


def test_every_type_is_followed(found_in):
    def body(npu, dtype, rows):
        is_zero = padded(dtype=getattr(torch, dtype))[:rows] == 0  # used
        is_zero.sum().item()  # read

    found = {dtype: [found_in(body, dtype, rows) for rows in (LIVE, PADDED)] for dtype in TYPES}
    assert found == {dtype: [[], ["unwritten used read made"]] for dtype in TYPES}


def test_a_large_block_and_a_recycled_one_are_followed_though_they_hold_plausible_numbers(found_in):
    def body(npu, size):
        ones(size).sum().item()
        buffer = torch.empty(size, device="npu")  # made
        buffer[:-1] = 2
        total = buffer.amax()  # used
        assert total.item() == 2  # read

    assert [found_in(body, size) for size in (2, 1 << 20)] == [["unwritten used read made"]] * 2


def route_to_experts():
    """The padded rows choose experts too, and so move the live rows about."""
    tokens = padded()
    order = (tokens @ torch.randn(16, 4).npu()).argmax(1).float().argsort(stable=True)
    return (tokens[order] * 2)[order.float().argsort()][:LIVE]


def fill_rows_by_index():
    cache, rows = torch.empty(PADDED, 16, device="npu"), torch.tensor([6, 1]).npu()
    return cache.index_copy_(0, rows, ones(2, 16))[rows] * 2


HARMLESS = {
    "rows that are dropped": lambda: (padded() @ ones(16, 4)).softmax(1)[:LIVE].sum(),
    "a copy": lambda: padded().clone(),
    "a copy in another type and order": lambda: padded().t().contiguous().half(),
    "a concatenation": lambda: torch.cat([padded(), ones(1, 16)]),
    "a gather": lambda: padded()[torch.tensor([7, 0]).npu()],
    "a mask": lambda: padded().exp().masked_fill(torch.arange(PADDED).npu()[:, None] >= LIVE, 0).sum(),
    "an integer times zero": lambda: (padded(dtype=torch.int32) * 0).sum(),
    "an addend with no weight": lambda: torch.baddbmm(padded()[None], ones(1, PADDED, 2), ones(1, 2, 16), beta=0),
    "an output argument": lambda: torch.add(ones(PADDED, 16), 1, out=padded()).sum(),
    "random numbers": lambda: padded().normal_().sum() + padded().bernoulli_(ones(PADDED, 16) / 2).sum(),
    "columns filled in turn": lambda: sum(column.fill_(1) for column in padded(2).unbind(1)),
    "a cache filled by index": fill_rows_by_index,
    "routing": route_to_experts,
    "an index that is dropped": lambda: ones(4, 4)[padded(1, torch.int64).clamp(0, 3)][:LIVE] * 2,
}


def test_copying_padding_or_computing_on_it_and_dropping_it_is_no_finding(found_in):
    found = {name: found_in(lambda npu, name: HARMLESS[name]().cpu(), name) for name in HARMLESS}
    assert found == {name: [] for name in HARMLESS}


def test_an_index_or_a_length_is_a_finding_though_no_result_is_read(found_in):
    def index(npu):
        table = ones(4, 4)
        padded(1, torch.int64).zero_()  # The next such block holds valid indices.
        table.index_select(0, padded(1, torch.int64)[:, 0])  # index

    def length(npu):
        padded().nonzero()  # length

    assert [found_in(body) for body in (index, length)] == [["unwritten index made"], ["unwritten length made"]]


def test_a_result_that_only_unequal_bytes_would_change_is_a_finding(found_in):
    def body(npu, rows):
        positions = padded().argmax(1)  # used
        positions[:rows].sum().item()  # read

    assert [found_in(body, rows) for rows in (LIVE, PADDED)] == [[], ["unwritten used read made"]]


@pytest.mark.skipif(not has_triton_ascend(), reason="needs triton-ascend")
def test_it_is_followed_through_triton_kernels_whose_trials_leave_no_trace(found_in):
    def body(npu):
        kernels = importlib.import_module(f"{__package__}.triton_kernels")
        buffer, marks = padded(), torch.zeros(1, device="npu")
        kernels.double_in_place[(1,)](buffer, PADDED * 16)  # used
        assert buffer[:LIVE].sum().item() == 2 * LIVE * 16
        buffer.sum().item()  # read

        padded().zero_()  # The next such block holds zeros, so only a trial's run writes the mark.
        kernels.mark_if_large[(1,)](padded()[-1], marks)
        assert marks.item() == 0

        padded(1, torch.int32).zero_()
        kernels.count_up_to[(1,)](padded(1, torch.int32)[-1], marks.int())  # length

    assert found_in(body) == ["unwritten length made", "unwritten used read made"]


def test_it_is_followed_through_a_conditional_branch(found_in):
    def body(npu, rows):
        conditions = importlib.import_module("torch_npu.npu._npugraph_conditional_nodes")
        buffer, graph, is_taken = padded(), torch.npu.NPUGraph(), torch.tensor(True).npu()
        with torch.npu.graph(graph), conditions.NPUGraphCaptureControlFlowOpDispatchMode():
            result = torch.cond(is_taken, lambda x: x * 2, lambda x: x * 3, (buffer,))
        graph.replay()
        assert result[:LIVE].sum().item() == 2 * LIVE * 16
        result[:rows].sum().item()  # read

    harmless, (found,) = (found_in(body, rows) for rows in (LIVE, PADDED))
    assert (harmless, found.split()[0], found.split()[-2:]) == ([], "unwritten", ["read", "made"])


def test_padding_that_the_host_may_yet_drop_is_a_warning(found_in):
    def body(npu):
        doubled = padded() * 2  # used
        doubled.to("cpu", non_blocking=True)  # read

    assert found_in(body) == ["warning used read made"]


def test_each_replay_makes_its_temporaries_anew(found_in):
    def body(npu, make):
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            buffer = make(PADDED, 16, device="npu")  # made
            buffer[:LIVE] = 1
            largest = buffer.amax()  # used
            buffer.zero_()
            del buffer
        graph.replay()
        graph.replay()
        assert largest.item() == 1  # read

    assert [found_in(body, make) for make in (torch.zeros, torch.empty)] == [[], ["unwritten used read made"]]


def test_it_is_followed_through_a_collective_whose_result_stays_the_same(found_in):
    def body(npu, rows):
        npu.new_group()
        buffer = padded() if npu.rank else ones(PADDED, 16)
        torch.distributed.all_reduce(buffer)  # used
        assert buffer[:LIVE].sum().item() == 2 * LIVE * 16
        if npu.rank == 0:
            buffer[:rows].sum().item()  # read

    assert [found_in(body, rows, ranks=2) for rows in (LIVE, PADDED)] == [[], ["unwritten used read made"]]


@pytest.mark.parametrize("schedule", ["awaited-first", "others-first"])
def test_a_reader_that_overtakes_its_writer_has_only_its_race(found_in, schedule):
    def body(npu):
        doubled = ones(8) * 2  # first
        with torch.npu.stream(torch.npu.Stream()):
            total = doubled.sum()  # second
            total.item()

    assert found_in(body, schedule=schedule) == ["race first second"]


@pytest.mark.parametrize("recycled", [[(4,)], [(1,), (1,), (512,)]])
def test_a_copy_from_another_card_writes_a_recycled_block(npu_fresh, recycled):
    def body(npu):
        total, source = ones(256), torch.ones(256, device="npu:1")
        temporaries = [ones(*shape) for shape in recycled]
        total.add_(temporaries[0][0])
        del temporaries
        return total.add_(source.to("npu:0")).sum().item()

    assert npu_fresh(body, cards=2, races="fail")[0].value == 3 * 256


def test_threads_whose_operators_are_prepared_in_the_queue_write_their_own_blocks(npu_fresh):
    def work(number):
        torch.npu.set_device(0)
        with torch.npu.stream(torch.npu.Stream()):
            return sum(torch.full([4], number, device="npu") + 1 for _ in range(5))[-1].item()

    def body(npu):
        return {tuple(ThreadPoolExecutor(3).map(work, range(3))) for _ in range(150)}

    assert npu_fresh(body, env={"TASK_QUEUE_ENABLE": "2"}, races="fail")[0].value == {(5, 10, 15)}


def test_an_abort_excuses_what_its_tasks_would_have_written_and_no_later_tensor(found_in):
    def body(npu):
        dropped = torch.empty(8, device="npu")
        dropped[:4].fill_(1).sum().item()
        dropped[4:].fill_(1)
        _ = npu.current_stream().npu_stream  # This empties torch_npu's task queue.
        assert ctypes.CDLL("libascendcl.so").aclrtDeviceTaskAbort(0, 0) == 0
        dropped.sum().item()
        torch.empty(8, device="npu").sum().item()  # later

    assert found_in(body) == ["unwritten later later later"]
