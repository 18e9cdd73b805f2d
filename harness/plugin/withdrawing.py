"""--npu-report removes an earlier report first of all, so that a run which fails to start leaves none behind."""

import argparse
import os
import shlex
from collections.abc import Sequence
from pathlib import Path


def withdraw_report_named_in(arguments: Sequence[object]) -> None:
    """Look for the flag without pytest's parser, which gives up at any other argument that is wrong."""
    # xdist starts its workers with the same arguments, after the controller has begun the new report.
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--npu-report", nargs="?")
    parser.add_argument("--help", "--version", dest="only_asks", action="store_true")
    try:
        known, _ = parser.parse_known_args([*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, arguments)])
    except (ValueError, argparse.ArgumentError):
        return  # pytest will say what is wrong.
    if known.npu_report is not None and not known.only_asks:
        from ..reports.files import withdraw

        withdraw(Path(known.npu_report))
