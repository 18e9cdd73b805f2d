"""Reports of earlier releases open whole, and broken ones are refused with nothing overwritten."""

import json
import os
from pathlib import Path

import pytest

from npu_cts.harness.reports.files import MAX_BYTES, claim, read_report, withdraw, write_report
from npu_cts.harness.reports.verifying import contradictions_in
from npu_cts.harness.support.errors import SetupError

RELEASED = Path(__file__).with_name("format-1.json")
TEXT = RELEASED.read_text()


def only_what_is_in(old, new):
    if isinstance(old, dict):
        return {key: only_what_is_in(value, new[key]) for key, value in old.items()}
    return [only_what_is_in(*each) for each in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_a_report_of_format_1_opens_whole(tmp_path):
    write_report(report := read_report(RELEASED), tmp_path)
    written, released = json.loads((tmp_path / "report.json").read_text()), json.loads(TEXT)
    assert only_what_is_in(released, written) == released | {"format": 2}
    assert list(contradictions_in(report)) == []
    assert (report.build, report.stack.baseline.release) == (None, "2.13.0")
    assert {(case.outcome, case.standing, case.defect) for case in report.cases} >= {
        ("known defect", "inherited", "early-id-ignores-buffer")
    }
    assert read_report(tmp_path) == report


def test_a_report_of_format_2_opens_whole(tmp_path):
    sample = RELEASED.with_name("format-2.json")
    write_report(report := read_report(sample), tmp_path)
    assert json.loads((tmp_path / "report.json").read_text()) == json.loads(sample.read_text())
    assert list(contradictions_in(report)) == []
    assert {case.standing for case in report.cases} == {"new", "inherited", "fixed", "absent feature"}


def test_a_feature_that_format_1_did_not_know_is_neither_gained_nor_lost(npu_cts):
    samples = [RELEASED, RELEASED.with_name("format-2.json")]
    assert "fused-attention" in read_report(samples[1]).stack.features
    for pair in (samples, samples[::-1]):
        assert "fused attention" not in npu_cts("compare", *pair)[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_have_been_saved_on_windows(tmp_path, encoding):
    (tmp_path / "report.json").write_text(TEXT, encoding, newline="\r\n")
    assert read_report(tmp_path) == read_report(RELEASED)


BROKEN = {
    "empty": ("", "cut off"),
    "truncated": (TEXT[: len(TEXT) // 2], "cut off"),
    "another-document": ("[1]", "not a report"),
    "newer": ('{"format": 3, "unheard_of": 1}', "it has format 3, and this npu-cts reads formats up to 2"),
    "wrong-shape": ('{"format": 1, "stack": 1, "runs": [1], "cases": {}}', "at verdict"),
    "unknown-outcome": (TEXT.replace('"outcome": "passed"', '"outcome": "fine"'), "at cases.0.outcome"),
    "missing-part": ('{"format": 1}', "at verdict: Field required"),
    "deep": ("[" * 100_000, "recursion"),
    "binary": ("\udc80\udcff\udc80\udcff", "it is not UTF-8"),
    "huge": (None, f"larger than {MAX_BYTES} bytes"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_report_gets_status_2_and_the_cause(npu_cts, tmp_path, name):
    (text, cause), broken, earlier = BROKEN[name], tmp_path / "broken", tmp_path / "earlier"
    for folder in (broken, earlier):
        folder.mkdir()
    write_report(read_report(RELEASED), earlier)
    with (broken / "report.json").open("w", errors="surrogateescape") as file:
        file.truncate(MAX_BYTES + 1) if text is None else file.write(text)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    for arguments in (
        ("verify", broken),
        ("compare", earlier, broken),
        ("merge", broken, "-o", earlier),
        ("merge", earlier, "-o", broken),
    ):
        status, output = npu_cts(*arguments)
        assert (status, cause in output) == (2, True)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("name", ["report.html", "junit.xml"])
def test_no_file_that_is_not_a_report_is_withdrawn_or_claimed(tmp_path, name):
    (tmp_path / name).write_text("mine")
    withdraw(tmp_path)
    with pytest.raises(SetupError, match=f"its {name} is not from npu-cts"):
        claim(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (["npu-cts", "run", "--npu-report=out", "--co", "-q"], {}),
        (["npu-cts", "run", "-p", "no_such_plugin", "--npu-report", "out"], {}),
        (["pytest", "--npu-chip=none", "--npu-report=out"], {}),
        (["pytest", "--npu-expectations=absent"], {"pytest.ini": "[pytest]\naddopts = --npu-report=out"}),
        (["pytest", "--npu-report=out"], {"conftest.py": "import no_such_module"}),
    ],
    ids=["collect-only", "plugin", "argument", "expectations", "conftest"],
)
def test_an_earlier_report_is_withdrawn_before_anything_can_fail(project, command, files):
    for name, text in {"out/notes.txt": "mine", **files}.items():
        project.write(name, text)
    write_report(read_report(RELEASED), project.folder / "out")
    assert (project.run(*command).status == 0) == ("--co" in command)
    assert [each.name for each in (project.folder / "out").iterdir()] == ["notes.txt"]


def test_a_full_disk_is_named_with_the_path(tmp_path):
    (tmp_path / f".report.json.{os.getpid()}").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}/report.json'"):
        write_report(read_report(RELEASED), tmp_path)


def test_a_run_does_not_overwrite_a_file_that_is_not_a_report(project):
    name = "report.json"
    project.write(f"out/{name}", "mine")
    finished = project.suites("--npu-target=reference", "--npu-report=out")
    assert (finished.status, "will not write a report" in finished.output) == (2, True)
    assert "Traceback" not in finished.output
    assert [(path.name, path.read_text()) for path in (project.folder / "out").iterdir()] == [(name, "mine")]
