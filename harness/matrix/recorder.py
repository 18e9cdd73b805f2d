"""A pytest plugin for the matrix's child processes. It writes what happens as lines of JSON."""

import json
import os
from typing import Any

import pytest

from ..plugin.cases import case_id, marked
from ..plugin.run import Run

DESCRIPTOR_VARIABLE = "NPU_CTS_MATRIX_DESCRIPTOR"


class Recorder:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._file = open(descriptor, "w", encoding="utf-8", buffering=1)  # noqa: SIM115 - it lasts as the process does
        self._cases: dict[str, str | None] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._cases = {item.nodeid: case_id(item) for item in session.items}
        self._write(cases={case_id(item): marked(item, "npu_requirement") for item in session.items})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            outcome, detail = "failed", str(crash.message if crash else report.longrepr)
        elif hasattr(report, "wasxfail"):
            outcome, detail = "defect", report.wasxfail
        elif report.skipped:
            outcome, detail = "skipped", str(report.longrepr[-1]).removeprefix("Skipped: ")  # type: ignore[index]
        elif report.when == "call":
            outcome, detail = "passed", ""
        else:
            return
        self._write(case=self._cases[report.nodeid], outcome=outcome, detail=detail)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = Run.of(session.config)
        self._write(problem=run.problem, stack=run.stack and run.stack.name, torch=run.stack and run.stack.torch)

    def _write(self, **record: Any) -> None:
        print(json.dumps(record), file=self._file)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(int(os.environ.pop(DESCRIPTOR_VARIABLE))))
