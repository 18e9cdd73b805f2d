"""Long attention with no mask, bias, sink or dropout, through PyTorch's own kernel for the CPU.

That kernel multiplies in the inputs' type, as a card does. On some processors this is four times as fast as our tiles
in float32. The shapes are those of tiles.py, which takes every other call.
"""

import torch
from torch import Tensor

from . import tiles
from .tiles import Scoring, Statistics


def attend_for_inference(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, out: Tensor) -> Statistics:
    """Only `largest + log(total)` of the statistics is a card's, which is all that inference gives out."""
    if not _is_long_and_plain(query, key, value, scoring):
        return tiles.attend(query, key, value, scoring, out)
    log_sums, group = torch.empty(*query.shape[:2], 1), len(query) // len(key)

    def attend_with(kv_heads: slice) -> None:
        for head in range(kv_heads.start * group, kv_heads.stop * group):
            inputs = _of_one_head(query[head], key[head // group], value[head // group])
            result, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *inputs, is_causal=scoring.window.ahead == 0, scale=scoring.scale
            )
            out[head], log_sums[head, :, 0] = result[0, 0], log_sum[0, 0]

    tiles.for_all_heads(attend_with, query, key)
    return Statistics(log_sums, torch.ones_like(log_sums))


def attend_backward(
    inputs: list[Tensor], result: Tensor, grad: Tensor, saved: Statistics, scoring: Scoring, grads: list[Tensor]
) -> Tensor:
    """This has the contract of `tiles.attend_backward`."""
    query, key, value = inputs
    if not _is_long_and_plain(query, key, value, scoring):
        return tiles.attend_backward(inputs, result, grad, saved, scoring, grads)
    log_sums, group = (saved.largest + saved.total.log())[..., 0], len(query) // len(key)

    def differentiate(kv_heads: slice) -> None:
        for kv_head in range(kv_heads.start, kv_heads.stop):
            sums = torch.zeros(2, *key.shape[1:])
            for head in range(kv_head * group, (kv_head + 1) * group):
                given = _of_one_head(
                    grad[head], query[head], key[kv_head], value[kv_head], result[head], log_sums[head]
                )
                query_grad, *others = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *given, 0.0, scoring.window.ahead == 0, scale=scoring.scale
                )
                grads[0][head] = query_grad[0, 0]
                sums += torch.cat(others)[:, 0]
            grads[1][kv_head], grads[2][kv_head] = sums

    tiles.for_all_heads(differentiate, query, key)
    return torch.zeros(len(query))


def _is_long_and_plain(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> bool:
    (heads, rows, size), columns, window = query.shape, key.shape[1], scoring.window
    return (
        heads * rows * columns >= tiles.SCORES_WORTH_THREADS
        and all(part is None for part in (scoring.hidden, scoring.bias, scoring.dropout, scoring.sink))
        and window.behind >= rows
        and (window.ahead == 0 or window.ahead >= columns)
        and query.dtype == key.dtype == value.dtype
        and value.shape[2] == size
    )


def _of_one_head(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous()[None, None] for tensor in tensors]
