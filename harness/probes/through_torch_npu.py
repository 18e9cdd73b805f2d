"""Probes of HCCL and of attention. They go through torch_npu, which brings the ranks together and builds the calls."""

from collections.abc import Callable
from typing import Any

from ..assertions.gate import gate
from ..support.lazy import torch
from ..targets import cann
from ..targets.runtime import Runtime
from .probe import HELD, RETURNED, held_or_not, probe, waited_or_not

_SECONDS_TO_BUILD_LINKS = 30
_REFUSED = "the collective was refused"
_ROWS, _VALID_ROWS, _HEAD_SIZE = 16, 8, 128


def _ones(npu: Runtime) -> Any:
    return npu.to_device(torch.ones(8, dtype=torch.int32))


def _while_rank_1_is_held(npu: Runtime, exchange: Callable[[Any, Any], None]) -> str:
    """Say whether rank 0's part of an exchange ends while rank 1's is still behind a gate."""
    group, barrier, tensor, side = npu.new_group(), npu.new_group(), _ones(npu), npu.Stream()

    def meet() -> None:
        barrier.all_reduce(token := _ones(npu))
        token.cpu()

    exchange(group, tensor)  # The first one builds the links.
    meet()
    if npu.rank == 1:
        with gate(npu, side):
            with npu.stream(side):
                exchange(group, tensor)
            meet()
        return ""
    with npu.stream(side):
        exchange(group, tensor)
    is_held = cann.stays_true(lambda: not side.query())
    meet()
    return held_or_not(is_held)


@probe("hccl.collective-awaits-all", HELD, "value-wait", ranks=2, uses_torch_npu=True)
def collective_awaits_all(npu: Runtime) -> str:
    return _while_rank_1_is_held(npu, lambda group, tensor: group.all_reduce(tensor))


@probe("hccl.send-awaits-receive", HELD, "value-wait", ranks=2, uses_torch_npu=True)
def send_awaits_receive(npu: Runtime) -> str:
    return _while_rank_1_is_held(
        npu, lambda group, tensor: (group.recv if npu.rank else group.send)(tensor, 1 - npu.rank)
    )


@probe("hccl.first-collective", RETURNED, "value-wait", "coll-stream-id", ranks=2, uses_torch_npu=True)
def first_collective(npu: Runtime) -> str:
    group, tensor = npu.new_group(), _ones(npu)
    its_stream: Any = npu.stream_with_id(group.get_coll_stream_id(npu.device))
    idle = npu.Stream()

    # A gate of torch_npu's would open through the task queue, which this call may block.
    with cann.gate(its_stream.npu_stream, _SECONDS_TO_BUILD_LINKS) as held:
        group.all_reduce(tensor, async_op=True)
        # This returns once the task queue has made the call. A query would hold the GIL, which the gate needs.
        idle.synchronize()
        return waited_or_not(held)


def _outcome_of_all_reduce(npu: Runtime, tensor: Any) -> str:
    try:
        npu.new_group().all_reduce(tensor)
        npu.synchronize()
    except RuntimeError:
        return _REFUSED
    return "the collective ran"


@probe("hccl.one-rank-per-card", _REFUSED, ranks=2, uses_torch_npu=True, disturbs=True)
def one_rank_per_card(npu: Runtime) -> str:
    npu.current_stream()  # The worker returns to the default stream of its own device afterwards.
    npu.set_device(0)
    return _outcome_of_all_reduce(npu, _ones(npu))


@probe("hccl.first-calls-compared", _REFUSED, ranks=2, uses_torch_npu=True, disturbs=True)
def first_calls_compared(npu: Runtime) -> str:
    return _outcome_of_all_reduce(npu, _ones(npu).to(torch.float32 if npu.rank else torch.int32))


@probe("aclnn.attention-padding", "zeros", "fused-attention", uses_torch_npu=True)
def attention_padding(npu: Runtime) -> str:
    ones = npu.to_device(torch.ones(1, _ROWS, _HEAD_SIZE, dtype=torch.float16))
    # These go back to the allocator, so that an output which the kernel leaves alone does not hold zeros by chance.
    [ones * 7 for _ in range(4)]
    lengths = {"actual_seq_lengths": [_VALID_ROWS], "actual_seq_lengths_kv": [_ROWS]}
    output, _ = npu.npu_fused_infer_attention_score(ones, ones, ones, num_heads=1, **lengths)
    padding = output.cpu()[0, _VALID_ROWS:]
    return f"values such as {padding[padding != 0][0].item()}" if padding.any() else "zeros"
