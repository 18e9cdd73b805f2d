"""Turning a failure that was expected into an xfail, and an expectation that is wrong into a failure."""

from collections.abc import Iterable, Sequence

import pytest

from ..catalogue.expectations import Expectation, known_defects
from ..catalogue.requirements import catalogue
from ..catalogue.stack import Stack
from ..support.errors import SetupError
from .cases import SUITES, case_id, marked

WAIVED = "expected by --npu-expectations"


class Expecting:
    def __init__(self, users: Sequence[Expectation]) -> None:
        self._users = users
        self._holding: list[tuple[str, Expectation]] = []

    def check(self, stack: Stack, collected: Iterable[str]) -> None:
        """Raises SetupError if an expectation names no case. `collected` has all cases of the files that were read."""
        known = [each for name in stack.defects for each in known_defects()[name]]
        everyone = [(f"known defect of {stack.name}", each) for each in known]
        everyone += [(WAIVED, each) for each in self._users]
        collected = list(collected)
        for origin, expectation in everyone:
            if not _names_a_case(expectation, collected):
                raise SetupError(f"an expectation ({origin}) names no case: {expectation.case}")
        self._holding = [(origin, each) for origin, each in everyone if each.holds_on(stack)]

    def apply(self, item: pytest.Item, error: BaseException | None, report: pytest.TestReport, stack: Stack) -> None:
        if (case := case_id(item)) is None or report.skipped:
            return
        for origin, expectation in self._holding:
            if expectation.names(case) and error is None:
                report.outcome = "failed"
                report.longrepr = f"passed, but is listed as failing ({origin}): {expectation.reason}"
                return
            if expectation.names(case) and error is not None and expectation.explains(error):
                report.outcome, report.wasxfail = "skipped", f"{origin}: {expectation.reason}"
                return
        # A crash or a hang is a subclass, and is never just a matter of wording.
        if type(error) is AssertionError and not stack.pinned:
            levels = {catalogue()[each].level for each in marked(item, "npu_requirement")}
            if levels == {"diagnostic"}:
                report.outcome = "skipped"
                report.wasxfail = (
                    f"only a diagnostic, and {stack.name} is not pinned: {str(error).partition(chr(10))[0]}"
                )


def _names_a_case(expectation: Expectation, collected: list[str]) -> bool:
    file, _, function = expectation.case.partition("[")[0].partition("::")
    if in_its_file := [case for case in collected if case.startswith(f"{file}::")]:
        return any(map(expectation.names, in_its_file))
    # Its file is not part of this run, so only the function's name can be checked.
    path = SUITES / file
    is_a_suite = path in SUITES.rglob("test_*.py") and function.startswith("test_")
    return is_a_suite and f"\ndef {function}(" in path.read_text("utf-8")
