"""A probe notices a stack that differs from the model, and that changes whose a failure is, but never the verdict."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from npu_cts.harness.catalogue.requirements import catalogue
from npu_cts.harness.catalogue.stack import FEATURES, Stack
from npu_cts.harness.probes import PROBES
from npu_cts.harness.probes.probe import HELD, NOT_HELD
from npu_cts.harness.reports.files import read_report
from npu_cts.harness.targets.cann import CannError, MissingCall
from npu_cts.harness.workers.failures import Loss, failure_from
from npu_cts.harness.workers.observing import observe

EVERY_PROBE = "npu_assumption or npu_disturbing"
REFUTED = "cann.synchronise-in-capture"


def against_the_contrary(project, *arguments, **env):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    env |= {"PYTHONPATH": path, "CONTRARY_FILE": str(project.temporary / "contrary")}
    finished = project.suites("-pcontrary", "--npu-report=out", *arguments, env=env)
    return finished, read_report(project.folder / "out")


def test_each_assumption_has_a_probe_and_supports_requirements_that_exist():
    assumptions = {name: each for name, each in catalogue().items() if each.level == "assumption"}
    assert assumptions.keys() == PROBES.keys()
    for name, assumption in assumptions.items():
        assert set(assumption.supports) <= catalogue().keys() - assumptions.keys()
        # Such a probe is run after a failure, without being asked for.
        assert not (assumption.supports and PROBES[name].disturbs)


@pytest.fixture(scope="module")
def without_refusals(new_project):
    """Here CANN lets a stream that is capturing be synchronised."""
    project = new_project()
    selection = f"(synchronising_during_a_capture and stream.synchronize) or {REFUTED} or cann.free"
    return project, *against_the_contrary(project, "-k", selection, CONTRARY_TO=REFUTED)


@pytest.mark.long
def test_a_case_that_rests_on_a_refuted_assumption_is_ours(without_refusals):
    _, finished, report = without_refusals
    (case,) = [each for each in report.cases if each.selected]
    assert (case.failure.owner, case.standing, case.assumption) == ("suite", "refuted assumption", REFUTED)
    assert f"npu-cts: ours: {case.id}\n" in finished.output
    assert f"Ours: the case rests on the assumption {REFUTED}" in finished.output
    assert ": 0 new failures" in finished.output


@pytest.mark.long
def test_the_report_says_where_stack_and_model_agree_and_differ(without_refusals, npu_cts):
    project, finished, report = without_refusals
    assert {(each.id, each.outcome, each.model, each.seen) for each in report.assumptions} == {
        (REFUTED, "differs", "error 107027", "success"),
        ("cann.free", "agrees", "the call returned at once", "the call returned at once"),
    }
    assert not any("probes/" in case.id for case in report.cases)
    assert "npu-cts: probes of the model: 1 agree, 1 differ, 0 not run\n" in finished.output
    assert "<td>error 107027<td>success" in (project.folder / "out/report.html").read_text()
    assert npu_cts("verify", project.folder / "out")[1].startswith("The report adds up")


@pytest.mark.long
def test_every_probe_differs_where_its_assumption_is_turned_round_and_fails_nothing(project):
    finished, report = against_the_contrary(project, "-m", EVERY_PROBE, "-k", "test_assumptions")
    assert {each.id: each.outcome for each in report.assumptions} == dict.fromkeys(PROBES, "differs")
    # Each has seen the other behaviour, and none has merely broken down.
    assert [each for each in report.assumptions if "Error" in each.seen or "Failure" in each.seen] == []
    assert (finished.status, set(finished.outcomes.values())) == (0, {"xfailed"})
    assert against_the_contrary(project, "-k", "cann.cross-card-wait", "--npu-strict")[0].status == 1


@pytest.mark.long
def test_every_wait_that_a_probe_makes_through_torch_npu_has_a_time_out(project):
    names = {name for name, probe in PROBES.items() if probe.uses_torch_npu}
    arguments = "-m", EVERY_PROBE, "-k", " or ".join(names), "--npu-strict"
    assert against_the_contrary(project, *arguments, WAITS_FILE=str(project.folder / "waits"))[0].status == 0
    waits = [line.split() for line in (project.folder / "waits").read_text().splitlines()]
    assert {name for name, *_ in waits} == names
    last_calls = {}
    for name, process, call, milliseconds in waits:
        # As torch_npu ends a group it waits for its events, but by then the worker has waited for the whole device.
        is_over = (last_calls.get(process), call) == ("aclrtSynchronizeDeviceWithTimeout", "aclrtSynchronizeEvent")
        assert int(milliseconds) > 0 or is_over, f"{name} calls {call} with no time-out"
        last_calls[process] = call


def observed(assumption, result, *, may_disturb=False, **stack):
    """Observe a probe whose worker gives this result, or raises it."""

    def fresh(*arguments, **options):
        if isinstance(result, Exception):
            raise result
        return [SimpleNamespace(value=result)]

    stack = {"chip": "Ascend910B3", "cann": "8.5.0", "is_modelled": False, **stack}
    stack = Stack("2", "2", 2, frozenset(FEATURES), None, frozenset(), padding=32, **stack)
    observation, refutes = observe(assumption, fresh, stack, may_disturb)
    return observation.outcome, refutes


@pytest.mark.parametrize(
    ("assumption", "result", "is_modelled", "expected"),
    [
        ("cann.free", "another answer", True, ("differs", True)),
        ("cann.free", CannError("aclrtFree", 507000), False, ("differs", True)),
        ("cann.free", MissingCall("this CANN lacks aclrtFree"), False, ("not run", False)),
        ("cann.free", failure_from([Loss("crashed", "lost", runner_broke=True)]), False, ("not run", False)),
        ("hccl.collective-awaits-all", "another answer", False, ("differs", True)),
        ("hccl.collective-awaits-all", "another answer", True, ("differs", False)),
        ("hccl.collective-awaits-all", RuntimeError("the build is broken"), False, ("differs", False)),
    ],
)
def test_only_a_difference_of_the_stack_beneath_the_build_refutes(assumption, result, is_modelled, expected):
    assert observed(assumption, result, is_modelled=is_modelled) == expected


def test_a_real_wait_for_another_card_is_made_only_when_asked_for_and_never_where_torch_npu_avoids_it():
    assert observed("cann.cross-card-wait", NOT_HELD) == ("agrees", False)
    for assumption in ("cann.cross-card-wait", "cann.interprocess-event"):
        assert observed(assumption, HELD, cann="9.2.0") == ("not run", False)
        assert observed(assumption, HELD, cann="9.2.0", may_disturb=True) == ("agrees", False)
    assert observed("cann.interprocess-event", HELD, chip="Ascend950PR_9599", may_disturb=True) == ("not run", False)


@pytest.mark.long
@pytest.mark.parametrize(
    "stack",
    [
        "--npu-cann=8.5",
        "--npu-chip=A3 --npu-cann=9.2 --npu-driver=25.2.0 --npu-rehearse --npu-workers=fork",
        "--npu-chip=310P",
        "--npu-cann=8.1.RC1",
    ],
)
def test_every_probe_agrees_with_the_model(project, stack):
    finished = project.suites("-m", EVERY_PROBE, "--npu-strict", *stack.split())
    assert (finished.status, ", 0 differ, " in finished.output) == (0, True), finished
    assert list(finished.outcomes.values()).count("passed") > 10
