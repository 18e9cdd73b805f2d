"""A decode step of a small transformer in a graph, with and without the checker, beside the CPU's eager step."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from measuring import by_turns, new_session

from npu_cts.support.lazy import torch

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, CONTEXT = 4, 256, 4, 2048, 4, 128
ROUNDS, STEPS = 7, 60


class Decoder:
    """Pre-norm layers with a gated MLP, and a KV cache of fixed size that a mask hides the rest of."""

    def __init__(self, device: str) -> None:
        generator = torch.Generator().manual_seed(0)

        def weight(rows: int, columns: int) -> Any:
            return (torch.randn(rows, columns, generator=generator) / columns**0.5).to(device)

        shapes = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (8 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
        self._layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self._table = weight(VOCABULARY, WIDTH)
        self._caches = torch.zeros(LAYERS, 2, BATCH, HEADS, CONTEXT, WIDTH // HEADS).to(device)
        self._places = torch.arange(CONTEXT).to(device)
        self.tokens, self.position = torch.arange(BATCH).to(device), torch.zeros(1, dtype=torch.long).to(device)

    def step(self) -> Any:
        functional = torch.nn.functional
        hidden, hides = functional.embedding(self.tokens, self._table), self._places > self.position
        for (project, mix, expand, contract), (keys, values) in zip(self._layers, self._caches, strict=True):
            projected = functional.linear(functional.layer_norm(hidden, [WIDTH]), project)
            query, key, value = projected.view(BATCH, 3, HEADS, 1, -1).unbind(1)
            keys.index_copy_(2, self.position, key)
            values.index_copy_(2, self.position, value)
            scores = (query @ keys.mT * (WIDTH // HEADS) ** -0.5).masked_fill(hides, -torch.inf)
            hidden = hidden + functional.linear((scores.softmax(-1) @ values).view(BATCH, WIDTH), mix)
            gate, up = functional.linear(functional.layer_norm(hidden, [WIDTH]), expand).chunk(2, -1)
            hidden = hidden + functional.linear(functional.silu(gate) * up, contract)
        logits = functional.linear(hidden, self._table)
        self.tokens.copy_(logits.argmax(-1))
        self.position.add_(1)
        return logits


def seconds_per_step(model: Decoder, step: Callable[[], object]) -> float:
    """Each step ends with its tokens on the host, as an engine needs them."""
    model.position.zero_()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
        model.tokens.tolist()
    return (time.perf_counter() - began) / STEPS


def eager_and_replayed(npu: Any) -> dict[str, float]:
    cpu, card, graph = Decoder("cpu"), Decoder("npu"), npu.NPUGraph()
    with npu.graph(graph):
        logits = card.step()
    graph.replay()
    torch.testing.assert_close(logits.cpu(), cpu.step(), atol=1e-3, rtol=1e-3)

    contenders = {"cpu": lambda: seconds_per_step(cpu, cpu.step), "graph": lambda: seconds_per_step(card, graph.replay)}
    return by_turns(contenders, ROUNDS)


def main() -> None:
    with closing((session := new_session()).pool):
        for title, races in (("a checked replay", "fail"), ("a replay", None)):
            cpu, graph = session.started.fresh(eager_and_replayed, races=races)[0].value.values()
            print(f"CPU eager {cpu * 1e3:.2f} ms, {title} {graph * 1e3:.2f} ms ({graph / cpu:.2f} times)")


if __name__ == "__main__":
    main()
