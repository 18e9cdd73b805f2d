"""An interpreter for each pinned release, built once and kept in the cache.

Releases that need the same torch share its environment, and each has its wheel in a folder of its own.
"""

import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement

from ..cache import cache_folder
from ..errors import SetupError
from ..releases import Release

_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_COMPLETE = ".complete"
_STEP_SECONDS = 3600
Progress = Callable[[str], None]
Command = list[str | Path]


@dataclass(frozen=True)
class Interpreter:
    python: Path
    search_path: tuple[Path, ...] = ()


def interpreter_for(release: Release, progress: Progress) -> Interpreter:
    """Raises SetupError with the cause if the release cannot be installed."""
    home = cache_folder() / "releases"
    home.mkdir(parents=True, exist_ok=True)
    base = home / f"torch-{release.torch}"
    python, wheel = base / "bin/python", base / f"torch-npu-{release.version}"
    with FileLock(home / f"{base.name}.lock"):
        if not (base / _COMPLETE).exists():
            _install_torch(release, base, progress)
            (base / _COMPLETE).touch()
        # The list is the mark, so that a newer npu-cts gets the libraries that it needs.
        if (base / _COMPLETE).read_text() != "\n".join(libraries := _libraries()):
            progress("installing the suite's libraries")
            _run(_pip(python, *libraries))
            (base / _COMPLETE).write_text("\n".join(libraries))
        if not (wheel / _COMPLETE).exists():
            progress(f"installing torch-npu {release.version}")
            shutil.rmtree(wheel, ignore_errors=True)
            _run(_pip(python, "--no-deps", "--target", wheel, f"torch-npu==={release.version}"))
            (wheel / _COMPLETE).touch()
    return Interpreter(python, (wheel,))


def _libraries() -> list[str]:
    """Ours, but for torch, and the one that torch_npu imports."""
    ours = map(Requirement, importlib.metadata.requires("npu-cts") or ())
    return [*(str(each) for each in ours if each.name != "torch" and "extra" not in str(each.marker)), "pyyaml"]


def _install_torch(release: Release, base: Path, progress: Progress) -> None:
    failures = []
    for source, commands in _ways_to_install(release, base):
        progress(f"installing torch {release.torch} from {source}")
        shutil.rmtree(base, ignore_errors=True)
        try:
            for command in commands:
                _run(command)
            return
        except SetupError as error:
            failures.append(f"from {source}: {error}")
    shutil.rmtree(base, ignore_errors=True)
    raise SetupError(f"no CPU build of torch {release.torch} was found: " + "; ".join(failures))


def _ways_to_install(release: Release, base: Path) -> Iterator[tuple[str, list[Command]]]:
    """Never a CUDA build: from 2.11 on, torch_npu aborts or refuses to load beside one."""
    venv: Command = [sys.executable, "-m", "venv", base]
    python, cpu_build = base / "bin/python", f"torch=={release.torch}+cpu"
    yield "pip's indexes", [venv, _pip(python, cpu_build)]
    if conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        # conda-forge keeps only the last patch release of some versions, and torch_npu takes any.
        series = release.torch.rpartition(".")[0]
        channel = ["--override-channels", "--channel", "conda-forge"]
        create: Command = [conda, "create", "--yes", "--quiet", "--prefix", base, *channel]
        for version in ("python>=3.10,<3.13", "python=3.13"):
            yield f"conda-forge, for {version}", [[*create, version, f"pytorch-cpu={series}", "pip"]]
    yield "PyTorch's CPU index", [venv, _pip(python, "--retries=1", "--extra-index-url", _CPU_INDEX, cpu_build)]


def _pip(python: Path, *arguments: str | Path) -> Command:
    return [python, "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-input", *arguments]


def _run(command: Command) -> None:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_STEP_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(str(error)) from error
    if done.returncode != 0:
        lines = (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()
        raise SetupError(lines[-1].strip())
