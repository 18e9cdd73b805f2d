"""Reports of earlier releases open whole, and broken ones are refused with nothing overwritten."""

import json
from pathlib import Path

import pytest

from npu_cts.harness.reports.files import MAX_BYTES, read_report, write_report
from npu_cts.harness.reports.verifying import contradictions_in

RELEASED = Path(__file__).with_name("format-1.json")
TEXT = RELEASED.read_text()


def test_a_report_of_format_1_opens_whole(tmp_path):
    write_report(report := read_report(RELEASED), tmp_path)
    assert json.loads((tmp_path / "report.json").read_text()) == json.loads(TEXT)
    assert list(contradictions_in(report)) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_may_have_been_saved_on_windows(tmp_path, encoding):
    (tmp_path / "report.json").write_text(TEXT, encoding, newline="\r\n")
    assert read_report(tmp_path) == read_report(RELEASED)


BROKEN = {
    "empty": ("", "cut off"),
    "truncated": (TEXT[: len(TEXT) // 2], "cut off"),
    "another-document": ("[1]", "not a report"),
    "newer": ('{"format": 2, "unheard_of": 1}', "it has format 2, and this npu-cts reads format 1"),
    "unknown-outcome": (TEXT.replace('"outcome": "passed"', '"outcome": "fine"'), "at cases.0.outcome"),
    "missing-part": ('{"format": 1}', "at verdict: Field required"),
    "deep": ("[" * 100_000, "recursion"),
    "binary": ("\udc80\udcff\udc80\udcff", "decode"),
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


@pytest.mark.parametrize("name", ["report.json", "report.html", "junit.xml"])
def test_a_run_does_not_overwrite_a_file_that_is_not_a_report(project, name):
    project.write(f"out/{name}", "mine")
    finished = project.suites("--npu-target=reference", "--npu-report=out")
    assert (finished.status, "will not write a report" in finished.output) == (2, True)
    assert "Traceback" not in finished.output
    assert [(path.name, path.read_text()) for path in (project.folder / "out").iterdir()] == [(name, "mine")]
