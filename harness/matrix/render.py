"""Requirement by release, as a table, Markdown or JSON."""

import dataclasses
import json
import re
from collections.abc import Sequence

from ..requirements import catalogue
from .columns import OUTCOMES, Column

_WORDS = {"failed": "FAIL", "not run": "NOT RUN", "defect": "defect", "passed": "pass", "skipped": "absent", None: "-"}
_LEGEND = "defect: a case failed as expected. absent: the release lacks what every case needs. -: no case ran."
_JSON_FORMAT = 1


def as_table(columns: Sequence[Column], stack: str) -> str:
    rows = _rows(columns)
    widths = [max(map(len, each)) for each in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join([*lines, "", _LEGEND, *_notes(columns), _ending(stack)])


def as_markdown(columns: Sequence[Column], stack: str) -> str:
    head, *rows = ([_escaped(cell) for cell in row] for row in _rows(columns))
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join(
        [_ending(stack), "", *(f"- {_escaped(each)}" for each in _notes(columns)), "", _LEGEND, "", *lines]
    )


def as_json(columns: Sequence[Column], stack: str) -> str:
    def entry(column: Column) -> dict[str, object]:
        return {**dataclasses.asdict(column), "requirements": {name: column.outcome_of(name) for name in catalogue()}}

    document = {"format": _JSON_FORMAT, "target": "emulated", "stack": stack, "releases": list(map(entry, columns))}
    return json.dumps(document, indent=2)


def _rows(columns: Sequence[Column]) -> list[list[str]]:
    rows = [["Requirement", *(column.label for column in columns)]]
    for name, requirement in catalogue().items():
        outcomes = [column.outcome_of(name) for column in columns]
        if any(outcomes):
            rows.append([f"{requirement.number} {name}", *(_WORDS[each] for each in outcomes)])
    return rows


def _notes(columns: Sequence[Column]) -> list[str]:
    notes = []
    for column in columns:
        if column.cases:
            counts = ", ".join(f"{column.counts[each]} {each}" for each in OUTCOMES if column.counts[each])
            name = "" if column.stack == f"torch_npu {column.label}" else f"{column.stack}, "
            notes.append(f"{column.label} ({name}torch {column.torch}): {counts}")
        if column.problem:
            notes.append(f"{column.label} {column.problem}")
        failed = {
            name: case.detail.partition("\n")[0] for name, case in column.cases.items() if case.outcome == "failed"
        }
        notes += [f"{column.label} fails {name}: {detail}" for name, detail in failed.items()]
    return notes


def _ending(stack: str) -> str:
    return f"Emulated as {stack}: no hardware ran."


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(text.split()))
