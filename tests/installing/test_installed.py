"""The package, installed outside the checkout, beside the torch that is already there."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.long


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(new_project):
    """The checkout's files as they are now, committed to a repository of their own."""
    project = new_project()
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=project.checkout)
    for name in filter(None, listed.split("\0")):
        if (project.checkout / name).exists():
            (project.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(project.checkout / name, project.folder / name, follow_symlinks=False)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        call(*git, *step, cwd=project.folder)
    return project.folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, new_project):
    project = new_project()
    environment = project.folder.parent / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":
        # By way of the sdist, which has to carry the linked folders too.
        call(sys.executable, "-m", "build", "--outdir", environment / "dist", repository)
        (source,) = (environment / "dist").glob("*-py3-none-any.whl")
    call(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-deps", source)
    # This lends it our libraries. Our own editable install stays out of reach, as it needs a .pth file.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    project.bin = environment / "bin"
    location = call(project.bin / "python", "-c", "import npu_cts.harness as it; print(it.__file__)", cwd="/")
    assert Path(location.strip()).is_relative_to(environment)
    return project


def test_npu_cts_run_has_the_checkouts_cases_and_runs_them(installed, project):
    def listing(where):
        return [
            line for line in where.run("npu-cts", "run", "--collect-only", "-q").output.splitlines() if "::" in line
        ]

    assert listing(installed) == listing(project) != []

    # One case of each area. `make conformance` runs them all, from the same files.
    finished = installed.suites("-k", "(new_lengths and compiler-free) or never_changes or unprompted")
    assert sorted(finished.outcomes.values()) == ["passed"] * 5 + ["xfailed"], finished
    assert finished.output.endswith("no hardware ran\n")
    assert list(installed.folder.iterdir()) == []


def test_the_example_in_the_docs_passes(installed):
    page = (installed.checkout / "docs/fixtures.md").read_text()
    example = re.search(r"```python\n(import torch\n.*?)```", page, re.DOTALL)[1]
    installed.write("test_example.py", example)
    finished = installed.pytest(command=("python", "-m", "pytest"))
    shutil.rmtree(installed.folder)
    installed.folder.mkdir()
    assert list(finished.outcomes.values()) == ["passed"] * example.count("\ndef test_"), finished
    assert "target emulated" in finished.output


def lend_torch(folder):
    """torch and what it needs, and none of the suite's other libraries."""
    folder.mkdir()
    waiting = ["torch"]
    while waiting:
        distribution = importlib.metadata.distribution(waiting.pop())
        for top in {each.parts[0] for each in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
        needs = map(Requirement, distribution.requires or ())
        waiting += [each.name for each in needs if each.marker is None or each.marker.evaluate({"extra": ""})]


def test_from_local_wheels_with_no_index_it_leaves_torch_untouched(repository, project):
    wheels, environment, lent = (project.temporary / name for name in ("wheels", "venv", "lent"))
    call(sys.executable, repository / "tools/wheelhouse.py", wheels)
    assert not list(wheels.glob("torch*"))
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    lend_torch(lent)
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "torch.pth").write_text(str(lent))
    project.bin = environment / "bin"

    def torch_as_it_is():
        found = call(project.bin / "python", "-c", "import torch; print(torch.__version__, torch.__file__)", cwd="/")
        return found, {path: path.stat().st_mtime_ns for path in lent.glob("torch*/*") if path.name != "__pycache__"}

    before = torch_as_it_is()
    pip = (sys.executable, "-m", "pip", "--isolated", "--python", project.bin / "python")
    call(*pip, "install", "--no-index", "--find-links", wheels, "npu-cts[ci]")
    assert torch_as_it_is() == before
    assert not list(packages.glob("torch-*"))

    finished = project.suites("-k", "padded_and_then", "--npu-report=report", "--splits=1", "--group=1")
    assert (finished.status, set(finished.outcomes.values())) == (0, {"passed"})
    # The checkout's suite takes it for its own.
    assert project.run(Path(sys.executable).with_name("npu-cts"), "verify", "report").output.startswith(
        "The report adds"
    )
