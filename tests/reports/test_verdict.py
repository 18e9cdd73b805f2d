"""When a report may say conformant, and what compare makes of two."""

import sys
from pathlib import Path

import pytest

from npu_cts.harness.reports.files import read_report, write_report
from npu_cts.harness.reports.verdict import summed_up

RELEASED = Path(__file__).with_name("format-1.json")


def made_up(target="hardware", profile="base", run=(), **last_case):
    """A complete and clean run, but for what is given. No such run has happened."""
    report = read_report(RELEASED)
    report.target, report.verdict.profile = target, profile
    report.runs = [report.runs[0].model_copy(update={"finished": True, "problems": [], **dict(run)})]
    clean = {"outcome": "passed", "reason": "", "excused": False, "failure": None}
    report.cases = [case.model_copy(update=clean) for case in report.cases]
    report.cases[-1] = report.cases[-1].model_copy(update=last_case)
    return summed_up(report)


@pytest.mark.parametrize(
    ("word", "changes"),
    [
        ("conformant", {}),
        ("conformant", {"outcome": "skipped", "excused": True}),
        ("conformant", {"outcome": "known defect", "excused": True}),
        ("passed", {"target": "emulated"}),
        ("passed", {"target": "reference"}),
        ("passed", {"outcome": "skipped"}),
        ("passed", {"outcome": "known defect"}),
        ("passed", {"run": {"caveats": ["--npu-example was given"]}}),
        ("incomplete", {"outcome": "not run"}),
        ("incomplete", {"run": {"finished": False}}),
        ("incomplete", {"run": {"problems": ["pytest ended with status 3"]}}),
        ("failed", {"profile": "full"}),
        ("failed", {"profile": "none-such"}),
        ("failed", {"outcome": "failed"}),
        ("failed", {"outcome": "hung"}),
        ("failed", {"outcome": "crashed"}),
    ],
    ids=str,
)
def test_the_verdict(word, changes):
    verdict = made_up(**changes).verdict
    assert (verdict.word, bool(verdict.reasons)) == (word, word != "conformant")


@pytest.mark.parametrize(
    ("was", "now", "title", "status"),
    [
        ("passed", "hung", "New failures (1)", 1),
        ("known defect", "failed", "New failures (1)", 1),
        ("passed", "known defect", "New known defects (1)", 1),
        ("failed", "skipped", "New skips (1)", 1),
        ("passed", "not run", "No longer run (1)", 1),
        ("crashed", "passed", "Fixes (1)", 0),
        ("known defect", "passed", "Fixes (1)", 0),
        ("skipped", "passed", "Newly passing (1)", 0),
        ("failed", "failed", "No case has changed", 0),
    ],
)
def test_compare(npu_cts, new_project, was, now, title, status):
    old, new = new_project().folder, new_project().folder
    write_report(made_up(outcome=was), old)
    write_report(made_up(outcome=now, reason="\x1b[2J"), new)
    found, output = npu_cts("compare", old, new)
    assert (found, title in output, "\x1b" in output) == (status, True, False)


@pytest.mark.long
@pytest.mark.deferring_wheel
def test_comparing_this_release_with_2_13_shows_the_lost_deferred_update(project):
    """2.13.0 is the one that `make setup` installs."""
    cases = ["graphs/test_deferred_update.py", "graphs/test_key_reuse.py", "-k", "compiler-free or any_lengths"]
    for name, program in (("old", Path(sys.executable).parent), ("new", project.checkout / ".venv/bin")):
        assert project.run(program / "npu-cts", "run", *cases, f"--npu-report={name}").status == 0
    finished = project.run("npu-cts", "compare", "old", "new")
    assert finished.status == 1
    assert "torch_npu 2.10.0.post7 -> 2.13.0" in finished.output
    assert "Lost features (1)\n  the deferred update\n" in finished.output
    assert "passed -> skipped (torch_npu 2.13.0 lacks the deferred update)" in finished.output
    assert "passed -> known defect (known defect of torch_npu 2.13.0: lengths-in-key" in finished.output
