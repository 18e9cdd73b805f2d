"""A program that checks what its Triton kernels do. It has one race, on purpose."""

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(out + places, tl.load(x + places, inside) + tl.load(y + places, inside, other=0), inside)


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    places = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + places, inside, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + places, powers / tl.sum(powers, 0), inside)


@triton.jit
def product(a, b, out, depth, SIDE: tl.constexpr):
    total = tl.zeros((SIDE, SIDE), tl.float32)
    left = tl.make_block_ptr(a, (SIDE, depth), (depth, 1), (0, 0), (SIDE, SIDE), (1, 0))
    right = tl.make_block_ptr(b, (depth, SIDE), (SIDE, 1), (0, 0), (SIDE, SIDE), (1, 0))
    for _ in range(0, depth, SIDE):
        pair = tl.load(left, boundary_check=(1,), padding_option="zero")
        total += tl.dot(pair, tl.load(right, boundary_check=(0,), padding_option="zero"))
        left, right = tl.advance(left, (0, SIDE)), tl.advance(right, (SIDE, 0))
    tl.store(out + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE), total)


@triton.jit
def count_steps(starts, counts, totals):
    """It counts the steps of Collatz's rule, and adds them up by the remainder of the start."""
    value = tl.load(starts + tl.program_id(0))
    start, steps = value, 0
    while value != 1:
        if value % 2 == 0:  # noqa: SIM108 - a branch is what is tested
            value = value // 2
        else:
            value = 3 * value + 1
        steps += 1
    tl.store(counts + tl.program_id(0), steps)
    tl.atomic_add(totals + start % 2, steps)


@triton.jit
def running_quotients(x, out, divisor, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.cumsum(tl.load(x + tl.arange(0, BLOCK)) // divisor, 0))


@triton.jit
def fill_at(table, starts, value):
    tl.store(table + tl.load(starts) + tl.arange(0, 4), value)


@triton.jit
def in_assembly(x):
    tl.store(x, tl.inline_asm_elementwise("mov $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32).npu()


def masks_and_types():
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int64):
        x, y = (torch.randn(2, 100) * 50).to(dtype)
        add[(4,)](x.npu(), y.npu(), out := torch.zeros(101, dtype=dtype).npu(), 100, BLOCK=32)
        assert out.cpu().equal(torch.cat([x + y, x.new_zeros(1)])), dtype


def reductions():
    x = torch.randn(3, 20).half()
    softmax[(3,)](x.npu(), out := torch.empty_like(x).npu(), 20, BLOCK=32)
    torch.testing.assert_close(out.cpu(), x.float().softmax(1).half())


def block_pointers_and_dot():
    a, b = torch.randn(16, 40).half(), torch.randn(40, 16).half()
    product[(1,)](a.npu(), b.npu(), out := torch.empty(16, 16).npu(), 40, SIDE=16)
    torch.testing.assert_close(out.cpu(), a.float() @ b.float())


def loops_branches_and_atomics():
    count_steps[(4,)](ints(1, 6, 7, 8), counts := ints(0, 0, 0, 0), totals := ints(0, 0))
    assert (counts.tolist(), totals.tolist()) == ([0, 8, 16, 3], [11, 16])


def scans_and_division_towards_zero():
    running_quotients[(1,)](ints(7, -7, 9, -1), out := ints(0, 0, 0, 0), 2, BLOCK=4)
    assert out.tolist() == [3, 0, 4, 4]


def a_launch_waits_in_its_stream():
    x, latch = ints(1, 2), torch.npu.ExternalEvent()
    latch.wait()
    add[(1,)](x, x, x, 2, BLOCK=2)
    assert not torch.npu.current_stream().query()
    latch.record(torch.npu.Stream())
    assert x.tolist() == [2, 4]


def a_launch_is_captured():
    x, graph = ints(1, 2), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        add[(1,)](x, x, x, 2, BLOCK=2)
    torch.npu.synchronize()
    assert x.tolist() == [1, 2]
    graph.replay()
    graph.replay()
    assert x.tolist() == [4, 8]


def only_the_bytes_that_are_touched_count():
    table, side, starts = ints(*[0] * 12), torch.npu.Stream(), [ints(each) for each in (0, 4, 7)]
    with torch.npu.stream(side):
        fill_at[(1,)](table, starts[1], 2)
    fill_at[(1,)](table, starts[0], 3)
    fill_at[(1,)](table, starts[2], 4)  # This one overlaps the side stream's.
    torch.npu.synchronize()
    assert table.tolist()[:7] == [3] * 4 + [2] * 3


def a_gap_is_named():
    try:
        in_assembly[(1,)](ints(0))
    except RuntimeError as error:
        assert "in_assembly" in str(error)  # noqa: PT017
        assert "tt.elementwise_inline_asm" in str(error)  # noqa: PT017
    else:
        raise AssertionError("it ran")


for case in (
    masks_and_types,
    reductions,
    block_pointers_and_dot,
    loops_branches_and_atomics,
    scans_and_division_towards_zero,
    a_launch_waits_in_its_stream,
    a_launch_is_captured,
    only_the_bytes_that_are_touched_count,
    a_gap_is_named,
):
    case()
print("every case held")
