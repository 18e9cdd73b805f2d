"""What the plugin needs to know about a collected test."""

from pathlib import Path

import pytest

SUITES = (Path(__file__).parents[2] / "suites").resolve()
SESSION_FIXTURE = "_npu_session"
COLLECTED = pytest.StashKey[list[str]]()
"""Every case of the suites' files that were read."""


def uses_workers(item: pytest.Item) -> bool:
    return SESSION_FIXTURE in getattr(item, "fixturenames", ())


def case_id(item: pytest.Item) -> str | None:
    """The same in a checkout and when installed. None for a test that is not one of the suites'."""
    path = item.path.resolve()
    if not path.is_relative_to(SUITES):
        return None
    return f"{path.relative_to(SUITES).as_posix()}::{item.nodeid.partition('::')[2]}"


def marked(item: pytest.Item, marker: str) -> list[str]:
    return [each for mark in item.iter_markers(marker) for each in mark.args]
