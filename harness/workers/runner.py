"""Runs a body on some ranks. This is what the `npu_ranks` and `npu_fresh` fixtures give."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from npu_cts.emulator.device.config import NAMED_SCHEDULES, MachineConfig
from npu_cts.emulator.device.injections import CallRecord, Injection
from npu_cts.emulator.device.stack_names import parse_cann
from npu_cts.emulator.device.stacks import series_of
from npu_cts.emulator.launching.injections import injections_from, why_unfired
from npu_cts.support.errors import OuterTimeout, SetupError

from ..assertions.absence import Absence
from ..targets.features import AbsentFeature
from ..targets.inventory import variables_that_change_the_test
from . import calls, pickling, rewritten
from .failures import Circumstances, with_circumstances
from .ledger import Ledger
from .messages import Job
from .policy import Policy
from .pool import Needs, Pool, PooledGroup, environment_with
from .results import RankResult, judge, with_later_races

DEFAULT_TIMEOUT = 120.0
# Many faults are hangs, and each would take minutes to show with the usual patience.
_TIMEOUT_WITH_FAULT, _PATIENCE_WITH_FAULT = 30.0, {"stall_seconds": 2.0, "peer_seconds": 10.0}
# Either would make torch ignore a request for logs.
_LOG_VARIABLES = ("TORCH_LOGS", "TORCH_NPU_LOGS")


@contextlib.contextmanager
def _outer_limit(describe: Callable[[], str], runner_broke: Callable[[], bool]) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except pytest.fail.Exception as timeout:  # Only pytest-timeout's signal handler raises it in here.
        error = OuterTimeout(f"{timeout}\n{describe()}")
        raise with_circumstances(error, Circumstances("hung", runner_broke=runner_broke())) from None


class _Checkout:
    """One case's use of a worker group. After a failure the group is gone, so the next case gets clean processes."""

    def __init__(
        self, pool: Pool, pooled: PooledGroup, fresh: bool, logs: bool, timeout: float, policy: Policy
    ) -> None:
        self.is_open = True
        self.must_fire: Sequence[Injection] = ()
        self._pool, self._pooled = pool, pooled
        self._fresh, self._logs, self._timeout, self._policy = fresh, logs, timeout, policy
        pooled.cases[os.environ.get("PYTEST_CURRENT_TEST", "a case").rpartition(" (")[0]] = None
        pooled.rule = policy.rule

    def run(self, call: bytes, module: str | None, last: bool) -> list[RankResult]:
        __tracebackhide__ = True
        if not self.is_open:
            raise RuntimeError("these ranks have been closed, or have failed")
        try:
            # Ranks that wait for an absent one could neither finish their work nor exit.
            kills = last and self._policy.absence is not None
            results = self._judged_round(call, module, last and not kills, kills)
            if last and self._fresh and not kills and (failure := self._pool.retire(self._pooled)):
                raise failure
            if last and self._policy.reports:
                results = with_later_races(results, self._pooled.findings_at_exit, self._policy)
            if last and (unfired := self._pooled.calls.unfired(self.must_fire)):
                raise SetupError(why_unfired(unfired[0], self._pooled.calls))
        except BaseException as error:
            self.abandon()
            if isinstance(error, Exception | OuterTimeout):
                self._pool.ledger.note(error)
            raise
        if last and (self._fresh or kills):
            self.abandon()
        elif last:
            self.is_open = False
            self._pool.keep(self._pooled)
        return results

    def finish(self) -> None:
        """End ranks that the test has left open, and check the work that they have queued."""
        try:
            self._judged_round(_pickled(calls.hand_over), None, last=False, kills=True)
        except Exception as error:
            self._pool.ledger.note(error, is_raised=False)
        finally:
            self.abandon()

    def abandon(self) -> None:
        self.is_open = False
        self._pooled.resources.close()

    def _judged_round(self, call: bytes, module: str | None, last: bool, kills: bool = False) -> list[RankResult]:
        __tracebackhide__ = True
        modules, group = rewritten.test_modules(module), self._pooled.group
        job = Job(call, modules, list(sys.path), self._logs, not last, self._policy.absent_features)
        with _outer_limit(group.stacks, lambda: self._pool.has_lost_emulator):
            done = group.run(job, self._timeout, self._policy.absence.signals if self._policy.absence else {})
        if self._pool.has_lost_emulator:
            raise SetupError("\n\n".join(["the emulator's server was lost", *(loss.text for loss in done.losses)]))
        trace = self._pool.trace(self._pooled) if done.losses else None  # Only now does it show what is stuck.
        if kills or not done.has_returned:
            group.kill()  # The device model then runs, and checks, the work that the ranks have left queued.
            done.was_killed = True
        findings = self._pool.take_findings(self._pooled)
        return judge(done, findings, self._policy, lambda: trace or self._pool.trace(self._pooled))


class Remote:
    """An object that lives on each rank from step to step, for state machines."""

    def __init__(self, checkout: _Checkout, module: str | None) -> None:
        self._checkout = checkout
        self._module = module

    @property
    def is_open(self) -> bool:
        return self._checkout.is_open

    def call(self, method: str, *args: Any) -> list[RankResult]:
        __tracebackhide__ = True
        return self._checkout.run(_pickled(calls.step, method, *args), self._module, last=False)

    def close(self) -> None:
        __tracebackhide__ = True
        if self._checkout.is_open:
            self._checkout.run(_pickled(calls.forget), self._module, last=True)

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Runner:
    def __init__(self, pool: Pool, machine: MachineConfig, cards: int, fresh: bool) -> None:
        self._pool, self._machine, self._cards, self._fresh = pool, machine, cards, fresh
        self._checkouts: list[_Checkout] = []
        self.policy = Policy()
        """For calls that do not say."""
        self.last_calls = CallRecord()
        """The calls to CANN of the latest body, if it had injections."""

    @property
    def cards(self) -> int:
        """This is how many cards the run has, and so the most ranks that a call can have."""
        return self._cards

    def __repr__(self) -> str:
        return "npu_fresh" if self._fresh else "npu_ranks"

    def __call__(self, body: Callable[..., Any], /, *args: Any, **options: Any) -> list[RankResult]:
        """Run `body(npu, *args)` on each rank, and give the results in order of rank. Options: see `_begin`."""
        __tracebackhide__ = True
        call = _pickled(body, *args)
        return self._begin(**options).run(call, getattr(body, "__module__", None), last=True)

    def remote(self, factory: Callable[..., Any], /, *args: Any, **options: Any) -> Remote:
        """Build `factory(npu, *args)` on each rank, and keep it there until the Remote is closed."""
        __tracebackhide__ = True
        call, module = _pickled(calls.create, factory, *args), getattr(factory, "__module__", None)
        checkout = self._begin(**options)
        checkout.run(call, module, last=False)
        return Remote(checkout, module)

    def count_calls(self, body: Callable[..., Any], /, *args: Any, **options: Any) -> CallRecord:
        """Run the body in new workers, and return the calls that they have made to CANN."""
        __tracebackhide__ = True
        self(body, *args, counts_calls=True, **options)
        return self.last_calls

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """The caller judges what goes wrong in this block, so none of it is held against the test."""
        ledger, self._pool.ledger = self._pool.ledger, Ledger()
        try:
            yield
        finally:
            self._pool.ledger = ledger

    def finish_open_remotes(self) -> None:
        """What goes wrong in them is left in the pool's ledger."""
        while self._checkouts:
            if (checkout := self._checkouts.pop()).is_open:
                checkout.finish()

    def _begin(
        self,
        *,
        ranks: int = 1,
        cards: int | None = None,
        env: Mapping[str, str | None] | None = None,
        logs: bool = False,
        schedule: str | int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        races: str | None = None,
        cann: str | None = None,
        absence: Absence | None = None,
        inject: str | Sequence[str] = (),
        counts_calls: bool = False,
    ) -> _Checkout:
        """Rank r runs on device r. In `env`, None unsets a variable. `logs` turns the graph log on.

        A device model gets the `schedule` and at least the version of `cann`. Cards keep their own.
        """
        __tracebackhide__ = True
        cards = ranks if cards is None else cards
        _check_options(ranks, cards, env or {}, schedule, timeout)
        policy = replace(self.policy.for_call(races, self._pool.has_device_model), absence=absence)
        if cards > self._cards:
            pytest.skip(f"needs {cards} cards, and this run has {self._cards}")
        unset = list(variables_that_change_the_test()) if policy.clears_variables else []
        if logs:
            unset += _LOG_VARIABLES
        environment = environment_with({**dict.fromkeys(unset), **(env or {})})
        machine = self._machine
        if self._pool.has_device_model:
            machine = replace(
                machine, checked=policy.looks, schedule=machine.schedule if schedule is None else schedule
            )
            # The stand-in libraries are built once, and those of the oldest CANN lack calls that later ones have.
            if cann is not None and machine.platform.exports_value_waits:
                machine = replace(machine, cann=max(machine.cann, parse_cann(cann), key=series_of))
        injections = injections_from([inject] if isinstance(inject, str) else inject, machine.plugins)
        if injections or counts_calls:
            if not self._pool.can_inject:
                raise AbsentFeature("injection")
            machine = replace(machine, injections=(*machine.injections, *injections), counts_calls=True)
        # Calls are counted from the start of a process.
        is_fresh = self._fresh or machine.watches_calls
        if self._pool.fault is not None:
            machine = replace(machine, **_PATIENCE_WITH_FAULT)  # type: ignore[arg-type]
            timeout = min(timeout, _TIMEOUT_WITH_FAULT)
        with _outer_limit(lambda: "while waiting for cards or for workers", runner_broke=lambda: True):
            needs = Needs(ranks, cards, environment, self._pool.folder or Path.cwd(), machine)
            pooled = self._pool.take(needs, reuse=not is_fresh)
        self._checkouts = [checkout for checkout in self._checkouts if checkout.is_open]
        self._checkouts.append(_Checkout(self._pool, pooled, is_fresh, logs, timeout, policy))
        self._checkouts[-1].must_fire, self.last_calls = injections, pooled.calls
        return self._checkouts[-1]


def _check_options(ranks: int, cards: int, env: Mapping[str, object], schedule: object, timeout: float) -> None:
    if not 1 <= ranks <= cards:
        raise ValueError(f"{ranks} ranks on {cards} cards: there must be a rank, and a card for each")
    if not timeout > 0:
        raise ValueError(f"timeout must be positive, not {timeout}")
    if not (schedule is None or isinstance(schedule, int) or schedule in NAMED_SCHEDULES):
        raise ValueError(f"schedule {schedule!r} is neither a seed nor one of {NAMED_SCHEDULES}")
    for name, value in env.items():
        if not isinstance(value, str | None) or "\0" in (value or ""):
            raise ValueError(f"env[{name!r}] must be None or a string with no NUL, not {value!r}")
        if name == "ASCEND_RT_VISIBLE_DEVICES":
            raise ValueError(f"{name} is set from the cards that the case leases: pass cards=N")


def _pickled(body: Callable[..., Any], *args: Any) -> bytes:
    try:
        return pickling.dumps((body, args))
    except Exception as error:
        raise TypeError(f"the body or one of its arguments cannot be sent to a worker: {error}") from error
