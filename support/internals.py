"""Every private name of pytest and Hypothesis that npu-cts relies on, so that a new version breaks one module.

`make test-long` runs the suites on the oldest versions that we declare.
"""

import ast
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import pytest
from _pytest._code.code import ExceptionChainRepr, ReprEntryNative
from _pytest.assertion import rewrite, util
from _pytest.runner import runtestprotocol

HYPOTHESIS_PLUGIN = "_hypothesis_pytestplugin"
_RUNNERS_FRAME = re.compile(r"/(_pytest|pluggy|harness/plugin)/")
Explainer = Callable[[str, object, object], str | None]


def rewrites_asserts(loader: object) -> bool:
    return isinstance(loader, rewrite.AssertionRewritingHook)


def rewrite_asserts(tree: ast.Module, source: bytes, file: str) -> None:
    rewrite.rewrite_asserts(tree, source, file)


def explain_comparison(operator: str, left: object, right: object) -> str | None:
    """Return what pytest and its plugins would say about this failed comparison in the running test."""
    return util._reprcompare(operator, left, right) if util._reprcompare else None


def explain_comparisons_with(explainer: Explainer) -> None:
    """Have rewritten assertions call `explainer`, in a process in which pytest itself is not running."""
    util._reprcompare = explainer


def skip_at_the_case(reason: str) -> NoReturn:
    """Skip the running test, and report that at its own line and not at the plugin's."""
    raise pytest.skip.Exception(reason, _use_item_location=True)


def run_unlogged(item: pytest.Item) -> list[pytest.TestReport]:
    """Run a test once more, and return its reports without showing or counting them."""
    # With the session as the next item, its fixtures stay up and all others are torn down.
    reports = runtestprotocol(item, log=False, nextitem=item.session)  # type: ignore[arg-type]
    item._report_sections.clear()
    return reports


def bare_traceback(excinfo: pytest.ExceptionInfo[BaseException]) -> str:
    """Return the traceback without pytest's frames, and without arguments and locals, which can hold secrets."""

    def without_pytest(each: pytest.ExceptionInfo[BaseException]) -> Any:
        return each.traceback.filter(each).filter(lambda entry: not _RUNNERS_FRAME.search(str(entry.path)))

    return str(excinfo.getrepr(style="short", tbfilter=without_pytest))


def lead_with(report: pytest.TestReport, text: str) -> None:
    """Put the text above the traceback of a failure."""
    if isinstance(report.longrepr, ExceptionChainRepr):
        first_traceback = report.longrepr.chain[0][0]
        first_traceback.reprentries = [ReprEntryNative([f"{text}\n"]), *first_traceback.reprentries]
    else:
        report.longrepr = f"{text}\n\n{report.longrepr}"


@contextlib.contextmanager
def hypothesis_seed_by_default(seed: int) -> Iterator[None]:
    """Act as `--hypothesis-seed` does, unless that was given."""
    import hypothesis.core

    before = hypothesis.core.global_force_seed
    hypothesis.core.global_force_seed = seed if before is None else before  # type: ignore[assignment]
    try:
        yield
    finally:
        hypothesis.core.global_force_seed = before


def wraps_fixture(item: pytest.Item, name: str) -> bool:
    """Tell whether the test gets the first fixture of this name through overrides that each ask for the one before."""
    known = item._fixtureinfo.name2fixturedefs if hasattr(item, "_fixtureinfo") else {}
    overrides = known.get(name, ())[1:]
    return bool(overrides) and all(name in override.argnames for override in overrides)
