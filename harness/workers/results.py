"""Turning what every rank left into one result, one skip or one failure."""

import logging
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from npu_cts.emulator.device.findings import Finding
from npu_cts.support.errors import RankFailure, add_note

from ..assertions.logs import GRAPH_LOGGER, Log
from ..assertions.numerics import tally
from ..targets.features import AbsentFeature
from . import pickling
from .failures import Circumstances, failure_of, trouble_of, with_circumstances
from .messages import Ending, Outcome, Records
from .policy import Policy
from .troubles import Trouble
from .worker_group import Round

_ECHOED_CHARACTERS = 10_000


@dataclass(frozen=True)
class RankResult:
    rank: int
    value: Any
    """What the body returned."""
    stdout: Log = field(repr=False)
    stderr: Log = field(repr=False)
    """Native code's too."""
    _records: Records = field(repr=False)
    races: Sequence[str] | None = None
    """With races="report", those of all ranks. None where nothing looked for them, as on a card."""
    race_findings: Sequence[Finding] = field(default=(), repr=False)
    """The races as data, with those that are excused as a known defect. This is for the suites' own cases."""
    ended_by: signal.Signals | None = None
    """The signal by which the rank's process ended, if the call's `absence` allows that."""

    @property
    def log(self) -> Log:
        """This is the graph log. Turn it on with `logs=True`, with torch._logging.set_logs or with TORCH_LOGS."""
        return self.logged(GRAPH_LOGGER)

    def logged(self, logger: str, level: int = logging.DEBUG) -> Log:
        """Return the records of a logger and its children, from `level` up."""

        def is_below(name: str) -> bool:
            return name == logger or name.startswith(f"{logger}.")

        records = [each for each in self._records.kept if is_below(each.logger) and each.level >= level]
        # A body may turn a logger on and off again. Then only its records show that it was on.
        lowest = min([self._records.levels.get(logger, sys.maxsize), *(each.level for each in records)])
        gap = None
        if lowest > level:
            gap = f"nothing was being captured, as the logger was not on at {logging.getLevelName(level)}"
        elif any(map(is_below, self._records.cut)):
            gap = "it logged more than is kept"
        return Log(f"logger {logger} of rank {self.rank}", [each.message for each in records], gap)


def judge(
    done: Round, findings: Sequence[Finding], policy: Policy, trace: Callable[[], str | None]
) -> list[RankResult]:
    """Return each rank's result. Raise if any rank failed, and otherwise skip if any rank skipped."""
    __tracebackhide__ = True
    _echo_output(done)
    outcomes = [done.outcomes[rank] for rank in sorted(done.outcomes)]
    for each in outcomes:
        tally.add(each.comparisons)
    findings = [*findings, *(finding for each in outcomes for finding in each.findings)]
    failing = [each for each in findings if policy.rule.fails(each)]
    if policy.absence:
        failing = [finding for finding in failing if not policy.absence.explains(finding)]
    if done.was_killed:
        # We have killed the workers, and one may have lived just long enough to miss another.
        told = "".join(outcome.text for outcome in outcomes)
        failing = [finding for finding in failing if not finding.follows_lost_rank or finding.is_told_by(told)]
    has_raised = any(outcome.ending is Ending.RAISED or outcome.thread_errors for outcome in outcomes)
    if done.losses or done.orphaned_errors or failing or has_raised:
        traces = [each.trace for each in outcomes if each.trace]
        raise _failure(done, outcomes, failing, max(traces, key=len) if traces else trace())
    for each in outcomes:
        if each.ending is Ending.LACKED_A_FEATURE:
            raise AbsentFeature(each.text)
    races = [each for each in findings if each.is_from_checker]
    reported = [each.text for each in races if not policy.rule.excuses(each)] if policy.reports else None
    for ending, stop in ((Ending.XFAILED, pytest.xfail), (Ending.SKIPPED, pytest.skip)):
        if reasons := [f"rank {each.rank}: {each.text}" for each in outcomes if each.ending is ending]:
            stop("; ".join(reasons))
    silent = [
        Outcome(rank, Ending.RETURNED, pickling.dumps(None), "", Records(), (), {}, None, ())
        for rank in done.signals.keys() - done.outcomes.keys()
    ]
    ordered = sorted([*outcomes, *silent], key=lambda outcome: outcome.rank)
    return [_result_of(outcome, done, reported, races) for outcome in ordered]


def with_later_races(results: Sequence[RankResult], findings: Sequence[Finding], policy: Policy) -> list[RankResult]:
    """Add the races of work that ran only when the workers exited, as it may after an injection."""
    races = [each for each in findings if each.is_from_checker]
    reported = [each.text for each in races if not policy.rule.excuses(each)]
    return [
        replace(result, races=[*(result.races or ()), *reported], race_findings=[*result.race_findings, *races])
        for result in results
    ]


def _failure(done: Round, outcomes: Sequence[Outcome], findings: Sequence[Finding], trace: str | None) -> BaseException:
    """Choose the one error to raise, and add all else that went wrong to it as notes.

    A lost worker comes first, as it makes other ranks raise. Then comes the lowest rank, so that the choice is stable.
    """
    raised = [
        (outcome.rank, _exception_of(payload, text), text)
        for outcome in outcomes
        for payload, text in [
            *[(outcome.payload, outcome.text)] * (outcome.ending is Ending.RAISED),
            *outcome.thread_errors,
        ]
    ]
    errors = [error for _, error, _ in raised]
    troubles = [loss.trouble for loss in done.losses]
    for error in errors:
        told = [finding for finding in findings if finding.is_told_by(error)]
        if not (done.losses and any(finding.follows_lost_rank for finding in told)):
            troubles.append(Trouble(error, findings=told, is_second_error=_place_of(error) != _place_of(errors[0])))
    for lost in done.orphaned_errors:
        raised.append((lost.rank, error := _exception_of(lost.payload, lost.text), lost.text))
        troubles.append(Trouble(error, is_second_error=True))
    untold = [finding for finding in findings if not any(map(finding.is_told_by, errors))]
    troubles += map(trouble_of, untold)

    if done.losses or not raised:
        shown = [trouble for trouble in troubles if trouble.kind != "raised"]
        error, found = RankFailure(str(failure_of(shown))), []
    else:
        rank, error, _ = raised.pop(0)
        add_note(error, f"raised on rank {rank}")
        found = [f"the device model found a {finding}" for trouble in troubles for finding in trouble.findings]
    runner_broke = any(loss.runner_broke for loss in done.losses)
    with_circumstances(error, Circumstances.of(troubles, trace, runner_broke))
    for note in (
        *(f"rank {rank} raised too:\n{text}" for rank, _, text in raised),
        *done.stopped,
        *dict.fromkeys(found),
    ):
        add_note(error, note)
    for each in outcomes:
        if each.ending in (Ending.SKIPPED, Ending.XFAILED):
            add_note(error, f"rank {each.rank} {each.ending.value}: {each.text}")
    return error


def _exception_of(payload: bytes, text: str) -> BaseException:
    try:
        error: BaseException = pickling.loads(payload)
    except Exception:
        return RankFailure(text)
    return error


def _place_of(error: BaseException) -> tuple[object, ...]:
    """Ranks that run one body and fail in the same way raise one type through the same lines."""
    return type(error), *((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))


def _result_of(outcome: Outcome, done: Round, reported: Sequence[str] | None, races: Sequence[Finding]) -> RankResult:
    try:
        value = pickling.loads(outcome.payload)
    except Exception as error:
        raise RankFailure(f"rank {outcome.rank} returned a value that cannot be unpickled: {error!r}") from None

    def output(name: str) -> Log:
        text, dropped = next(its for ranks, its in getattr(done, name).items() if outcome.rank in ranks)
        gap = f"its first {dropped} bytes were not kept" if dropped else None
        return Log(f"{name} of rank {outcome.rank}", text.splitlines(), gap)

    logs = output("stdout"), output("stderr"), outcome.records
    return RankResult(outcome.rank, value, *logs, reported, races, done.signals.get(outcome.rank))


def _echo_output(done: Round) -> None:
    """Hand the workers' output to pytest, which shows it as it shows a test's own."""
    for stream, outputs in ((sys.stdout, done.stdout), (sys.stderr, done.stderr)):
        for ranks, (text, dropped) in outputs.items():
            label = f"[rank {','.join(map(str, ranks))}]"
            if left_out := dropped + max(len(text) - _ECHOED_CHARACTERS, 0):
                print(f"{label} ... about {left_out} bytes left out ...", file=stream)
            for line in text[-_ECHOED_CHARACTERS:].splitlines():
                print(label, line, file=stream)
