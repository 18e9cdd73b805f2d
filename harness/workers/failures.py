"""What is known about a failure besides its message. Verdicts read this, so that any message can be reworded."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from npu_cts.reference.device.errors import is_model_gap
from npu_cts.reference.device.findings import Finding

from ..support.errors import RankFailure

_ATTRIBUTE = "npu_cts_circumstances"
# These are torch_npu's words, for an operator that its CANN does not export.
_MISSING_OPERATOR = re.compile(r"(aclnn\w+)GetWorkspaceSize not (?:found|in)")
_Error = TypeVar("_Error", bound=BaseException)


@dataclass(frozen=True)
class Loss:
    """A worker that gave no result."""

    outcome: Literal["crashed", "hung"]
    text: str
    runner_broke: bool = False
    """Whether one of our own processes was lost, and took the worker with it."""
    exit_status: int | None = None


@dataclass(frozen=True)
class Circumstances:
    outcome: Literal["failed", "crashed", "hung"] = "failed"
    on_a_rank: bool = False
    """Whether a body raised the error, and not pytest's own process."""
    runner_broke: bool = False
    signals: tuple[int, ...] = ()
    """The signals that killed its workers."""
    findings: Sequence[Finding] = ()
    """Those of the device model that fail the case."""
    trace: str | None = None
    """The device model's timeline."""


def with_circumstances(error: _Error, circumstances: Circumstances) -> _Error:
    vars(error)[_ATTRIBUTE] = circumstances
    return error


def circumstances_of(error: BaseException) -> Circumstances:
    circumstances: Circumstances = getattr(error, _ATTRIBUTE, Circumstances())
    return circumstances


def failure_from(losses: Sequence[Loss], findings: Sequence[Finding] = (), trace: str | None = None) -> RankFailure:
    """Make one failure of several losses. A crash decides the outcome, as it makes other ranks hang."""
    circumstances = Circumstances(
        outcome="crashed" if any(each.outcome == "crashed" for each in losses) else "hung",
        runner_broke=any(each.runner_broke for each in losses),
        signals=tuple(-each.exit_status for each in losses if each.exit_status and each.exit_status < 0),
        findings=findings,
        trace=trace,
    )
    return with_circumstances(RankFailure("\n\n".join(each.text for each in losses)), circumstances)


def model_gap_in(error: BaseException) -> str | None:
    """If the case failed because it asked the device model for something that it lacks, say what."""
    for finding in circumstances_of(error).findings:
        if finding.is_model_gap:
            return finding.text
    return next((str(each) for each in causes_of(error) if is_model_gap(each)), None)


def missing_operator_in(error: BaseException) -> str | None:
    """Return the name of the aclnn operator that torch_npu did not find, if that is why it raised."""
    found = _MISSING_OPERATOR.search(str(error))
    return found[1] if found else None


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, then the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__
