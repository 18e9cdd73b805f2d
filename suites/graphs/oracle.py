"""Attention in float64 on the CPU, head by head. It shares no code with the device model's kernel."""

from npu_cts.fixtures import torch


def attend(query, key, value, scale, visible=None):
    """For one sequence, as (tokens, heads, head size). `visible[i, j]` tells whether row i may see token j."""
    heads, kv_heads = query.shape[1], key.shape[1]
    results = []
    for head in range(heads):
        its = head * kv_heads // heads
        logits = torch.einsum("rd,td->rt", query[:, head].double(), key[:, its].double()) * scale
        weights = torch.exp(logits - logits.max(dim=1, keepdim=True).values)
        weights = weights if visible is None else weights * visible
        results.append(torch.einsum("rt,td->rd", weights, value[:, its].double()) / weights.sum(dim=1, keepdim=True))
    return torch.stack(results, dim=1)


def attention_oracle(query, key, value, query_lengths, kv_lengths, heads, scale):
    """For BSH tensors: the valid rows of every batch, one after another."""
    query, key, value = (each.unflatten(-1, (heads, -1)) for each in (query, key, value))
    batches = [
        attend(query[batch, :rows], key[batch, :tokens], value[batch, :tokens], scale)
        for batch, (rows, tokens) in enumerate(zip(query_lengths, kv_lengths, strict=True))
    ]
    return torch.cat(batches).flatten(1)
