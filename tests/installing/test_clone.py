"""`pytest -m npu` in a clone whose dependencies are installed, and in which npu-cts is not."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import npu_cts
from npu_cts.harness.reports.files import read_report


def test_the_suites_run_and_report_with_npu_cts_not_installed(project):
    environment = project.temporary / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "npu_cts" not in each.name:
            (packages / each.name).symlink_to(each)
    project.bin = environment / "bin"
    assert "No module named 'npu_cts'" in project.run("python", "-c", "import npu_cts", env={"PYTHONPATH": ""}).output

    arguments = ("-m", "npu", "-k", "padded_and_then or blocks_own_stream", f"--npu-report={project.folder}/out")
    finished = project.pytest(
        *arguments, command=("python", "-m", "pytest"), cwd=project.checkout, env={"PYTHONPATH": ""}
    )
    assert (finished.status, sorted(finished.outcomes.values())) == (0, ["passed", "xfailed"]), finished
    assert (project.folder / "out/report.html").exists()


@pytest.mark.long
@pytest.mark.parametrize("exists", [False, True])
def test_a_report_outside_the_clone_has_the_cases_that_xdists_workers_ran(project, exists):
    """pytest takes the folder for a path of tests while it looks for its root folder."""
    if exists:
        (project.folder / "out").mkdir()
    arguments = ("-m", "npu", "-k", "padded_and_then", "-n1", "--npu-target=reference", "-pno:cacheprovider")
    finished = project.run("pytest", *arguments, "--npu-report", project.folder / "out", cwd=project.checkout)
    assert (finished.status, read_report(project.folder / "out").counts["passed"]) == (0, 1), finished


def test_another_copy_of_the_plugin_does_not_judge_the_clones_cases(project):
    shutil.copytree(Path(npu_cts.__file__).parent, project.folder / "npu_cts")
    finished = project.run("pytest", "-m", "npu", cwd=project.checkout, env={"PYTHONPATH": str(project.folder)})
    assert (finished.status, "install the clone with" in finished.output) == (4, True)
