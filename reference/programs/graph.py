"""A model as plain data: what torch.export found, in a form that can be compared, rewired and pickled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
import torch

BATCH = sympy.Symbol("batch", integer=True, positive=True)


class ModelError(ValueError):
    """The model cannot be handled as asked. The message names the cause."""


@dataclass(frozen=True)
class Ref:
    """A tensor among an operator's arguments."""

    name: str


@dataclass(frozen=True)
class Size:
    """A number that depends on the batch size."""

    text: str
    formula: Any = field(repr=False, compare=False)

    @functools.lru_cache(maxsize=1024)  # noqa: B019 - bounded, and sizes are few and small
    def at(self, batch: int) -> int | float:
        value = self.formula.subs(BATCH, batch)
        return int(value) if value.is_integer else float(value)


class Spec(NamedTuple):
    shape: tuple[int | Size, ...]
    dtype: torch.dtype

    def shape_at(self, batch: int) -> tuple[int, ...]:
        return tuple(int(each.at(batch)) if isinstance(each, Size) else each for each in self.shape)


class Module(NamedTuple):
    call: str
    """A module that is called twice has two."""
    path: str
    class_name: str


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    """An aten overload, such as `add.Tensor`."""
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[str | None, ...]
    """None for one that nothing uses."""
    modules: tuple[Module, ...] = ()
    """Those that it was called in, outermost first, without the model itself."""

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(each.name for each in _leaves((self.args, self.kwargs)) if isinstance(each, Ref))

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(each for each in self.results if each is not None)

    def renamed(self, names: Mapping[str, str]) -> Node:
        args, kwargs = map_leaves((self.args, self.kwargs), Ref, lambda ref: Ref(names.get(ref.name, ref.name)))
        results = tuple(each and names.get(each, each) for each in self.results)
        return replace(self, args=args, kwargs=kwargs, results=results)


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[str]
    weights: Sequence[str]
    """Parameters, buffers and constant tensors."""
    nodes: Sequence[Node]
    outputs: Sequence[str]
    specs: Mapping[str, Spec]
    """Of every tensor."""
    batch: int
    """The batch size of the example."""


def map_leaves(value: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        return tuple([map_leaves(each, kind, function) for each in value])
    return function(value) if isinstance(value, kind) else value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for each in value:
            yield from _leaves(each)
    else:
        yield value
