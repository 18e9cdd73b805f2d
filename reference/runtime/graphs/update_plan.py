"""Update plans: where each updatable operator's values come from on each call.

A plan has one entry for each such operator, in capture order: `{"op": name, "updates": {keyword: source}}`.
A source's `kind` is `input` (with `index`), `constant` (with `value`), `none`, or `list` (with `items`).
"""

from collections.abc import Iterator, Sequence
from typing import Any

from .updatable import UpdatableCall

ATTRIBUTE = "_torch_npu_aclgraph_update_plan"
"""Where a callable carries its plan."""
Plan = Sequence[Any]


def planned_inputs(plan: Plan) -> set[int]:
    return {
        source["index"]
        for position, entry in enumerate(plan)
        for root in _updates_of(entry, position).values()
        for source in _leaves(root)
        if source["kind"] == "input"
    }


def resolve(plan: Plan, inputs: Sequence[Any]) -> list[dict[str, Any]]:
    """The argument for NPUGraph.update on this call."""
    return [{name: _value(source, inputs) for name, source in entry["updates"].items()} for entry in plan]


def check_against(plan: Plan, calls: Sequence[UpdatableCall]) -> None:
    if calls and not plan:
        raise RuntimeError(f"missing ACLGraph update plan for {[call.operator for call in calls]}")
    if len(plan) != len(calls):
        raise RuntimeError(f"update plan length mismatch: {len(plan)} entries for {len(calls)} operators")
    for position, (entry, call) in enumerate(zip(plan, calls, strict=True)):
        if entry["op"].removesuffix(".default").removesuffix(".out") != call.operator:
            raise RuntimeError(f"update plan op mismatch at {position}: {entry['op']} for {call.operator}")
        if not entry["updates"]:
            raise RuntimeError(f"update plan entry {position} has no updates")
        if unknown := entry["updates"].keys() - {*call.declared_keys, *call.keywords}:
            raise RuntimeError(f"{call.operator} cannot consume {sorted(unknown)}")


def _updates_of(entry: Any, position: int) -> dict[str, Any]:
    match entry:
        case {"op": str(), "updates": dict(updates)}:
            return updates
    raise RuntimeError(f"invalid plan entry at {position}: {entry!r}")


def _leaves(source: Any) -> Iterator[dict[str, Any]]:
    match source:
        case {"kind": "list", "items": list(items)}:
            for item in items:
                yield from _leaves(item)
        case {"kind": "constant", "value": value} if not _is_literal(value):
            raise RuntimeError(f"unsupported constant {value!r} in an update plan")
        case {"kind": "input", "index": int()} | {"kind": "constant"} | {"kind": "none"}:
            yield source
        case _:
            raise RuntimeError(f"invalid source {source!r} in an update plan")


def _is_literal(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, int | float | str)


def _value(source: dict[str, Any], inputs: Sequence[Any]) -> Any:
    if source["kind"] == "list":
        return [_value(item, inputs) for item in source["items"]]
    if source["kind"] != "input":
        return source.get("value") if source["kind"] == "constant" else None
    if not 0 <= source["index"] < len(inputs):
        raise RuntimeError(f"update plan index {source['index']} is out of range for {len(inputs)} inputs")
    return inputs[source["index"]]
