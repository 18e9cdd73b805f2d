"""What changed from one report to another."""

from typing import NamedTuple

from ..catalogue.stack import FEATURES
from .schema import FAILURES, Case, Report

_WORSE = ("Lost features", "New failures", "New known defects", "New skips", "No longer run")
_NOT_WORSE = ("Gained features", "Fixes", "Newly passing")
_UNKNOWN_TO_FORMAT_1 = ("cross-card-wait", "fused-attention")


class Changes(NamedTuple):
    title: str
    lines: list[str]
    is_worse: bool


def changes_between(old: Report, new: Report) -> list[Changes]:
    lines: dict[str, list[str]] = {title: [] for title in (*_WORSE, *_NOT_WORSE)}
    if old.stack and new.stack:
        # A report with no build may be of format 1, whose silence about a feature does not mean that it was absent.
        unknown = () if old.build and new.build else _UNKNOWN_TO_FORMAT_1
        for title, has, lacks in (("Lost features", old.stack, new.stack), ("Gained features", new.stack, old.stack)):
            lines[title] = [
                FEATURES.get(each, each) for each in has.features if each not in (*lacks.features, *unknown)
            ]
    before, after = ({case.id: case for case in report.cases} for report in (old, new))
    for name in {**before, **after}:
        absent = Case(id=name, requirements=[], reason="not in that suite")
        was, now = before.get(name, absent), after.get(name, absent)
        if kind := _kind_of_change(was.outcome, now.outcome):
            lines[kind].append(f"{name}: {was.outcome} -> {now.outcome}" + (f" ({now.reason})" if now.reason else ""))
    return [Changes(title, its, title in _WORSE) for title, its in lines.items() if its]


def _kind_of_change(was: str, now: str) -> str | None:
    if was == now or (was in FAILURES and now in (*FAILURES, "known defect")):
        return None
    if now in FAILURES:
        return "New failures"
    if now == "passed":
        return "Fixes" if was in (*FAILURES, "known defect") else "Newly passing"
    if now == "known defect":
        return "New known defects"
    if {was, now} == {"skipped", "not run"}:
        return None
    return "New skips" if now == "skipped" else "No longer run"
