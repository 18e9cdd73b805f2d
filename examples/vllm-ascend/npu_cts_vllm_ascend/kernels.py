"""The plugin. Each function gets an operator's arguments as CPU tensors, and returns its results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_cts.operators import library_operator

_UNQUANTISED = -1
_TOTALS, _COUNTS = 0, 1


def _best(scores: Tensor, count: int) -> Tensor:
    """Of equal scores the first wins."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@library_operator("_C_ascend::npu_add_rms_norm_bias")
def add_and_normalise(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    total = x1.float() + x2.float()
    scale = (total.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return total * scale * gamma + (0 if beta is None else beta), scale, total


@library_operator("_C_ascend::moe_gating_top_k")
def choose_experts(
    logits: Tensor,
    count: int,
    kept_groups: int,
    groups: int,
    by_two_best: int,
    renormalises: int,
    by_sigmoid: int,
    gives_scores: bool,
    factor: float,
    eps: float,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    scores = logits.float().sigmoid() if by_sigmoid else logits.float().softmax(-1)
    by_group = (scores if bias is None else scores + bias).unflatten(-1, (groups, -1))
    merits = by_group.topk(2 if by_two_best else 1).values.sum(-1)
    is_dropped = torch.ones_like(merits, dtype=torch.bool).scatter(-1, _best(merits, kept_groups), False)
    experts = _best(by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(-2), count)
    weights = scores.gather(-1, experts)
    if by_sigmoid or renormalises:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return weights * factor, experts, scores if gives_scores else scores * torch.nan


@library_operator("_C_ascend::npu_moe_init_routing_custom")
def sort_by_expert(
    tokens: Tensor,
    experts: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = _TOTALS,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = 0,
    active_expert_range: Sequence[int] = (),
    **others: object,
) -> tuple[Tensor, ...]:
    """Copies for other ranks' experts are dropped. The rows that they leave over are undefined, so they hold NaN."""
    if quant_mode != _UNQUANTISED or expert_tokens_num_type not in (_TOTALS, _COUNTS) or others:
        raise NotImplementedError("only unquantised routing with no padding and a count for each expert is emulated")
    (first, end), chosen = active_expert_range or (0, expert_num), experts.flatten()
    own = ((chosen >= first) & (chosen < end)).nonzero().flatten()
    order = own[chosen[own].argsort(stable=True)]
    rows = tokens.new_full((len(chosen), tokens.shape[1]), torch.nan)
    rows[: len(order)] = tokens[order // experts.shape[1]]
    rows = rows[:active_num] if active_num > 0 else rows
    places = torch.full_like(chosen, -1)
    places[order] = torch.arange(len(order), dtype=places.dtype)
    counts = (chosen[own] - first).bincount(minlength=end - first)
    counts = counts if expert_tokens_num_type == _COUNTS else counts.cumsum(0)
    return rows, places, counts if expert_tokens_num_flag else counts * 0 - 1, torch.full([len(rows)], torch.nan)
