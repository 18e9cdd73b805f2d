"""Attention over one sequence, a tile of scores at a time, so that its memory grows only with its inputs.

Queries are (heads, rows, size). Keys and values are (KV heads, columns, size), and a KV head serves a run of heads.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .masks import EVERYTHING, Window

HIDDEN_SCORE = torch.finfo(torch.float32).min
"""A card gives a hidden key this score. It is finite, so a row that sees no key weighs all of them alike."""
_TILE_SCORES = 1 << 20
_LEAST_TILE_ROWS = 128
"""Products with fewer rows, over all of a tile's heads, run much slower."""
SCORES_WORTH_THREADS = 1 << 26
_MOST_THREADS = 8


class Tile(NamedTuple):
    """The part of a sequence's scores that is computed at once. It can index a tensor of the scores' shape."""

    heads: slice
    rows: slice
    columns: slice


@dataclass(frozen=True, slots=True)
class Scoring:
    """How the products of queries and keys become weights."""

    scale: float
    window: Window = EVERYTHING
    hidden: Callable[[Tile], Tensor] | None = None
    """Tells which keys a mask hides, besides those outside the window."""
    bias: Callable[[Tile], Tensor] | None = None
    """Gives what is added to the scaled products."""
    dropout: Callable[[Tile], Tensor] | None = None
    """Gives the factor of each weight after the softmax."""
    sink: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""
    zeroes_blind_rows: bool = False
    """Whether a row that sees no key gives zeros. A card turns this on by itself if the window leaves such a row."""


class Statistics(NamedTuple):
    """Each row's largest score, and its sum of weights before they are normalised. Both are (heads, rows, 1)."""

    largest: Tensor
    total: Tensor


ZEROED_TOTAL = torch.finfo(torch.float32).max
"""A card saves this as the sum of a row that it has zeroed, so that the row's weights vanish in the backward pass."""


def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, out: Tensor) -> Statistics:
    """Write the result to `out`, which is (heads, rows, value size)."""
    (heads, rows, _), columns = query.shape, key.shape[1]
    saved = Statistics(torch.empty(heads, rows, 1), torch.empty(heads, rows, 1))
    zeroes = scoring.zeroes_blind_rows or not columns or scoring.window.leaves_blind_rows(rows, columns)

    def attend_with(kv_heads: slice, tiles: Iterator[Tile]) -> None:
        keys, values = key[kv_heads].float(), value[kv_heads].float()
        for tile in tiles:
            scores = _scores(query[tile[:2]].float(), keys, tile, scoring)
            largest = scores.amax(-1, True) if scores.numel() else torch.full((*scores.shape[:2], 1), HIDDEN_SCORE)
            if scoring.sink is not None:
                largest = largest.maximum(scoring.sink[tile.heads, None, None])
            weights = scores.sub_(largest).exp_()
            total = weights.sum(-1, True)
            if scoring.sink is not None:
                total += (scoring.sink[tile.heads, None, None] - largest).exp()
            if scoring.dropout:
                weights *= scoring.dropout(tile)
            result = _product(weights, values[:, tile.columns]).div_(total)
            if zeroes:
                is_blind = largest == HIDDEN_SCORE
                result.masked_fill_(is_blind, 0)
                total.masked_fill_(is_blind, ZEROED_TOTAL)
            out[tile[:2]], saved.largest[tile[:2]], saved.total[tile[:2]] = result, largest, total

    _for_all_tiles(attend_with, query, key, scoring.window)
    return saved


def attend_backward(
    inputs: list[Tensor], result: Tensor, grad: Tensor, saved: Statistics, scoring: Scoring, grads: list[Tensor]
) -> Tensor:
    """Write the gradients of query, key and value to `grads`, and return that of the sinks.

    Like a card, this trusts the saved statistics and result. Ring attention passes those of all keys with some keys.
    """
    query, key, value = inputs
    sink_grad = torch.zeros(len(query))

    def differentiate(kv_heads: slice, tiles: Iterator[Tile]) -> None:
        keys, values = key[kv_heads].float(), value[kv_heads].float()
        key_grad, value_grad = torch.zeros(keys.shape), torch.zeros(values.shape)
        for tile in tiles:
            queries, out_grad, largest, total = (tensor[tile[:2]].float() for tensor in (query, grad, *saved))
            weights = _scores(queries, keys, tile, scoring).sub_(largest).exp_().div_(total)
            weight_grad, kept = _product(out_grad, values[:, tile.columns].mT), weights
            if scoring.dropout:
                factors = scoring.dropout(tile)
                weight_grad, kept = weight_grad * factors, weights * factors
            mean_grad = (out_grad * result[tile[:2]]).sum(-1, True)
            score_grad = weight_grad.sub_(mean_grad).mul_(weights)
            grads[0][tile[:2]] = _product(score_grad, keys[:, tile.columns]).mul_(scoring.scale)
            key_grad[:, tile.columns] += _stacked(score_grad, len(keys)).mT @ _stacked(queries, len(keys))
            value_grad[:, tile.columns] += _stacked(kept, len(keys)).mT @ _stacked(out_grad, len(keys))
            if scoring.sink is not None:
                sink_weights = (scoring.sink[tile.heads, None, None] - largest).exp() / total
                sink_grad[tile.heads] -= (sink_weights * mean_grad).sum((1, 2))
        grads[1][kv_heads], grads[2][kv_heads] = key_grad.mul_(scoring.scale), value_grad

    _for_all_tiles(differentiate, query, key, scoring.window)
    return sink_grad


def _for_all_tiles(work: Callable[[slice, Iterator[Tile]], None], query: Tensor, key: Tensor, window: Window) -> None:
    """Call `work` for each run of KV heads, with its tiles. The tiles follow from the shapes, and not from the host."""
    (heads, rows, _), (kv_heads, columns, _) = query.shape, key.shape
    group = heads // kv_heads
    tile_rows = max(_TILE_SCORES // max(1, group * columns), -(-_LEAST_TILE_ROWS // group))

    def work_on(its_kv_heads: slice) -> None:
        bands = (slice(start, min(start + tile_rows, rows)) for start in range(0, rows, tile_rows))
        its_heads = slice(its_kv_heads.start * group, its_kv_heads.stop * group)
        work(its_kv_heads, (Tile(its_heads, band, window.columns_for(band, columns)) for band in bands))

    for_all_heads(work_on, query, key)


def for_all_heads(work: Callable[[slice], None], query: Tensor, key: Tensor) -> None:
    """Call `work` for each run of KV heads, on several threads if there is enough to do."""
    (heads, rows, _), (kv_heads, columns, _) = query.shape, key.shape
    run = max(1, _TILE_SCORES // max(1, heads // kv_heads * rows * columns))
    runs = [slice(first, min(first + run, kv_heads)) for first in range(0, kv_heads, run)]
    if heads * rows * columns < SCORES_WORTH_THREADS:
        for its_kv_heads in runs:
            work(its_kv_heads)
        return
    # The results were made in the caller's mode, and a new thread does not inherit it.
    in_same_mode = torch.inference_mode(torch.is_inference_mode_enabled())(work)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        list(pool.map(in_same_mode, runs))


def _scores(queries: Tensor, keys: Tensor, tile: Tile, scoring: Scoring) -> Tensor:
    scores = _product(queries * scoring.scale, keys[:, tile.columns].mT)
    if scoring.bias:
        scores += scoring.bias(tile)
    if scoring.hidden:
        scores.masked_fill_(scoring.hidden(tile), HIDDEN_SCORE)
    for columns, is_outside in scoring.window.edges(tile.rows, tile.columns):
        scores[..., columns].masked_fill_(is_outside, HIDDEN_SCORE)
    return scores


def _stacked(by_head: Tensor, kv_heads: int) -> Tensor:
    """Put the rows of the heads that share a KV head one under another."""
    heads, rows, size = by_head.shape
    return by_head.reshape(kv_heads, heads // kv_heads * rows, size)


def _product(by_head: Tensor, by_kv_head: Tensor) -> Tensor:
    return _stacked(by_head, len(by_kv_head)).bmm(by_kv_head).view(*by_head.shape[:2], by_kv_head.shape[2])
