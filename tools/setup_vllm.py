"""Creates the environment for `make vllm`: vLLM and vLLM-Ascend as published, beside a CPU build of torch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
TORCH = "2.10.0"
ENGINE = "vllm-ascend==0.23.0.post1"
# Each of these asks for another torch or for CUDA's Triton, so they are installed without what they ask for.
BARE = "vllm==0.23.0 torch-npu==2.10.0.post4 triton-ascend==3.2.0 xgrammar compressed-tensors==0.17.0".split()
# vLLM-Ascend and the bare packages import these, or need them to build.
LIBRARIES = """transformers==5.5.4 fastapi<0.124.0 apache-tvm-ffi>=0.1.11 decorator loguru msgpack pandas pybind11 scipy
    setuptools-scm wheel pytest-mock""".split()
NOT_WANTED = re.compile(
    "torch|flashinfer|apache-tvm|tilelang|nvidia|fastsafetensors|quack|tokenspeed|humming|xgrammar|compressed-tensors"
)
LIST_REQUIREMENTS = "import importlib.metadata as m; print(*m.requires('vllm'), sep='\\n')"


def run(*command: str | Path, **variables: str) -> None:
    if subprocess.run(command, env=os.environ | variables).returncode != 0:
        sys.exit("npu-cts: the set-up of vLLM failed")


def main(folder: Path) -> None:
    # Only conda-forge has a CPU build of this torch together with a torchvision that fits it.
    if not (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)):
        sys.exit("npu-cts: the set-up of vLLM needs micromamba, mamba or conda")
    if not (folder / "conda-meta").is_dir():
        packages = "python=3.11", f"pytorch-cpu={TORCH}", "torchvision", "pip"
        run(
            conda,
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            folder,
            "--override-channels",
            "-c",
            "conda-forge",
            *packages,
        )
    python = folder / "bin/python"
    install = python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"
    run(*install, "--no-deps", *BARE)
    asked_for = subprocess.check_output([python, "-c", LIST_REQUIREMENTS], text=True).splitlines()
    wanted = [each for each in asked_for if "extra ==" not in each and not NOT_WANTED.match(each)]
    run(*install, f"torch=={TORCH}", *wanted, *LIBRARIES, "--editable", PROJECT)
    # Its operators need CANN's compiler. The example stands in for those that the runs use.
    run(*install, "--no-deps", "--no-build-isolation", ENGINE, COMPILE_CUSTOM_KERNELS="0", SOC_VERSION="ascend910b1")
    run(*install, "--no-deps", PROJECT / "examples/vllm-ascend")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
