"""A known defect must fail, and in the way that is known."""

import pytest

WITH_EXPECTATIONS = """
    import dataclasses
    from npu_cts.harness.stack import Expectation, Stack

    def expecting(*entries, pinned=True):
        expectations = tuple(Expectation(case, failure, "a known defect", "none") for case, failure in entries)
        Stack.with_pinned_facts = lambda self: dataclasses.replace(self, pinned=pinned, expectations=expectations)

    def pytest_runtest_call(item):
        def fail(*args):
            raise AssertionError("9 warm-ups")
        item.module.assert_reuse = fail
        item.module.MOST_KEYS = 0
"""
REUSE, OTHER_INTS = "test_new_lengths_reuse_the_recording", "test_an_int_outside_the_plan_makes_a_key"
FILE = "graphs/test_key_reuse.py"


def run(project, expectations, selection):
    project.write("plugin.py", f"{WITH_EXPECTATIONS}\n    expecting({expectations})")
    options = ("-p", "plugin", "--npu-target=reference", "-k", f"({selection}) and not ascendc")
    return project.suites(FILE, *options, env={"PYTHONPATH": str(project.folder)})


def test_an_expected_failure_counts_and_a_pass_or_another_failure_does_not(project):
    entries = [(REUSE, "9 warm-ups"), (OTHER_INTS, ".*"), ("test_no_key_holds_a_length", "something else")]
    expectations = ", ".join(repr((f"{FILE}::{case}", failure)) for case, failure in entries)
    finished = run(project, expectations, " or ".join(case for case, _ in entries))
    assert list(finished.outcomes.values()) == ["xfailed", "failure", "failure"], finished
    assert "passed, but the reference runtime is listed as having this defect" in finished.cases[OTHER_INTS].text


def test_an_expectation_that_names_no_case_stops_the_run(project):
    finished = run(project, repr((f"{FILE}::test_gone", "")), OTHER_INTS)
    assert finished.status == pytest.ExitCode.TESTS_FAILED, finished
    assert "names no case" in finished.output


def test_only_a_diagnostic_is_excused_on_a_release_that_is_not_pinned(project):
    finished = run(project, "pinned=False", f"{REUSE} or no_key_holds")
    assert list(finished.outcomes.values()) == ["failure", "xfailed"], finished
