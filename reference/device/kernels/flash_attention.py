"""FlashAttentionScore, as far as scaled_dot_product_attention uses it."""

from typing import Any

import torch
from torch import Tensor

from ..errors import Code, require
from .attention import UNLIMITED_TOKENS, Sparse

_STATISTIC_COPIES = 8


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None,
    scale: float,
    keep: float,
    pre_tokens: int,
    next_tokens: int,
    layout: str,
    sparse_mode: int,
    **others: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's largest score, the sum of its weights, and the result. A row that may see nothing gives zeros."""
    causal = sparse_mode == Sparse.CAUSAL_FROM_START
    unmodelled = {
        "dropout": keep != 1,
        f"layout {layout}": layout != "BNSD",
        f"sparse mode {sparse_mode}": not causal and sparse_mode != Sparse.DEFAULT,
        "a window": not causal and mask is not None and min(pre_tokens, next_tokens) < UNLIMITED_TOKENS,
        **{name: given is not None and len(given) > 0 for name, given in others.items()},
    }
    used = [name for name, is_used in unmodelled.items() if is_used]
    require(not used, f"flash attention with {', '.join(used)} is not emulated", Code.NOT_MODELLED)

    key, value = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.mT * scale
    if mask is not None:
        excluded = torch.ones(scores.shape[-2:]).triu(1) if causal else mask
        scores = scores.masked_fill(excluded.bool(), -torch.inf)
    largest = scores.detach().amax(-1, keepdim=True).clamp_min(torch.finfo(scores.dtype).min)
    weights = (scores - largest).exp()
    total = weights.sum(-1, keepdim=True)
    statistics = (*total.shape[:-1], _STATISTIC_COPIES)
    return largest.expand(statistics), total.expand(statistics), weights @ value / total.clamp_min(1)


def flash_attention_backward(query: Tensor, key: Tensor, value: Tensor, grad: Tensor, **options: Any) -> Any:
    inputs = [each.detach().float().requires_grad_() for each in (query, key, value)]
    with torch.enable_grad():
        return torch.autograd.grad(flash_attention(*inputs, **options)[-1], inputs, grad.float())
