"""--npu-report, where the cases run: what the report needs goes on pytest's reports, as plain data for xdist."""

import math
import shlex
from collections.abc import Generator
from typing import Any

import pytest

from ..assertions import numerics
from ..reports.privacy import scrubbed
from ..reports.schema import Baseline, Comparison, Failure, Stack
from ..reports.standing import EXCUSES
from ..support.errors import SetupError
from ..support.internals import bare_traceback
from ..targets import inventory
from ..workers.nodes.description import describe_node
from . import blame, reproduce
from .cases import case_id
from .facts import Facts
from .run import Run

ATTRIBUTE = "npu_cts_evidence"
_MAX_REASON, _MAX_TRACEBACK, _MAX_OUTPUT = 500, 30_000, 5_000


class Evidence:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_described_stack = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        comparisons = [
            Comparison(absolute=_finite(absolute), relative=_finite(relative), checks=n, worst_error=_finite(worst))
            for (absolute, relative), (n, worst) in numerics.tally.take().items()
        ]
        if case_id(item) is not None:
            facts = Facts.on(report)
            ending = self._failure(item, call, report) if report.failed else self._ending(report)
            if ending and facts:
                ending |= {"standing": facts.standing, "defect": facts.defect, "absent": facts.skipped_for}
                ending |= {"hides": facts.hides, "assumption": facts.assumption, "excused": facts.standing in EXCUSES}
                if facts.owner:
                    ending["failure"]["owner"] = facts.owner
            case = {**ending, "comparisons": [each.model_dump() for each in comparisons]}
            setattr(report, ATTRIBUTE, {"case": case, **self._stack_once()})
        return report

    def _ending(self, report: pytest.TestReport) -> dict[str, Any]:
        if hasattr(report, "wasxfail"):
            return {"outcome": "known defect", "reason": self._tidy(report.wasxfail, _MAX_REASON)}
        if report.skipped:
            reason = str(report.longrepr[-1]).removeprefix("Skipped: ")  # type: ignore[index]
            return {"outcome": "skipped", "reason": self._tidy(reason, _MAX_REASON)}
        return {"outcome": "passed", "reason": ""} if report.when == "call" else {}

    def _failure(self, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> dict[str, Any]:
        error = call.excinfo.value if call.excinfo else None
        if self._run.problem:
            error = SetupError(self._run.problem)
            reason = details = self._run.problem
        elif call.excinfo:
            reason, details = f"{call.excinfo.typename}: {error}", bare_traceback(call.excinfo)
        else:
            details = str(report.longrepr)
            reason = details.rpartition("\n")[2]  # The lines before it introduce the failure.
        output = f"{report.capstdout}\n{report.capstderr}".strip()
        details = self._tidy(details, _MAX_TRACEBACK)
        if output:
            details += f"\n\noutput:\n{self._tidy(output, _MAX_OUTPUT)}"
        settings = [f"{name}={shlex.quote(value)}" for name, value in inventory.settings().items() if value is not None]
        failure = Failure(
            owner=blame.owner_of(error),
            error_code=blame.error_code_of(error, output),
            details=details,
            rerun=self._tidy(" ".join([*settings, reproduce.command(item, self._run.target, error, anywhere=True)])),
        )
        reason = self._tidy(reason.strip().partition("\n")[0], _MAX_REASON) or "no message"
        return {"outcome": blame.outcome_of(error), "reason": reason, "excused": False, "failure": failure.model_dump()}

    def _stack_once(self) -> dict[str, Any]:
        if self._has_described_stack or self._run.stack is None:
            return {}
        self._has_described_stack = True
        session, stack = self._run.session, self._run.stack
        described = Stack(
            torch=stack.torch,
            torch_npu=stack.torch_npu,
            pinned=stack.pinned,
            features=sorted(stack.features),
            dialect=stack.dialect.value,
            allocator_keys=sorted(stack.allocator_keys),
            baseline=Baseline.of(stack.baseline) if stack.baseline else None,
            features_not_found=sorted(stack.features_not_found),
        )
        nodes = [describe_node(session.target, session.machine, stack, len(session.started.cards))]
        nodes += [peer.description.node for peer in session.peers]
        return {"stack": described.model_dump(), "nodes": [each.model_dump() for each in nodes]}

    def _tidy(self, text: str, limit: int = _MAX_TRACEBACK) -> str:
        """Cut only after scrubbing, which would miss half a secret."""
        peers = self._run.session.peers if self._run.stack else []
        text = scrubbed(text, [peer.description.host for peer in peers])
        return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
