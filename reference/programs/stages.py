"""Splits a model's backbone over ranks, and its batch into micro-batches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum

from .blocks import Block, find_blocks
from .folding import Folded, fold
from .graph import Graph, ModelError, Size


class Link(Enum):
    DEVICES = "across devices"
    HOSTS = "across hosts"


@dataclass(frozen=True)
class Stage:
    blocks: Sequence[Block]
    """Of the folded graph. The prologue is in the first stage, and the epilogue in the last."""
    link: Link | None
    """To the stage before."""
    received: Sequence[str]
    """What earlier stages computed, and this or a later one needs."""


@dataclass(frozen=True)
class Pipeline:
    folded: Folded
    stages: Sequence[Stage]


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def split(graph: Graph, ranks: int, ranks_per_host: int = 8, whole: bool = False) -> Pipeline:
    """The block after each boundary folds with no other, so every stage is still there. With `whole`, none folds."""
    size = sum(block.in_backbone for block in find_blocks(graph))
    if ranks_per_host < 1:
        raise ModelError(f"a host must have at least one rank, not {ranks_per_host}")
    if ranks not in (counts := divisors(size) or [1]):
        raise ModelError(
            f"{size} blocks cannot be split evenly over {ranks} ranks: the counts that can are {_listed(counts)}"
        )
    links = {rank * size // ranks: Link.DEVICES if rank % ranks_per_host else Link.HOSTS for rank in range(1, ranks)}
    marks: dict[int, Hashable] = {position: position for position in (range(size) if whole else links)}
    folded = fold(graph, marks)

    backbone = folded.backbone
    starts = [0, *(backbone[position].kind for position in links), len(folded.blocks)]
    stages = []
    for start, stop, link in zip(starts, starts[1:], [None, *links.values()], strict=False):
        needed = {name for block in folded.blocks[start:] for name in block.inputs}
        received = [name for block in folded.blocks[:start] for name in block.outputs if name in needed]
        stages.append(Stage(folded.blocks[start:stop], link, received))
    return Pipeline(folded, stages)


def micro_batches(folded: Folded) -> dict[int, dict[str, tuple[int, ...]]]:
    """Each count that the model can run with, and the shape that every tensor of the original then has."""
    graph = folded.graph
    shapes = [graph.specs[name].shape for name in graph.inputs]
    can_be_cut = isinstance(shapes[0][0], Size) and not any(
        isinstance(size, Size) for each in shapes for size in each[1:]
    )
    valid = {1: folded.shapes(graph.batch)}
    for count in divisors(graph.batch)[1:] if can_be_cut else ():
        try:
            valid[count] = folded.shapes(graph.batch // count)
        except (RuntimeError, IndexError, ValueError):
            continue  # The model needs more of a batch, such as an even one.
    return valid


def check_micro_batches(count: int, valid: Sequence[int], batch: int) -> None:
    if count not in valid:
        raise ModelError(
            f"a batch of {batch} cannot run as {count} micro-batches: the counts that can are {_listed(valid)}"
        )


def _listed(counts: Sequence[int]) -> str:
    return ", ".join(map(str, counts))
