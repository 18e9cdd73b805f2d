"""The hooks that work once the plugin is in use: starting the target, skips, and known defects."""

import argparse
import contextlib
import os
import re
from collections.abc import Generator
from pathlib import Path

import pytest

from npu_cts.reference.device.config import MachineConfig

from .. import targets
from ..assertions.gate import GateError
from ..catalogue.expectations import Expectation
from ..catalogue.expectations.user_file import read_expectations
from ..catalogue.faults import REFERENCE, Fault, fault_named
from ..catalogue.stack import FEATURES, Stack
from ..support.errors import SetupError
from ..targets import Target
from ..workers.race_policy import FOR_OUR_BODIES, RacePolicy
from ..workers.session import Session, Started
from . import example_budget, reproduce
from .cases import COLLECTED, case_id, marked, needs_of, uses_workers
from .expecting import Expecting
from .options import machine_for
from .seeding import Seeding, target_for
from .spanning import cluster_of
from .summary import Summary
from .traces import save_trace

BAD_INPUT = 2
_SECOND_LEVEL = re.compile(r"\s*\+?0*2(?![0-9])")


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
        option = config.option
        self._expecting = Expecting(_users_expectations(option))
        cards, requested = option.npu_devices, option.npu_target or "auto"
        self.machine, self.target = machine_for(option), targets.wanted(requested, cards is not None)[0]
        try:
            if cards is not None and cards < 1:
                raise SetupError(f"--npu-devices must be at least 1, not {cards}")
            self._fault = None if option.npu_fault is None else fault_named(option.npu_fault)
            target = self.target = targets.choose(
                requested if self._fault is None else target_for(self._fault, requested), cards is not None
            )
            _check_flags(option, target, self.machine, self._fault)
            reproduce.check_token(config)
        except SetupError as error:
            self.problem = str(error)
            return
        self.session = Session(target, option.npu_workers, self.machine, cards, option.npu_dialect, cluster_of(config))
        config.add_cleanup(self.session.pool.close)
        Summary.of(config).target = target
        if self._fault is not None:
            config.pluginmanager.register(Seeding(self._fault))
            (lasting := contextlib.ExitStack()).enter_context(example_budget.without_shrinking())
            config.add_cleanup(lasting.close)

    @property
    def stack(self) -> Stack | None:
        """Known from the first case on."""
        return self._started.stack if self._started else None

    def start(self, session: pytest.Session) -> Started:
        """If the target cannot be loaded, the first case says why and the run stops."""
        if self._started is None and self.problem is None:
            try:
                self._expecting.check(self.session.started.stack, self._config.stash.get(COLLECTED, []))
                if self._fault is not None:
                    self.session.seed(self._fault)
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
        if unknown := [each for each in marked(item, "npu_needs") if each not in FEATURES]:
            pytest.fail(f"unknown features {unknown}: there are {sorted(FEATURES)}", pytrace=False)
        started = self.start(item.session)
        stack = started.stack
        policy = RacePolicy(looks=bool(item.config.option.npu_check)) if case_id(item) is None else FOR_OUR_BODIES
        started.ranks.race_policy = started.fresh.race_policy = policy
        if absent := [FEATURES.get(n, n) for n in needs_of(item) if n not in stack.features | stack.allocator_keys]:
            # Reported at the case's line, and not at this one.
            raise pytest.skip.Exception(f"{stack.name} lacks {' and '.join(absent)}", _use_item_location=True)
        if item.get_closest_marker("npu_captures") and _SECOND_LEVEL.match(os.environ.get("TASK_QUEUE_ENABLE", "")):
            raise pytest.skip.Exception("no graph can be captured under TASK_QUEUE_ENABLE=2", _use_item_location=True)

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
            error = call.excinfo.value if call.excinfo else None
            if isinstance(error, GateError) and case_id(item) and "value-wait" not in stack.features:
                report.outcome = "skipped"
                report.longrepr = (
                    str(item.path),
                    (item.location[1] or 0) + 1,
                    f"{stack.name} lacks {FEATURES['value-wait']}",
                )
            self._expecting.apply(item, error, report, stack)
        if report.failed and call.excinfo is not None and hasattr(report.longrepr, "addsection"):
            command = reproduce.command(item, self.session.target, call.excinfo.value)
            report.longrepr.addsection("to reproduce", command)  # type: ignore[union-attr]
            if self.session.pool.fault is None and (where := save_trace(item, call.excinfo.value)):
                report.longrepr.addsection("timeline", where)  # type: ignore[union-attr]
        Summary.attach(report, self.session.target, stack)
        return report


def _check_flags(option: argparse.Namespace, target: Target, machine: MachineConfig, fault: Fault | None) -> None:
    if fault is not None and fault.runtime != REFERENCE and target is Target.REFERENCE:
        raise SetupError(f"the fault {fault.name} is for torch_npu, which is not installed")
    if option.npu_nodes is not None and target is Target.REFERENCE:
        raise SetupError("--npu-nodes needs torch_npu: the reference's ranks are threads of one process")
    if option.npu_dialect and target is not Target.REFERENCE:
        raise SetupError("--npu-dialect is for --npu-target reference: torch_npu has a dialect of its own")
    for flag in ("perturb", "chip", "cann", "check"):
        if getattr(option, f"npu_{flag}") and target is Target.HARDWARE:
            raise SetupError(f"--npu-{flag} changes the device model, which the hardware target does not use")
    if target is Target.REFERENCE and not machine.has_value_waits:
        raise SetupError(f"the reference needs value waits, which CANN {option.npu_cann} lacks")


def _users_expectations(option: argparse.Namespace) -> list[Expectation]:
    try:
        return [] if option.npu_expectations is None else read_expectations(Path(option.npu_expectations))
    except SetupError as error:
        pytest.exit(str(error), returncode=BAD_INPUT)
