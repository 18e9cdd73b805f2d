"""The suites on the oldest version of each library that pyproject.toml allows."""

import importlib.metadata
import subprocess
import sys

import pytest
from packaging.requirements import Requirement


@pytest.mark.long
def test_the_suites_the_report_and_the_faults_work_with_the_oldest_libraries(project):
    needs = [each for each in map(Requirement, importlib.metadata.requires("npu-cts")) if each.marker is None]
    oldest = [f"{each.name}=={bound.version}" for each in needs for bound in each.specifier if bound.operator == ">="]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", project.folder / "oldest"]
    subprocess.run([*install, *oldest], check=True)
    # The other plugins that are installed here may need a newer pytest.
    env = {"PYTHONPATH": "oldest", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    env["PYTEST_PLUGINS"] = "pytest_timeout,_hypothesis_pytestplugin"

    finished = project.suites("--npu-target=reference", "--npu-report=out", env=env)
    assert (finished.status, "pytest-8.2.0" in finished.output) == (0, True), finished
    assert project.run("npu-cts", "verify", "out", env=env).status == 0
    assert project.run("npu-cts", "faults", "no-padding", "npu-priority-dropped", env=env).status == 0
    finished = project.suites("--npu-fault=no-padding", env=env)
    assert "\nRequired: " in finished.output
