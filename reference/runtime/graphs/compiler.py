"""What torch.compile does for the tree: it flattens the arguments, writes the plan and counts generations."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ..tensors import DeviceTensor
from . import update_plan
from .tree import Forest
from .updatable import UpdatableCall


@dataclass(frozen=True)
class _Length:
    """Stands for an int of a list argument while tracing. It can be passed on, and nothing else."""

    index: int


def compile_function(forest: Forest, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` takes tensors, ints and lists of lengths. Only the lengths can change between replays."""
    variants: dict[Hashable, Callable[[list[Any]], Any]] = {}

    def call(*args: Any) -> Any:
        inputs, structure = tree_flatten(args)
        in_list = [isinstance(arg, list | tuple) for arg in args for _ in tree_leaves(arg)]
        symbolic = [
            _Length(index) if listed and isinstance(each, int) else each
            for index, (each, listed) in enumerate(zip(inputs, in_list, strict=True))
        ]
        guards = str(structure), *tree_map_only(DeviceTensor, lambda each: (each.shape, each.dtype), symbolic)
        if guards not in variants:
            variants[guards] = _trace(forest, function, structure, symbolic)
        forest.compiled_calls += 1
        return variants[guards](inputs)

    return call


def _trace(
    forest: Forest, function: Callable[..., Any], structure: TreeSpec, symbolic: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    calls: list[UpdatableCall] = []
    forest.core.thread.interceptor = calls.append
    try:
        traced = function(*tree_unflatten(tree_map_only(DeviceTensor, DeviceTensor.as_meta, symbolic), structure))
    finally:
        forest.core.thread.interceptor = None
    _, output_structure = tree_flatten(traced)

    def model(inputs: list[Any]) -> Sequence[Any]:
        args = tree_unflatten(inputs, structure)
        inputs.clear()
        return tree_leaves(function(*args))

    setattr(model, update_plan.ATTRIBUTE, [_plan_entry(call) for call in calls])
    graphed = forest.graphify(model)
    return lambda inputs: tree_unflatten(graphed(inputs), output_structure)


def _plan_entry(call: UpdatableCall) -> dict[str, Any]:
    return {
        "op": call.operator,
        "updates": {key: _source(call.keywords.get(key)) for key in call.declared_keys},
    }


def _source(value: Any) -> dict[str, Any]:
    if isinstance(value, _Length):
        return {"kind": "input", "index": value.index}
    if isinstance(value, list | tuple):
        return {"kind": "list", "items": [_source(item) for item in value]}
    return {"kind": "none"} if value is None else {"kind": "constant", "value": value}
