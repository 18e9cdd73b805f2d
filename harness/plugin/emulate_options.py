"""The flags of --npu-emulate, and the hint for a project that needs it. This is all that loads without the flag."""

import os
import traceback
from pathlib import Path

import pytest

HINT = "torch_npu needs CANN, and there is none here. To run these tests on the emulator, add --npu-emulate."


def add_emulate_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("npu")
    group.addoption(
        "--npu-emulate",
        action="store_true",
        help="Run your ordinary tests on the emulator, in pytest's own process. Add --npu-check to check them.",
    )
    group.addoption(
        "--npu-findings", metavar="FILE", help="With --npu-emulate, write the findings as JSON. Implies --npu-check."
    )
    group.addoption(
        "--npu-suppress",
        metavar="FILE",
        help="With --npu-emulate, accept the findings that this TOML file lists. Implies --npu-check.",
    )


def is_for_lack_of_cann(error: BaseException | None) -> bool:
    """Tell whether the error came of importing torch_npu on a machine with no CANN."""
    while error is not None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, ImportError | OSError) and any(f"{os.sep}torch_npu{os.sep}" in each for each in files):
            from ..targets import cann_library

            return cann_library() is None
        error = error.__cause__ or error.__context__
    return False


def path_of(config: pytest.Config, given: str) -> Path:
    """A test may change the working folder, and an xdist worker starts in another."""
    return config.invocation_params.dir / given
