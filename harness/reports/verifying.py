"""Whether a report adds up, in itself and against this suite."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..catalogue.baselines import Baseline, baseline_for
from ..catalogue.cases import ListedCase
from ..catalogue.expectations.defects import known_defects
from ..catalogue.identity import content_hash
from ..catalogue.releases import known_releases
from ..catalogue.requirements import catalogue
from ..targets.features import ALLOCATOR_KEYS, GUARDED_FEATURES
from . import schema
from .files import MAX_BYTES, VIEWS
from .schema import FAILURES, Case, Report, Stack
from .standing import EXCUSES
from .verdict import summed_up

_FLAG_OF_THE_MODEL = re.compile(
    r"--npu-(target[= ](emulated|reference)|chip|cann|driver|cards|perturb|check|dialect|rehearse)\b"
)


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
        if case.excused != (case.standing in EXCUSES):
            yield f"{case.id} is {'' if case.excused else 'not '}excused, for which its standing gives no ground"
    if report.target == "hardware":
        yield from (f"its target is hardware, and {each}" for each in dict.fromkeys(_signs_of_no_hardware(report)))


def _signs_of_no_hardware(report: Report) -> Iterator[str]:
    if report.stack and report.stack.torch_npu is None:
        yield "it tested the reference runtime"
    for run in report.runs:
        if run.rehearsal:
            yield "it was a rehearsal"
        if run.schedule != "none":
            yield f"it had the device model's schedule {run.schedule}"
        if flag := _FLAG_OF_THE_MODEL.search(run.command):
            yield f"its command has {flag[0]}"
        for node in run.nodes:
            for part, version in (("CANN", node.cann), ("driver", node.driver)):
                if version.startswith("modelled"):
                    yield f"its {part} is modelled"
            yield from (f"it had no {part}" for part in ("driver", "firmware") if getattr(node, part) == "none")


def departures_from(listed: Mapping[str, ListedCase], report: Report) -> Iterator[str]:
    if report.suite.content_hash != content_hash():
        yield (
            f"it is from another suite (npu-cts {report.suite.version}, {report.suite.content_hash}), "
            f"and this is {content_hash()}: verify it with that one"
        )
        return
    cases = {case.id: case for case in report.cases}
    listed = {name: each for name, each in listed.items() if not each.is_probe}
    yield from (f"{name} is missing" for name, each in listed.items() if name not in cases and not each.opt_in)
    for case in cases.values():
        if case.id not in listed or case.requirements != listed[case.id].requirements:
            yield f"{case.id} is not a case of the suite, with those requirements"
        elif case.excused and not _has_an_excuse(case, listed[case.id], report):
            yield f"{case.id} is excused as {case.outcome}, for which the suite has no ground"
    if report.stack and report.stack.torch_npu is not None:
        yield from _departures_from_the_baseline(report, report.stack, report.stack.torch_npu)


def _departures_from_the_baseline(report: Report, stack: Stack, version: str) -> Iterator[str]:
    if report.build is None or report.build.files_hash is None:
        yield "it does not say which build it tested"
    baseline = _baseline_of(stack)
    if baseline is None:
        yield f"its baseline is neither that of version {version} nor a known release that was chosen for it"
        return
    required = baseline.features | (baseline.release.allocator_keys if baseline.is_the_builds_version else set())
    if lost := required.difference(stack.features, stack.allocator_keys):
        yield f"it lacks {', '.join(sorted(lost))}, which its baseline {baseline.release.version} requires"
    if stack.pinned != (version in known_releases()):
        yield f"it is wrong about whether {version} is a known release"


def _baseline_of(stack: Stack) -> Baseline | None:
    """Return the baseline that the report names, if the suite could have given it to that version."""
    if stack.torch_npu is None or stack.baseline is None or stack.baseline.release not in known_releases():
        return None
    for chosen in (None, stack.baseline.release):
        baseline = baseline_for(stack.torch_npu, chosen)
        if schema.Baseline.of(baseline) == stack.baseline:
            return baseline
    return None


def _has_an_excuse(case: Case, listed: ListedCase, report: Report) -> bool:
    if (stack := report.stack) is None:
        return False
    if (case.outcome, case.standing) == ("skipped", "absent feature"):
        could_lack = {*GUARDED_FEATURES, *ALLOCATOR_KEYS, *listed.needs}.difference(
            stack.features, stack.allocator_keys
        )
        return bool(case.absent) and could_lack.issuperset(case.absent)
    if (case.outcome, case.standing) == ("known defect", "diagnostic"):
        return not stack.pinned and all(catalogue()[each].level == "diagnostic" for each in case.requirements)
    baseline = _baseline_of(stack)
    if (case.outcome, case.standing) != ("known defect", "inherited") or not baseline:
        return False
    defect = known_defects()[case.defect] if case.defect in baseline.defects else None
    chips = {node.chip for run in report.runs for node in run.nodes}
    return bool(defect and defect.names(case.id) and defect.can_show(chips, stack.features))


def faults_of_the_views(report: Report, folder: Path) -> Iterator[str]:
    """A reader looks at the page, and not at the JSON. The views of a run that was killed can lag behind."""
    can_be_rendered = report.suite.content_hash == content_hash() and all(run.finished for run in report.runs)
    for name, render in VIEWS.items():
        path = folder / name
        if not path.is_file():
            yield f"the folder lacks its {name}"
        elif can_be_rendered and (
            path.stat().st_size > MAX_BYTES or path.read_text("utf-8", "replace") != render(report)
        ):
            yield f"{name} does not show what the JSON holds"
