"""Drafting the file of a release from what runs of the suite saw."""

import json
from collections.abc import Iterable, Sequence

from npu_cts.reference.runtime.alloc_conf import Dialect, keys_of

from ..catalogue.baselines import baseline_for
from ..catalogue.expectations.defects import Defect, known_defects
from ..catalogue.stack import FEATURES_OF_THE_MACHINE
from ..support.errors import SetupError
from .schema import Report


def release_file(reports: Sequence[Report]) -> str:
    """Raise SetupError unless the first report is a complete one of torch_npu, and the others are of its build."""
    whole, stack = reports[0], reports[0].stack
    if whole.build is None or stack is None or stack.baseline is None or not whole.verdict.complete:
        raise SetupError("the first report must be of a complete run on torch_npu, made with this npu-cts")
    if any(each.build != whole.build for each in reports):
        raise SetupError("the reports are of different builds")

    features = set(stack.features) - set(stack.features_not_found) - FEATURES_OF_THE_MACHINE
    # A tree that has the ascendc backend needs nothing else to be installed.
    if "ascendc-backend" in features:
        features.add("graph-tree")
    cases = [case for report in reports for case in report.cases]
    seen = {str(case.defect) for case in cases if case.standing in ("inherited", "defect of another release")}
    baseline = baseline_for(stack.baseline.release).release  # Its own file may be the one that is being written.
    untried = {
        name for name in baseline.defects if not any(_was_tried(known_defects()[name], each) for each in reports)
    }
    keys, usual_keys = set(stack.allocator_keys), keys_of(Dialect(stack.dialect))

    lines = [f"dialect = {json.dumps(stack.dialect)}"]
    for name, its in (("absent_keys", usual_keys - keys), ("extra_keys", keys - usual_keys)):
        if its:
            lines.append(f"{name} = {json.dumps(sorted(its))}")
    lines += _array("features", features)
    if untried:
        lines.append(
            f"# No run could show these, so they are taken from {baseline.version}: {', '.join(sorted(untried))}"
        )
    lines += _array("defects", seen | untried)
    return "\n".join([*lines, ""])


def _was_tried(defect: Defect, report: Report) -> bool:
    """A case that is skipped for a feature of the release itself counts as tried: that release has no such defect."""
    chips = [node.chip for run in report.runs for node in run.nodes]
    if report.stack is None or not defect.must_show(chips, report.stack.features, report.had_device_model):
        return False
    return any(
        defect.names(case.id) and case.outcome != "not run" and FEATURES_OF_THE_MACHINE.isdisjoint(case.absent)
        for case in report.cases
    )


def _array(name: str, members: Iterable[str]) -> list[str]:
    return [f"{name} = [", *(f"    {json.dumps(each)}," for each in sorted(members)), "]"]
