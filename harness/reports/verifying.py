"""Whether a report adds up, in itself and against this suite."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..catalogue.cases import ListedCase
from ..catalogue.expectations import known_defects
from ..catalogue.identity import content_hash
from ..catalogue.releases import pinned_releases
from ..catalogue.requirements import catalogue
from ..catalogue.stack import FEATURES_OF_THE_MACHINE
from .files import MAX_BYTES, VIEWS
from .schema import FAILURES, Case, Report, Stack
from .verdict import summed_up


def contradictions_in(report: Report) -> Iterator[str]:
    """These need no particular version of the suite."""
    recomputed = summed_up(report)
    for outcome, count in recomputed.counts.items():
        if report.counts.get(outcome, 0) != count:
            yield f"it counts {report.counts.get(outcome, 0)} cases as {outcome}, and lists {count}"
    if report.verdict.model_dump(exclude={"reasons"}) != recomputed.verdict.model_dump(exclude={"reasons"}):
        reasons = "; ".join(recomputed.verdict.reasons)
        yield f"it says {report.verdict.word}, and its cases give {recomputed.verdict.word}: {reasons}"
    yield from (f"{name} is there twice" for name, n in Counter(case.id for case in report.cases).items() if n > 1)
    for case in report.cases:
        if (case.outcome in FAILURES) != (case.failure is not None):
            yield f"{case.id} is {case.outcome}, and has {'a' if case.failure else 'no'} failure"
        if (case.outcome == "passed") == bool(case.reason):
            yield f"{case.id} is {case.outcome}, and has {'a' if case.reason else 'no'} reason"
        if case.outcome != "not run" and case.run not in range(len(report.runs)):
            yield f"{case.id} is {case.outcome}, but belongs to no run"
    nodes = [node for run in report.runs for node in run.nodes]
    if report.target == "hardware" and any(node.cann.startswith("modelled") for node in nodes):
        yield "its target is hardware, and its CANN is modelled"


def departures_from(listed: Mapping[str, ListedCase], report: Report) -> Iterator[str]:
    if report.suite.content_hash != content_hash():
        yield (
            f"it is from another suite (npu-cts {report.suite.version}, {report.suite.content_hash}), "
            f"and this is {content_hash()}: verify it with that one"
        )
        return
    cases = {case.id: case for case in report.cases}
    chips = {node.chip for run in report.runs for node in run.nodes}
    yield from (f"{name} is missing" for name, each in listed.items() if name not in cases and not each.opt_in)
    for case in cases.values():
        if case.id not in listed or case.requirements != listed[case.id].requirements:
            yield f"{case.id} is not a case of the suite, with those requirements"
        elif case.excused and not (report.stack and _has_an_excuse(case, listed[case.id], report.stack, chips)):
            yield f"{case.id} is excused as {case.outcome}, for which the suite has no ground"
    if report.stack and (release := pinned_releases().get(report.stack.torch_npu or "")):
        lost = release.features.difference(report.stack.features)
        lost |= release.allocator_keys.difference(report.stack.allocator_keys)
        added = set(report.stack.features) - release.features - FEATURES_OF_THE_MACHINE
        if lost or added or not report.stack.pinned:
            yield f"its features are not those pinned for {release.version}"


def _has_an_excuse(case: Case, listed: ListedCase, stack: Stack, chips: set[str]) -> bool:
    if case.outcome == "skipped":
        # Without value waits, any case that holds a stream is skipped.
        return not {*listed.needs, "value-wait"}.issubset([*stack.features, *stack.allocator_keys])
    if case.outcome != "known defect":
        return False
    if release := pinned_releases().get(stack.torch_npu or ""):
        expectations = [each for name in release.defects for each in known_defects()[name]]
        return any(
            each.names(case.id) and each.without not in stack.features and all(map(each.holds_on_chip, chips))
            for each in expectations
        )
    return not stack.pinned and all(catalogue()[each].level == "diagnostic" for each in case.requirements)


def views_that_differ(report: Report, folder: Path) -> Iterator[str]:
    """A reader looks at the page, and not at the JSON. Those of a run that was killed can lag behind."""
    if report.suite.content_hash != content_hash() or not all(run.finished for run in report.runs):
        return
    for name, render in VIEWS.items():
        path = folder / name
        if path.is_file() and (path.stat().st_size > MAX_BYTES or path.read_text("utf-8", "replace") != render(report)):
            yield f"{name} does not show what the JSON holds"
