"""One-line bugs in a copy of the installed torch_npu must fail the cases that are there to catch them."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path

import pytest

TREE = "npu/_graph_tree.py"
FENCE = r"self\.graph\.graph_dispatch_mode\.update_stream\.wait_stream\(\s*torch\.npu\.current_stream\(\)\s*\)"
RELEASE = importlib.metadata.version("torch-npu")


def changed_wheel(project, changes):
    """The variables that put a torch_npu with these regular-expression changes before the installed one."""
    installed = Path(importlib.util.find_spec("torch_npu").origin).parent
    copy = project.folder / "wheel/torch_npu"
    for original in installed.rglob("*"):
        if original.is_file() and "__pycache__" not in original.parts and "include" not in original.parts:
            (link := copy / original.relative_to(installed)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(original)
    for name, pattern, replacement in changes:
        text, count = re.subn(pattern, replacement, (copy / name).read_text())
        assert count == 1, f"{pattern} is in {name} {count} times"
        (copy / name).unlink()
        (copy / name).write_text(text)
    # Relative, as a user would type it. Workers that missed it would test the installed wheel, and pass.
    return {"PYTHONPATH": "wheel"}


def test_deleting_the_fence_fails_a_case(project):
    env = changed_wheel(project, [(TREE, FENCE, "pass")])
    finished = project.suites("-k", "unsynchronised and compiler-free and others-first", env=env)
    (case,) = finished.cases.values()
    assert (finished.status, case.outcome) == (1, "failure"), finished
    assert re.search("graph against eager|which no queued task sets", case.text), finished


@pytest.mark.deferring_wheel
def test_deferring_under_launch_blocking_fails_a_case(project):
    env = changed_wheel(project, [(TREE, r"if _npu_launch_blocking_enabled\(\):", "if False:")])
    finished = project.suites("-k", "order_of_replay_and_update and compiler-free", env=env)
    assert sorted(finished.outcomes.items()) == [
        ("test_the_order_of_replay_and_update[default-compiler-free]", "passed"),
        ("test_the_order_of_replay_and_update[launch-blocking-compiler-free]", "failure"),
    ], finished
    assert "which no queued task sets" in finished.output


@pytest.mark.deferring_wheel
def test_a_pinned_release_that_loses_a_feature_fails_and_an_unknown_one_skips(project):
    removal = [
        (TREE, r"def _can_defer_aclgraph_update_after_replay", "def _gone"),
        (TREE, r"if _can_defer_aclgraph_update_after_replay\(.*\):", "if False:"),
    ]
    selection = ("-k", "order_of_replay_and_update and default-compiler-free")
    env = changed_wheel(project, removal)
    assert list(project.suites(*selection, env=env).outcomes.values()) == ["failure"]

    (version := project.folder / "wheel/torch_npu/version.py").unlink()
    version.write_text(f"__version__ = '{RELEASE}+vendor'\ngit_version = 'unknown'\n")
    finished = project.suites(*selection, env=env)
    assert list(finished.outcomes.values()) == ["skipped"], finished
    assert "is not a pinned release" in finished.output
