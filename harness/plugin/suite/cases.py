"""What the plugin needs to know about a collected test."""

import re
from pathlib import Path

import pytest

from npu_cts.support.internals import wraps_fixture

from ...targets.features import ALLOCATOR_KEYS

SUITES = (Path(__file__).parents[3] / "suites").resolve()
SESSION_FIXTURE = "_npu_session"
COLLECTED = pytest.StashKey[list[str]]()
"""Every case of the suites' files that were read."""


def uses_workers(item: pytest.Item) -> bool:
    """Before pytest 9, a test's fixtures leave out those that only an overridden one asks for."""
    is_wrapped = any(wraps_fixture(item, name) for name in ("npu_ranks", "npu_fresh", "npu_stack"))
    return is_wrapped or SESSION_FIXTURE in getattr(item, "fixturenames", ())


def case_id(item: pytest.Item) -> str | None:
    """Return an id that is the same in a checkout and when installed, or None for a user's own test."""
    return _id_of(item.path, item.nodeid)


def case_id_at(config: pytest.Config, nodeid: str) -> str | None:
    """Find a case's id from its node id, as an xdist controller has no items.

    The path in a node id starts at the root folder. For a file outside that, it starts at the collected folder.
    """
    starts = [config.rootpath, *(config.invocation_params.dir / argument for argument in config.args)]
    files = [start / nodeid.partition("::")[0] for start in starts]
    return _id_of(next(filter(Path.is_file, files), files[0]), nodeid)


def _id_of(file: Path, nodeid: str) -> str | None:
    path = file.resolve()
    if not path.is_relative_to(SUITES):
        return None
    return f"{path.relative_to(SUITES).as_posix()}::{nodeid.partition('::')[2]}"


def is_probe(item: pytest.Item) -> bool:
    return item.get_closest_marker("npu_assumption") is not None


def opt_in_markers(item: pytest.Item) -> list[str]:
    """The case runs only if -m names one of these, as it could disturb others who use the card."""
    return [marker for marker in ("npu_exhausting", "npu_disturbing") if item.get_closest_marker(marker)]


def marked(item: pytest.Item, marker: str) -> list[str]:
    return [argument for mark in item.iter_markers(marker) for argument in mark.args]


def needs_of(item: pytest.Item) -> list[str]:
    """Return its features, and then its allocator keys."""
    words = set(re.findall(r"\w+", " ".join(marked(item, "npu_needs_keys"))))
    return [*marked(item, "npu_needs"), *sorted(words.intersection(ALLOCATOR_KEYS))]
