"""The fused attention operator, with the argument rules of op-plugin's API documentation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from ..errors import Code, require
from ..memory import TensorView
from ..tasks import Kernel
from . import kernels

NAME = "FusedInferAttentionScore"
UNLIMITED_TOKENS = (1 << 31) - 1
_LAYOUTS = ("BSH", "BSND", "BNSD", "TND")
_MAX_HEADS_PER_KV_HEAD = 64
_MAX_HEAD_SIZE = 512
_HEAD_SIZE_STEP = 16
_CAUSAL_MASK_SIDE = 2048


class Sparse(IntEnum):
    DEFAULT = 0
    FULL_MASK = 1
    CAUSAL_FROM_START = 2
    CAUSAL_FROM_END = 3


@dataclass(frozen=True, kw_only=True)
class Options:
    query_lengths: Sequence[int] | None = None
    kv_lengths: Sequence[int] | None = None
    heads: int = 1
    kv_heads: int = 0
    """0 means as many as `heads`."""
    scale: float = 1.0
    layout: str = "BSH"
    mask: TensorView | None = None
    """Nonzero excludes."""
    sparse_mode: int = 0
    pre_tokens: int = UNLIMITED_TOKENS
    next_tokens: int = UNLIMITED_TOKENS
    block_table: TensorView | None = None
    block_size: int = 0


@dataclass(frozen=True)
class _Sequence:
    """Where the valid tokens of one batch lie. In TND all are in batch 0."""

    batch: int
    tokens: slice

    @property
    def length(self) -> int:
        return int(self.tokens.stop - self.tokens.start)


def attention(query: TensorView, key: TensorView, value: TensorView, output: TensorView, options: Options) -> Kernel:
    """softmax(scale * Q K^T) V over the valid tokens of each batch. Rows that the docs leave undefined get NaN."""
    layout, heads, kv_heads = options.layout, options.heads, options.kv_heads or options.heads
    require(layout in _LAYOUTS, f"{NAME}: layout {layout} is not modelled", Code.NOT_MODELLED)
    _check(heads > 0 and kv_heads > 0 and heads % kv_heads == 0, "the KV heads must divide the query heads")
    _check(heads // kv_heads <= _MAX_HEADS_PER_KV_HEAD, "too many query heads for each KV head")
    _check(query.dtype in (torch.float16, torch.bfloat16), f"{query.dtype} is not float16 or bfloat16")
    _check(query.dtype == key.dtype == value.dtype, "query, key and value differ in type")
    _check(key.shape == value.shape, "key and value differ in shape")
    _check(output.shape == query.shape, "the output and the query differ in shape")
    kv_layout = layout if options.block_table is None else _cache_layout(key, layout)
    batch, rows, size = _sizes(query, layout, heads)
    kv_batch, kv_rows, kv_size = _sizes(key, kv_layout, kv_heads)
    _check(size == kv_size, "query and key differ in head size")
    _check(size <= _MAX_HEAD_SIZE, f"head size {size} is above {_MAX_HEAD_SIZE}")
    # A single query row makes this a decode step, which ignores query lengths and the sparse mode.
    decoding = rows == 1 and layout != "TND"
    _check(decoding or size % _HEAD_SIZE_STEP == 0, f"head size {size} is no multiple of {_HEAD_SIZE_STEP}")
    queries = _sequences(None if decoding else options.query_lengths, layout, batch, rows, "query")
    if options.block_table is None:
        keys = _sequences(options.kv_lengths, layout, kv_batch, kv_rows, "KV")
    else:
        kv_rows = _paged_capacity(options.block_table, options, len(queries), block_size=kv_rows)
        keys = _sequences(options.kv_lengths, "BSND", len(queries), kv_rows, "KV")
    _check(len(keys) == len(queries), "query and key differ in batch")
    sparse = _sparse_mode(options, decoding, len(queries), rows, max(each.length for each in keys))

    def compute(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, table: torch.Tensor | None
    ) -> torch.Tensor:
        result = torch.full_like(q, torch.nan, memory_format=torch.contiguous_format)
        out, q = (_as_bnsd(each, layout, heads) for each in (result, q))
        k, v = (_as_bnsd(each, kv_layout, kv_heads) for each in (k, v))
        for index, (asking, asked) in enumerate(zip(queries, keys, strict=True)):
            its_k, its_v = (_tokens(each, asked, table).repeat_interleave(heads // kv_heads, 0) for each in (k, v))
            scores = _tokens(q, asking, None) @ its_k.mT * options.scale
            if mask is not None:
                scores.masked_fill_(_excluded(mask, sparse, index, asking.length, asked.length), -torch.inf)
            out[asking.batch, :, asking.tokens] = scores.softmax(-1) @ its_v
        return result

    return kernels.operator(NAME, compute, (query, key, value, options.mask, options.block_table), {}, [output])


def _check(condition: object, reason: str) -> None:
    require(condition, f"{NAME}: {reason}", Code.OPERATOR_ARGUMENT)


def _sizes(view: TensorView, layout: str, heads: int) -> tuple[int, int, int]:
    """Batch, sequence length and head size."""
    _check(len(view.shape) == len(layout), f"shape {view.shape} does not fit layout {layout}")
    axes = dict(zip(layout.replace("T", "S"), view.shape, strict=True))
    fits = axes["H"] % heads == 0 if layout == "BSH" else axes["N"] == heads
    _check(fits, f"shape {view.shape} does not hold {heads} heads")
    return axes.get("B", 1), axes["S"], axes["H"] // heads if layout == "BSH" else axes["D"]


def _sequences(given: Sequence[int] | None, layout: str, batch: int, limit: int, what: str) -> list[_Sequence]:
    if layout == "TND":
        totals = [0, *(given or ())]
        _check(given, f"TND needs {what} lengths")
        rising = totals == sorted(totals) and totals[-1] <= limit
        _check(rising, f"{what} lengths {totals[1:]} are not running totals up to {limit}")
        return [_Sequence(0, slice(*ends)) for ends in itertools.pairwise(totals)]
    given = given or [limit]
    _check(len(given) == 1 or len(given) >= batch, f"{len(given)} {what} lengths for a batch of {batch}")
    lengths = list(given) * batch if len(given) == 1 else list(given[:batch])
    _check(all(0 <= length <= limit for length in lengths), f"{what} lengths {lengths} are not in 0..{limit}")
    return [_Sequence(index, slice(0, length)) for index, length in enumerate(lengths)]


def _cache_layout(cache: TensorView, layout: str) -> str:
    """A paged cache is laid out as a batch of blocks."""
    if len(cache.shape) == len("BSH"):
        return "BSH"
    _check(layout in ("BNSD", "TND"), f"with layout {layout} a paged cache must be (blocks, block size, H)")
    return "BNSD"


def _paged_capacity(table: TensorView, options: Options, batch: int, block_size: int) -> int:
    _check(options.kv_lengths, "a paged cache needs KV lengths")
    _check(options.block_size == block_size, f"block_size is {options.block_size}, and the cache's is {block_size}")
    _check(block_size % _HEAD_SIZE_STEP == 0, f"block size {block_size} is no multiple of {_HEAD_SIZE_STEP}")
    _check(table.dtype == torch.int32, "the block table must be int32")
    _check(len(table.shape) == 2 and table.shape[0] == batch, f"the block table must have {batch} rows")
    return table.shape[1] * block_size


def _sparse_mode(options: Options, decoding: bool, batch: int, rows: int, longest_kv: int) -> Sparse:
    mode, mask = 0 if decoding else options.sparse_mode, options.mask
    windowed = mode == Sparse.DEFAULT and mask and min(options.pre_tokens, options.next_tokens) < UNLIMITED_TOKENS
    require(mode in set(Sparse), f"{NAME}: sparse mode {mode} is not modelled", Code.NOT_MODELLED)
    require(not windowed, f"{NAME}: pre_tokens and next_tokens are not modelled", Code.NOT_MODELLED)
    if mask is None:
        _check(mode == Sparse.DEFAULT, f"sparse mode {mode} needs a mask")
        return Sparse.DEFAULT
    _check(mask.dtype in (torch.bool, torch.int8, torch.uint8), f"a mask cannot be {mask.dtype}")
    if mode >= Sparse.CAUSAL_FROM_START:
        square = mask.shape[-2:] == (_CAUSAL_MASK_SIDE,) * 2 and set(mask.shape[:-2]) <= {1}
        _check(square, f"sparse mode {mode} needs a mask of {_CAUSAL_MASK_SIDE} by {_CAUSAL_MASK_SIDE}")
    else:
        modelled = len(mask.shape) == len("BNSD") and options.layout != "TND"
        require(modelled, f"{NAME}: a full mask is modelled only as (B, 1, Sq, Skv), outside TND", Code.NOT_MODELLED)
        fits = mask.shape[:2] in ((1, 1), (batch, 1)) and mask.shape[2] >= rows and mask.shape[3] >= longest_kv
        _check(fits, f"a mask of shape {mask.shape} does not cover the scores")
    return Sparse(mode)


def _excluded(mask: torch.Tensor, sparse: Sparse, batch: int, rows: int, columns: int) -> torch.Tensor:
    if sparse < Sparse.CAUSAL_FROM_START:
        return mask[batch % len(mask), 0, :rows, :columns].bool()
    # A card reads the pattern from the mask, so with any other mask its result is undefined.
    corner = mask.reshape(mask.shape[-2:])[:columns, :columns].bool()
    _check(torch.equal(corner, torch.ones_like(corner).triu(1)), "a causal mask must be ones above the diagonal")
    shift = columns - rows if sparse is Sparse.CAUSAL_FROM_END else 0
    return torch.ones(rows, columns, dtype=torch.bool).triu(shift + 1)


def _tokens(tensor: torch.Tensor, sequence: _Sequence, table: torch.Tensor | None) -> torch.Tensor:
    """As (heads, tokens, head size) in float32."""
    if table is None:
        return tensor[sequence.batch, :, sequence.tokens].float()
    blocks = table[sequence.batch, : -(-sequence.length // tensor.shape[2])].long()
    _check(((blocks >= 0) & (blocks < len(tensor))).all(), f"blocks {blocks.tolist()} are not all in the cache")
    return tensor[blocks].transpose(0, 1).flatten(1, 2)[:, sequence.tokens].float()


def _as_bnsd(tensor: torch.Tensor, layout: str, heads: int) -> torch.Tensor:
    if layout == "BSH":
        tensor = tensor.unflatten(-1, (heads, -1))
    elif layout == "TND":
        tensor = tensor.unsqueeze(0)
    return tensor if layout == "BNSD" else tensor.transpose(1, 2)
