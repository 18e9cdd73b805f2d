"""Running this copy of the suites under another interpreter, and what came of it."""

import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import npu_cts

from ..descendants import die_with_parent
from ..in_process import suite_settings
from .environments import Progress
from .recorder import DESCRIPTOR_VARIABLE

OUTCOMES = ("failed", "not run", "defect", "passed", "skipped")
"""A requirement gets the first of these that one of its cases has."""
_PLUGINS = ("pytest_timeout", "_hypothesis_pytestplugin", "npu_cts.harness.plugin", f"{__package__}.recorder")
_CAUSE = re.compile(
    r"^(?!frame #).*(?:Error: |error: |what\(\):|SIG[A-Z]+|No module named|is not installed).*$", re.MULTILINE
)


@dataclass
class Case:
    requirements: list[str]
    outcome: str = "not run"
    detail: str = ""


@dataclass
class Column:
    label: str
    stack: str | None = None
    torch: str | None = None
    problem: str | None = None
    """Why there is no result, or only a part of one."""
    cases: dict[str, Case] = field(default_factory=dict)

    @property
    def counts(self) -> Counter[str]:
        return Counter(case.outcome for case in self.cases.values())

    @property
    def is_clean(self) -> bool:
        return not (self.problem or self.counts["failed"] or self.counts["not run"])

    def outcome_of(self, requirement: str) -> str | None:
        outcomes = [case.outcome for case in self.cases.values() if requirement in case.requirements]
        return min(outcomes, key=OUTCOMES.index, default=None)


def run_column(label: str, python: Path, arguments: Sequence[str], progress: Progress) -> Column:
    column = Column(label)
    with (
        tempfile.TemporaryDirectory(prefix="npu-cts-") as scratch,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        # Only the package, and none of the libraries that lie beside it.
        Path(scratch, "npu_cts").symlink_to(Path(npu_cts.__file__).parent)
        reading, writing = os.pipe()
        environment = {
            **os.environ,
            "PYTHONPATH": scratch,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            DESCRIPTOR_VARIABLE: str(writing),
        }
        plugins = [f"-p{each}" for each in (*_PLUGINS, "no:cacheprovider")]
        command = [python, "-m", "pytest", *suite_settings(cached=False), *plugins, *arguments]
        with open(reading, encoding="utf-8") as records:
            try:
                with open(writing, "w"):
                    child = _start(command, environment, log, writing)
            except OSError as error:
                return Column(label, problem=f"cannot be run: {error}")
            with child:
                for line in records:
                    _take(column, json.loads(line), progress)
        if column.stack is None:
            log.seek(0)
            output = column.problem or log.read()
            kind = "cannot be imported" if column.problem else "cannot be run"
            return Column(label, problem=f"{kind}: {_cause_in(output) or f'exit status {child.returncode}'}")
    if child.returncode != 0 and column.is_clean:
        column.problem = f"pytest ended with status {child.returncode}"
    return column


def _start(command: list[Any], environment: dict[str, str], log: IO[str], descriptor: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=[descriptor],
        preexec_fn=die_with_parent,
    )


def _take(column: Column, record: dict[str, Any], progress: Progress) -> None:
    if "cases" in record:
        column.cases = {name: Case(requirements) for name, requirements in record["cases"].items()}
    elif "case" in record:
        case = column.cases[record["case"]]
        if case.outcome != "failed":
            case.outcome, case.detail = record["outcome"], record["detail"]
        progress(f"{len(column.cases) - column.counts['not run']}/{len(column.cases)} cases")
    else:
        column.stack, column.torch, column.problem = record["stack"], record["torch"], record["problem"]


def _cause_in(output: str) -> str:
    """The last line that names an error, or else the last line."""
    return "".join((_CAUSE.findall(output) or output.strip().splitlines())[-1:]).strip().removesuffix(":")
