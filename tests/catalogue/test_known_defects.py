"""Each script in docs/known-defects.md shows its symptom under npu-cts emulate."""

import importlib.metadata
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from npu_cts.harness.catalogue.expectations.defects import known_defects
from npu_cts.harness.catalogue.releases import known_releases

RELEASE = importlib.metadata.version("torch-npu")
NEWEST_IN_CI = "2.13.0"
PAGE = (Path(__file__).parents[2] / "docs/known-defects.md").read_text()
ENTRY = re.compile(
    r"^### (?P<name>\S+)\n.*?^- Releases: (?P<releases>.*?)\n- Workaround: .*?"
    r"^```python\n(?P<script>.*?)^```\n\n```console\n\$ (?P<command>.*?)\n(?P<output>.*?)^```",
    re.MULTILINE | re.DOTALL,
)


class Entry(NamedTuple):
    name: str
    releases: str
    script: str
    command: str
    output: str


ENTRIES = [Entry(**match.groupdict()) for match in ENTRY.finditer(PAGE)]
WITH_NO_CASE = {"external-event-leak", "dropout-guard-misses", "priority-option-depends-on-order"}


def releases_in(entry):
    return [each for each in known_releases() if each in re.findall(r"[0-9][\w.]*\w", entry.releases)]


def test_the_page_and_the_data_name_the_same_defects_and_releases():
    assert len(ENTRIES) == PAGE.count("\n### ")
    assert {entry.name for entry in ENTRIES} - WITH_NO_CASE == known_defects().keys()
    for entry in ENTRIES:
        if entry.name not in WITH_NO_CASE:
            assert releases_in(entry) == [
                version for version, each in known_releases().items() if each.was_run and entry.name in each.defects
            ]


def on_this_release():
    """CI runs them all on its newest release, and on the older one those that the newest lacks."""
    for entry in ENTRIES:
        if RELEASE in releases_in(entry):
            marks = [pytest.mark.deferring_wheel] * (NEWEST_IN_CI not in releases_in(entry))
            yield pytest.param(entry, id=entry.name, marks=marks)


@pytest.mark.parametrize("entry", list(on_this_release()))
def test_the_script_shows_the_symptom(project, entry):
    project.write("script.py", entry.script)
    program, *arguments = (sys.executable if word == "python" else word for word in shlex.split(entry.command))
    finished = project.run(program, *arguments, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})

    assert entry.output
    for line in entry.output.splitlines():
        assert re.search(".*".join(map(re.escape, line.split("…"))), finished.output)
    stuck = "npu-cts emulate: " in entry.output
    assert finished.status == (
        3 if stuck else 1 if re.search(r"^\S*(Error|\.exc\.)", entry.output, re.MULTILINE) else 0
    )
