"""npu-cts draft-release, on a made-up report in which each case ends as the catalogue says of a release."""

import shutil
from pathlib import Path

import pytest

from npu_cts.harness.catalogue import releases
from npu_cts.harness.catalogue.expectations.defects import known_defects
from npu_cts.harness.reports.files import read_report, write_report
from npu_cts.harness.reports.schema import Baseline, Build, Case
from npu_cts.harness.reports.verdict import summed_up

SAMPLE = read_report(Path(__file__).with_name("format-1.json"))
FAILURE = next(case.failure for case in SAMPLE.cases if case.failure)
UNSEEN = ["attention-leaves-capture-unjoined", "fraction-before-any-device", "no-value-wait"]


def report_of(folder, release, *more_cases):
    """The release is new to the suite, whose baseline for it is 2.10.0.post7."""
    baseline, report = releases.release_named("2.10.0.post7"), SAMPLE.model_copy(deep=True)
    report.build = Build(version="9", distribution="9", git_version=None, files_hash="sha256:9")
    stack = report.stack
    stack.baseline = Baseline(release=baseline.version, next_release=None, is_ancestor=True)
    stack.features = sorted(release.features | baseline.features | {"value-wait", "default-device"})
    stack.features_not_found = sorted(baseline.features - release.features - {"graph-tree"})
    stack.dialect, stack.allocator_keys = release.dialect.value, sorted(release.allocator_keys)
    report.cases = list(more_cases)
    for name, defect in known_defects().items():
        ending = {"outcome": "passed"}
        if name in release.defects and name not in UNSEEN:
            ending = {"outcome": "failed", "failure": FAILURE, "standing": "defect of another release", "defect": name}
        report.cases += [Case(id=each, requirements=[], **ending) for each in defect.cases]
    write_report(summed_up(report), folder)
    return folder


@pytest.mark.parametrize("version", ["2.10.0.post4", "2.9.0.post9"])
def test_the_draft_is_the_releases_file(npu_cts, tmp_path, version):
    release = releases.release_named(version)
    status, output = npu_cts("draft-release", report_of(tmp_path, release))
    (file := tmp_path / f"{version}.toml").write_text(output)
    drafted = releases.read_release(file)
    assert (status, drafted.dialect, drafted.allocator_keys) == (0, release.dialect, release.allocator_keys)
    assert drafted.features == release.features
    # What this machine could not show comes from the baseline, and the draft says so.
    assert set(drafted.defects) == {*release.defects, *UNSEEN}
    assert f"are taken from 2.10.0.post7: {', '.join(UNSEEN)}\n" in output


def test_the_draft_can_be_sent_to_the_file_of_its_own_baseline(npu_cts, tmp_path, monkeypatch):
    report = report_of(tmp_path, releases.release_named("2.10.0.post7"))
    folder = shutil.copytree(Path(releases.__file__).parent, tmp_path / "releases")
    (folder / "2.10.0.post7.toml").write_text("")
    monkeypatch.setattr(releases, "__file__", str(folder / "__init__.py"))
    releases.known_releases.cache_clear()
    try:
        status, output = npu_cts("draft-release", report)
    finally:
        releases.known_releases.cache_clear()
    assert (status, '"deferred-update"' in output) == (0, True)


def test_an_unexplained_failure_is_named_and_an_incomplete_run_is_refused(npu_cts, tmp_path):
    release = releases.release_named("2.13.0")
    failed = Case(id="odd", requirements=[], outcome="failed", reason="why", failure=FAILURE, standing="new")
    status, output = npu_cts("draft-release", report_of(tmp_path, release, failed))
    assert (status, "unexplained: odd: why" in output) == (1, True)
    status, output = npu_cts("draft-release", report_of(tmp_path, release, Case(id="left", requirements=[])))
    assert (status, "must be of a complete run" in output) == (2, True)
