"""Triton kernels as tasks. This is here since vLLM's environment is the one that has triton-ascend."""

import json
import linecache
from pathlib import Path

PROGRAM = Path(__file__).with_name("with_kernels.py")


def test_kernels_compute_and_race_on_just_the_bytes_that_they_touch(project, checked):
    finished = project.run(*checked, "--", project.bin / "python", PROGRAM)
    assert "every case held" in finished.output

    race, gap = json.loads((project.folder / "findings.json").read_text())["findings"]
    assert (race["kind"], [each["task"] for each in race["accesses"]]) == ("race", ["fill_at", "fill_at"])
    assert gap["is_emulator_gap"]
    lines = [linecache.getline(str(PROGRAM), int(each["at"].rpartition(":")[2])) for each in race["accesses"]]
    assert "starts[1]" in lines[0]
    assert "starts[2]" in lines[1]
