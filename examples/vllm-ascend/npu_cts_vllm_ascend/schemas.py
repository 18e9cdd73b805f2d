"""Defines the operators, as the compiled extension would, with the shapes of their results."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

if not hasattr(ctypes.CDLL("libascendcl.so"), "npu_cts_emulated_cann"):
    raise ImportError("npu-cts-vllm-ascend has kernels only for the emulator: uninstall it to use a card")

_COUNTS_AS_PAIRS = 2


def _defines(name: str, schema: str) -> Callable[[Any], Any]:
    torch.library.define(f"_C_ascend::{name}", " ".join(schema.split()))
    return torch.library.register_fake(f"_C_ascend::{name}")


@_defines(
    "npu_add_rms_norm_bias",
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-6) -> (Tensor, Tensor, Tensor)",
)
def _(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6) -> tuple[Tensor, ...]:
    one_for_each_row = *x1.shape[: -gamma.dim()], *[1] * gamma.dim()
    return x1.new_empty(x1.shape), x1.new_empty(one_for_each_row, dtype=torch.float32), x1.new_empty(x1.shape)


@_defines(
    "moe_gating_top_k",
    """(Tensor x, int k, int k_group, int group_count, int group_select_mode, int renorm, int norm_type, bool out_flag,
    float routed_scaling_factor, float eps, Tensor? bias_opt=None) -> (Tensor, Tensor, Tensor)""",
)
def _(x: Tensor, k: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    chosen = x.shape[0], k
    return x.new_empty(chosen), x.new_empty(chosen, dtype=torch.int32), x.new_empty(x.shape, dtype=torch.float32)


@_defines(
    "npu_moe_init_routing_custom",
    """(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, int active_num=-1,
    int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0,
    bool expert_tokens_num_flag=False, int quant_mode=0, int[2] active_expert_range=[], int row_idx_type=0)
    -> (Tensor, Tensor, Tensor, Tensor)""",
)
def _(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    active_expert_range: Sequence[int] = (),
    **others: Any,
) -> tuple[Tensor, ...]:
    copies, (first, end) = expert_idx.numel(), active_expert_range or (0, expert_num)
    rows = min(copies, active_num) if active_num > 0 else copies
    counts = (expert_num, 2) if expert_tokens_num_type == _COUNTS_AS_PAIRS else (end - first,)
    return (
        x.new_empty(rows, x.shape[1]),
        expert_idx.new_empty(copies),
        x.new_empty(counts, dtype=torch.int64),
        x.new_empty(rows, dtype=torch.float32),
    )


# vLLM-Ascend registers the shapes of these when it starts, so they must be defined. They have no kernel here.
for name, schema in {
    "get_masked_input_and_mask": "(Tensor input, int a, int b, int c, int d, int e) -> (Tensor, Tensor)",
    "bgmv_expand": "(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, int offset, int size) -> Tensor",
    "sgmv_expand": "(Tensor x, Tensor weight, Tensor indices, Tensor lens, Tensor(a!) y, int at, int size) -> Tensor",
}.items():
    torch.library.define(f"_C_ascend::{name}", schema)
