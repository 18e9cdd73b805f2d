"""Programs that people really have give the CPU's results under the checker, with no finding."""

import sys

import pytest


@pytest.fixture(scope="module")
def run(run_cases):
    return run_cases("programs")


@pytest.mark.cases_of("programs")
def test_it_matches_the_cpu(run, case):
    run.check(case)


def test_the_checker_finds_nothing(run):
    assert run.findings == []


@pytest.mark.long
def test_whisper_tiny_matches_the_cpu(run_cases):
    run = run_cases("downloaded")
    run.check("whisper")
    assert run.findings == []


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--gradients"]], ids=["results", "gradients"])
def test_pytorchs_operator_database(project, options):
    finished = project.run(sys.executable, project.checkout / "tools/operator_database.py", *options)
    assert finished.status == 0, finished
