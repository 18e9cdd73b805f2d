"""The pytest plugin. Until one of its flags or fixtures is used it imports no torch and changes nothing."""

import contextlib
import re
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from ..lazy import without_backend_autoload
from ..options import parse_schedule
from ..stack import PROFILES
from .cases import SUITES, uses_workers

pytest_plugins = ["npu_cts.fixtures.workers"]
pytest.register_assert_rewrite("npu_cts.suites")

_FLAGS = ("npu_target", "npu_devices", "npu_profile", "npu_schedule", "npu_workers", "npu_example")
_MENTIONS_US = re.compile(rb"\bnpu_(cts|ranks|fresh|stack)\b")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("npu", "torch_npu conformance")
    group.addoption(
        "--npu-target",
        choices=("auto", "hardware", "emulated", "reference"),
        help="What to test. auto, the default, takes hardware where there is a sign of it, "
        "else emulated if torch_npu is installed, else reference.",
    )
    group.addoption("--npu-devices", type=int, metavar="N", help="Use N cards, and fail if there are fewer.")
    group.addoption(
        "--npu-profile",
        choices=tuple(PROFILES),
        help="The features that the stack must have: base, the default, needs none, and full needs all.",
    )
    group.addoption(
        "--npu-schedule",
        type=parse_schedule,
        metavar="SEED",
        help="The device model's order of independent work: a seed, awaited-first, others-first or at-once.",
    )
    group.addoption(
        "--npu-workers",
        choices=("fork", "spawn"),
        help="How workers start. The default is spawn on hardware and fork elsewhere.",
    )
    group.addoption("--npu-example", metavar="TOKEN", help="Run the one generated example that a failure printed.")
    parser.addini("npu_cts_run", "Set by `npu-cts run`: paths are relative to the suites.", "bool", False)


def pytest_configure(config: pytest.Config) -> None:
    for marker in (
        "npu: a conformance case for torch_npu",
        "npu_needs(*features): skipped on a stack that lacks one of these features",
        "npu_requirement(*ids): the requirements that a conformance case checks",
    ):
        config.addinivalue_line("markers", marker)
    if config.getini("npu_cts_run"):
        given = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else ["."]
        config.args = [str(SUITES / each) if (SUITES / each.split("::")[0]).exists() else each for each in given]
    if config.getini("npu_cts_run") or any(config.getoption(flag) is not None for flag in _FLAGS):
        _activate(config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Let a test file that uses the fixtures say `import torch`, with torch_npu installed and no CANN."""
    with without_backend_autoload() if _would_fail_on_import_torch(collector) else contextlib.nullcontext():
        return (yield)


def _would_fail_on_import_torch(collector: pytest.Collector) -> bool:
    if not isinstance(collector, pytest.Module) or "torch" in sys.modules:
        return False
    source = Path(collector.path).read_bytes()
    if not _MENTIONS_US.search(source):
        return False
    from ..targets import cann_library

    return cann_library() is None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    # An xdist worker cannot report a usage error. It finds the problem in its first case.
    if not hasattr(session.config, "workerinput") and any(map(uses_workers, session.items)):
        _activate(session.config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> None:
    if uses_workers(item):
        _activate(item.config, check=False)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: object) -> None:
    """The controller collects nothing, so it learns from the reports whether there is anything to sum up."""
    from .summary import Summary

    Summary.of(node.config)  # type: ignore[attr-defined]


def _activate(config: pytest.Config, check: bool = True) -> None:
    from .run import Run

    run = Run.of(config)
    if check and run.problem:
        raise pytest.UsageError(run.problem)
