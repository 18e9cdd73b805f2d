"""Lets `pytest -m npu` work in a clone in which the dependencies are installed and npu-cts itself is not."""

import importlib.metadata
import sys
from pathlib import Path

_PLUGIN = "npu_cts.harness.plugin"
_SOURCE = str(Path(__file__).resolve().parent / "src")

# An installed npu-cts has loaded its plugin by now. Otherwise the package comes from this clone, and so it does in
# the workers, which are given this search path.
if not any(each.value == _PLUGIN for each in importlib.metadata.entry_points(group="pytest11")):
    sys.path.insert(0, _SOURCE)
    pytest_plugins = [_PLUGIN]

# These are links to the folders beside them, so each case would be collected twice.
collect_ignore = ["src"]
