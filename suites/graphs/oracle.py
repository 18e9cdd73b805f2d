"""Attention in float64 on the CPU, head by head. It shares no code with the device model's kernel."""

from npu_cts.fixtures import torch


def attention_oracle(query, key, value, query_lengths, kv_lengths, heads, scale):
    """For BSH tensors: the valid rows of every batch, one after another."""
    size = query.shape[-1] // heads
    batches = []
    for batch, (rows, tokens) in enumerate(zip(query_lengths, kv_lengths, strict=True)):
        columns = []
        for first in range(0, heads * size, size):
            q = query[batch, :rows, first : first + size].double()
            k = key[batch, :tokens, first : first + size].double()
            v = value[batch, :tokens, first : first + size].double()
            logits = torch.einsum("rd,td->rt", q, k) * scale
            weights = torch.exp(logits - logits.max(dim=1, keepdim=True).values)
            columns.append(torch.einsum("rt,td->rd", weights, v) / weights.sum(dim=1, keepdim=True))
        batches.append(torch.cat(columns, dim=1))
    return torch.cat(batches)
