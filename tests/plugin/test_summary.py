"""What a run of the suites shows while it goes on, and at its end."""

import re

HURRIED = """
    from npu_cts.harness.support import progress

    progress._SECONDS_BETWEEN_LINES = 0
    """


def test_a_run_shows_the_time_left_and_ends_with_a_line_for_each_area(project):
    project.write("hurried.py", HURRIED)
    defect = "streams/test_events.py::test_a_refused_wait_does_not_hold_its_stream"
    chosen = "graphs/test_capture.py", "streams/test_current_stream.py", defect
    options = "--npu-target=emulated", "--npu-devices=1", "-p", "hurried"
    finished = project.suites(*chosen, *options, env={"PYTHONPATH": str(project.folder)})
    assert finished.status == 0, finished
    assert re.search(rf"^npu-cts: 1 of {len(finished.cases)} cases, about \d+ (s|min) left$", finished.output, re.M)

    areas = dict(re.findall(r"^npu-cts: (\w+): +(\d.*)$", finished.output, re.M))
    assert list(areas) == ["graphs", "streams"]
    for word, outcome in (("passed", "passed"), ("skipped", "skipped"), ("expected failure", "xfailed")):
        counts = re.findall(rf"(\d+) {word}", " ".join(areas.values()))
        assert sum(map(int, counts)) == list(finished.outcomes.values()).count(outcome) > 0
    assert "XFAIL" not in finished.output
    assert "-rx gives the reason" in finished.output
