"""Creates the virtual environment for `make`: a CPU build of torch, torch_npu if a wheel fits, and npu-cts."""

import platform
import subprocess
import sys
import venv
from collections.abc import Callable
from pathlib import Path

VERSION = "2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
PROJECT = Path(__file__).resolve().parents[1]


def plan(system: str, is_available: Callable[[str], bool]) -> list[list[str]]:
    """Return the arguments of each `pip install`, in order."""
    if system == "Linux":
        # Asking for the local version is what rules out a CUDA build, which torch_npu refuses.
        torch = f"torch=={VERSION}+cpu"
        steps = [[torch] if is_available(torch) else [torch, "--extra-index-url", CPU_INDEX]]
    else:
        torch = f"torch=={VERSION}"
        steps = [[torch]]
    if system == "Linux" and is_available(torch_npu := f"torch-npu=={VERSION}"):
        steps.append([torch, torch_npu])
    else:
        machine = f"{system} {platform.machine()} with Python {platform.python_version()}"
        print(f"npu-cts: no torch-npu {VERSION} wheel fits {machine}, so the suites will run on `reference`")
    return [*steps, [torch, "--editable", f"{PROJECT}[dev]"]]


def main(folder: Path) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - this script is what meets an older Python
        sys.exit(f"npu-cts needs Python 3.10 or later, not {platform.python_version()}: run make PYTHON=python3.11")
    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    install = [str(folder / "bin/python"), "-m", "pip", "install"]

    def is_available(requirement: str) -> bool:
        trial = [*install, "--dry-run", "--no-deps", "--only-binary=:all:", requirement]
        done = subprocess.run(trial, capture_output=True, text=True)
        # An index that cannot be reached must not turn into a run on the reference.
        if done.returncode != 0 and ("No matching distribution" not in done.stderr or "Retrying" in done.stderr):
            sys.exit(f"npu-cts: cannot look up {requirement}:\n{done.stderr}")
        return done.returncode == 0

    for arguments in plan(platform.system(), is_available):
        print("pip install", *arguments, flush=True)
        if subprocess.run([*install, "--quiet", *arguments]).returncode != 0:
            sys.exit("npu-cts: set-up failed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
