"""Compiles the stand-in CANN libraries once, and keeps them in the cache."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from npu_cts.support.errors import SetupError
from npu_cts.support.folders import cache_folder
from npu_cts.support.hashing import hash_of_files

from .. import node
from ..device.config import MachineConfig
from ..protocol.client import LIBRARY_NAME
from ..protocol.signatures import SIGNATURES
from ..triton import toolkit
from .source import source

_MAIN_LIBRARY = "ascendcl"
"""It has all the code, so that a linker that is given -lascendcl finds the symbols. The others only load it."""
_CANN_LIBRARIES = (
    "hccl",
    "hcomm",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "opapi",
    "nnopbase",
    "ms_tools_ext",
    "msprofiler",
    "mspti",
    "ascend_hal",
    "atb",
    LIBRARY_NAME,
)
LIBRARY_FILES = tuple(f"lib{name}.so" for name in (_MAIN_LIBRARY, *_CANN_LIBRARIES))
_MEMORY_TOOL = "ascend_kernel_hook"
"""An empty library, whose name in LD_PRELOAD makes torch_npu tell of its blocks."""
_CHECKER_FILES = tuple(
    f"shim_{part}.c" for part in "hooks queue journal threads steps registered pinned rings transfers raw_calls".split()
)
_QUEUED_CALLS = {
    "aclrtMemcpyAsync": "COPY",
    "aclrtMemcpyAsyncWithCondition": "COPY",
    "aclrtMemcpyBatchAsync": "COPY",
    "npu_cts_launch_legacy_operator": "COPY",
    "aclrtRecordEvent": "RECORD",
    "aclrtValueWrite": "RECORD",
    "aclrtStreamWaitEvent": "WAIT",
    "aclrtValueWait": "WAIT",
} | {
    signature.name: "HOST_WAIT"
    for signature in SIGNATURES
    if signature.name.startswith(("aclrtSynchronize", "aclrtStreamQuery", "aclrtQueryEventStatus"))
}
# torch_npu looks for these under ASCEND_HOME_PATH, and needs nothing in them.
_CANN_FOLDERS = ("runtime", "compiler", "opp")
_CHECKSUM_FILE = "checksum"
_CHOOSE_ANOTHER_CACHE = "make that folder writable and free some space there, or set XDG_CACHE_HOME"


def find_compiler() -> list[str]:
    if sys.platform != "linux":
        raise SetupError("the emulator runs only on Linux, as torch_npu does")
    try:
        name, *flags = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise SetupError(f"CC is not a command ({error}): correct it, or unset it") from error
    path = shutil.which(name)
    if path is None:
        raise SetupError(
            f"the emulator needs a C compiler, and {name!r} is not on PATH: install gcc or clang, or set CC"
        )
    return [path, *flags]


def usable_cache() -> Path:
    """Return the cache's folder, or raise SetupError if no library could be loaded from there."""
    cache = cache_folder()
    if set(str(cache)) & set(":;"):
        raise SetupError(f"the loader cannot search the cache {cache}, whose name has a separator: set XDG_CACHE_HOME")
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    if os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        raise SetupError(
            f"the cache {cache} is on a file system that is mounted noexec, so the emulator cannot be loaded from it: "
            "set XDG_CACHE_HOME to a folder on another"
        )
    return cache


def build(config: MachineConfig) -> Path:
    """Return the folder that stands in for a CANN installation. It is built unless the cache has it intact."""
    compiler, cache = find_compiler(), usable_cache()
    text = source(config) + _checker_source()
    files = toolkit.files(node.PYTHON_FOLDER) | node.files(config.cann)
    key = hashlib.sha256(repr((compiler, os.uname().machine, _CANN_LIBRARIES, text, files)).encode()).hexdigest()
    home = cache / f"cann-{key[:16]}"
    if _is_intact(home):
        return home
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{home}.lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
            # Another run may have built it while this one waited for the lock.
            if not _is_intact(home):
                draft = Path(scratch) / "cann"
                _compile(compiler, text, draft)
                _write(files, draft)
                (draft / _CHECKSUM_FILE).write_text(_checksum_of(draft))
                if os.path.lexists(home):
                    home.rename(Path(scratch) / "damaged")
                draft.rename(home)
    except OSError as error:
        cause = error.strerror or error
        raise SetupError(f"cannot build the emulator in {cache} ({cause}): {_CHOOSE_ANOTHER_CACHE}") from error
    return home


def _write(files: dict[str, str], home: Path) -> None:
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text, "utf-8")
        if text.startswith("#!"):
            (home / name).chmod(0o755)


def _checker_source() -> str:
    """Return the C that only a checked machine runs, with the table of the calls that a task queue can make."""
    names = [each.name for each in SIGNATURES]
    tasks = ", ".join("COLLECTIVE" if name.startswith("Hccl") else _QUEUED_CALLS.get(name, "NO_TASK") for name in names)
    return "\n".join(
        [
            f"\n#define TASKS_OF_CALLS {tasks}",
            f"#define VALUE_WAIT_CALL {names.index('aclrtValueWait')}",
            *(Path(__file__).with_name(each).read_text() for each in _CHECKER_FILES),
        ]
    )


def _checksum_of(home: Path) -> str:
    return hash_of_files(home, lambda path: path.name != _CHECKSUM_FILE and path.parent.name != "__pycache__")


def _is_intact(home: Path) -> bool:
    """A cleaner of old files, a full disk or a restored CI cache can leave a build with files missing or cut off."""
    try:
        has_folders = all((home / each).is_dir() for each in _CANN_FOLDERS)
        return has_folders and (home / _CHECKSUM_FILE).read_bytes() == _checksum_of(home).encode()
    except OSError:
        return False


def _compile(compiler: list[str], text: str, home: Path) -> None:
    for folder in ("lib64", *_CANN_FOLDERS):
        (home / folder).mkdir(parents=True)
    (home / "shim.c").write_text(text)
    # The unwinder of memory snapshots warns about a library that has no function at all.
    (home / "empty.c").write_text("void npu_cts_nothing(void) {}\n")

    def link(name: str, *inputs: str) -> None:
        command = [
            *compiler,
            "-shared",
            "-fPIC",
            "-O1",
            f"-Wl,-soname,lib{name}.so",
            "-o",
            f"lib64/lib{name}.so",
        ]
        done = subprocess.run([*command, *inputs], cwd=home, capture_output=True, text=True, errors="replace")
        if done.returncode != 0 or not (home / command[-1]).exists():
            cause = done.stderr or f"it ended with status {done.returncode}, and made no library"
            raise SetupError(f"the C compiler {compiler[0]} cannot build the emulator in {cache_folder()}:\n{cause}")

    # It hooks functions of the C library. Its own calls must be bound before that, and its code must never go.
    link(_MAIN_LIBRARY, "shim.c", "-pthread", "-ldl", "-Wl,-z,now,-z,nodelete")
    link(_MEMORY_TOOL, "empty.c")
    for library in _CANN_LIBRARIES:
        link(library, "empty.c", "-Llib64", "-Wl,--no-as-needed", f"-l{_MAIN_LIBRARY}", "-Wl,-rpath,$ORIGIN")
