"""Small models of our own. This imports torch, so a case imports it only when it runs."""

import functools

import torch
from torch import nn

from npu_cts.harness.model_check.preparing import exported
from npu_cts.harness.model_check.sources import Source

BATCH, TOKENS, VOCABULARY, HEADS, HEAD_SIZE = 4, 2, 50, 2, 16
WIDTH = HEADS * HEAD_SIZE


class Layer(nn.Module):
    def __init__(self, kv_heads):
        super().__init__()
        self.sizes = [WIDTH, kv_heads * HEAD_SIZE, kv_heads * HEAD_SIZE]
        self.norm, self.project = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, sum(self.sizes))
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, mask):
        parts = self.project(self.norm(hidden)).split(self.sizes, -1)
        query, key, value = (each.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for each in parts)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return hidden + self.mix(attended.transpose(1, 2).flatten(2)).tanh()


class Decoder(nn.Module):
    """By default two kinds of layer take turns, and all share one mask."""

    def __init__(self, layers=6, kv_heads=(HEADS, 1)):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(Layer(kv_heads[index % len(kv_heads)]) for index in range(layers))

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        hidden, mask = self.embed(tokens), (positions[:, None] >= positions) & (tokens >= 0)[:, None, None]
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.head(hidden)


def decoder(**options):
    """Also a factory for `npu-cts model`."""
    with torch.device("meta"):
        model = Decoder(**options)
    return model, torch.arange(BATCH * TOKENS).reshape(BATCH, TOKENS) * 7 % VOCABULARY


@functools.cache
def exported_decoder():
    model, tokens = decoder()
    return exported(Source(model.eval(), (tokens,), {}))
