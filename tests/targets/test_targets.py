"""A run says what it ran on, and never passes on less than was asked for."""

import os
import re
import resource

import pytest

from npu_cts.emulator.device.config import MachineConfig
from npu_cts.emulator.launching.service import Emulator
from npu_cts.harness import targets
from npu_cts.harness.targets import Target
from npu_cts.harness.workers.session import Session
from npu_cts.support.errors import SetupError

ONE_CASE = "def test_one(npu_ranks):\n    assert npu_ranks(lambda npu: npu.rank)[0].value == 0\n"


@pytest.mark.parametrize(
    ("arguments", "env", "complaint"),
    [
        (["--npu-target=hardware"], {}, "(?s)CANN is missing.*driver is missing"),
        (["--npu-devices=2"], {}, "hardware target .chosen because --npu-devices was given"),
        ([], {"ASCEND_RT_VISIBLE_DEVICES": "4,5"}, "chosen because ASCEND_RT_VISIBLE_DEVICES is set"),
        ([], {"ASCEND_HOME_PATH": "/nowhere"}, "chosen because ASCEND_HOME_PATH is set"),
        (["--npu-target=emulated"], {"PATH": ""}, "needs a C compiler"),
        (["--npu-target=reference", "--assert=plain"], {"PYTHONOPTIMIZE": "1"}, "assertions are off"),
        (["--npu-target=emulated"], {"HOME": "/no/home", "XDG_CACHE_HOME": ""}, r"no home folder \(/no/home\)"),
        (["--npu-devices=0"], {}, "at least 1"),
        (["--npu-schedule=soon"], {}, "--npu-schedule"),
        (["--npu-example=$(x)"], {}, "--npu-example takes"),
    ],
)
def test_a_target_that_cannot_run_is_refused_before_any_case(project, arguments, env, complaint):
    finished = project.suites(*arguments, env=env)
    assert finished.status == pytest.ExitCode.USAGE_ERROR, finished
    assert re.search(complaint, finished.output), finished
    assert finished.cases == {}


@pytest.mark.parametrize(("limit", "flag"), [(resource.RLIMIT_AS, "-v"), (resource.RLIMIT_FSIZE, "-f")])
def test_a_low_ulimit_is_named(monkeypatch, limit, flag):
    monkeypatch.setattr(
        resource, "getrlimit", lambda which: (8 << 30 if which == limit else resource.RLIM_INFINITY, -1)
    )
    for start in (Emulator, lambda: targets.choose("reference", cards_requested=False)):
        with pytest.raises(SetupError, match=f"`ulimit {flag}` allows 8.0 GiB"):
            start()


def test_an_emulated_run_cannot_pose_as_hardware(project):
    inside = ("npu-cts", "emulate", "--", project.bin / "npu-cts", "run")
    finished = project.pytest("--npu-target=hardware", command=inside)
    assert finished.status == pytest.ExitCode.USAGE_ERROR, finished
    assert "stand-in of `npu-cts emulate`" in finished.output


@pytest.mark.long
def test_a_run_inside_the_emulator_says_that_no_hardware_ran(project):
    inside = ("npu-cts", "emulate", "--", project.bin / "npu-cts", "run")
    finished = project.pytest("streams/test_pools.py", command=inside)
    assert finished.status == 0, finished
    assert re.search(r"target emulated .*: no hardware ran\n$", finished.output)


@pytest.mark.long
def test_workers_look_for_the_marker_too(monkeypatch, tmp_path):
    emulator, session = Emulator(), Session(Target.HARDWARE, None, MachineConfig(), None)
    for name, value in emulator.environment(os.environ, emulator.open_machine(MachineConfig())).items():
        monkeypatch.setenv(name, value)
    try:
        with pytest.raises(SetupError, match="the target is hardware, but torch_npu has loaded the emulator's CANN"):
            _ = session.started
    finally:
        session.pool.close()
        emulator.close()


def test_without_torch_npu_auto_takes_the_reference_and_emulated_is_refused(monkeypatch):
    assert targets.choose("auto", cards_requested=False) is Target.EMULATED
    monkeypatch.setattr(targets, "_has_torch_npu", lambda: False)
    assert targets.choose("auto", cards_requested=False) is Target.REFERENCE
    with pytest.raises(SetupError, match="torch_npu is not installed"):
        targets.choose("emulated", cards_requested=False)


@pytest.mark.long
def test_fewer_cards_than_asked_for_stops_the_run(project):
    finished = project.suites("--npu-target=reference", "--npu-devices=3", env={"ASCEND_RT_VISIBLE_DEVICES": "4,5"})
    assert finished.status == 1, finished
    (case,) = finished.cases.values()
    assert "2 cards are visible within ASCEND_RT_VISIBLE_DEVICES='4,5', and the run needs 3" in case.text


@pytest.mark.long
def test_a_torch_npu_that_crashes_on_import_is_reported(project):
    project.write("broken/torch_npu/__init__.py", "import os; print('last words', flush=True); os.abort()")
    finished = project.suites(env={"PYTHONPATH": str(project.folder / "broken")})
    assert finished.status == 1, finished
    (case,) = finished.cases.values()
    assert "killed by SIGABRT" in case.text
    assert "last words" in case.text


@pytest.mark.long
def test_a_run_in_which_everything_is_skipped_fails(project):
    finished = project.suites("graphs/test_collectives_in_graphs.py", "--npu-target=reference", "--npu-devices=1")
    assert set(finished.outcomes.values()) == {"skipped"}, finished
    assert finished.status == 1
    assert "FAILED: nothing was executed" in finished.output


@pytest.mark.long
def test_with_no_flag_the_header_and_the_last_lines_name_the_target(project):
    project.write("test_it.py", ONE_CASE)
    finished = project.pytest()
    assert finished.status == 0, finished
    target = "npu-cts: target emulated (torch_npu 2.13.0 over an emulated CANN)"
    assert target in finished.output.partition("test_it.py")[0]
    assert finished.output.splitlines()[-3:] == [
        "npu-cts: torch_npu 2.13.0 lacks the deferred update",
        "npu-cts: to test the deferred update, run in a checkout: make conformance RELEASE=2.10.0.post7",
        f"{target}: no hardware ran",
    ]


@pytest.mark.long
def test_the_profile_is_enforced(project):
    project.write("test_it.py", ONE_CASE)
    finished = project.pytest("--npu-profile=full")
    assert (finished.status, finished.outcomes) == (1, {"test_one": "passed"}), finished
    assert "FAILED: the profile full needs deferred-update" in finished.output


def test_other_peoples_runs_are_untouched(project):
    project.write(
        "test_it.py",
        """
        import os, sys

        def test_plain():
            assert not {"torch", "pydantic", "npu_cts.harness.workers", "npu_cts.harness.reports"} & sys.modules.keys()
            assert "TORCH_DEVICE_BACKEND_AUTOLOAD" not in os.environ
        """,
    )
    finished = project.pytest(env={"ASCEND_RT_VISIBLE_DEVICES": "4,5"})
    assert (finished.status, finished.outcomes) == (0, {"test_plain": "passed"}), finished
    assert "npu-cts:" not in finished.output


def test_collecting_the_suites_imports_no_torch(project):
    project.write("spy.py", "import sys\ndef pytest_unconfigure(): print('torch:', 'torch' in sys.modules)")
    finished = project.suites("--collect-only", "-p", "spy", env={"PYTHONPATH": str(project.folder)})
    assert finished.status == 0, finished
    assert "torch: False" in finished.output
