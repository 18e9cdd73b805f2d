"""`pytest -m npu` in a clone whose dependencies are installed, and in which npu-cts is not."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import npu_cts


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


def test_another_copy_of_the_plugin_does_not_judge_the_clones_cases(project):
    shutil.copytree(Path(npu_cts.__file__).parent, project.folder / "npu_cts")
    finished = project.run("pytest", "-m", "npu", cwd=project.checkout, env={"PYTHONPATH": str(project.folder)})
    assert (finished.status, "install the clone with" in finished.output) == (4, True)
