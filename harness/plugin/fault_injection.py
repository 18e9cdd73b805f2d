"""Many faults in one pytest session, so that each costs a fork and not a start of torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pytest

from ..catalogue.faults import Fault
from ..catalogue.stack import FEATURES
from ..support.errors import SetupError
from ..support.internals import run_unlogged
from ..targets import Target
from . import example_budget
from .cases import case_id, marked
from .in_process import run_suites
from .run import Run


class FaultInjector:
    """The collected cases, and a target into which faults can be put."""

    def __init__(self, session: pytest.Session) -> None:
        self.cases = session.items
        self._run = Run.of(session.config)
        self.target: Target = self._run.session.target
        self.stack = self._run.session.started.stack
        self._sound: dict[pytest.Item, bool] = {}

    def seed(self, fault: Fault | None) -> None:
        """Put the fault into the workers, or raise SetupError if it cannot be applied."""
        self._run.session.seed(fault)

    def import_again(self) -> None:
        """Make later workers from a new import of the target."""
        self._run.session.pool.close()

    def failure_of(self, case: pytest.Item) -> str | None:
        """Run the case, and return the first line of its message if it fails."""
        for report in run_unlogged(case):
            if report.failed:
                crash = getattr(report.longrepr, "reprcrash", None)
                return str(crash.message if crash else report.longrepr).partition("\n")[0] or "failed"
        return None

    def sound(self, cases: Iterable[pytest.Item]) -> list[pytest.Item]:
        """Return the cases that pass with no fault. One that is skipped, or has a known defect, can catch nothing."""
        self.seed(None)
        for case in (cases := list(cases)):
            if case not in self._sound:
                reports = run_unlogged(case)
                if failed := [each for each in reports if each.failed]:
                    raise SetupError(f"{case_id(case)} fails with no fault:\n{failed[0].longreprtext}")
                self._sound[case] = all(each.passed for each in reports)
        return [case for case in cases if self._sound[case]]


def with_injector(arguments: list[str], work: Callable[[FaultInjector], None]) -> None:
    """Collects the suites with these arguments of pytest's, and calls `work` in place of running them."""
    errors: list[BaseException] = []

    class Plugin:
        def pytest_runtestloop(self, session: pytest.Session) -> bool:
            try:
                if session.testsfailed:
                    raise SetupError("the suites cannot be collected: `npu-cts run` shows why")
                work(FaultInjector(session))
                Run.of(session.config).session.seed(None)
            except BaseException as error:
                errors.append(error)
            return True

    with example_budget.without_shrinking():
        run_suites([*arguments, "--tb=line"], Plugin())
    if errors:
        raise errors[0]


@dataclass
class Verdict:
    fault: Fault
    caught_by: dict[str, str] = field(default_factory=dict)
    """Each case that failed, and how."""
    error: str | None = None
    not_applicable: str | None = None

    @property
    def word(self) -> str:
        if self.error or self.not_applicable:
            return "error" if self.error else "not applicable"
        return "caught" if self.caught_by else "survived"


def try_fault(injector: FaultInjector, fault: Fault) -> Verdict:
    if absent := [FEATURES[each] for each in fault.needs if each not in injector.stack.features]:
        return Verdict(fault, not_applicable=f"{injector.stack.name} lacks {' and '.join(absent)}")
    try:
        cases = injector.sound(each for each in injector.cases if fault.requirement in marked(each, "npu_requirement"))
        injector.seed(fault)
    except SetupError as error:
        return Verdict(fault, error=str(error))
    return Verdict(fault, {str(case_id(each)): failure for each in cases if (failure := injector.failure_of(each))})
