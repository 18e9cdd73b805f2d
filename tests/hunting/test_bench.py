"""What a bench makes of each way in which a script can go wrong, and the hunts and reductions that use the bench.

They share a file so that they share one import of torch_npu.
"""

import textwrap
import time
from dataclasses import replace

import pytest

from npu_cts.harness.catalogue.faults import fault_named
from npu_cts.harness.hunting.faults.patches import patch_for
from npu_cts.harness.hunting.programs.program import Program, Step
from npu_cts.harness.hunting.reducing.users_script import Reduction, read_script
from npu_cts.harness.hunting.scripts.bench import Script
from npu_cts.harness.hunting.search.hunt import Hunt
from npu_cts.harness.hunting.search.running import script_for
from npu_cts.harness.hunting.search.triage import Triage

RACE = """\
data, side = torch.ones(8).npu(), torch.npu.Stream()
doubled = data * 2
with torch.npu.stream(side):
    total = doubled.sum()
torch.npu.synchronize()
"""


def kinds(outcome):
    return [symptom.kind for symptom in outcome.symptoms]


def test_a_sound_script_has_no_symptom_and_shows_what_it_reached(run):
    plain = run("torch.ones(2).npu()", follows_reach=True)
    with_a_stream = run("torch.ones(2).npu()\ntorch.npu.Stream().record_event().synchronize()", follows_reach=True)
    assert plain.symptoms == with_a_stream.symptoms == []
    assert any(line.startswith("npu/streams.py:") for line in with_a_stream.lines - plain.lines)
    assert any(place.startswith("aclrtRecordEvent ") for place in with_a_stream.places - plain.places)


@pytest.mark.parametrize(
    ("lines", "kind", "blamed"),
    [
        ("x = 1\nassert x == 2", "wrong", (3,)),
        ("torch.npu.set_device(99)", "error", (2,)),
        ("import os\nos._exit(7)", "error", ()),
        (RACE, "finding", (3, 5)),
        ("import os\nos.abort()", "crash", (3,)),
        ("import os\nif os.fork() == 0:\n    os.abort()\nos.wait()", "crash", (4,)),
    ],
    ids=["assertion", "exception", "status", "race", "crash", "crash of a child"],
)
def test_a_symptom_has_its_kind_and_its_lines(run, lines, kind, blamed):
    (symptom,) = run(lines).symptoms
    assert (symptom.kind, symptom.lines) == (kind, blamed)


def test_a_script_that_never_ends_is_a_hang_at_its_line(run):
    (symptom,) = run("import time\ntime.sleep(600)", seconds=0.5).symptoms
    assert (symptom.kind, symptom.lines) == ("hang", (3,))


def test_a_gap_of_the_emulator_is_ours_even_if_the_script_catches_it(run):
    lines = "try:\n    torch.ones(2, 2).npu().t().to('npu:1').cpu()\nexcept RuntimeError:\n    pass"
    assert kinds(run(lines))[0] == "ours"


def test_a_crash_inside_the_emulators_library_is_ours(run):
    lines = "import ctypes\ntorch.ones(1).npu()\nctypes.CDLL('libascendcl.so').aclDestroyTensor(ctypes.c_void_p(8))"
    assert kinds(run(lines)) == ["ours"]


@pytest.mark.long
def test_a_lost_server_is_ours_and_the_next_script_gets_another(run, bench):
    lines = f"import os\ntorch.ones(1).npu()\nos.kill({bench._emulators[0].pid}, 9)\ntorch.ones(1).npu().cpu()"
    assert kinds(run(lines)) == ["ours"]
    assert kinds(run("torch.ones(1).npu().cpu()")) == []


def test_a_seeded_hunt_finds_nothing_that_is_not_listed(bench, stack):
    search = Hunt(bench, stack, 2, 500, lambda problem: None)
    search.run(40)
    assert [(it.standing, it.symptom.text, it.script.text) for it in search.problems if it.standing != "known"] == []
    assert search.programs == 40
    assert len(search.kept) > 10
    assert any(line.startswith("npu/graphs.py") for line in search.lines)


@pytest.mark.long
def test_a_seed_repeats_a_hunt(bench, stack):
    def reach_of_each_program(seed):
        """A defect that depends on torch_npu's own threads may end a program early in one hunt and not in another."""
        search, runs = Hunt(bench, stack, seed, 500, lambda problem: None), []
        search.on_run = lambda program, written, outcome: runs.append((program, outcome))
        search.run(40)
        return [program for program, _ in runs], [None if it.symptoms else it.lines for _, it in runs]

    (first, reached), (again, reached_again), (other, _) = map(reach_of_each_program, (5, 5, 6))
    assert first == again != other
    assert {one == two for one, two in zip(reached, reached_again, strict=True) if one and two} == {True}


def program_with(triage, action_names, *traits):
    """Return the first program of these actions whose script has the traits."""

    def steps(names, seed):
        return tuple(
            Step(name, seed * 100 + number)
            if isinstance(name, str)
            else Step(name[0], seed * 100 + 50 + number, steps(name[1:], seed + 1))
            for number, name in enumerate(names)
        )

    programs = (Program("valid", seed, steps(action_names, 2 * seed)) for seed in range(5000))
    return next(program for program in programs if set(traits) <= triage.write(program).traits)


def examined(bench, triage, program):
    triage.examine(program, bench.run(script_for(program, triage.write(program), bench.machine)))
    triage.problems.sort(key=lambda problem: problem.name)
    return [(problem.standing, problem.defect) for problem in triage.problems]


REFUSED_CAPTURE = "wrong call=capture mode"


def test_a_known_defect_is_named_only_if_the_baseline_has_it(bench, stack, monkeypatch):
    monkeypatch.setattr("npu_cts.harness.hunting.search.investigation.as_a_user_runs_it", lambda script: script)
    fixed = replace(stack.baseline, release=replace(stack.baseline.release, defects=()))
    for its_stack, knows_defects, expected in [
        (stack, True, ("known", "refused-capture-keeps-stream")),
        (replace(stack, baseline=fixed), True, ("new", "refused-capture-keeps-stream")),
        (stack, False, ("new", None)),
    ]:
        triage = Triage(bench, its_stack, time.monotonic() + 500, knows_defects, lambda problem: None)
        assert examined(bench, triage, program_with(triage, ["wrong_call"], REFUSED_CAPTURE)) == [expected]


def test_a_known_defect_does_not_hide_a_bug_behind_it_and_one_cause_is_one_problem(bench, stack, monkeypatch):
    monkeypatch.setattr("npu_cts.harness.hunting.search.investigation.as_a_user_runs_it", lambda script: script)
    monkeypatch.setattr(bench, "fault", patch_for(fault_named("npu-generator-state-ignored")))
    triage = Triage(bench, stack, time.monotonic() + 500, True, lambda problem: None)
    both = program_with(triage, ["compute", "wrong_call", "change", "draw_again"], REFUSED_CAPTURE, "generator=state")
    expected = [("known", "refused-capture-keeps-stream"), ("new", None)]
    assert examined(bench, triage, both) == expected
    assert examined(bench, triage, program_with(triage, ["upload", "draw_again"], "generator=state")) == expected
    assert triage.problems[1].programs == 2
    assert "arange" not in triage.problems[1].script.text


def reduced(bench, tmp_path, monkeypatch, source):
    """A new interpreter takes seconds, so here the runs that would get one are forked too."""
    run = bench.run
    monkeypatch.setattr(bench, "run", lambda script: run(replace(script, is_cold=False)))
    (path := tmp_path / "mine.py").write_text(textwrap.dedent(source))
    original = Script(read_script(path), 60, bench.machine, original=path)
    reduction = Reduction(bench, original, time.monotonic() + 500, print)
    assert reduction.run(lambda runs: None)
    return reduction.best.splitlines()


def test_a_reduced_race_is_the_same_race_and_gains_no_other(bench, tmp_path, monkeypatch):
    source = """
        import json, torch, torch_npu
        side, unused = torch.npu.Stream(), json.dumps(1)
        data = torch.ones(8, device="npu") + 1
        side.wait_stream(torch.npu.current_stream())
        for _ in range(8):
            print("step")
        doubled = data * 2
        with torch.npu.stream(side):
            total = (data + doubled).sum()
        torch.npu.synchronize()
        """
    lines = reduced(bench, tmp_path, monkeypatch, source)
    assert "doubled = data * 2" in lines
    assert not any("print" in line or "range" in line for line in lines)


def test_a_reduced_assertion_fails_with_the_same_numbers(bench, tmp_path, monkeypatch):
    (tmp_path / "beside.py").write_text("STEP = 2")
    source = """
        import torch, torch_npu, beside
        total = torch.zeros(1, device="npu")
        total += beside.STEP
        other = total * 3
        assert total.item() == 3
        """
    lines = reduced(bench, tmp_path, monkeypatch, source)
    assert "total += beside.STEP" in lines
    assert "other = total * 3" not in lines
