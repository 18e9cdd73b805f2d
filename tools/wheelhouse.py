"""Collects wheels of npu-cts and its libraries, but not of torch, for a machine with no network."""

import argparse
import email
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
# pip reads markers for the Python that it runs on, so it would leave these out for 3.10.
FOR_PYTHON_3_10 = ("tomli", "exceptiongroup")


def libraries_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        metadata = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        needs = email.message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", [])
    wanted = [each.partition(";")[0] for each in needs if not re.search(r'extra == "(?!ci")', each)]
    return [each for each in wanted if each != "torch"]


def pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet"]).returncode != 0:
        sys.exit("npu-cts: the wheels could not be collected")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--machine", choices=("aarch64", "x86_64"), help="that of the target, if it is not this one's")
    parser.add_argument("--python-version", metavar="3.X", help="that of the target, if it is not this one's")
    options = parser.parse_args()
    target = [f"--platform=manylinux{each}_{options.machine}" for each in ("2014", "_2_28") if options.machine]
    if options.python_version:
        target.append(f"--python-version={options.python_version}")
    with tempfile.TemporaryDirectory() as built:
        # From a copy, as files that an earlier build left behind would get into the wheel, and change its content hash.
        leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "*.whl", "__pycache__")
        source = shutil.copytree(PROJECT, Path(built, "source"), symlinks=True, ignore=leftovers)
        pip("wheel", "--no-deps", "--wheel-dir", built, source)
        (wheel,) = Path(built).glob("*.whl")
        libraries = [*libraries_of(wheel), *FOR_PYTHON_3_10]
        pip("download", "--only-binary=:all:", "--dest", options.folder, *target, *libraries)
        (options.folder / wheel.name).write_bytes(wheel.read_bytes())
    print(f"There, run: pip install --no-index --find-links {options.folder} 'npu-cts[ci]'")


if __name__ == "__main__":
    main()
