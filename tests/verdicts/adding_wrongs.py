"""A plugin that runs each of the suites' cases once for each wrong thing, and writes down how each run stood."""

import json
import os
from pathlib import Path

import wrongs

from npu_cts.harness.catalogue.expectations.defects import known_defects
from npu_cts.harness.plugin.suite import example_budget
from npu_cts.harness.plugin.suite.cases import case_id
from npu_cts.harness.plugin.suite.facts import Facts
from npu_cts.harness.plugin.suite.run import Run
from npu_cts.harness.workers.runner import Runner
from npu_cts.support.internals import run_unlogged

STOP_THE_DEVICE = {
    "batch-starts-on-another-device",
    "failed-query-loses-its-event",
    "queue-drops-work",
    "failed-free-aborts",
}
"""In the cases of these defects, the card or torch_npu's queue drops what is queued. A wrong thing must run first."""


def pytest_configure(config):
    example_budget.shrinks = False


def pytest_runtestloop(session):
    Run.of(session.config).start(session)
    call, standings = Runner.__call__, {}
    for item in session.items:
        defects = [defect for defect in known_defects().values() if defect.names(case_id(item))]
        place = "first" if any(defect.signals for defect in defects) else "last"
        place = "first and awaited" if any(defect.name in STOP_THE_DEVICE for defect in defects) else place
        for name in os.environ["WRONGS"].split():
            wrong = getattr(wrongs, name)

            def call_with_wrong(runner, body, *args, wrong=wrong, place=place, **options):
                is_set_up = os.environ.get("PYTEST_CURRENT_TEST", "").endswith("(setup)")
                if is_set_up or body.__module__.startswith("npu_cts.harness"):  # A failure makes the probes run.
                    return call(runner, body, *args, **options)
                if wrong is wrongs.another_ranks_error:
                    ranks = min(options.get("ranks", 1) + 1, runner.cards)
                    options |= {"ranks": ranks, "cards": max(ranks, options.get("cards") or 0)}
                return call(runner, wrongs.beside(wrong, body, place), *args, **options)

            Runner.__call__ = call if wrong is wrongs.nothing else call_with_wrong
            report = next(report for report in run_unlogged(item) if report.when == "call" or not report.passed)
            standing = Facts.on(report).standing
            standings.setdefault(case_id(item), {})[name] = f"{standing} failure" if report.failed else standing
            if standing not in ("inherited", "waived", "diagnostic") and wrong is wrongs.nothing:
                break
    Path("standings.json").write_text(json.dumps(standings))
    return True
