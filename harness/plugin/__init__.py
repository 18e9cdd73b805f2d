"""The pytest plugin. Until one of its flags or fixtures is used it imports no torch and changes nothing."""

import contextlib
import re
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from npu_cts.reference.device.config import CANN_VERSIONS, CHIPS, MachineConfig
from npu_cts.reference.runtime.alloc_conf import Dialect

from ..lazy import without_backend_autoload
from ..options import parse_schedule
from ..stack import PROFILES
from . import effort
from .cases import COLLECTED, SUITES, case_id, uses_workers

pytest_plugins = ["npu_cts.fixtures.workers"]
pytest.register_assert_rewrite("npu_cts.suites")

_FLAGS = """
    target devices profile schedule workers example fault perturb dialect chip cann expectations report nodes check
""".split()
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
        "--npu-check",
        action="store_true",
        default=None,
        help="Fail your own tests on a race, as the suites' cases always do.",
    )
    group.addoption(
        "--npu-workers",
        choices=("fork", "spawn"),
        help="How workers start. The default is spawn on hardware and fork elsewhere.",
    )
    group.addoption("--npu-example", metavar="TOKEN", help="Run the one generated example that a failure printed.")
    group.addoption(
        "--npu-fault", metavar="NAME", help="Put in a seeded fault, and run the cases that should catch it."
    )
    group.addoption(
        "--npu-perturb",
        action="store_true",
        default=None,
        help="Put each rounded result of the device model off by one unit in the last place.",
    )
    group.addoption(
        "--npu-dialect",
        choices=[each.value for each in Dialect],
        help="The dialect in which the reference reads allocator settings. The default is the newest.",
    )
    group.addoption(
        "--npu-chip",
        type=str.upper,
        choices=list(CHIPS),
        help=f"The modelled chip. The default is {MachineConfig.chip}.",
    )
    group.addoption(
        "--npu-cann",
        choices=CANN_VERSIONS,
        help=f"The modelled CANN. The default is {MachineConfig.cann}, and the oldest lacks value waits.",
    )
    group.addoption("--npu-expectations", metavar="FILE", help="Cases that you expect to fail, each with a reason.")
    group.addoption("--npu-report", metavar="DIR", help="Write the verdict and every case as JSON, JUnit and HTML.")
    group.addoption(
        "--npu-nodes", type=int, metavar="N", help="Spread each case's ranks over the N nodes that torchrun started."
    )
    parser.addini("npu_cts_run", "Set by `npu-cts run`: paths are relative to the suites.", "bool", False)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if config.option.npu_nodes is None or config.option.help:
        return None
    from .spanning import take_part

    return take_part(config)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    effort.configure(config)  # Before Hypothesis looks for the profile.
    for marker in (
        "npu: a conformance case for torch_npu",
        "npu_needs(*features): skipped on a stack that lacks one of these features",
        "npu_needs_keys(*settings): skipped on a stack that lacks an allocator key in one of these",
        "npu_captures: skipped under TASK_QUEUE_ENABLE=2, where torch_npu refuses to capture a graph",
        "npu_exhausting: uses up a resource of the card, so it runs only if -m names this marker",
        "npu_requirement(*ids): the requirements that a conformance case checks",
    ):
        config.addinivalue_line("markers", marker)
    if config.getini("npu_cts_run"):
        given = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else ["."]
        config.args = [str(SUITES / each) if (SUITES / each.split("::")[0]).exists() else each for each in given]
    if config.getini("npu_cts_run") or any(config.getoption(f"npu_{flag}") is not None for flag in _FLAGS):
        if config.option.npu_report is not None:
            from .reporting import start_reporting

            start_reporting(config)
        _activate(config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Let a test file that uses the fixtures say `import torch`, with torch_npu installed and no CANN."""
    with without_backend_autoload() if _would_fail_on_import_torch(collector) else contextlib.nullcontext():
        report = yield
    # Before -k and -m drop any, so that an expectation can be checked against them all.
    cases = (case_id(each) for each in report.result if isinstance(each, pytest.Item))
    if isinstance(collector, pytest.Module) and collector.path.resolve().is_relative_to(SUITES):
        collector.config.stash.setdefault(COLLECTED, []).extend(filter(None, cases))
    return report


def _would_fail_on_import_torch(collector: pytest.Collector) -> bool:
    if not isinstance(collector, pytest.Module) or "torch" in sys.modules:
        return False
    source = Path(collector.path).read_bytes()
    if not _MENTIONS_US.search(source):
        return False
    from ..targets import cann_library

    return cann_library() is None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    opt_in = [item for item in items if item.get_closest_marker("npu_exhausting")]
    if opt_in and "npu_exhausting" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=opt_in)
        items[:] = [item for item in items if item not in opt_in]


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
