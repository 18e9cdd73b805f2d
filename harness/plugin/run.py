"""The hooks that work once the plugin is in use: starting the target, skips, and known defects."""

import re
from collections.abc import Generator

import pytest

from npu_cts.reference.device.config import MachineConfig

from .. import targets
from ..errors import SetupError
from ..requirements import catalogue
from ..session import Session, Started
from ..stack import FEATURES, Stack
from . import reproduce
from .cases import SUITES, case_id, marked, uses_workers
from .summary import Summary


class Run:
    @classmethod
    def of(cls, config: pytest.Config) -> "Run":
        if not config.pluginmanager.has_plugin("npu-cts-run"):
            config.pluginmanager.register(cls(config), "npu-cts-run")
        return config.pluginmanager.get_plugin("npu-cts-run")  # type: ignore[return-value]

    def __init__(self, config: pytest.Config) -> None:
        self.problem: str | None = None
        self._config = config
        self._started: Started | None = None
        cards, schedule = config.getoption("npu_devices"), config.getoption("npu_schedule")
        try:
            if cards is not None and cards < 1:
                raise SetupError(f"--npu-devices must be at least 1, not {cards}")
            target = targets.choose(config.getoption("npu_target") or "auto", cards is not None)
            reproduce.check_token(config)
        except SetupError as error:
            self.problem = str(error)
            return
        machine = MachineConfig() if schedule is None else MachineConfig(schedule=schedule)
        self.session = Session(target, config.getoption("npu_workers"), machine, cards)
        config.add_cleanup(self.session.pool.close)
        Summary.of(config).target = target

    def start(self, session: pytest.Session) -> Started:
        """If the target cannot be loaded, the first case says why and the run stops."""
        if self._started is None and self.problem is None:
            try:
                _check_expectations(self.session.started.stack)
                self._started = self.session.started
            except SetupError as error:
                self.problem = str(error)
        if self._started is None:
            session.shouldfail = "the NPU target cannot run"
            pytest.fail(str(self.problem), pytrace=False)
        return self._started

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not uses_workers(item):
            return
        needed = marked(item, "npu_needs")
        if unknown := [each for each in needed if each not in FEATURES]:
            pytest.fail(f"unknown features {unknown}: there are {sorted(FEATURES)}", pytrace=False)
        stack = self.start(item.session).stack
        if absent := [FEATURES[each] for each in needed if each not in stack.features]:
            # Reported at the case's line, and not at this one.
            raise pytest.skip.Exception(f"{stack.name} lacks {' and '.join(absent)}", _use_item_location=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if not uses_workers(item):
            return (yield)
        with reproduce.seeded(item):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if self._started is not None:
            self._started.ranks.abandon_open_remotes()
            self._started.fresh.abandon_open_remotes()
            self.session.pool.yield_cards()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._started is None or not uses_workers(item):
            return report
        stack = self._started.stack
        if call.when == "call":
            _apply_known_defects(item, call, report, stack)
        if report.failed and call.excinfo is not None and hasattr(report.longrepr, "addsection"):
            command = reproduce.command(item, self.session.target, call.excinfo.value)
            report.longrepr.addsection("to reproduce", command)  # type: ignore[union-attr]
        Summary.attach(report, self.session.target, stack)
        return report


def _check_expectations(stack: Stack) -> None:
    for expectation in stack.expectations:
        file, _, function = expectation.case.partition("::")
        if not (SUITES / file).is_file() or f"\ndef {function}(" not in (SUITES / file).read_text("utf-8"):
            raise SetupError(f"an expectation of {stack.name} names no case: {expectation.case}")


def _apply_known_defects(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport, stack: Stack
) -> None:
    case = case_id(item)
    if case is None:
        return
    error = call.excinfo.value if call.excinfo else None
    # A crash or a hang is a subclass, and is never the defect that was expected.
    mismatch = str(error) if type(error) is AssertionError else None
    expected = next((each for each in stack.expectations if each.case == case.partition("[")[0]), None)
    if expected and report.passed:
        report.outcome = "failed"
        report.longrepr = f"passed, but {stack.name} is listed as having this defect: {expected.reason}"
    elif expected and mismatch and re.match(expected.failure, mismatch):
        report.outcome, report.wasxfail = "skipped", f"known defect of {stack.name}: {expected.reason}"
    elif mismatch and not stack.pinned:
        levels = {catalogue()[each].level for each in marked(item, "npu_requirement")}
        if levels == {"diagnostic"}:
            report.outcome = "skipped"
            report.wasxfail = f"only a diagnostic, and {stack.name} is not pinned: {mismatch.splitlines()[0]}"
