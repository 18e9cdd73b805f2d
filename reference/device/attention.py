"""The fused attention operator, with the argument rules of op-plugin's API documentation."""

from collections.abc import Sequence

import torch

from . import kernels
from .errors import Code, require
from .memory import TensorView
from .tasks import Kernel

NAME = "FusedInferAttentionScore"
_LAYOUT_RANKS = {"BSH": 3, "BSND": 4, "BNSD": 4}
_MAX_HEADS_PER_KV_HEAD = 64
_MAX_HEAD_SIZE = 512
_HEAD_SIZE_STEP = 16


def attention(
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    *,
    query_lengths: Sequence[int] | None,
    kv_lengths: Sequence[int] | None,
    heads: int,
    kv_heads: int,
    scale: float,
    layout: str,
) -> Kernel:
    """softmax(scale * Q K^T) V over the valid prefix of each batch. Other rows of the output get NaN."""
    require(layout in _LAYOUT_RANKS, f"{NAME}: layout {layout} is not modelled", Code.NOT_MODELLED)
    kv_heads = kv_heads or heads
    _check(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, "the KV heads must divide the query heads")
    _check(heads // kv_heads <= _MAX_HEADS_PER_KV_HEAD, "too many query heads for each KV head")
    _check(query.dtype in (torch.float16, torch.bfloat16), f"{query.dtype} is not float16 or bfloat16")
    _check(query.dtype == key.dtype == value.dtype, "query, key and value differ in type")
    _check(key.shape == value.shape, "key and value differ in shape")
    _check(output.shape == query.shape, "the output and the query differ in shape")
    batch, rows, size = _sizes(query, layout, heads)
    kv_batch, kv_rows, kv_size = _sizes(key, layout, kv_heads)
    _check((batch, size) == (kv_batch, kv_size), "query and key differ in batch or head size")
    _check(size <= _MAX_HEAD_SIZE, f"head size {size} is above {_MAX_HEAD_SIZE}")
    _check(rows == 1 or size % _HEAD_SIZE_STEP == 0, f"head size {size} is no multiple of {_HEAD_SIZE_STEP}")
    # A single query row makes this a decode step, which ignores query lengths.
    valid_rows = _lengths(None if rows == 1 else query_lengths, batch, rows, "query")
    valid_kv_rows = _lengths(kv_lengths, batch, kv_rows, "KV")

    def compute(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        result = torch.full_like(q, torch.nan, memory_format=torch.contiguous_format)
        out, q = (_as_bnsd(each, layout, heads) for each in (result, q))
        k, v = (_as_bnsd(each, layout, kv_heads).repeat_interleave(heads // kv_heads, 1) for each in (k, v))
        for index, (length, kv_length) in enumerate(zip(valid_rows, valid_kv_rows, strict=True)):
            scores = q[index, :, :length].float() @ k[index, :, :kv_length].float().mT
            out[index, :, :length] = (scores * scale).softmax(-1) @ v[index, :, :kv_length].float()
        return result

    return kernels.operator(NAME, compute, (query, key, value), {}, [output])


def _check(condition: bool, reason: str) -> None:
    require(condition, f"{NAME}: {reason}", Code.OPERATOR_ARGUMENT)


def _sizes(view: TensorView, layout: str, heads: int) -> tuple[int, int, int]:
    """Batch, sequence length and head size."""
    _check(len(view.shape) == _LAYOUT_RANKS[layout], f"shape {view.shape} does not fit layout {layout}")
    axes = dict(zip(layout, view.shape, strict=True))
    fits = axes["H"] % heads == 0 if layout == "BSH" else axes["N"] == heads
    _check(fits, f"shape {view.shape} does not hold {heads} heads")
    return axes["B"], axes["S"], axes["H"] // heads if layout == "BSH" else axes["D"]


def _lengths(given: Sequence[int] | None, batch: int, limit: int, what: str) -> list[int]:
    if not given:
        return [limit] * batch
    _check(len(given) == 1 or len(given) >= batch, f"{len(given)} {what} lengths for a batch of {batch}")
    lengths = list(given) * batch if len(given) == 1 else list(given[:batch])
    _check(all(0 <= length <= limit for length in lengths), f"{what} lengths {lengths} are not in 0..{limit}")
    return lengths


def _as_bnsd(tensor: torch.Tensor, layout: str, heads: int) -> torch.Tensor:
    if layout == "BSH":
        tensor = tensor.unflatten(-1, (heads, -1))
    return tensor if layout == "BNSD" else tensor.transpose(1, 2)
