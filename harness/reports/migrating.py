"""Bringing a report of an earlier format up to today's. A migration only adds, so that the report stays whole."""

import re
from typing import Any

_Document = dict[str, Any]
# Format 1 kept these facts only in its reasons. Its wording can no longer change.
_NOT_SELECTED_IN_FORMAT_1 = "not selected"
_DEFECT_IN_FORMAT_1 = re.compile(r"known defect of [^:]*: ([\w-]+): ")


def from_format_1(report: _Document) -> _Document:
    """A part that has the wrong shape is passed on as it is, for the schema to refuse by name."""
    report = {**report, "format": 2, "build": None, "assumptions": []}
    if isinstance(stack := report.get("stack"), dict):
        baseline = None
        if stack.get("pinned") and stack.get("torch_npu"):
            baseline = {"release": stack["torch_npu"], "next_release": None, "is_ancestor": True}
        stack |= {"baseline": baseline, "features_not_found": []}
    for run in _parts(report.get("runs")):
        run |= {"cleared": {}, "rehearsal": False}
    for case in _parts(report.get("cases")):
        case |= _what_format_1_implies(case)
    return report


def _parts(listed: object) -> list[_Document]:
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _what_format_1_implies(case: _Document) -> _Document:
    outcome, reason = case.get("outcome"), str(case.get("reason"))
    if outcome == "not run":
        return {"selected": reason != _NOT_SELECTED_IN_FORMAT_1}
    if outcome == "skipped" and case.get("excused"):
        return {"standing": "absent feature"}
    if outcome != "known defect":
        return {}
    if not case.get("excused"):
        return {"standing": "waived"}
    named = _DEFECT_IN_FORMAT_1.match(reason)
    return {"standing": "inherited", "defect": named[1]} if named else {"standing": "diagnostic"}
