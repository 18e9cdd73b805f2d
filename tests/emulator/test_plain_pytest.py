"""`pytest --npu-emulate`, on a project that knows nothing of npu-cts."""

import json
import re

import pytest

CONFTEST = "import torch\nimport torch_npu\n"
TESTS = """
import unittest
import pytest, torch

def double(data):
    return data.npu() * 2

def race():
    data = double(torch.ones(4))
    with torch.npu.stream(torch.npu.Stream()):
        data.sum()

def test_plain():
    assert double(torch.arange(2.0)).tolist() == [0, 2]

def test_race_that_is_still_queued():
    race()

def test_after_the_race():
    test_plain()

def test_the_same_race_again():
    race()

def test_accepted():
    data = torch.ones(4).npu().abs_()
    with torch.npu.stream(torch.npu.Stream()):
        data.neg_()

@pytest.fixture(scope="module")
def engine():
    weights, graph = [double(torch.ones(4))], torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        weights[0].add_(1)
    return weights, graph

def test_replay(engine):
    engine[1].replay()

def test_replay_of_a_freed_weight(engine):
    engine[0].clear()
    engine[1].replay()

class TestWithUnittest(unittest.TestCase):
    def test_race_and_a_failure_of_its_own(self):
        race()
        self.fail()

def test_caught_error_in_the_task_queue():
    data, side, graph = torch.ones(4).npu(), torch.npu.Stream(), torch.npu.NPUGraph()
    event = side.record_event()
    with pytest.raises(RuntimeError, match="error code is 107024"), torch.npu.graph(graph):
        event.wait()
        data.add_(1)

def test_after_the_error():
    test_plain()
"""
ACCEPTED = """
format = 1
[[suppressions]]
task = "*Neg*"
reason = "We know."
[[suppressions]]
at = "gone.py"
reason = "It was mended."
"""


@pytest.fixture(scope="module", params=[[], pytest.param(["-n1"], marks=pytest.mark.long)], ids=["alone", "xdist"])
def checked(request, new_project):
    project = new_project()
    for name, text in (("conftest.py", CONFTEST), ("test_mine.py", TESTS), ("accepted.toml", ACCEPTED)):
        project.write(name, text)
    flags = "--npu-emulate", "--npu-check", "--npu-findings=found.json", "--npu-suppress=accepted.toml"
    finished = project.pytest(*flags, *request.param)
    return finished, json.loads((project.folder / "found.json").read_text()), project


def test_a_finding_fails_the_test_that_issued_it_and_no_other(checked):
    finished, _, _ = checked
    assert list(finished.outcomes.values())[:7] == ["passed", "failure"] * 2 + ["passed", "passed", "failure"]
    assert "wait_stream" in finished.cases["test_race_that_is_still_queued"].text


def test_a_finding_is_shown_beside_the_failure_of_a_unittest_case(checked):
    assert re.search(r"(?s)_ TestWithUnittest\S+ _.*AssertionError.*- npu-cts -+\nrace: ", checked[0].output)


def test_once_the_task_queue_has_stopped_later_tests_are_not_run(checked):
    finished, _, _ = checked
    assert finished.outcomes["test_after_the_error"] == "skipped"
    assert "not run" in finished.cases["test_after_the_error"].text
    assert finished.status == 1


def test_the_file_has_each_finding_with_its_test_and_the_unused_suppression(checked):
    finished, found, _ = checked
    assert [(each["test"].partition("::")[2], each["suppressed"]) for each in found["findings"]] == [
        ("test_race_that_is_still_queued", None),
        ("test_the_same_race_again", None),
        ("test_replay_of_a_freed_weight", None),
        ("TestWithUnittest::test_race_and_a_failure_of_its_own", None),
        ("test_accepted", "We know."),
    ]
    assert [each["at"] for each in found["unused_suppressions"]] == ["gone.py"]
    assert "suppression 2 (at = 'gone.py') matched nothing" in finished.output


@pytest.mark.long
def test_without_the_check_races_pass_and_the_fixtures_still_work(project):
    project.write("conftest.py", CONFTEST)
    ranks = "def test_ranks(npu_ranks):\n    npu_ranks(lambda npu: test_plain(), ranks=2)\n"
    project.write("test_mine.py", TESTS + ranks)
    finished = project.pytest("--npu-emulate", "-k", "not error and not freed and not unittest")
    assert (finished.status, set(finished.outcomes.values()), len(finished.outcomes)) == (0, {"passed"}, 7)
    assert "server is lost" not in finished.output


@pytest.mark.long
def test_a_race_at_import_fails_the_run_and_no_test(project):
    project.write("test_mine.py", TESTS + "race()")
    finished = project.pytest("--npu-emulate", "--npu-check", "-k", "test_plain")
    assert (finished.status, finished.outcomes) == (1, {"test_plain": "passed"})
    assert "outside any test: race" in finished.output


@pytest.mark.long
@pytest.mark.parametrize("file", ["conftest.py", "test_mine.py"])
def test_without_the_flag_the_import_error_says_how_to_get_it(project, file):
    project.write(file, CONFTEST)
    assert "add --npu-emulate" in project.pytest().output


@pytest.mark.long
def test_a_broken_file_gives_status_2_and_the_cause(project):
    project.write("accepted.toml", "format = 2")
    finished = project.pytest("--npu-emulate", "--npu-suppress=accepted.toml")
    assert (finished.status, "it has format 2" in finished.output) == (2, True)
