"""Tries a random sample of mechanical mutants of reference/runtime, with only the suites as tests.

A mutant is caught when a case fails that passes without it. One that cannot even be imported is not counted,
and the next one is drawn. Exits with 1 if fewer than 90% are caught.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mutations import RUNTIME, Mutant, all_mutants

from npu_cts.harness.catalogue.faults import REFERENCE, Edit, Fault
from npu_cts.harness.plugin.cases import case_id
from npu_cts.harness.plugin.fault_injection import FaultInjector, with_injector
from npu_cts.harness.support.errors import SetupError
from npu_cts.harness.support.progress import Pace

TARGET_SHARE = 0.9
# The reference has one dialect at a time, so the parser's mutants get the settings' cases in the others too.
OTHER_DIALECTS = [["allocators", "-k", "settings or sizes", f"--npu-dialect={each}"] for each in ("legacy", "c10")]


@dataclass(frozen=True)
class Trace:
    seconds: float
    lines: frozenset[str]


def with_reference(arguments: list[str], work: Callable[..., Any], *args: Any) -> Any:
    results = []
    with_injector([*arguments, "--npu-target=reference"], lambda injector: results.append(work(injector, *args)))
    return results[0]


def trace_cases(injector: FaultInjector, job: int, jobs: int) -> dict[str, Trace]:
    """It also shows that each case passes with no mutant."""
    traces = {}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "lines")
        tracer = str(Path(__file__).with_name("line_tracer.py"))
        start = f"import runpy; runpy.run_path({tracer!r})['start']({str(RUNTIME)!r}, {str(log)!r})"
        edit = Edit("options", "\n\n@dataclass", f"\n{start}\n@dataclass")  # The line numbers stay as they are.
        for case in injector.cases[job::jobs]:
            injector.seed(Fault("tracer", REFERENCE, "", "", (edit,)))
            log.write_text("")
            began = time.monotonic()
            if failure := injector.failure_of(case):
                raise SetupError(f"{case_id(case)} fails with no mutant: {failure}")
            traces[str(case_id(case))] = Trace(time.monotonic() - began, frozenset(log.read_text().split()))
    return traces


def loadable(injector: FaultInjector, mutants: Sequence[Mutant], count: int) -> list[Mutant]:
    chosen: list[Mutant] = []
    for mutant in mutants:
        if len(chosen) < count:
            try:
                injector.seed(mutant.fault())
                chosen.append(mutant)
            except SetupError:
                pass
    return chosen


def survivors_among(injector: FaultInjector, mutants: Sequence[Mutant], traces: dict[str, Trace]) -> list[Mutant]:
    catches: Counter[tuple[str, str]] = Counter()
    cases, survivors = {str(case_id(each)): each for each in injector.cases}, []
    pace = Pace(len(mutants), "mutants of this process")
    for mutant in mutants:
        likeliest = sorted(reaching(mutant, traces), key=lambda name: -catches[mutant.file, name])
        injector.seed(mutant.fault())
        if catcher := next((name for name in likeliest if injector.failure_of(cases[name])), None):
            catches[mutant.file, catcher] += 1
        else:
            survivors.append(mutant)
        print(f"{'caught' if catcher else 'not caught'}: {mutant}", file=sys.__stderr__, flush=True)
        if news := pace.advance():
            print(news, file=sys.__stderr__, flush=True)
    return survivors


def reaching(mutant: Mutant, traces: dict[str, Trace]) -> list[str]:
    """List the cases that run the mutant's statement. Quick ones of its area that run rare lines near it lead."""
    lines = {f"{mutant.file}:{line}" for line in mutant.statement or ()}
    in_file = {name: [each for each in trace.lines if each.startswith(mutant.file)] for name, trace in traces.items()}
    runs = Counter(line for each in in_file.values() for line in each)

    def promise(name: str) -> float:
        distances = ((line, abs(int(line.partition(":")[2]) - mutant.line)) for line in in_file[name])
        in_its_area = name.startswith(mutant.file[: len("alloc")])
        return (
            (1 + 20 * in_its_area)
            * sum(1 / runs[line] / (10 + away) for line, away in distances)
            / traces[name].seconds
        )

    return sorted(
        (name for name, trace in traces.items() if not lines or lines & trace.lines), key=promise, reverse=True
    )


def survivors_of(pool: ProcessPoolExecutor, jobs: int, arguments: list[str], mutants: list[Mutant]) -> list[Mutant]:
    if not mutants:
        return []
    tracing = [pool.submit(with_reference, arguments, trace_cases, job, jobs) for job in range(jobs)]
    traces = {name: trace for part in tracing for name, trace in part.result().items()}
    trying = [
        pool.submit(with_reference, arguments, survivors_among, mutants[job::jobs], traces) for job in range(jobs)
    ]
    return [mutant for part in trying for mutant in part.result()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True, help="chooses the sample")
    parser.add_argument("--sample", type=int, default=200, help="its size (default: 200)")
    parser.add_argument("--jobs", type=int, default=2, help="processes (default: 2)")
    parser.add_argument("--under", default="", metavar="PATH", help="only this file or folder of reference/runtime")
    parser.add_argument("--cases", nargs="+", default=[], metavar="PATH", help="only these paths of the suites")
    options = parser.parse_args()
    population = [each for each in all_mutants() if each.file.startswith(options.under)]
    if not population or min(options.sample, options.jobs) < 1:
        parser.error("that leaves nothing to try")
    random.Random(options.seed).shuffle(population)

    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        sample = pool.submit(with_reference, [], loadable, population, options.sample).result()
        survivors = survivors_of(
            pool, options.jobs, options.cases, sorted(sample, key=lambda each: (each.file, each.line))
        )
        for arguments in OTHER_DIALECTS:
            in_parser = [each for each in survivors if each.file.startswith("alloc_conf")]
            survivors = [each for each in survivors if each not in in_parser]
            survivors += survivors_of(pool, options.jobs, arguments, in_parser)

    for mutant in sorted(survivors, key=lambda each: (each.file, each.line)):
        print(f"survived: {mutant}")
    caught = len(sample) - len(survivors)
    print(f"{caught} of {len(sample)} mutants caught ({caught / len(sample):.1%}), drawn from {len(population)}")
    return 0 if caught >= TARGET_SHARE * len(sample) else 1


if __name__ == "__main__":
    sys.exit(main())
