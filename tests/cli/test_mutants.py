"""npu-cts mutants, and the edits that it makes."""

import ast
import re

import pytest

from npu_cts.harness.targets import builds
from npu_cts.harness.targets.instrumenting import Rewriter

SOURCE = b'''
LIMIT = 1

def note(seen, value):
    """This is no statement."""
    log.debug("noted")
    local = value + 1
    if local > LIMIT:
        seen["big"] = True
    seen.setdefault("all", []).append(local)
    return seen
'''


def test_each_edit_changes_just_its_own_statement_while_it_is_active():
    rewritten, board = Rewriter("a.py", 100, SOURCE), {0: 0}
    names = {"__npu_cts_board__": board, "log": type("Log", (), {"debug": print})}
    exec(compile(rewritten.tree, "a.py", "exec"), names)

    assert names["note"]({}, 0) == {"all": [1]}
    assert sorted(board) == [0, 106, 107, 108, 110, 111]
    assert sorted(each.line for each in rewritten.statements) == [6, 7, 8, 9, 10, 11]
    results = {}
    for mutant in rewritten.mutants:
        board[0] = mutant.number
        results[mutant.edit] = names["note"]({}, 1), names["note"]({}, 0)
    assert results == {
        "negate": ({"all": [2]}, {"big": True, "all": [1]}),
        "drop the store": ({"all": [2]}, {"all": [1]}),
        "drop the call": ({"big": True}, {}),
    }
    assert ast.unparse(rewritten.tree).startswith("LIMIT = 1\n")


def test_a_place_outside_the_core_is_refused(npu_cts):
    status, output = npu_cts("mutants", "--under", "profiler")
    assert status == 2
    assert "npu/graphs.py" in output


@pytest.mark.long
def test_one_case_catches_the_edits_that_it_reaches_and_the_wheel_stays_as_it_was(project):
    before = (wheel := builds.package_folder() / "npu/streams.py").read_bytes()
    case = "streams/test_identity.py::test_an_external_event_uses_the_current_stream_unless_it_is_given_one"
    finished = project.run("npu-cts", "mutants", case, "--under", "npu/streams.py", "--jobs", "1")
    assert finished.status == 0
    assert re.search(
        r"^not reached: npu/streams.py:\d+: drop the call `super.*synchronize", finished.output, re.MULTILINE
    )
    assert not re.search(
        r"^(survived|not reached): .*ExternalEvent, self\)\.(wait|record)", finished.output, re.MULTILINE
    )
    assert re.search(r"^\d+ of \d+ \(\d+\.\d%\) mutants caught", finished.output, re.MULTILINE)
    assert wheel.read_bytes() == before
