"""The header, the last lines and the exit status: what ran, on what, and what that does not show."""

from collections.abc import Generator
from typing import Any

import pytest

from ..catalogue.stack import FEATURES, PROFILES, Stack
from ..targets import Target

_ATTRIBUTE = "npu_cts"


def lists_only(config: pytest.Config) -> bool:
    return bool(config.option.collectonly or config.option.setuponly or config.option.setupplan)


class Summary:
    @classmethod
    def of(cls, config: pytest.Config) -> "Summary":
        if not config.pluginmanager.has_plugin("npu-cts-summary"):
            config.pluginmanager.register(cls(config), "npu-cts-summary")
        return config.pluginmanager.get_plugin("npu-cts-summary")  # type: ignore[return-value]

    @staticmethod
    def attach(report: pytest.TestReport, target: Target, stack: Stack) -> None:
        """Plain data on the report, which is all that an xdist controller gets."""
        facts = {
            "target": target.value,
            "name": stack.name,
            "absent": stack.absent_features,
            "pinned": stack.pinned,
        }
        setattr(report, _ATTRIBUTE, facts)

    def __init__(self, config: pytest.Config) -> None:
        self.target: Target | None = None
        self.notes: list[str] = []
        self._config = config
        self._facts: dict[str, Any] | None = None
        self._tests_executed = 0
        self._cases_executed = 0
        self._has_announced = False

    def pytest_report_header(self) -> list[str]:
        if self.target is None or self._has_announced:
            return []
        self._has_announced = True
        return [f"npu-cts: target {self.target.describe()}"]

    def pytest_report_collectionfinish(self) -> list[str]:
        """With no flag, only collection shows that the plugin is in use."""
        return self.pytest_report_header()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        executed = report.when == "call" and (not report.skipped or hasattr(report, "wasxfail"))
        self._tests_executed += executed
        if facts := getattr(report, _ATTRIBUTE, None):
            self._facts, self.target = facts, Target(facts["target"])
            self._cases_executed += executed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Outermost, so that these lines come after pytest's own last one."""
        yield
        if self.target is None or lists_only(self._config) or hasattr(self._config, "workerinput"):
            return
        complaints = self._complaints()
        if complaints and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            for line in (*self._remarks(), *self.notes):
                terminal.write_line(f"npu-cts: {line}", yellow=True)
            for line in complaints:
                terminal.write_line(f"npu-cts: FAILED: {line}", red=True)
            on_cards = self.target is Target.HARDWARE and self._cases_executed > 0
            ending = f"{self._cases_executed} cases ran on hardware" if on_cards else "no hardware ran"
            terminal.write_line(f"npu-cts: target {self.target.describe()}: {ending}", bold=True)

    def _complaints(self) -> list[str]:
        complaints = [] if self._tests_executed else ["nothing was executed"]
        profile = self._config.getoption("npu_profile") or "base"
        if self._facts and (missing := sorted(PROFILES[profile].intersection(self._facts["absent"]))):
            complaints.append(f"the profile {profile} needs {', '.join(missing)}")
        return complaints

    def _remarks(self) -> list[str]:
        if self._facts is None:
            return []
        name = self._facts["name"]
        remarks = [f"{name} lacks {FEATURES[each]}" for each in self._facts["absent"]]
        return remarks + [f"{name} is not a pinned release, so its features were probed"] * (not self._facts["pinned"])
