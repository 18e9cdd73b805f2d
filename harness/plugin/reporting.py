"""--npu-report, in pytest's main process: the folder is kept up to date, so a killed run leaves what finished."""

import datetime
import shlex
import time
from collections.abc import Iterable
from pathlib import Path

import pytest

import npu_cts

from ..catalogue.identity import content_hash
from ..reports import files, schema
from ..reports.privacy import scrubbed
from ..reports.schema import FAILURES, Case, Failure, Node, Observation, Report, Shard, Stack, Suite, Verdict
from ..reports.verdict import headline, summed_up
from ..support.errors import SetupError
from ..targets import Target, inventory
from ..workers.nodes.description import describe_build, describe_node
from .cases import case_id_at
from .evidence import ATTRIBUTE, Evidence
from .facts import observation_on
from .listing import listed_cases
from .run import BAD_INPUT, Run
from .summary import Summary, lists_only

_SECONDS_BETWEEN_VIEWS = 5.0
_BEFORE, _DURING = "the run ended before this case", "the run ended during this case"


def start_reporting(config: pytest.Config) -> None:
    run = Run.of(config)
    if lists_only(config):
        return
    config.pluginmanager.register(Evidence(run))
    if not hasattr(config, "workerinput"):
        try:
            config.pluginmanager.register(Reporting(config, run))
        except SetupError as error:
            pytest.exit(str(error), returncode=BAD_INPUT)


class Reporting:
    def __init__(self, config: pytest.Config, run: Run) -> None:
        self._config, self._began, self._views_written = config, time.monotonic(), 0.0
        self._folder = config.invocation_params.dir / Path(config.option.npu_report)
        files.claim(self._folder)
        self._listed = {name: each for name, each in listed_cases().items() if not each.is_probe}
        self._observations: dict[str, Observation] = {}
        self._cases = {name: self._new_case(name) for name, each in self._listed.items() if not each.opt_in}
        self._record = _record_of(config, run)
        self._report = Report(
            format=2,
            verdict=Verdict(
                word="incomplete",
                profile=config.option.npu_profile or "base",
                hardware_ran=False,
                complete=False,
                reasons=[],
            ),
            target=run.target.value,
            suite=Suite(version=npu_cts.__version__, content_hash=content_hash()),
            build=None if run.target is Target.REFERENCE else describe_build(),
            stack=None,
            counts={},
            runs=[self._record],
            cases=[],
            assumptions=[],
        )
        self._write(views=True)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._select(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._select(ids)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if (case := self._case_of(nodeid)) and case.outcome == "not run":
            case.reason = _DURING
            self._write()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        evidence = getattr(report, ATTRIBUTE, {})
        if "stack" in evidence:
            self._report.stack = Stack(**evidence["stack"])
            self._record.nodes = [Node(**each) for each in evidence["nodes"]]
        if observation := observation_on(report):
            self._observations[observation["id"]] = Observation(**observation)
        if (case := self._case_of(report.nodeid)) is None:
            return
        ending = evidence["case"] if evidence else _lost_with_its_process(case, report)
        update = {**ending, "run": 0, "seconds": round(case.seconds + report.duration, 3)}
        update["comparisons"] = [*case.comparisons, *update.get("comparisons", ())]
        # The first failure stands, whatever a teardown or a plugin that retries makes of it.
        if case.outcome not in FAILURES:
            self._cases[case.id] = Case(**{**dict(case), **update})
        if "outcome" in update:
            self._write(views=report.failed)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._record.finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if exitstatus != pytest.ExitCode.OK and not any(case.failure for case in self._cases.values()):
            self._record.problems.append(f"pytest ended with status {int(exitstatus)}")
        report = self._write(views=True)
        Summary.of(self._config).notes.append(f"the report in {self._config.option.npu_report}: {headline(report)}")

    def _new_case(self, name: str) -> Case:
        return Case(id=name, requirements=self._listed[name].requirements, reason=_BEFORE)

    def _case_of(self, nodeid: str) -> Case | None:
        return self._cases.get(case_id_at(self._config, nodeid) or "")

    def _select(self, nodeids: Iterable[str]) -> None:
        selected = {case_id_at(self._config, nodeid) for nodeid in nodeids}
        for name in self._listed:
            if name in selected:
                self._cases.setdefault(name, self._new_case(name))
            elif name in self._cases:
                self._cases[name].selected, self._cases[name].reason = False, "not selected"

    def _write(self, views: bool = False) -> Report:
        self._record.seconds = round((now := time.monotonic()) - self._began, 1)
        self._report.cases, self._report.assumptions = list(self._cases.values()), list(self._observations.values())
        if views := views or now > self._views_written + _SECONDS_BETWEEN_VIEWS:
            self._views_written = now
        try:
            files.write_report(report := summed_up(self._report), self._folder, views)
        except OSError as error:
            pytest.exit(f"cannot write the report: {error}", returncode=BAD_INPUT)
        return report


def _record_of(config: pytest.Config, run: Run) -> schema.Run:
    option, arguments = config.option, list(config.invocation_params.args)
    # `npu-cts run` puts its own arguments first, and the last of them names the cache.
    own = next((at + 1 for at, each in enumerate(arguments) if each.startswith("cache_dir=")), 0)
    words = ["npu-cts", "run", *arguments[own:]] if config.getini("npu_cts_run") else ["pytest", *arguments]
    splits, group = (config.getoption(name, None) for name in ("splits", "group"))
    return schema.Run(
        command=shlex.join(map(scrubbed, words)),
        hypothesis_seed=str(config.getoption("hypothesis_seed", None) or 0),
        schedule="none" if run.target is Target.HARDWARE else str(run.machine.schedule),
        rehearsal=run.machine.rehearsed,
        shard=Shard(group=group, splits=splits) if splits and group else None,
        started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        seconds=0,
        finished=False,
        nodes=[describe_node(run.target, run.machine)],
        settings={name: value and scrubbed(value) for name, value in inventory.settings().items()},
        cleared={name: scrubbed(value) for name, value in inventory.variables_that_change_the_test().items()},
        problems=[scrubbed(run.problem)] if run.problem else [],
        caveats=[f"--npu-{flag} was given" for flag in ("fault", "example") if getattr(option, f"npu_{flag}")],
    )


def _lost_with_its_process(case: Case, report: pytest.TestReport) -> dict[str, object]:
    """xdist makes such a report when one of its workers dies."""
    text, rerun = scrubbed(str(report.longrepr)), shlex.join(["npu-cts", "run", case.id])
    failure = Failure(owner="broken runner", error_code=None, details=text, rerun=rerun)
    return {"outcome": "crashed", "reason": text.partition("\n")[0], "excused": False, "failure": failure}
